"""3D objects: their keys, their transforms, and how several are rendered together."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import renderkit
from renderkit import ops
from renderkit.io.images.writer import write_image
from renderkit.io.splats import Splats, write_splats
from renderkit.scene.module import render_image
from renderkit.scene.serialization import save_scene
from tests.splat_scenes import assert_fills, assert_same_frame, centroid, splat_arrays

FRONT = {"position": [0, 0, 4], "look_at": [0, 0, 0]}
VIEWMAT = np.array([[1, 0, 0, 0.1], [0, -1, 0, -0.2], [0, 0, -1, 4], [0, 0, 0, 1]])
K = [[52, 0, 20.5], [0, 43, 18], [0, 0, 1]]
TRANSFORM = {"scale": 1.3, "rotate": [25, -70, 140], "translate": [0.3, -0.1, 0.2]}
Y0 = 0.28209479177


def rotation(x, y, z):
    def about(first, second, degrees):
        matrix, cos, sin = np.eye(3), np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        matrix[[first, first, second, second], [first, second, first, second]] = cos, -sin, sin, cos
        return matrix

    return about(0, 1, z) @ about(2, 0, y) @ about(1, 2, x)


def render_with_op(block, viewmat, device, model="pinhole", K=K):
    arrays = {key: torch.tensor(np.array(value), dtype=torch.float32, device=device)
              for key, value in {**block, "viewmat": viewmat, "K": K}.items()}  # fmt: skip
    camera = ops.Camera(arrays.pop("viewmat"), arrays.pop("K"), 48, 32, model)
    sh_rest = arrays.pop("harmonics", arrays["colors"].new_zeros(len(arrays["colors"]), 0, 3))
    arrays["colors"] = torch.cat([(arrays["colors"][:, None] - 0.5) / Y0, sh_rest], 1)
    return ops.gaussians3d(**arrays, camera=camera, sh_degree=round((sh_rest.shape[1] + 1) ** 0.5) - 1)


@pytest.mark.parametrize("model", ["pinhole", "ortho", "fisheye"])
def test_a_scene_renders_what_the_op_renders(load_3d, device, model):
    block = splat_arrays(degree=3)
    scene = load_3d(block, camera={"viewmat": VIEWMAT, "K": K, "model": model})
    assert_same_frame(scene.render(), render_with_op(block, VIEWMAT, device, model))


@pytest.mark.parametrize("degree", [0, 1, 2, 3])
@pytest.mark.parametrize("beside_a_larger", [False, True])
def test_a_transformed_object_matches_the_inversely_transformed_camera(
    load_3d, device, degree, beside_a_larger
):
    """The camera is transformed for a lone object, and the arrays for one beside a larger object."""
    block, scale = splat_arrays(degree=degree), TRANSFORM["scale"]
    unseen = {
        **splat_arrays(50),
        "opacities": 0,
        "transform": {"rotate": [10, 20, 30], "translate": [1, 2, 3]},
    }
    blocks = [{**block, "up": "z", "transform": TRANSFORM}] + [unseen] * beside_a_larger
    frame = load_3d(*blocks, camera={"viewmat": VIEWMAT, "K": K}).render()
    to_world = np.eye(4)
    to_world[:3, :3], to_world[:3, 3] = (
        rotation(*TRANSFORM["rotate"]) @ rotation(-90, 0, 0),
        TRANSFORM["translate"],
    )
    viewmat = VIEWMAT @ to_world
    viewmat[:3, 3] /= scale
    expected = render_with_op(block, viewmat, device)
    assert_same_frame(frame, expected._replace(depth=expected.depth * scale))


@pytest.mark.parametrize("up", ["y", "-y", "z"])
def test_baked_arrays_look_the_same_with_no_transform(load_3d, up):
    scene = load_3d({**splat_arrays(degree=3), "up": "-x", "transform": TRANSFORM}, camera=FRONT)
    baked = {key: value.detach().cpu().numpy() for key, value in scene.objects["a"].baked_arrays(up).items()}
    assert_same_frame(load_3d({**baked, "up": up}, camera=FRONT).render(), scene.render())


@pytest.mark.parametrize("up", ["x", "y", "+Z", "-x", "-y", "-z"])
def test_up_names_the_axis_that_points_up(load_3d, up):
    top = np.eye(3)["xyz".index(up[-1].lower())] * (-1 if up[0] == "-" else 1)
    x, y = centroid(load_3d({"means": top, "up": up}, camera=FRONT).render().alpha)
    assert (x, y) == pytest.approx((24, 16 - 16 / np.tan(np.radians(22.5)) / 4), abs=0.05)


def test_objects_interleave_as_one_would(load_3d):
    first, second = splat_arrays(30, degree=1), splat_arrays(20, degree=3, seed=1)
    gray = {**splat_arrays(10, seed=2), "colors": np.full((10, 1), 0.4)}
    whole = {key: np.concatenate([first[key], second[key], gray[key]]) for key in list(gray)[:4]}
    whole["colors"] = np.concatenate([first["colors"], second["colors"], np.full((10, 3), 0.4)])
    whole["harmonics"] = np.zeros((60, 15, 3))
    whole["harmonics"][:30, :3], whole["harmonics"][30:50] = first["harmonics"], second["harmonics"]
    assert_same_frame(
        load_3d(first, second, gray, camera=FRONT).render(), load_3d(whole, camera=FRONT).render()
    )


def test_objects_with_other_settings_are_composited_by_depth_in_each_pixel(load_3d):
    red = {"means": [[-1, 0, 0.5], [1, 0, -0.5]], "colors": "red", "scales": 0.25}
    blue = {"means": [[-1, 0, -0.5], [1, 0, 0.5]], "colors": "blue", "scales": 0.25}
    camera = {**FRONT, "model": "ortho", "height": 3}
    separate = load_3d(red, {**blue, "antialiased": True}, camera=camera).render()
    assert separate.color[16, [13, 34]].round().tolist() == [[1, 0, 0], [0, 0, 1]]
    together = load_3d(red, blue, camera=camera).render()
    for ours, exact in zip(separate, together, strict=True):
        assert (ours - exact)[14:18, 11:15].abs().max() < 0.06


def test_gradients_reach_every_parameter(load_3d):
    transformed = {**splat_arrays(10, degree=2, seed=1), "transform": TRANSFORM}
    scene = load_3d(
        {**splat_arrays(degree=3), "up": "z"}, transformed, {**splat_arrays(5, seed=2), "antialiased": True}
    )
    with torch.inference_mode():  # what a scene caches must serve autograd later
        scene.render()
    sum(plane.square().sum() for plane in scene.render()).backward()
    assert len(list(scene.parameters())) == 17
    for name, value in scene.named_parameters():
        assert value.grad.isfinite().all() and value.grad.any(), name


def test_autocast_changes_nothing(load_3d, device):
    scene = load_3d(
        {**splat_arrays(), "up": "z"}, {**splat_arrays(10, degree=2, seed=1), "transform": TRANSFORM}
    )
    with torch.autocast(device, torch.bfloat16):
        frame = scene.render()
    assert torch.equal(frame.color, scene.render().color)


def test_one_row_is_broadcast_and_gray_gives_one_channel(load_3d):
    scene = load_3d({"means": [[0, 0, 0], [1, 0, 0]], "scales": [0.1, [1, 2, 3]], "colors": [0.5]})
    assert {name: value.shape for name, value in scene.objects["a"].named_parameters()} == {
        "means": (2, 3),
        "quats": (2, 4),
        "scales": (2, 3),
        "opacities": (2,),
        "colors": (2, 1),
    }
    frame = scene.render()
    assert torch.allclose(frame.color, 0.5 * frame.alpha[..., None], atol=1e-5)


def test_a_saved_scene_and_its_model_file_render_the_same(load_3d, cwd, device):
    scene = load_3d({**splat_arrays(degree=2), "up": "z", "transform": TRANSFORM}, {"random": {"count": 9}})
    with torch.no_grad():
        scene.objects["a"].means += 0.3  # the camera must not be framed anew
    save_scene(scene, cwd / "run")
    for path in ("run", "run/model.safetensors"):
        assert torch.equal(renderkit.load(path, device=device).render().color, scene.render().color)


def test_zero_scales_and_quaternions_load_and_nans_are_skipped(load_3d):
    block = splat_arrays()
    block["scales"][0], block["quats"][1], block["means"][2, 0] = 0, 0, np.nan
    save_file(block, "a.safetensors")
    with pytest.warns(UserWarning, match="skipped 1 primitive"):
        scene = load_3d({"file": "a.safetensors"})
    frame = scene.render()
    frame.color.sum().backward()
    assert frame.color.isfinite().all() and frame.alpha.max() > 0.5
    assert all(value.grad.isfinite().all() for value in scene.parameters())


@pytest.mark.parametrize(("key", "message"), [("opacities", "from 0 to 1"), ("scales", "0 or more")])
def test_logits_and_logarithms_in_a_model_file_are_refused(load_3d, key, message):
    block = splat_arrays()
    save_file({**block, key: np.log(block[key])}, "a.safetensors")
    with pytest.raises(ValueError, match=f"objects.a: {key}: must be {message}, but row 0"):
        load_3d({"file": "a.safetensors"})


def test_a_splat_file_is_a_scene_with_minus_y_up(load_3d, cwd, device):
    block = splat_arrays(degree=1)
    splats = Splats(**{key: np.float32(value) for key, value in block.items()})
    write_splats(cwd / "my.cloud.PLY", splats)
    size = {"image.size": [48, 32]}
    bare = renderkit.load("my.cloud.PLY", device=device, overrides=size)
    assert_same_frame(bare.render(), load_3d({**block, "up": "-y"}).render())
    plain = {**size, "objects.model.up": "y", "objects.model.harmonics": None}
    del block["harmonics"]
    assert_same_frame(
        renderkit.load("my.cloud.PLY", device=device, overrides=plain).render(), load_3d(block).render()
    )


def test_an_spz_brings_its_antialiasing_and_takes_its_axes(cwd):
    block = splat_arrays(degree=1)
    splats = Splats(**{key: np.float32(value) for key, value in block.items()}, antialiased=True)
    write_splats(cwd / "a.spz", splats, spz_axes="rdf")
    model = renderkit.load("a.spz", overrides={"objects.model.spz_axes": "rdf"}).objects["model"]
    assert model.spec.antialiased
    assert model.means.detach().cpu().numpy() == pytest.approx(block["means"], abs=1e-3)


@pytest.mark.parametrize(
    ("file", "min_psnr"),
    [("dog.compressed.ply", 38), ("dog_v3.spz", 35), ("dog_v4.spz", 35), ("dog.splat", 20)],
)
def test_the_dog_looks_the_same_from_each_format(shared, device, file, min_psnr):
    """A .splat has no SH, and clips its colours."""
    original, other = (
        renderkit.load(shared / "data/splats" / name, device=device).render(size=(128, 128))
        for name in ("dog.ply", file)
    )
    assert_fills(other.alpha, 0.8)
    error = (original.color.clamp(0, 1) - other.color.clamp(0, 1)).square().mean()
    assert -10 * error.log10() > min_psnr


def test_the_dog_is_upright(shared):
    """Its own -y is up, so the half of it with the lesser y must be rendered in the upper half."""
    scene = renderkit.load(shared / "data/splats/dog.ply")
    dog = scene.objects["model"]
    with torch.no_grad():
        dog.opacities[dog.means[:, 1] > 0.06] = 0
    assert centroid(scene.render(size=(64, 64)).alpha)[1] < 26


def test_a_fit_recovers_a_3d_scene_and_its_run_renders_the_same(load_3d, cwd, device):
    block = {**splat_arrays(8, degree=1), "transform": TRANSFORM}
    write_image(cwd / "target.png", render_image(load_3d(block, camera=FRONT)))
    load_3d({**block, "means": block["means"] + 0.05, "colors": "grey", "opacities": 1}, camera=FRONT)
    result = renderkit.fit(
        "scene.yaml", "run", device=device, steps=150, overrides={"fit.target": "target.png"}
    )
    assert result.summary["psnr"] > 40
    assert torch.equal(renderkit.load("run", device=device).render().color, result.scene.render().color)
