import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from renderkit import ops
from renderkit.ops.mvp import render_boxes
from tests import frames
from tests.agreement import assert_near, assert_thread_count_invariant
from tests.boxes import POSES, STEP, random_boxes, render, to_device, with_rays
from tests.frames import CAMERA_MODELS, RAYS, assert_all_near, gradients, make_leaves
from tests.reference import mvp as reference

PER_BOX = (*POSES, "template", "warp")


def agrees(tensors, device, width=16, height=12, step=STEP, **options):
    return frames.assert_agrees(
        render, reference.render, tensors, width, height, device, step=step, **options
    )


def outputs_and_grads(tensors, width=16, height=12, **options):
    return frames.outputs_and_grads(render, tensors, width, height, **options)


def select_boxes(tensors, index):
    return {name: value[index] if name in PER_BOX else value for name, value in tensors.items()}


def cube(density=0.25, rays=((0.0, 0.0, -3.0), (0.0, 0.0, 1.0), (0.05, 6.0))):
    """One even box from -1 to 1, and one ray."""
    return {
        "positions": torch.zeros(1, 3),
        "rotations": torch.eye(3)[None],
        "inverse_scales": torch.ones(1, 3),
        "template": torch.tensor([0.2, 0.4, 0.8, density]).view(1, 1, 1, 1, 4),
        **{name: torch.tensor([values]) for name, values in zip(RAYS, rays, strict=True)},
    }


@pytest.mark.parametrize(("density", "alpha", "depth"), [(0.25, 0.5, 3.0), (4.0, 1.0, 2.13)])
def test_a_homogeneous_cube_by_hand(device, density, alpha, depth):
    """Twenty samples lie inside, from t = 2.05. The denser cube ends the ray with 0.4 + 0.4 + 0.2."""
    frame = render(to_device(cube(density), device), 0, 0, step=0.1, fade_scale=0)
    assert frame.alpha.tolist() == pytest.approx([alpha]) and frame.depth.tolist() == pytest.approx([depth])
    assert frame.color[0].tolist() == pytest.approx([0.2 * alpha, 0.4 * alpha, 0.8 * alpha])


@pytest.mark.parametrize("model", CAMERA_MODELS)
@pytest.mark.parametrize("warp", [None, (2, 3, 4)])
def test_cameras(device, model, warp):
    frame = agrees(random_boxes(20, model=model, warp=warp), device, model=model)
    assert (frame.alpha == 1).any() and ((frame.alpha > 0.1) & (frame.alpha < 1)).any()


@pytest.mark.parametrize(
    "options",
    [
        {"volume_radius": 0.55},
        {"volume_radius": 5.0},
        {"volume_radius": math.inf},
        {"near": 2.8, "far": 3.3},
        {"fade_scale": 0.0},
        {"fade_scale": 2.0, "fade_exponent": 2.5},
        {"fade_scale": 1.0, "fade_exponent": 1.0},
    ],
    ids=str,
)
def test_options(device, options):
    agrees(random_boxes(12, seed=1), device, **options)


@pytest.mark.parametrize("warp", [None, (3, 3, 3)])
def test_rays_from_anywhere_and_of_any_length(device, warp):
    generator = torch.Generator().manual_seed(2)
    origins, targets = (torch.randn(150, 3, generator=generator) for _ in range(2))
    spans = torch.rand(150, 2, generator=generator) * torch.tensor([-0.5, 3])
    spans[::7, 1], spans[3] = math.inf, torch.tensor([1.0, 0.5])
    rays = {"origins": origins, "directions": 0.3 * targets - origins, "spans": spans}
    frame = agrees(with_rays(random_boxes(30, warp=warp)) | rays, device)
    assert frame.alpha.shape == (150,) and frame.alpha[3] == 0 and frame.alpha.mean() > 0.3


@pytest.mark.slow
@pytest.mark.parametrize(("count", "step"), [(1500, STEP), (60, 0.003)])
@pytest.mark.parametrize("density", [0.5, 8])
def test_incoherent_rays_among_small_boxes(device, density, count, step):
    generator = torch.Generator().manual_seed(4)
    origins = torch.nn.functional.normalize(torch.randn(70, 3, generator=generator), dim=1)
    directions = 0.3 * torch.randn(70, 3, generator=generator) - origins
    rays = dict(zip(RAYS, (origins, directions, torch.tensor([[0, 2.0]] * 70)), strict=True))
    scene = random_boxes(count, size=0.04, spread=0.05 * count ** (1 / 3), density=density, grid=(2, 2, 2))
    assert agrees(with_rays(scene) | rays, device, step=step).alpha.mean() > 0.005


def test_directions_with_zeros(device):
    tensors = with_rays(random_boxes(12))
    tensors["rotations"][::2] = torch.eye(3)
    tensors["origins"] = torch.rand(12, 16, 3, generator=torch.Generator().manual_seed(0)) - 0.5
    tensors["directions"] = torch.cat([torch.eye(3), -torch.eye(3)]).repeat(32, 1).view(12, 16, 3)
    tensors["spans"] = torch.tensor([-1.0, 1.01]).repeat(12, 16, 1)
    agrees(tensors, device)


@pytest.mark.parametrize(("x", "alpha"), [(-1, 0), (1, 0), (0.999, 0.5), (-0.999, 0.5)])
def test_a_ray_along_a_face_is_outside(device, x, alpha):
    tensors = cube(rays=((float(x), 0.0, -3.0), (0.0, 0.0, 1.0), (0.05, 6.0)))
    assert render(to_device(tensors, device), 0, 0, step=0.1, fade_scale=0).alpha.item() == pytest.approx(
        alpha
    )


def test_axes_need_not_be_orthogonal_or_right_handed(device):
    tensors = random_boxes(12, seed=3)
    tensors["rotations"] += 0.3 * torch.randn(12, 3, 3, generator=torch.Generator().manual_seed(0))
    tensors["inverse_scales"][::2, 0] *= -1
    tensors["inverse_scales"][1, 1] = 1e-6
    agrees(tensors, device)


def test_negative_values_pass_through(device):
    tensors = random_boxes(20, density=12)
    tensors["template"][..., :3] -= 2
    tensors["template"][::4, ..., 3] *= -0.3
    agrees(tensors, device)


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 3, 2), (4, 1, 2), (2, 3, 1), (9, 8, 7)], ids=str)
def test_any_shape_of_grid(device, grid):
    agrees(random_boxes(8, grid=grid), device)
    agrees(random_boxes(8, grid=grid, warp=grid[::-1] if max(grid) < 5 else (2, 2, 2)), device)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 8, 9, 64, 65, 255, 256, 257, 512, 513])
def test_counts_around_block_sizes(device, count):
    agrees(random_boxes(count, 9, 5, size=0.6 / count ** (1 / 3)), device, 9, 5, step=0.06)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (7, 9), (33, 3), (8, 4), (17, 5)])
def test_images_around_a_patch(device, width, height):
    agrees(random_boxes(10, width, height, size=0.5), device, width, height)


@pytest.mark.parametrize(
    ("count", "density"), [(127, 0.2), (130, 0.2), (700, 0.001), (700, 0.05), (20_000, 0.0001)]
)
def test_many_overlapping_boxes_match_brute_force(device, count, density):
    tensors = random_boxes(count, 3, 2, size=0.8, spread=0.1, density=density, grid=(1, 2, 2))
    tensors["K"][:2, :2] *= 3
    tensors["template"][::5, ..., 3] *= -1
    options = {"step": 0.23, "fade_scale": 0.0, "volume_radius": 0.3 if count > 1000 else 1.0}
    if count > 1000:  # so that no face or wall is near a sample
        tensors["inverse_scales"] *= 0.3
    frame = agrees(tensors, device, 3, 2, **options)
    assert frame.alpha.max() > 0.1


def test_a_long_row_of_boxes_matches_brute_force(device):
    tensors = with_rays(random_boxes(300, size=0.02, density=0.25, grid=(1, 2, 1)))
    tensors["positions"] *= torch.tensor([0.01, 0.01, 1.5])
    tensors["rotations"][:], tensors["inverse_scales"][:, :2] = torch.eye(3), 25
    offsets = torch.linspace(-0.043, 0.043, 12)[:, None] * torch.tensor([1, 0.3, 0])
    rays = offsets + torch.tensor([0, 0, -1.0]), torch.eye(3)[2].repeat(12, 1), torch.tensor([[0, 2.0]] * 12)
    frame = agrees(tensors | dict(zip(RAYS, rays, strict=True)), device, step=0.0313, fade_scale=1.0)
    assert (frame.alpha == 1).any() and (frame.alpha < 1).any()


def crowd(spacing):
    """Thousands of boxes along a row of 8 rays, on a lattice that keeps every sample off their faces.

    Rays that are far apart beside the boxes' size, which is 0.1, are traversed one at a time.
    """
    count, generator = 4000, torch.Generator().manual_seed(0)
    ray, x, z = (torch.randint(high, (count,), generator=generator) for high in (8, 4, 12))
    positions = torch.stack([spacing * ray + 0.02 * x - 0.035, torch.full((count,), 0.01), 0.2 + 0.05 * z], 1)
    template = torch.rand(count, 2, 2, 2, 4, generator=generator)
    template[..., 3] *= 0.02 * (ray % 3 + 0.1)[:, None, None, None] * (6 if spacing > 0.1 else 0.5)
    rays = (
        spacing * torch.arange(8.0)[:, None] * torch.eye(3)[0],
        torch.eye(3)[[2] * 8],
        torch.eye(2)[[1] * 8],
    )
    return {
        "positions": positions,
        "rotations": torch.eye(3).repeat(count, 1, 1),
        "inverse_scales": 1 / torch.tensor([0.05, 0.05, 0.07]).repeat(count, 1),
        "template": template,
        **dict(zip(RAYS, rays, strict=True)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("spacing", [0.02, 3.0])
def test_a_crowd_matches_brute_force(device, spacing):
    """The GPU pauses these rays, and shares them out among many warps."""
    frame = agrees(crowd(spacing), device, step=0.05, fade_scale=1.0)
    assert (frame.alpha == 1).any() and (frame.alpha < 1).any()


@pytest.mark.cuda
@pytest.mark.parametrize("spacing", [0.02, 3.0])
@pytest.mark.parametrize(
    ("copies", "rays"), [(1500, 12_000), (5000, 40_000), (7, 2**19 + 1), (20_000, 2**19 + 1)]
)
def test_many_crowded_rays_match_a_few(spacing, copies, rays, deterministic_mode):
    """The more rays are crowded, the fewer warps each gets. The others here are empty.

    Deterministic mode sums the copies' equal terms exactly, where float atomics would round them all one way.
    """
    leaves = make_leaves(to_device(crowd(spacing), "cuda"))
    few = render(leaves, 0, 0, step=0.05, fade_scale=1.0)
    padded = {name: pad(leaves[name].repeat(copies, 1), (0, 0, 0, rays - 8 * copies)) for name in RAYS}
    many = render(leaves | padded, 0, 0, step=0.05, fade_scale=1.0)
    many = [output[: 8 * copies].unflatten(0, (copies, 8)) for output in many]
    assert all(torch.equal(got, want.expand_as(got)) for got, want in zip(many, few, strict=True))
    assert_all_near(gradients([output.mean(0) for output in many], leaves), gradients(few, leaves))


@pytest.mark.cuda
def test_a_crowd_is_deterministic(deterministic_mode):
    tensors = to_device(
        random_boxes(6000, 24, 12, size=0.1, spread=0.1, density=0.01, grid=(2, 2, 2)), "cuda"
    )
    assert_thread_count_invariant(lambda: outputs_and_grads(tensors, 24, 12).values())


def test_within_a_step_the_lower_index_comes_first(device):
    tensors = select_boxes(cube(density=6.0), [0, 0, 0])
    tensors["template"][:, 0, 0, 0, :3] = torch.eye(3)
    frame = render(to_device(tensors, device), 0, 0, step=0.1, fade_scale=0)
    assert frame.color[0].tolist() == pytest.approx([0.6, 0.4, 0])


def test_tiny_steps_do_not_drift(device):
    """The tolerances allow for a float32 sum of 30,000 terms. Stepping by additions would be off by 2e-3."""
    tensors = with_rays(random_boxes(2, 3, 2, size=3, spread=0.1, density=0.1, grid=(2, 2, 2)), 3, 2)
    tensors["spans"][..., 1] = tensors["spans"][..., 0] + 1.50005
    agrees(tensors, device, step=1e-4, tolerances=(1e-4, 2e-4))


@given(
    seed=st.integers(0, 2**16),
    count=st.integers(1, 40),
    density=st.sampled_from([0.5, 5, 50]),
    model=st.sampled_from(CAMERA_MODELS),
    warp=st.sampled_from([None, (2, 2, 3)]),
)
def test_random_scenes(device, seed, count, density, model, warp):
    agrees(
        random_boxes(count, 9, 7, seed=seed, density=density, warp=warp, model=model),
        device,
        9,
        7,
        0.07,
        model=model,
    )


def test_a_depth_limit_is_a_far_plane_for_each_pixel(device):
    def limited(tensors, width, height, far, step):
        camera = ops.Camera(tensors["viewmat"], tensors["K"], width, height)
        arrays = [tensors.get(name) for name in PER_BOX]
        return render_boxes(arrays, camera, step, 8, 8, volume_radius=1, depth_limit=far.to(device))

    far = 2.5 + torch.rand(12, 16, generator=torch.Generator().manual_seed(0))
    frames.assert_agrees(limited, reference.render, random_boxes(20), 16, 12, device, far=far, step=STEP)


@pytest.mark.parametrize("by_rays", [False, True])
@pytest.mark.parametrize("batched", ["all", "ray source", "template"])
def test_a_batch_matches_its_scenes_one_by_one(device, by_rays, batched):
    scenes = [random_boxes(20, 11, 6, seed=seed, warp=(2, 2, 2)) for seed in range(3)]
    scenes = [to_device(with_rays(scene, 11, 6) if by_rays else scene, device) for scene in scenes]
    names = {"all": scenes[0], "ray source": scenes[0].keys() - PER_BOX, "template": ["template"]}[batched]
    leaves = make_leaves(scenes[0] | {name: torch.stack([scene[name] for scene in scenes]) for name in names})
    whole = render(leaves, 11, 6)
    parts = [render(leaves | {name: leaves[name][k] for name in names}, 11, 6) for k in range(3)]
    stacked = ops.Frame(*map(torch.stack, zip(*parts, strict=True)))
    assert all(map(torch.equal, whole, stacked))
    assert_all_near(gradients(whole, leaves), gradients(stacked, leaves))


@pytest.mark.parametrize("scene", ["no boxes", "out of view", "no rays", "no batch"])
def test_nothing_to_render_gives_the_background_and_zero_gradients(device, scene):
    tensors = random_boxes(0 if scene == "no boxes" else 5, warp=(2, 2, 2))
    if scene == "out of view":
        tensors["positions"] += 50
    elif scene == "no rays":
        tensors = with_rays(tensors, 0, 0)
    elif scene == "no batch":
        tensors = {name: value[None][:0] for name, value in tensors.items()}
    leaves = make_leaves(tensors, device)
    frame = render(leaves, 16, 12, background=[0.25, 0.5, 1])
    assert (
        (frame.color.cpu() == torch.tensor([0.25, 0.5, 1])).all()
        and not frame.alpha.any()
        and not frame.depth.any()
    )
    for name, gradient in gradients(frame, leaves).items():
        assert gradient.shape == tensors[name].shape and not gradient.any()


def test_the_background_shows_through_and_has_a_gradient(device):
    tensors, background = (
        to_device(random_boxes(8), device),
        torch.tensor([0.2, 0.5, 0.9], requires_grad=True),
    )
    bare, frame = render(tensors, 16, 12), render(tensors, 16, 12, background=background)
    assert_near(frame.color, (bare.color.cpu() + (1 - bare.alpha.cpu())[..., None] * background), 1e-6)
    assert_near(
        torch.autograd.grad(frame.color.sum(), background)[0], (1 - bare.alpha).sum().cpu().expand(3), 1e-6
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", PER_BOX)
def test_a_box_that_is_not_finite_is_left_out(device, name, value):
    tensors = to_device(random_boxes(10, warp=(2, 2, 2), grid=(2, 2, 2)), device)
    tensors[name][4].view(-1)[1] = value
    others = [k for k in range(10) if k != 4]
    got = outputs_and_grads(tensors)
    assert not any(got[key][4].any() for key in PER_BOX)
    assert_all_near(select_boxes(got, others), outputs_and_grads(select_boxes(tensors, others)))


def test_singular_distant_and_vanishing_boxes_affect_no_other(device):
    tensors = to_device(random_boxes(40), device)
    tensors["rotations"][0], tensors["positions"][1], tensors["positions"][2] = 0, 1e12, 3e38
    tensors["inverse_scales"][3], tensors["inverse_scales"][4], tensors["inverse_scales"][5, 1] = 1e38, 0, 0
    assert_all_near(
        select_boxes(outputs_and_grads(tensors), slice(6, None)),
        outputs_and_grads(select_boxes(tensors, slice(6, None))),
    )


def test_a_ray_with_a_zero_direction_is_empty(device):
    got = outputs_and_grads(to_device(cube(rays=((0.0, 0.0, 0.0), (0.0, 0.0, 0.0), (0.0, math.inf))), device))
    assert not any(value.any() for value in got.values())


def test_by_default_a_camera_sees_past_the_unit_cube(device):
    tensors = to_device(cube(density=9.0), device)
    tensors["positions"][0, 2] = 30
    camera = ops.Camera(torch.eye(4), torch.tensor([[90.0, 0, 1], [0, 90, 1], [0, 0, 1]]), 2, 2)
    assert (ops.mvp(*(tensors[name] for name in (*POSES, "template")), camera).alpha == 1).all()


@pytest.mark.parametrize("name", RAYS)
def test_a_ray_that_is_not_finite_is_empty(device, name):
    tensors = to_device(with_rays(random_boxes(10, size=0.6)), device)
    tensors[name][6, 8, 0], tensors[name][5, 8, 0] = math.nan, math.inf
    got = outputs_and_grads(tensors)
    assert all(value.isfinite().all() for value in got.values())
    assert not got["alpha"][5:7, 8].any() and got["alpha"][5:7, 7].all()


def test_an_infinite_ray_skips_empty_space(device):
    tensors = to_device(
        select_boxes(cube(rays=((0.0, 0.0, -3.0), (0.0, 0.0, 1.0), (0.05, math.inf))), [0, 0]), device
    )
    tensors["positions"][1, 2], tensors["inverse_scales"][1], tensors["template"][1, ..., 3] = 5e7, 0.01, 10
    frame = render(tensors, 0, 0, step=0.1, fade_scale=0)
    assert frame.alpha.item() == 1 and frame.depth.item() == pytest.approx(2.5e7, rel=1e-4)


def test_deterministic_on_any_thread_count(device):
    tensors = to_device(random_boxes(300, 130, 70, density=0.3, warp=(2, 2, 2)), device)
    compared = slice(3 if device == "cuda" else None)
    assert_thread_count_invariant(lambda: [*outputs_and_grads(tensors, 130, 70, step=0.1).values()][compared])


def test_many_rays_with_many_hits_add_up_like_few(device):
    tensors = to_device(with_rays(random_boxes(300, 130, 70, density=0.3), 130, 70), device)
    leaves = make_leaves(tensors)
    whole = render(leaves, 0, 0, step=0.1)
    lines = [
        render(leaves | {name: leaves[name][y, :, None] for name in RAYS}, 0, 0, step=0.1) for y in range(70)
    ]
    joined = ops.Frame(*(torch.stack(planes).squeeze(2) for planes in zip(*lines, strict=True)))
    assert all(map(torch.equal, whole, joined))
    assert_all_near(gradients(whole, leaves), gradients(joined, leaves))


def test_the_step_may_be_a_numpy_scalar(device):
    tensors = to_device(random_boxes(10), device)
    assert_all_near(outputs_and_grads(tensors, step=np.float64(STEP)), outputs_and_grads(tensors))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": torch.ones(4, 2)}, r"positions: expected shape \(N, 3\)"),
        ({"rotations": torch.ones(4, 4)}, r"rotations: expected shape \(N, 3, 3\)"),
        ({"inverse_scales": torch.ones(5, 3)}, "inverse_scales: expected 4 rows to match positions, got 5"),
        ({"template": torch.ones(4, 4, 2, 2, 2)}, r"template: expected shape \(N, Z, Y, X, 4\)"),
        ({"template": torch.ones(4, 2, 0, 2, 4)}, "template: expected 1 to 65,536 voxels"),
        ({"template": np.ones((4, 2, 2, 2, 4))}, "template: expected a torch.Tensor"),
        ({"warp": torch.ones(4, 2, 2, 2, 4)}, "warp: expected shape"),
        ({"warp": torch.ones(4, 2, 2, 2, 3, device="meta")}, "warp: is on meta"),
        ({"background": [1, 1]}, r"background: expected shape \(3,\)"),
        ({"step": 0}, "step: expected a number from"),
        ({"step": 1e-12}, "step: 1e-12 crosses a volume_radius of 1 in over"),
        ({"fade_scale": -1}, "fade_scale: expected"),
        ({"fade_exponent": math.nan}, "fade_exponent: expected"),
        ({"near": 3, "far": 2}, "far: expected"),
        ({"width": 2**20, "height": 2**20}, "at most 2,147,418,112 rays"),
        (
            {"origins": torch.ones(2, 3), "directions": torch.ones(3, 3), "spans": None},
            "rays.directions: expected",
        ),
        ({"origins": None, "directions": None, "spans": None, "near": 1}, "near and far are for a camera"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    given = {**random_boxes(4), "width": 8, "height": 8, **change}
    with pytest.raises((ValueError, TypeError), match=message):
        render(
            {name: given.pop(name) for name in (*PER_BOX, *RAYS, "viewmat", "K") if name in given}, **given
        )


@pytest.mark.cuda
def test_the_devices_agree_on_a_large_scene():
    """A few rays may end in another box, so errors are measured in the mean."""
    tensors = random_boxes(50_000, 640, 360, size=0.02, density=3, warp=(2, 2, 2))
    got, want = (
        outputs_and_grads(to_device(tensors, device), 640, 360, step=0.005) for device in ("cuda", "cpu")
    )
    for name in (*ops.Frame._fields, *PER_BOX):
        assert (got[name].cpu() - want[name]).abs().mean() <= 3e-3 * want[name].abs().mean()


@pytest.mark.cuda
@pytest.mark.parametrize("warp", [None, (2, 2, 2)])
def test_a_large_image_matches_its_halves(warp):
    """The GPU gives a ray one lane in the first, and several in the others."""
    leaves = make_leaves(to_device(with_rays(random_boxes(300, 1024, 528, warp=warp), 1024, 528), "cuda"))
    whole = render(leaves, 0, 0, step=0.02)
    parts = [
        render(leaves | {name: leaves[name][rows] for name in RAYS}, 0, 0, step=0.02)
        for rows in (slice(264), slice(264, None))
    ]
    joined = ops.Frame(*map(torch.cat, zip(*parts, strict=True)))
    assert all(map(torch.equal, whole, joined))
    assert_all_near(gradients(whole, leaves), gradients(joined, leaves))
