"""Boxes with grids of any sizes marched together, and 3D Gaussians interleaved with them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from renderkit.ops.gaussians3d import Gaussians, ProjectedGaussians
from renderkit.ops.medium import BoxLayout, Medium
from tests import frames
from tests.agreement import assert_thread_count_invariant
from tests.boxes import POSES, random_boxes, to_device
from tests.frames import CAMERA_MODELS, assert_all_near, gradients, make_leaves
from tests.reference import gaussians3d as reference_gaussians
from tests.reference import medium as reference

STEP = 0.05
# The boxes, the shapes of the template and the warp, the fade's scale and exponent, and the stride.
OBJECTS = [
    (3, (3, 4, 5), None, 8.0, 8.0, 1),
    (4, (2, 1, 3), (2, 2, 3), 2.0, 2.5, 2),
    (2, (6, 2, 2), (3, 2, 2), 0.0, 8.0, 4),
]
SPLAT_NAMES = ("means", "quats", "scales", "opacities", "colors")


def random_scene(count, width=12, height=9, *, seed=0, density=1.0, model="pinhole", sigma=0.12):
    """The camera's tensors, those of each object with its number after the name, and `count` Gaussians."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for index, (size, grid, warp, *_) in enumerate(OBJECTS):
        own = random_boxes(
            size,
            width,
            height,
            seed=seed + index,
            size=0.4,
            spread=0.45,
            density=density,
            grid=grid,
            warp=warp,
            model=model,
        )
        tensors |= {name if name in ("viewmat", "K") else f"{name}{index}": own[name] for name in own}
    shapes = (3,), (4,), (3,), (), (3,)
    means, quats, scales, opacities, colors = (torch.rand(count, *row, generator=generator) for row in shapes)
    splats = 2 * means - 1, quats - 0.5, sigma * (0.3 + 2 * scales), (1.1 * opacities).clamp(max=1), colors
    return tensors | (dict(zip(SPLAT_NAMES, splats, strict=True)) if count else {})


def split_objects(tensors):
    for index, (*_, fade_scale, fade_exponent, stride) in enumerate(OBJECTS):
        own = {name[:-1]: value for name, value in tensors.items() if name.endswith(str(index))}
        yield own, fade_scale, fade_exponent, stride


def make_medium(tensors, width, height, model="pinhole"):
    camera, objects = (
        ops.Camera(tensors["viewmat"], tensors["K"], width, height, model),
        [*split_objects(tensors)],
    )

    def joined(name, last_axis=0):
        return torch.cat([own[name].flatten(0, last_axis).float() for own, *_ in objects if name in own])

    layouts = [BoxLayout(grid, warp or (0, 0, 0), *rest) for _, grid, warp, *rest in OBJECTS]
    counts = [len(own["positions"]) for own, *_ in objects]
    arrays = *map(joined, POSES), joined("template", 3), joined("warp", 3)
    medium = Medium(*arrays, layouts, counts, STEP, camera, 0.0, math.inf, grayscale=False)
    if "means" not in tensors:
        return medium, None
    sh_rest = tensors["means"].new_empty(len(tensors["means"]), 0, 3)
    return medium, ProjectedGaussians(
        [Gaussians(*(tensors[name] for name in SPLAT_NAMES), sh_rest)], camera, 0.01, 1e10
    )


def render(tensors, width, height, model="pinhole", depth_limit=None):
    medium, splats = make_medium(tensors, width, height, model)
    depth_limit = None if depth_limit is None else depth_limit.to(medium.positions.device)
    front = medium.march(depth_limit, splats)
    if splats is None:
        return front
    back, transmittance = splats.rasterize(depth_limit), 1 - front.alpha
    alpha = front.alpha + transmittance * back.alpha
    depth = (front.alpha * front.depth + transmittance * back.alpha * back.depth) / alpha.clamp(min=1e-10)
    return ops.Frame(front.color + transmittance[..., None] * back.color, alpha, depth)


def render_reference(tensors, width, height, **options):
    gaussians = None
    if "means" in tensors:
        means, quats, scales, opacities, colors = (tensors[name] for name in SPLAT_NAMES)
        gaussians = means, reference_gaussians.covariances(quats, scales), opacities, colors
    camera = tensors["viewmat"], tensors["K"], width, height
    return reference.render([*split_objects(tensors)], gaussians, *camera, STEP, round(5 / STEP), **options)


def agrees(tensors, device, width=12, height=9, **options):
    return frames.assert_agrees(render, render_reference, tensors, width, height, device, **options)


def outputs_and_grads(tensors, width, height):
    return frames.outputs_and_grads(render, tensors, width, height)


def assert_devices_agree(tensors, width, height):
    """A few pixels may fall on the other side of a threshold, so errors are measured in the mean."""
    got, want = (outputs_and_grads(to_device(tensors, device), width, height) for device in ("cuda", "cpu"))
    for name in want:
        assert (got[name].cpu() - want[name]).abs().mean() <= 3e-3 * want[name].abs().mean(), name


@pytest.mark.slow
@pytest.mark.parametrize("model", CAMERA_MODELS)
@pytest.mark.parametrize("density", [0.3, 5])
@pytest.mark.parametrize("count", [0, 25])
def test_cameras(device, model, density, count):
    frame = agrees(random_scene(count, density=density, model=model), device, model=model)
    assert frame.alpha.mean() > 0.1 and (frame.alpha == 1).any() == (density > 1)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height"), [(1, 1), (5, 19), (35, 3), (34, 17)])
def test_images_around_a_tile(device, width, height):
    agrees(random_scene(12, width, height, sigma=0.2), device, width, height)


def test_early_termination_by_the_gaussians(device):
    tensors = random_scene(40, sigma=0.2, density=0.3)
    tensors["means"] *= 0.3
    tensors["opacities"] = tensors["opacities"].clamp(min=0.8)
    assert (agrees(tensors, device).alpha > 0.999).sum() > 10


def test_a_depth_limit_clips_boxes_and_gaussians(device):
    agrees(
        random_scene(25),
        device,
        depth_limit=2.5 + torch.rand(9, 12, generator=torch.Generator().manual_seed(0)),
    )


def test_a_scaled_view_matrix(device):
    tensors = random_scene(25)
    tensors["viewmat"][:3] *= 2.5
    agrees(tensors, device)


@pytest.mark.slow
@given(
    seed=st.integers(0, 2**16),
    count=st.integers(0, 20),
    density=st.sampled_from([0.2, 2, 30]),
    model=st.sampled_from(CAMERA_MODELS),
)
def test_random_scenes(device, seed, count, density, model):
    agrees(random_scene(count, 7, 5, seed=seed, density=density, model=model), device, 7, 5, model=model)


def test_a_batch_matches_its_cameras_one_by_one(device):
    tensors = to_device(random_scene(25, 35, 18), device)
    tensors["viewmat"] = torch.stack([tensors["viewmat"], tensors["viewmat"][:, [1, 2, 0, 3]]])
    leaves = make_leaves(tensors)
    whole = render(leaves, 35, 18)
    parts = [render(leaves | {"viewmat": viewmat}, 35, 18) for viewmat in leaves["viewmat"]]
    stacked = ops.Frame(*map(torch.stack, zip(*parts, strict=True)))
    assert all(map(torch.equal, whole, stacked))
    assert_all_near(gradients(whole, leaves), gradients(stacked, leaves))


def test_deterministic_on_any_thread_count(device, deterministic_mode):
    tensors = to_device(random_scene(500, 100, 50, sigma=0.03), device)
    assert_thread_count_invariant(lambda: outputs_and_grads(tensors, 100, 50).values())


def test_long_lists_add_up_like_their_parts(device):
    """The CPU takes them in several bands, and the GPU culls their saturated entries."""
    leaves = make_leaves(to_device(random_scene(200_000, 64, 32, sigma=0.004), device))
    whole = render(leaves, 64, 32)
    shift = torch.tensor([[0, 0, 0], [0, 0, 16], [0, 0, 0]], device=device)
    halves = [render(leaves | {"K": leaves["K"] - half * shift}, 64, 16) for half in (0, 1)]
    joined = ops.Frame(*map(torch.cat, zip(*halves, strict=True)))
    got, want = (frame._asdict() | gradients(frame, leaves) for frame in (whole, joined))
    for name in (*ops.Frame._fields, *SPLAT_NAMES):
        assert (got[name] - want[name]).abs().mean() <= 1e-3 * want[name].abs().mean(), name


@pytest.mark.cuda
@pytest.mark.parametrize(("width", "height"), [(12, 9), (1024, 528)])
def test_the_devices_agree_on_a_crowd(width, height):
    """The GPU shares out the rays that meet thousands of boxes among many warps. They lie in one corner."""
    tensors, copies = random_scene(25), 1024
    tensors |= {
        name: value.repeat_interleave(copies, 0) for name, value in tensors.items() if name[-1].isdigit()
    }
    for index in range(len(OBJECTS)):
        tensors[f"template{index}"][..., 3] /= copies
    assert_devices_agree(tensors, width, height)


@pytest.mark.cuda
def test_the_devices_agree_on_a_large_image():
    assert_devices_agree(random_scene(3000, 1024, 528, sigma=0.01), 1024, 528)
