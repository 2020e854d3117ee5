"""Boxes with grids of any sizes marched together, and 3D Gaussians interleaved with them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from renderkit.ops.gaussians3d import Gaussians, ProjectedGaussians
from renderkit.ops.medium import Layout, Medium
from tests import frames
from tests.boxes import POSES, boxes, moved
from tests.frames import MODELS, ON_GPU, assert_same, gradients, leaves_of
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


def scene(count, width=12, height=9, *, seed=0, density=1.0, model="pinhole", sigma=0.12):
    """The camera's tensors, those of each object with its number after the name, and `count` Gaussians."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for index, (size, grid, warp, *_) in enumerate(OBJECTS):
        own = boxes(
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


def objects_of(tensors):
    for index, (*_, fade_scale, fade_exponent, stride) in enumerate(OBJECTS):
        own = {name[:-1]: value for name, value in tensors.items() if name.endswith(str(index))}
        yield own, fade_scale, fade_exponent, stride


def volumes_of(tensors, width, height, model="pinhole"):
    camera, objects = (
        ops.Camera(tensors["viewmat"], tensors["K"], width, height, model),
        [*objects_of(tensors)],
    )

    def joined(name, last_axis=0):
        return torch.cat([own[name].flatten(0, last_axis) for own, *_ in objects if name in own])

    layouts = [Layout(grid, warp or (0, 0, 0), *rest) for _, grid, warp, *rest in OBJECTS]
    arrays = *map(joined, POSES), joined("template", 3), joined("warp", 3)
    medium = Medium(*arrays, layouts, [row[0] for row in OBJECTS], STEP, camera, 0.0, math.inf, grey=False)
    if "means" not in tensors:
        return medium, None
    harmonics = tensors["means"].new_empty(len(tensors["means"]), 0, 3)
    return medium, ProjectedGaussians(
        [Gaussians(*(tensors[name] for name in SPLAT_NAMES), harmonics)], camera, 0.01, 1e10
    )


def draw(tensors, width, height, model="pinhole", limit=None):
    medium, splats = volumes_of(tensors, width, height, model)
    limit = None if limit is None else limit.to(medium.positions.device)
    front = medium.march(limit, splats)
    if splats is None:
        return front
    back, through = splats.rasterize(limit), 1 - front.alpha
    alpha = front.alpha + through * back.alpha
    depth = (front.alpha * front.depth + through * back.alpha * back.depth) / alpha.clamp(min=1e-10)
    return ops.Frame(front.color + through[..., None] * back.color, alpha, depth)


def draw_reference(tensors, width, height, **options):
    gaussians = None
    if "means" in tensors:
        means, quats, scales, opacities, colors = (tensors[name] for name in SPLAT_NAMES)
        gaussians = means, reference_gaussians.covariances(quats, scales), opacities, colors
    camera = tensors["viewmat"], tensors["K"], width, height
    return reference.render([*objects_of(tensors)], gaussians, *camera, STEP, round(5 / STEP), **options)


def agrees(tensors, device, width=12, height=9, **options):
    return frames.assert_agrees(draw, draw_reference, tensors, width, height, device, **options)


def results(tensors, width, height):
    return frames.results(draw, tensors, width, height)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("density", [0.3, 5])
@pytest.mark.parametrize("count", [0, 25])
def test_cameras(device, model, density, count):
    frame = agrees(scene(count, density=density, model=model), device, model=model)
    assert frame.alpha.mean() > 0.1 and (frame.alpha == 1).any() == (density > 1)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (5, 19), (35, 3), (34, 17)])
def test_pictures_around_a_tile(device, width, height):
    agrees(scene(12, width, height, sigma=0.2), device, width, height)


def test_pixels_that_the_gaussians_stop(device):
    tensors = scene(40, sigma=0.2, density=0.3)
    tensors["means"] *= 0.3
    tensors["opacities"] = tensors["opacities"].clamp(min=0.8)
    assert (agrees(tensors, device).alpha > 0.999).sum() > 10


def test_a_limit_cuts_both(device):
    agrees(scene(25), device, limit=2.5 + torch.rand(9, 12, generator=torch.Generator().manual_seed(0)))


def test_a_scaled_view_matrix(device):
    tensors = scene(25)
    tensors["viewmat"][:3] *= 2.5
    agrees(tensors, device)


@given(
    seed=st.integers(0, 2**16),
    count=st.integers(0, 20),
    density=st.sampled_from([0.2, 2, 30]),
    model=st.sampled_from(MODELS),
)
def test_random_scenes(device, seed, count, density, model):
    agrees(scene(count, 7, 5, seed=seed, density=density, model=model), device, 7, 5, model=model)


@pytest.mark.parametrize("wanted", ["means", "colors", "template1", "warp2", "positions0", "K"])
def test_one_gradient_alone(device, wanted):
    tensors = moved(scene(25), device)
    leaf = {wanted: tensors[wanted].clone().requires_grad_()}
    assert_same(results(tensors, 12, 9), gradients(draw(tensors | leaf, 12, 9), leaf))


def test_a_batch_of_cameras_is_its_cameras_one_by_one(device):
    tensors = moved(scene(25, 35, 18), device)
    tensors["viewmat"] = torch.stack([tensors["viewmat"], tensors["viewmat"][:, [1, 2, 0, 3]]])
    leaves = leaves_of(tensors)
    whole = draw(leaves, 35, 18)
    parts = [draw(leaves | {"viewmat": viewmat}, 35, 18) for viewmat in leaves["viewmat"]]
    stacked = ops.Frame(*map(torch.stack, zip(*parts, strict=True)))
    assert all(map(torch.equal, whole, stacked))
    assert_same(gradients(whole, leaves), gradients(stacked, leaves))


def test_bits_repeat_on_any_thread_count(device, repeatable):
    tensors, threads, runs = moved(scene(500, 100, 50, sigma=0.03), device), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(results(tensors, 100, 50))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


def test_long_lists_add_up_like_their_parts(device):
    """The CPU takes them in several bands, and the GPU thins some out."""
    leaves = leaves_of(moved(scene(200_000, 64, 32, sigma=0.004), device))
    whole = draw(leaves, 64, 32)
    shift = torch.tensor([[0, 0, 0], [0, 0, 16], [0, 0, 0]], device=device)
    halves = [draw(leaves | {"K": leaves["K"] - half * shift}, 64, 16) for half in (0, 1)]
    joined = ops.Frame(*map(torch.cat, zip(*halves, strict=True)))
    got, want = (frame._asdict() | gradients(frame, leaves) for frame in (whole, joined))
    for name in (*ops.Frame._fields, *SPLAT_NAMES):
        assert (got[name] - want[name]).abs().mean() <= 1e-3 * want[name].abs().mean(), name


def test_compiles(device):
    torch.compiler.reset()
    tensors, compiled = moved(scene(25), device), torch.compile(draw, backend="aot_eager")
    assert_same(frames.results(compiled, tensors, 12, 9), results(tensors, 12, 9))


@ON_GPU
def test_the_devices_agree_on_a_large_picture():
    """A few pixels may fall on the other side of a threshold, so errors are measured in the mean."""
    tensors = scene(3000, 1024, 528, sigma=0.01)
    got, want = (results(moved(tensors, device), 1024, 528) for device in ("cuda", "cpu"))
    for name in want:
        assert (got[name].cpu() - want[name]).abs().mean() <= 3e-3 * want[name].abs().mean(), name
