"""Rendering splat files with the filter and up axis that their headers state."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import renderkit
from renderkit.geometry.sim3 import Similarity
from renderkit.io.splats import Splats, write_splats
from renderkit.io.splats.sog import encode_sog
from renderkit.scene.serialization import save_scene
from tests.captures import true_gaussians, write_capture
from tests.cli.test_commands import modules_after
from tests.io.test_splats import COLUMNS, write_columns
from tests.splat_files import gltf_bytes, gltf_parts, lod_meta, write_files
from tests.splat_scenes import centroid

# A pixel is one unit, and the origin is the centre of the middle one.
ORTHO = {
    "image.size": [13, 13],
    "camera": {"model": "ortho", "height": 13, "position": [0, 0, 9], "look_at": [0, 0, 0]},
}
DOT = COLUMNS | dict.fromkeys("xyz", 0) | {f"scale_{axis}": math.log(0.5) for axis in range(3)}


def render_alpha(path, device, **keys):
    overrides = ORTHO | {f"objects.model.{key}": value for key, value in keys.items()}
    return renderkit.load(path, device=device, overrides=overrides).render().alpha.detach()


@pytest.mark.parametrize(
    ("comment", "keys", "antialiased", "blur"),
    [
        ("unmarked", {}, False, 0.3),
        ("unmarked", {"blur": 0.7}, False, 0.7),
        ("SplatRenderMode: mip", {}, True, 0.1),
        ("SplatRenderMode: mip", {"blur": 0.3}, True, 0.3),
        ("SplatRenderMode: mip", {"antialiased": False}, False, 0.3),
        ("postshot.anti_aliasing=1", {}, True, 0.3),
    ],
)
def test_the_filter_is_the_files_unless_the_scene_gives_it(cwd, device, comment, keys, antialiased, blur):
    alpha = render_alpha(write_columns(cwd / "a.ply", DOT, comments=[comment]), device, **keys)
    peak = 0.75 * (0.25 / (0.25 + blur) if antialiased else 1)
    assert alpha[6, 6:8].tolist() == pytest.approx([peak, peak * math.exp(-0.5 / (0.25 + blur))], rel=1e-3)


@pytest.mark.parametrize(
    ("axis", "top"),
    [("z", (0, 0, 3)), ("y", (0, -3, 0)), ("0 0 -1", (0, 0, 3)), ("1 -2 2", (1, -2, -2))],
)
def test_the_files_up_axis_is_rendered_up_and_a_run_keeps_it(cwd, device, axis, top):
    columns = DOT | dict(zip("xyz", top, strict=True))
    path = write_columns(cwd / "a.ply", columns, comments=[f"Vertical axis: {axis}"])
    assert centroid(render_alpha(path, device)) == pytest.approx([6.5, 3.5], abs=0.02)
    save_scene(renderkit.load(path, device=device, overrides=ORTHO), cwd / "run")
    assert torch.equal(renderkit.load("run", device=device).render().alpha, render_alpha(path, device))
    assert centroid(render_alpha(path, device, up="y")) == pytest.approx(
        [6.5 + top[0], 6.5 - top[1]], abs=0.05
    )


def test_a_fit_of_a_capture_keeps_its_filter_in_all_that_it_writes(cli, cwd, device):
    write_capture()
    scene = "{fit: {target: capture}, objects: {a: {type: gaussians3d, antialiased: true, blur: 0.1}}}"
    (cwd / "fit.yaml").write_text(scene)
    assert cli("fit", "fit.yaml", "-o", "run", "--steps", 2, "--count", 100, "--device", device).code == 0
    for path in ("run", "run/model.safetensors", "run/splats.ply"):
        ((_, model),) = renderkit.load(path).objects.items()
        assert (model.spec.antialiased, model.spec.blur) == (True, 0.1)


@given(st.lists(st.integers(-9, 9), min_size=3, max_size=3).filter(any))
def test_any_up_direction_is_rotated_to_y(up):
    assert Similarity.upright(up).apply(up) == pytest.approx([0, math.hypot(*up), 0], abs=1e-9)


def test_a_slight_tilt_is_rotated_almost_as_its_axis_is():
    assert np.allclose(Similarity.upright([0.01, -1, 0]).rotation_matrix(), np.diag([1, -1, -1]), atol=0.011)


@pytest.mark.parametrize(
    ("up", "message"),
    [([0, 0, 0], "is no direction"), ([0, 1], "expected 3 items"), ("w", "must be 'x', .* got 'w'")],
)
def test_an_invalid_up_gives_a_precise_error(load_3d, up, message):
    with pytest.raises(ValueError, match=f"objects.a.up: .*{message}$|objects.a.up: {message}"):
        load_3d({"means": [0, 0, 0], "up": up})


@pytest.mark.parametrize("scene", ["a.ksplat", "scene.yaml"])
def test_an_unsupported_format_is_named_in_the_error(cwd, scene):
    (cwd / "a.ksplat").write_bytes(b"PK\3\4\0")
    (cwd / "scene.yaml").write_text("objects: {a: {type: gaussians3d, file: a.ksplat}}")
    with pytest.raises(ValueError, match="is a KSPLAT file"):
        renderkit.load(scene)


@pytest.fixture
def containers(cwd):
    """Writes the scene of the test capture as a PLY, and in each container of SOG and glTF."""
    arrays = [array.numpy() for array in true_gaussians()]
    splats = Splats(*arrays, np.zeros((len(arrays[0]), 0, 3), np.float32))
    for name in ("a.ply", "a.sog", "a.glb"):
        write_splats(cwd / name, splats, device="cpu")
    write_files(cwd / "lod/a", encode_sog(splats, "cpu"))
    (cwd / "lod/lod-meta.json").write_text(json.dumps(lod_meta({0: (0, 0, splats.count)})))


CONTAINERS = ["a.sog", "a.glb", "lod/a", "lod/a/meta.json", "lod", "lod/lod-meta.json"]


@pytest.mark.parametrize("name", CONTAINERS)
def test_sog_and_gltf_open_as_a_ply_does(cli, cwd, containers, name):
    view = {"image.size": [32, 24], "camera": {"position": [1.3, 0.7, -3], "look_at": [0, 0, 0]}}
    want = renderkit.load("a.ply", device="cpu", overrides=view).render().color
    (cwd / "scene.json").write_text(json.dumps({"objects": {"a": {"type": "gaussians3d", "file": name}}}))
    assert cli("convert", name, "b.ply").code == 0
    for path in (name, "scene.json", "b.ply"):
        got = renderkit.load(path, device="cpu", overrides=view).render().color
        assert (got - want).square().mean() < 1e-4 < (got - want.flip(0)).square().mean()
    summary = json.loads(cli("info", name, "--json").out)
    assert (summary["kind"], summary["count"]) == ("splats", len(true_gaussians()[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTAINERS)
def test_sog_and_gltf_are_scored_and_fitted_in_the_captures_coordinates(cli, containers, name):
    write_capture()
    assert renderkit.evaluate(name, "capture", device="cpu")["psnr"] > 35
    assert cli("fit", "capture", "--init", name, "-o", "run", "--steps", 1, "--device", "cpu").code == 0
    assert renderkit.evaluate("run", "capture", device="cpu")["psnr"] > 30


@pytest.mark.parametrize("name", ["lod/a", "lod"])
def test_a_render_never_replaces_an_image_of_the_sog_that_it_reads(cli, containers, name):
    done = cli("render", name, "-o", "lod/a/sh0.webp", "--overwrite")
    assert done.code == 2 and "would replace this input" in done.err


@pytest.mark.slow
def test_reading_imports_no_torch(root, cwd, containers):
    (cwd / "b.gltf").write_bytes(gltf_bytes(*gltf_parts(nodes=[{"mesh": 0, "rotation": [0, 1, 0, 1]}])))
    for name in ("a.sog", "b.gltf"):
        assert "torch" not in modules_after(root, "convert", name, f"{name}.glb")
        assert (cwd / f"{name}.glb").exists()
