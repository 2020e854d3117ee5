"""Volumetric primitives (MVP) in a scene: inline, random and from files."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

import renderkit
from renderkit.geometry.rotations import quat_to_rotmat
from renderkit.geometry.sim3 import Similarity
from renderkit.io.images.writer import write_image
from renderkit.scene.module import render_image
from tests.agreement import assert_near
from tests.reference import mvp as reference
from tests.sample_images import photo

# Pixel (16, 24) looks down the z axis, and a pixel is 0.1 wide.
FRONT = {"model": "ortho", "position": [-0.05, 0.05, 4.005], "look_at": [-0.05, 0.05, 0], "height": 3.2}
OBLIQUE = {"position": [1.5, 1, 3], "look_at": [0, 0, 0], "near": 0.1}
# One uniform voxel: grey 1, and density 0.25.
FOG = {
    "type": "mvp",
    "positions": [0, 0, 0],
    "scales": 1,
    "template": [[[[1, 0.25]]]],
    "fade_scale": 0,
    "step": 0.01,
}
IDENTITY_WARP = [[[[x, y, z] for x in (-1, 1)] for y in (-1, 1)] for z in (-1, 1)]


def center_pixel(output):
    return output[16, 24].tolist()


def test_quat_to_rotmat_matches_similarity():
    quat = np.array([0.3, -0.5, 0.7, 0.2])
    want = Similarity(quat=tuple(quat / np.linalg.norm(quat))).rotation_matrix()
    assert_near(quat_to_rotmat(torch.tensor(3 * quat)[None])[0], want, 1e-12)


def test_a_file_of_boxes_matches_the_reference(load_3d, cwd):
    rng = np.random.default_rng(0)
    arrays = {
        "positions": rng.uniform(-0.7, 0.7, (6, 3)) + np.array([0, 0, 0.6]),  # some lie outside the unit cube
        "quats": rng.normal(size=(6, 4)),
        "scales": rng.uniform(0.3, 0.7, (6, 3)),
        "template": rng.random((6, 3, 4, 2, 4)) * [1, 1, 1, 3],
        "warp": rng.uniform(-1, 1, (6, 2, 2, 2, 3)),
    }
    safetensors.numpy.save_file(
        {key: np.float32(array) for key, array in arrays.items()}, cwd / "a.safetensors"
    )
    viewmat = np.diag([1.0, -1, -1, 1])
    viewmat[2, 3] = 4
    camera = {"viewmat": viewmat, "K": [[40, 0, 22], [0, 44, 17], [0, 0, 1]]}
    frame = load_3d({"type": "mvp", "file": "a.safetensors", "step": 0.05}, camera=camera).render()
    tensors = {key: torch.tensor(np.float64(value)) for key, value in (arrays | camera).items()}
    tensors |= {"rotations": quat_to_rotmat(tensors["quats"]), "inverse_scales": 1 / tensors["scales"]}
    *want, stable = reference.render(tensors, 48, 32, 0.05, volume_radius=np.inf)
    for output, expected in zip(frame, want, strict=True):
        assert_near(output.cpu()[stable], expected[stable], 1e-4)
    assert stable.float().mean() > 0.9 and frame.alpha.max() > 0.5


@pytest.mark.parametrize("size", [1e-3, 1, 500])
def test_the_named_templates_look_the_same_at_any_size(load_3d, size):
    def render(name):
        block = {"type": "mvp", "template": name, "positions": [0, 0, 0], "scales": size, "colors": "red"}
        camera = {"model": "ortho", "position": [0, 0, 4 * size], "look_at": [0, 0, 0], "height": 3.2 * size}
        return load_3d(block, camera=camera, size=(33, 33)).render()

    ball, box, noise = map(render, ("ball", "Box", "noise"))
    assert ball.color[16, 16].tolist() == pytest.approx([1, 0, 0])
    assert 0.05 < ball.alpha[16, 23] < 0.5 and ball.alpha[8, 8] == 0
    assert (box.alpha[7:26, 7:26] == 1).all() and box.alpha.sum() <= 21 * 21
    assert box.depth[16, 16].item() == pytest.approx(3 * size, rel=0.02)
    assert noise.alpha[16, 16] > 0.9 and not torch.allclose(noise.alpha, noise.alpha.flip(0), atol=0.1)


def test_noise_follows_its_seed_and_differs_from_box_to_box(load_3d):
    def templates(count, **keys):
        block = {
            "type": "mvp",
            "template": "noise",
            "positions": [[0, 0, 0]] * count,
            "resolution": 12,
            **keys,
        }
        return load_3d(block).objects["a"].template

    three = templates(3)
    assert torch.allclose(three[:2], templates(2), atol=1e-5) and not torch.allclose(three[0], three[1])
    assert not torch.allclose(three, templates(3, seed=1))
    assert three[..., 0].min() < 0.9 and (templates(1, shadow=0)[..., 0] == 1).all()


def test_colors_and_densities_are_factors_and_gray_stays_gray(load_3d):
    gray, tinted = (
        load_3d(FOG | keys, camera=FRONT).render() for keys in ({}, {"colors": [1, 0.5, 0], "densities": 0.5})
    )
    assert center_pixel(gray.color) == pytest.approx([0.5], abs=1e-5) and center_pixel(
        gray.depth
    ) == pytest.approx(4.005, abs=1e-4)
    assert center_pixel(tinted.color) == pytest.approx([0.25, 0.125, 0], abs=1e-5)


def test_transforming_object_and_camera_together_keeps_the_image(load_3d):
    block = {"type": "mvp", "random": {"count": 12}, "resolution": 8}
    transformed = block | {"transform": {"scale": 10, "rotate": [0, 90, 0], "translate": [5, 0, 0]}}
    camera = {"position": [35, 10, -15], "look_at": [5, 0, 0], "near": 1}
    want = load_3d(block, camera=OBLIQUE).render()
    assert_near(load_3d(transformed, camera=camera).render().color, want.color.cpu(), 1e-3)
    assert want.alpha.max() > 0.9


def test_objects_with_the_same_grids_interleave_exactly(load_3d):
    positions = [[0, 0, 0], [0.2, 0.1, 0.3]]
    one = FOG | {"positions": positions, "colors": ["red", "blue"], "densities": 4}
    halves = [
        one | {"positions": position, "colors": color}
        for position, color in zip(positions, one["colors"], strict=True)
    ]
    halves[1] |= {"step": 0.02, "positions": [0, 0, 0], "transform": {"translate": positions[1]}}
    assert_near(
        load_3d(*halves, camera=OBLIQUE).render().color,
        load_3d(one, camera=OBLIQUE).render().color.cpu(),
        1e-5,
    )


@pytest.mark.parametrize(
    "keys",
    [{"resolution": 47}, {"fade_scale": 1e-6}, {"warp": IDENTITY_WARP}],
    ids=lambda keys: next(iter(keys)),
)
def test_objects_with_other_grids_and_fades_leave_no_seam(load_3d, keys):
    fog = {"type": "mvp", "scales": 0.9, "densities": 2}
    red, blue = (fog | {"positions": [x, 0, 0], "colors": c} for x, c in [(-0.2, "red"), (0.2, "blue")])
    got, want = (load_3d(red, blue | changes, camera=FRONT).render() for changes in (keys, {}))
    assert (got.color - want.color).abs().max() < 1.5 / 255
    assert want.color[16, 24].tolist() == pytest.approx([0.5, 0, 0.5], abs=0.01)


@pytest.mark.parametrize("size", [0.02, 1e-3, 1e-4])
def test_a_tiny_box_beside_a_large_one_is_sampled_as_finely_as_alone(load_3d, size):
    tiny = {"type": "mvp", "positions": [0, 0, 0], "scales": size, "colors": "red", "densities": 0.5}
    fog = FOG | {"positions": [0, 0, -1.5], "colors": "blue", "densities": 0.2, "step": 0.02}
    camera = {"position": [0, 0, 4 * size], "look_at": [0, 0, 0], "near": size}
    both, alone = (load_3d(*blocks, camera=camera).render().color for blocks in ([tiny, fog], [tiny]))
    assert (both[..., 0] - alone[..., 0]).abs().max() < 1 / 255 and alone.max() > 0.5
    assert center_pixel(both)[2] == pytest.approx(0.1, abs=1e-3)


def test_a_scenes_named_templates_share_one_voxel_budget(scene_file, monkeypatch):
    monkeypatch.setattr("renderkit.primitives.mvp.model._VOXEL_BUDGET", 60 * 10**3 + 100)

    def resolutions(*counts):
        objects = {f"o{k}": {"type": "mvp", "random": {"count": count}} for k, count in enumerate(counts)}
        scene = renderkit.load(scene_file(json.dumps({"objects": objects})), device="cpu")
        return [model.template.shape[1] for _, model in scene.objects.items()]

    assert resolutions(60) == [10] and resolutions(*[1] * 60) == [10] * 60
    assert resolutions(1, 59) == [31, 8]


def test_a_sphere_inside_a_box_is_composited_by_depth(load_3d):
    """It is half a unit behind the fog's front, which attenuates it by an eighth. The rest is hidden."""
    ball = {"type": "spheres", "positions": [0, 0, 0], "radius": 0.5, "colors": "blue", "shading": "flat"}
    scene = load_3d(FOG | {"colors": "red"}, ball, camera=FRONT)
    frame = scene.render()
    assert center_pixel(frame.color) == pytest.approx([0.125, 0, 0.875], abs=1e-3)
    assert frame.color[16, 32].tolist() == pytest.approx([0.5, 0, 0], abs=1e-3)
    frame.color[16, 24, 0].backward()
    assert scene.objects["a"].template.grad.flatten().tolist() == pytest.approx([0.125, 0.5], abs=1e-3)
    assert scene.objects["b"].colors.grad[0, 0].item() == pytest.approx(0.875, abs=1e-3)


def test_near_and_far_clip_a_box(load_3d):
    frame = load_3d(FOG, camera=FRONT | {"near": 3.505, "far": 4.305}).render()
    assert center_pixel(frame.alpha) == pytest.approx(0.2, abs=1e-4)


def test_framing_shows_every_box_and_fills_the_image(load_3d):
    cluster = np.random.default_rng(0).normal(0, 0.1, (150, 3))
    block = {
        "type": "mvp",
        "template": "box",
        "resolution": 6,
        "positions": [*cluster, [3, 0, 0]],
        "scales": 0.2,
    }
    columns = (load_3d(block, size=(96, 48)).render().alpha.amax(0) > 0).nonzero()
    assert 0 < columns.min() < 16 and 80 < columns.max() < 95


def test_a_box_without_density_is_the_background(load_3d):
    frame = load_3d({"type": "mvp", "positions": [0, 0, 0], "densities": 0}, background=0.25).render()
    assert (frame.color == 0.25).all() and not frame.alpha.any()


def test_a_box_with_a_nan_is_skipped_and_counted(load_3d, cwd):
    template = np.ones((2, 2, 2, 2, 4), np.float32)
    template[0, 1, 1, 1, 2] = np.nan
    safetensors.numpy.save_file(
        {"positions": np.zeros((2, 3), np.float32), "template": template}, cwd / "a.safetensors"
    )
    with pytest.warns(UserWarning, match="skipped 1 primitive"):
        assert load_3d({"type": "mvp", "file": "a.safetensors"}).objects["a"].count == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"template": "nois"}, "objects.a.template: unknown template 'nois'; did you mean 'noise'"),
        ({"template": "ct.npy"}, "a volume goes in `file`"),
        ({"template": ["ball", "box"]}, "expected 1 row to match positions, but template has 2"),
        ({"template": [[1, 2]]}, "expected a grid as lists"),
        ({"template": [[[[1, 1], [1]]]]}, "expected lists of one length, got 1 and 2"),
        ({"template": [[[[1, None]]]]}, "objects.a.template.*expected a number"),
        ({"template": [[[[1, 1, 1]]]]}, r"template: expected shape \(N, Z, Y, X, 4\) or \(N, Z, Y, X, 2\)"),
        ({"warp": [[[[1, 1]]]]}, r"warp: expected shape \(N, Z, Y, X, 3\)"),
        ({"scales": 0}, "must be greater than 0"),
        ({"densities": -1}, "must be greater than or equal to 0"),
        ({"step": 1e-9}, "`step` is 1e-09, and a box 1 long may take"),
        ({"window": [0, 1]}, "`window` is for a volume"),
        ({"file": "a.npy"}, "a volume has its own `positions`"),
        ({"positions": [[0, 0, 0]] * 9, "resolution": 512}, "template: comes to 1,207,959,552 voxels"),
        ({"random": {"count": "5M"}}, "`random.count` is at most 4,000,000"),
    ],
)
def test_an_invalid_block_gives_a_precise_error(load_3d, keys, message):
    with pytest.raises(ValueError, match=message):
        load_3d({"type": "mvp", "positions": [0, 0, 0], **keys})


def test_a_fit_recovers_positions_and_colors_and_its_run_is_self_contained(load_3d, cwd, device):
    positions = np.array([[-1, 0.3, 0], [0.1, -0.4, 0.2], [1.1, 0.5, -0.3]])
    block = {"type": "mvp", "template": ["ball", "box", "noise"], "resolution": 10, "positions": positions}
    block["densities"] = [1, 0.03, 1]  # a solid box's silhouette is far sharper than a pixel
    write_image(
        cwd / "target.png",
        render_image(load_3d(block | {"colors": ["tomato", "gold", "teal"]}, camera=FRONT)),
    )
    load_3d(block | {"positions": positions + np.array([0.1, -0.1, 0]), "colors": "grey"}, camera=FRONT)
    overrides = {"fit.target": "target.png", "fit.optimize": ["objects.a.positions", "*.colors"]}
    result = renderkit.fit("scene.yaml", "run", device=device, steps=200, overrides=overrides)
    assert result.summary["psnr"] > 40
    assert_near(result.scene.objects["a"].positions[:, :2], positions[:, :2], 0.01)
    for source in ("run", "run/model.safetensors"):
        assert torch.equal(renderkit.load(source, device=device).render().color, result.scene.render().color)
    load_3d(block | {"colors": ["tomato", "gold", "teal"], "seed": 1}, camera=FRONT)
    overrides["fit.optimize"] = "*.template"
    early, late = (renderkit.fit("scene.yaml", device=device, steps=n, overrides=overrides) for n in (1, 200))
    assert early.summary["psnr"] < 35 and late.summary["psnr"] > 45


@pytest.mark.parametrize("half_sizes", [[[5, 0.01, 5]], [[50, 0.02, 50]], [[5, 0.005, 5], [1, 1, 1]]])
def test_a_thin_floor_renders_uniformly(load_3d, half_sizes):
    positions = [[0, 0, 0], [0, -9, 0]][: len(half_sizes)]
    floor = {"type": "mvp", "template": "box", "positions": positions, "scales": half_sizes}
    frame = load_3d(floor, camera={"position": [0, 2, 1], "look_at": [0, 0, 0], "fov": 30}).render()
    assert frame.alpha.min() == 1 and frame.color.min() > 0.97


def test_framing_leaves_out_a_box_without_density(load_3d):
    pair = {"type": "mvp", "positions": [[0, 0, 0], [50, 0, 0]], "densities": [1, 0]}
    assert (load_3d(pair, camera=None).render().alpha > 0.1).float().mean() > 0.1


@pytest.mark.slow
def test_a_fitted_photo_is_opaque_between_its_pixels_and_can_be_refined(target, device):
    first = renderkit.fit(target, "run", type="mvp", count=60, steps=150, device=device)
    large = first.scene.render(scale=4)
    assert large.alpha.min() > 0.9999 and large.color.max() < 1.15 * photo().max()
    more = renderkit.fit("run", steps=150, overrides={"fit.target": str(target)}, device=device)
    assert more.summary["psnr"] > first.summary["psnr"]
