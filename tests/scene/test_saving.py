"""`Scene.save`: what it writes loads again and renders as the live scene does, and loses no user's file."""

import gzip
import warnings

import numpy as np
import pytest
import torch

import renderkit
from renderkit.cli import main
from renderkit.geometry.sim3 import Similarity
from renderkit.io.clouds import read_cloud
from renderkit.io.splats import read_splats
from renderkit.primitives import TYPES, types_3d
from renderkit.scene.module import get_color_space
from tests.icc_profiles import DISPLAY_P3

SPLAT_SUFFIXES = [".ply", ".compressed.ply", ".splat", ".spz", ".sog", ".glb"]
CAMERA = {"position": [1, 1, 3], "look_at": [0, 0, 0], "near": 0.1}
VIEW = {"image.size": [40, 30], "image.background": "navy", "camera": CAMERA}
TRANSFORM = {"scale": 0.8, "rotate": [10, 20, 30], "translate": [0.1, 0, 0]}
WARP = np.random.default_rng(0).uniform(-1, 1, (2, 3, 4, 3))
VARIANTS = [
    *((kind, {}) for kind in TYPES),
    ("points", {"points_per_pixel": 1, "radius": "6px", "shading": "lambert"}),
    ("spheres", {"gamma": 0.3}),
    ("mvp", {"warp": WARP}),
]


@pytest.fixture
def make(device, cwd):
    def make(kind="gaussians3d", **block):
        block = {"type": kind, "random": {"count": 30}, **block}
        if kind == "mvp":
            block |= {"template": "noise", "resolution": 6}
        view = VIEW | {"camera": CAMERA if kind in types_3d() else None}
        return renderkit.load({"objects": {"a": block}}, device=device, overrides=view)

    return make


def premultiplied(scene):
    """The frame with its depth times alpha: negative densities can cancel in the alpha that divides it."""
    frame = scene.render()
    return frame._replace(depth=frame.depth * frame.alpha)


def scramble(scene, seed):
    """Negates some values of every array, and makes a few 0, as an unconstrained optimiser may."""
    rng = np.random.default_rng(seed)
    for parameter in scene.parameters():
        factors = rng.choice([1, 0.9, -0.8, 0], parameter.shape, p=[0.4, 0.3, 0.27, 0.03])
        parameter.detach().mul_(parameter.new_tensor(factors))


@pytest.mark.filterwarnings("ignore:objects.a. left out")
@pytest.mark.parametrize("suffix", [".safetensors", ".YML"])
@pytest.mark.parametrize(("kind", "block"), VARIANTS)
def test_values_out_of_range_render_the_same(make, device, kind, block, suffix):
    for seed in range(3):
        scene = make(kind, **block)
        scramble(scene, seed)
        before = {key: value.clone() for key, value in scene.state_dict().items()}
        scene.save(f"out/scene{suffix}")
        torch.testing.assert_close(scene.state_dict(), before, rtol=0, atol=0)
        assert scene.render().alpha.any()
        loaded = renderkit.load(f"out/scene{suffix}", device=device)
        torch.testing.assert_close(premultiplied(loaded), premultiplied(scene))


@pytest.mark.parametrize("kind", TYPES)
def test_it_loads_after_plain_adam(make, kind):
    scene = make(kind)
    optimizer = torch.optim.Adam(scene.parameters(), lr=0.3)
    for _ in range(5):
        optimizer.zero_grad()
        (scene.render().color - 0.5).square().mean().backward()
        optimizer.step()
    with warnings.catch_warnings(action="ignore"):
        scene.save("a.yaml")
    assert renderkit.load("a.yaml").render().color.isfinite().all()


def test_valid_values_and_the_transform_to_the_capture_keep_every_bit(make, device):
    scene = make(transform=TRANSFORM)
    scene.scene_to_capture = Similarity.from_trs([5e6, 1, 2], [1, 2, 3], 7).matrix()
    scene.save("a.yaml")
    for path in ("a.yaml", "a.safetensors"):
        loaded = renderkit.load(path, device=device)
        torch.testing.assert_close(loaded.state_dict(), scene.state_dict(), rtol=0, atol=0)
        assert (loaded.scene_to_capture == scene.scene_to_capture).all()


def test_opacities_above_1_are_clamped_and_counted(make):
    scene = make()
    scene.objects["a"].opacities.detach()[:4] = torch.tensor([1.5, 2, -1, 0.5])
    with pytest.warns(UserWarning, match="objects.a: clamped 2 `opacities` above 1"):
        scene.save("a.safetensors")
    assert renderkit.load("a.safetensors").objects["a"].opacities[:4].tolist() == [1, 1, 0, 0.5]


@pytest.mark.parametrize(("kind", "block"), VARIANTS)
def test_a_nan_in_any_array_is_counted(make, device, kind, block):
    for key in make(kind, **block).objects["a"].arrays():
        scene = make(kind, **block)
        scene.objects["a"].get_parameter(key).detach()[1] = torch.nan
        with pytest.warns(UserWarning, match="NaN or infinite"):
            scene.save("a.safetensors")
        loaded = renderkit.load("a.safetensors", device=device)
        if kind != "hashgrid":
            torch.testing.assert_close(
                loaded.render(), scene.render(), msg=lambda text, key=key: f"{key}: {text}"
            )


@pytest.mark.parametrize("suffix", SPLAT_SUFFIXES)
def test_splats_are_those_that_convert_writes(make, suffix):
    scene = make(transform=TRANSFORM)
    scene.save("a.yaml")
    scene.save(f"saved{suffix.upper()}")
    assert main(["convert", "a.yaml", f"converted{suffix}", "-q"]) == 0
    saved, converted = (renderkit.load(name) for name in (f"saved{suffix.upper()}", f"converted{suffix}"))
    torch.testing.assert_close(saved.state_dict(), converted.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:objects.a. left out", "ignore:.*this format clips")
@pytest.mark.parametrize("suffix", SPLAT_SUFFIXES)
def test_splats_out_of_range_render_the_same(make, cwd, device, suffix):
    scene = make(transform=TRANSFORM)
    scramble(scene, 0)
    scene.objects["a"].means.detach()[0] = torch.nan
    scene.objects["a"].quats.detach()[1:9] = 0
    scene.save(f"a{suffix}")
    assert read_splats(cwd / f"a{suffix}").count == 29
    error = renderkit.load(f"a{suffix}", device=device, overrides=VIEW).render().color - scene.render().color
    assert error.abs().mean() < (1e-6 if suffix == ".ply" else 1 / 255)  # the others are quantised to 8 bits


@pytest.mark.parametrize("suffix", [".ply", ".xyz", ".csv"])
@pytest.mark.parametrize("kind", ["points", "spheres"])
def test_a_cloud_renders_the_same(make, device, kind, suffix):
    scene = make(kind, transform=TRANSFORM, colors=np.random.default_rng(0).integers(0, 256, (30, 3)) / 255)
    scene.objects["a"].radii.detach()[:5] *= -1
    scene.save(f"a{suffix}")
    loaded = renderkit.load(f"a{suffix}", device=device, overrides=VIEW | {"objects.model.type": kind})
    assert (loaded.render().color - scene.render().color).abs().mean() < 1e-5


def test_a_survey_keeps_its_coordinates(cwd):
    positions = np.array([[500000.25, 4000000.5, 30], [500001, 4000001, 31]])
    block = {"type": "points", "positions": positions, "up": "z"}
    renderkit.load({"objects": {"a": block}}).save("a.ply")
    cloud = read_cloud(cwd / "a.ply")
    assert cloud.up == "z"
    np.testing.assert_allclose(cloud.positions, positions, rtol=0, atol=1e-6)


def test_what_a_cloud_loses_is_counted(make, cwd):
    with pytest.warns(UserWarning, match="opacities of 30 .* radii of 30 .* colours to .* in 30"):
        make("points", radius="2px", opacities=0.5, colors=[2, -1, 0]).save("a.ply")
    assert (read_cloud(cwd / "a.ply").colors == [1, 0, 0]).all()


@pytest.mark.parametrize(
    ("kind", "path", "message"),
    [
        ("gaussians3d", "a.png", "the suffix picks the format; use one of .safetensors, .yaml"),
        ("gaussians3d", "a", "the suffix picks the format"),
        ("gaussians3d", "a.xyz", "objects.a has the type gaussians3d, and a point cloud holds only"),
        ("points", "a.compressed.ply", "objects.a has the type points, and a splat file holds only"),
        ("points", "a.html", "objects.a has the type points, and a page holds only"),
        ("gaussians2d", "a.ply", "objects.a has the type gaussians2d"),
    ],
)
def test_a_wrong_format_writes_nothing(make, cwd, kind, path, message):
    with pytest.raises(ValueError, match=message):
        make(kind).save(f"out/{path}")
    assert not (cwd / "out").exists()


@pytest.mark.filterwarnings("ignore:objects.a. left out 30")
@pytest.mark.parametrize("kind", types_3d())
def test_a_scene_of_nothing_but_nan_has_a_model_and_nothing_to_export(make, kind):
    scene = make(kind)
    next(scene.parameters()).detach()[:] = torch.nan
    scene.save("a.yaml")
    assert not renderkit.load("a.yaml").render().alpha.any()
    with pytest.raises(ValueError, match="has the type mvp" if kind == "mvp" else "no primitives to write"):
        scene.save("a.ply")


def test_only_the_exported_copy_is_converted_to_srgb(make, cwd):
    scene = make(colors=[0.6, 0.4, 0.3])
    get_color_space(scene).profile = DISPLAY_P3
    scene.save("a.ply")
    scene.save("a.safetensors")
    assert get_color_space(renderkit.load("a.safetensors")).profile == DISPLAY_P3
    assert scene.objects["a"].colors[0].tolist() == pytest.approx([0.6, 0.4, 0.3])
    assert main(["convert", "a.safetensors", "converted.ply", "-q"]) == 0
    colors = read_splats(cwd / "a.ply").colors
    assert (colors == read_splats(cwd / "converted.ply").colors).all() and colors[0, 0] > 0.62


@pytest.mark.parametrize(
    "suffix", [".safetensors", ".yaml", ".ply", ".compressed.ply", ".spz", ".sog", ".glb"]
)
def test_only_an_unchanged_earlier_save_is_replaced(make, cwd, suffix):
    path = cwd / f"a{suffix}"
    make().save(path)
    make(random={"count": 7}).save(path)
    assert renderkit.load(path).state_dict().popitem()[1].shape[0] == 7
    path.write_bytes(edited := path.read_bytes() + b"\n")
    with pytest.raises(ValueError, match="is not an earlier save; pass overwrite=True"):
        make().save(path)
    assert path.read_bytes() == edited
    make().save(path, overwrite=True)
    assert path.read_bytes() != edited


def test_a_format_with_no_mark_needs_overwrite(make):
    make().save("a.splat")
    with pytest.raises(ValueError, match="has no mark"):
        make().save("a.splat")
    make().save("a.splat", overwrite=True)


def test_a_marked_spz_is_plain_gzip(make, cwd):
    make().save("a.spz")
    assert gzip.decompress((cwd / "a.spz").read_bytes()).startswith(b"NGSP")


@pytest.mark.parametrize("name", ["a.yaml", "a.safetensors"])
def test_a_users_file_stops_both_files_of_a_scene(make, cwd, name):
    (cwd / name).write_text("mine")
    with pytest.raises(ValueError, match=f"{name}: is there already"):
        make().save("a.yaml")
    assert {path.name: path.read_text() for path in cwd.iterdir()} == {name: "mine"}
