"""`renderkit.convert`: coordinates, merging, pages and errors."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import renderkit
from renderkit.geometry.sim3 import Similarity
from renderkit.io.clouds import Cloud, read_cloud, write_cloud
from renderkit.io.splats import read_splats, write_splats
from renderkit.scene.module import get_camera
from tests.io.test_splats import random_splats
from tests.reconstruct.fitted_run import HOME, TO_CAPTURE, arrays_of, good_parts, write_run

CAMERA = {"image.size": [40, 40], "camera.position": [2, 1, 6], "camera.look_at": [0, 0, 0]}
VECTORS = st.lists(st.floats(-1, 1), min_size=3, max_size=3)


@torch.no_grad()
def render(scene):
    return renderkit.load(scene, device="cpu", overrides=CAMERA).render().color


def write(name, count=6, degree=3, **keys):
    splats = replace(random_splats(count, degree), **keys)
    write_splats(Path(name), splats)
    return splats


@pytest.mark.slow
@settings(max_examples=12)
@given(st.floats(0.5, 2), VECTORS, VECTORS)
def test_a_transform_is_a_scenes_own(cwd, scale, turns, translate):
    write("in.ply")
    Path("scene.yaml").write_text("objects: {a: {type: gaussians3d, file: in.ply}}")
    transform = {"scale": scale, "rotate": [180 * turn for turn in turns], "translate": translate}
    renderkit.convert("scene.yaml", "a.ply", overwrite=True, **transform)
    expected = render({"objects": {"a": {"type": "gaussians3d", "file": "in.ply", "transform": transform}}})
    assert expected.max() > 0.1
    assert (render("a.ply") - expected).abs().mean() < 1e-4


@pytest.mark.parametrize("up", [(0.0, -1.0, 0.0), (0.0, 0.0, 1.0)])
def test_a_file_is_cropped_and_then_transformed_in_its_own_coordinates(cwd, up):
    splats = write("in.ply", 50, up=up)
    inside = np.linalg.norm(splats.means - [0.1, 0, 0], axis=1) <= 1
    summary = renderkit.convert(
        "in.ply",
        "a.ply",
        crop_sphere=(0.1, 0, 0, 1),
        scale=2,
        rotate=np.array([0, 0, 90]),
        translate=(1, 2, 3),
    )
    assert 0 < summary["dropped"]["crop_sphere"] == (~inside).sum() < 50
    (x, y, z), out = splats.means[inside].T, read_splats(Path("a.ply"))
    np.testing.assert_allclose(out.means, np.stack([1 - 2 * y, 2 + 2 * x, 3 + 2 * z], 1), atol=1e-5)
    np.testing.assert_allclose(out.scales, 2 * splats.scales[inside], rtol=1e-5)
    assert out.up == up


@pytest.mark.parametrize("order", [1, -1])
def test_merged_inputs_look_as_they_do_in_one_scene(cwd, order):
    write("a.ply", 5, 0, up=(0.0, 0.0, 1.0))
    write("b.ply", 7, 2)
    dust = {"type": "gaussians3d", "random": {"count": 9}}
    Path("c.json").write_text(json.dumps({"objects": {"c": dust}}))
    summary = renderkit.convert(["a.ply", Path("b.ply"), "c.json"][::order], "all.ply")
    assert (summary["count"], summary["input_count"], summary["degree"]) == (21, 21, 2)
    objects = {name: {"type": "gaussians3d", "file": f"{name}.ply"} for name in "ab"}
    assert (render("all.ply") - render({"objects": objects | {"c": dust}})).abs().mean() < 1e-4


def test_a_merge_takes_the_filter_of_the_most_splats(cwd):
    write("a.ply", 2)
    write("b.ply", 5, antialiased=True)
    with pytest.warns(UserWarning, match=r"the 2 splat\(s\) of a.ply will look different"):
        renderkit.convert(["a.ply", "b.ply"], "all.ply")
    assert read_splats(Path("all.ply")).antialiased


def test_a_run_and_a_file_meet_in_the_captures_coordinates(cwd):
    write_run(cwd / "run", parts := good_parts())
    extra = write("extra.ply", up=(0.0, 0.0, 1.0))
    renderkit.convert(["run", "extra.ply"], "a.ply", frame="capture", translate=[1, 0, 0])
    expected = np.concatenate([TO_CAPTURE.apply(arrays_of(parts)["means"]), extra.means]) + np.eye(3)[0]
    np.testing.assert_allclose(read_splats(Path("a.ply")).means, expected, atol=2e-5)


def test_a_translation_brings_map_coordinates_back_within_32_bits(cwd):
    scene = renderkit.load({"objects": {"a": {"type": "gaussians3d", "means": [0.001, 0.002, 0.003]}}})
    scene.scene_to_capture = Similarity(translation=(6e5, 5e6, 0)).matrix()
    scene.save("map.safetensors")
    with pytest.warns(UserWarning, match="loses detail"):
        renderkit.convert("map.safetensors", "far.ply", frame="capture")
    renderkit.convert("map.safetensors", "near.ply", frame="capture", translate=[-6e5, -5e6, 0])
    np.testing.assert_allclose(read_splats(Path("near.ply")).means, [[0.001, 0.002, 0.003]], atol=1e-8)


def test_clouds_are_merged_and_transformed_with_every_digit(cwd):
    ones = np.ones((1, 3), np.float32)
    write_cloud(
        cwd / "a.ply", Cloud(np.array([[600000.123, 5e6, 1]]), 0 * ones, ones * [1, 0, 0], ones[:, 0], "z")
    )
    Path("b.xyz").write_text("600001.5 5000000 2\n0 0 0\n")
    with pytest.warns(UserWarning) as caught:
        summary = renderkit.convert(
            ["a.ply", "b.xyz"],
            "all.ply",
            crop_sphere=[6e5, 5e6, 0, 9],
            rotate=[0, 0, 90],
            translate=[5e6, -6e5, 0],
        )
    text = "\n".join(str(warning.message) for warning in caught)
    assert all(words in text for words in ("has y up", "no colours: its 1 point(s) are white", "no radii"))
    cloud = read_cloud(Path("all.ply"))
    np.testing.assert_allclose(cloud.positions, [[0, 0.123, 1], [0, 1.5, 2]], atol=1e-8)
    np.testing.assert_allclose(cloud.normals, [[0, 1, 0], [0, 0, 0]], atol=1e-6)
    assert (cloud.colors.tolist(), cloud.radii, cloud.up) == ([[0] * 3, [1] * 3], None, "z")
    assert summary["dropped"]["crop_sphere"] == 1


def page_home(path):
    return json.loads(re.search(r'id="settings">(.*?)</script>', Path(path).read_text())[1])["home"]


@pytest.mark.parametrize(
    ("options", "transform"),
    [
        ({}, Similarity.upright("-y")),
        ({"frame": "capture"}, TO_CAPTURE),
        ({"frame": "capture", "scale": 3}, Similarity(3).compose(TO_CAPTURE)),
        (
            {"rotate": [90, 0, 0], "translate": [0, 1, 0]},
            Similarity.upright("-y").compose(Similarity.from_trs([0, 1, 0], [90, 0, 0], 1)),
        ),
    ],
)
def test_a_page_opens_on_the_runs_camera(cwd, options, transform):
    write_run(cwd / "run", good_parts())
    assert renderkit.convert("run", "a.HTML", crop_sphere=[0, 0, 0, 1], **options)["format"] == "html"
    home = page_home("a.HTML")
    np.testing.assert_allclose(home["position"], transform.apply(HOME["position"]), atol=1e-6)
    np.testing.assert_allclose(home["lookAt"], transform.apply(HOME["look_at"]), atol=1e-6)
    level = TO_CAPTURE if "frame" in options else Similarity.upright("-y")  # so that `rotate` shows
    np.testing.assert_allclose(home["up"], level.rotation_matrix()[:, 1], atol=1e-6)


@pytest.mark.parametrize("up", [(0.0, -1.0, 0.0), (0.0, 0.0, 1.0)])
def test_a_page_frames_a_file_as_render_frames_what_the_crop_leaves(cwd, up):
    write("in.ply", 80, up=up)
    for name in ("a.html", "a.ply"):
        renderkit.convert("in.ply", name, crop=[0, 0, -9, 9, 9, 9])
    scene, home = renderkit.load("a.ply"), page_home("a.html")
    camera, to_file = get_camera(scene).resolve(scene.size), Similarity.upright(up).inverse()
    np.testing.assert_allclose(home["position"], to_file.apply(camera.position), atol=1e-4)
    np.testing.assert_allclose(home["up"], up, atol=1e-6)


@pytest.mark.parametrize("up", [(0.0, -1.0, 0.0), (0.0, 0.0, 1.0)])
def test_an_override_does_not_change_the_axes_of_a_files_transform(cwd, up):
    write("in.ply", up=up)
    transform = {"rotate": [10, 70, 0], "translate": [0.2, 0.5, 0]}
    renderkit.convert("in.ply", "a.ply", **transform)
    renderkit.convert("in.ply", "b.ply", overrides={"image.background": "white"}, **transform)
    torch.testing.assert_close(render("b.ply"), render("a.ply"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["a.glb", "a.sog", "a.spz", "a.splat", "a.compressed.ply"])
def test_a_splat_that_a_zero_quaternion_culls_stays_unseen(cwd, name):
    write("in.ply", degree=0, quats=np.full((6, 4), 0.625, np.float32))
    Path("in.ply").write_bytes(
        Path("in.ply").read_bytes().replace(np.full(4, 0.625, "<f4").tobytes(), bytes(16))
    )
    assert read_splats(Path("in.ply")).opacities.min() > 0 == render("in.ply").max()
    renderkit.convert("in.ply", name)
    assert render(name).max() == 0


def test_a_translation_beyond_32_bits_is_warned_of(cwd):
    write("in.ply", scales=np.full((6, 3), 0.01, np.float32))
    with pytest.warns(UserWarning, match="loses detail, as translate goes too far"):
        renderkit.convert("in.ply", "a.ply", translate=[5e5, 4e6, 0])


def test_a_runs_splat_file_points_to_the_run(cli, cwd):
    renderkit.convert(write_run(cwd / "run", good_parts()), "run/splats.ply")
    outcome = cli("convert", "run/splats.ply", "a.ply", "--count", 100)
    assert "name its run, run," in outcome.err and "judged by neighbours with no cameras" in outcome.out
    assert "judged by 14 views" in cli("convert", "run", "b.ply", "--count", 100).out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "count: expected greater than or equal to 1"),
        ({"count": 2.5}, "count: expected a valid integer"),
        ({"crop": [0, 0, 0]}, "crop: expected six numbers"),
        ({"rotate": 90}, "rotate: expected three numbers"),
        ({"min_opacity": 2}, "min_opacity: expected less than or equal to 1"),
        ({"frame": "world"}, "frame: expected 'scene' or 'capture'"),
        ({"device": "gpu"}, "did you mean 'cuda'"),
        ({"crop": [8, 8, 8, 9, 9, 9]}, r"\(6 outside crop\)"),
    ],
)
def test_a_wrong_option_is_named_as_python_spells_it(cwd, options, message):
    write("in.ply")
    with pytest.raises(ValueError, match=message):
        renderkit.convert("in.ply", "out.ply", **options)
    assert not Path("out.ply").exists()
