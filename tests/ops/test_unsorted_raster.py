"""The unsorted rasteriser: what holds for both spheres and points."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from renderkit.ops.spheres import render_spheres
from tests import frames
from tests.agreement import assert_near, assert_thread_count_invariant
from tests.frames import (
    CAMERA_MODELS,
    assert_all_near,
    assert_gradients_agree,
    gradients,
    make_leaves,
)
from tests.random_gaussians import to_device
from tests.unsorted_raster import NAMES, POINTS, PRIMITIVE_NAMES, SPHERES


@pytest.fixture(params=[SPHERES, POINTS], ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_cameras(device, kind, model):
    assert (
        kind.assert_agrees(
            kind.random_scene(120, 45, 37, model=model), 45, 37, device, model=model
        ).alpha.mean()
        > 0.3
    )


@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_a_mirrored_camera(device, kind, model):
    tensors = kind.random_scene(60, 30, 22, model=model)
    tensors["K"][0, 0] *= -1
    assert kind.assert_agrees(tensors, 30, 22, device, model=model).alpha.mean() > 0.2


@pytest.mark.parametrize("channels", [1, 2, 4, 8, 9, 11, 12, 32, 33, 35, 70])
def test_any_channel_count(device, kind, channels):
    kind.assert_agrees(kind.random_scene(40, 27, 18, channels=channels), 27, 18, device)


@pytest.mark.parametrize("pixels", [(0.01, 1), (8, 16), (16, 32), (32, 70)])
def test_from_far_under_a_pixel_to_most_of_the_image(device, kind, pixels):
    assert kind.assert_agrees(kind.random_scene(30, 150, 70, pixels=pixels), 150, 70, device).alpha.any()


@pytest.mark.parametrize("count", [1, 31, 32, 33, 96, 97, 255, 256, 257, 512, 513, 4097])
def test_counts_around_block_sizes(device, kind, count):
    """Most of them lie within one patch."""
    tensors = kind.random_scene(count, 24, 20, spread=0.1, pixels=(1.2, 2), model="ortho")
    tensors["opacities"] = 0.1 + 0.5 * tensors["opacities"]
    kind.assert_agrees(tensors, 24, 20, device, model="ortho")


@given(
    seed=st.integers(0, 2**31),
    count=st.integers(1, 80),
    width=st.integers(1, 70),
    height=st.integers(1, 40),
    model=st.sampled_from(CAMERA_MODELS),
)
def test_random_scenes(device, kind, seed, count, width, height, model):
    tensors = kind.random_scene(count, width, height, channels=2, pixels=(1, 5), model=model, seed=seed)
    kind.assert_agrees(tensors, width, height, device, model=model, tolerances=kind.wide_row_tolerances)


@pytest.mark.slow
def test_a_few_huge_among_many_small_in_a_large_image(device, kind):
    """A crop of the image is what a camera with a shifted principal point sees."""
    size, (left, top) = (2300, 1100), (1501, 703)
    tensors = kind.random_scene(3000, *size, pixels=(10, 40), model="ortho")
    tensors["radii"][:40] *= 25
    leaves, exact = make_leaves(tensors, device), make_leaves(tensors, torch.float64)
    got = [
        output_image[top : top + 20, left : left + 24] for output_image in kind.render(leaves, *size, "ortho")
    ]
    shifted = exact["K"] - torch.tensor([[0, 0, left], [0, 0, top], [0, 0, 0]])
    *want, stable = kind.reference({**exact, "K": shifted}, 24, 20, model="ortho")
    assert want[1].min() > 0 and stable.float().mean() > 0.5
    assert_near(got[0].cpu()[stable], want[0][stable], kind.tolerances[0])
    assert_gradients_agree(gradients(got, leaves, stable), gradients(want, exact, stable), 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 8, 40])
def test_overloaded_patches(device, kind, channels):
    """On the GPU a whole block renders a patch that has over 4,096 candidates."""
    copies = 1 if kind is POINTS else 100  # so many different rims would leave no pixel clear of them all
    tensors = kind.random_scene(
        6000 // copies, 21, 10, channels=channels, spread=0.3, pixels=(1.2, 2), model="ortho"
    )
    tensors |= {name: tensors[name].repeat_interleave(copies, 0) for name in PRIMITIVE_NAMES}
    tensors["opacities"] = 0.1 + 0.5 * tensors["opacities"]
    options = {"points_per_pixel": 20} if kind is POINTS else {}
    kind.assert_agrees(tensors, 21, 10, device, model="ortho", **options)


@pytest.mark.parametrize(("count", "height"), [(5, 170), (300, 12)])
def test_large_primitives(device, kind, count, height):
    """The GPU cuts the first 256 boxes of over 129 pixels into bands."""
    tensors = kind.random_scene(count, 200, height, spread=0.2, pixels=(110, 300), model="ortho")
    kind.assert_agrees(tensors, 200, height, device, model="ortho")


def saved_bytes(kind, device, count, side, **options):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
        kind.render(make_leaves(kind.random_scene(count, side, side, **options), device), side, side)
    return sum(sizes)


def test_saved_memory_is_linear_in_primitives_and_pixels(device, kind):
    ratio = saved_bytes(kind, device, 20_000, 512) / saved_bytes(kind, device, 5000, 256)
    assert ratio == pytest.approx(4, rel=0.05)


def test_saved_memory_does_not_depend_on_primitive_size(device, kind):
    assert saved_bytes(kind, device, 300, 256, pixels=(100, 200)) == saved_bytes(kind, device, 300, 256)


@pytest.mark.parametrize("batched", [("viewmat",), ("K", "background"), ("features",), ("radii",), NAMES])
def test_a_batch_matches_its_images_one_by_one(device, kind, batched):
    base = to_device(kind.random_scene(75, 40, 21, channels=5), device)
    tensors = base | {name: torch.stack([base[name] * (1 - 0.04 * k) for k in range(3)]) for name in batched}

    def one_by_one(leaves, *size):
        singles = [leaves | {name: leaves[name][k] for name in batched} for k in range(3)]
        return ops.Frame(*map(torch.stack, zip(*(kind.render(one, *size) for one in singles), strict=True)))

    assert_all_near(
        kind.outputs_and_grads(tensors, 40, 21), frames.outputs_and_grads(one_by_one, tensors, 40, 21)
    )


@pytest.mark.parametrize("case", ["none", "behind", "aside", "no cameras"])
def test_nothing_to_render(device, kind, case):
    tensors = kind.random_scene(0 if case == "none" else 9, 12, 10, channels=5, pixels=(1, 2))
    tensors["viewmat"][2, 3] -= 100 * (case == "behind")
    tensors["K"][0, 2] += 1000
    if case == "no cameras":
        tensors["viewmat"] = torch.zeros(0, 4, 4)
    got = kind.outputs_and_grads(to_device(tensors, device), 12, 10)
    assert got["color"].shape[-3:] == (10, 12, 5)
    assert (got["color"].cpu() == tensors["background"]).all()
    assert not got["alpha"].any() and not got["depth"].any()
    for name in (*PRIMITIVE_NAMES, "viewmat", "K"):
        assert got[name].shape == tensors[name].shape and not got[name].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in PRIMITIVE_NAMES for value in (math.nan, math.inf, -math.inf)]
    + [("radii", 0), ("radii", -1), ("radii", 1e30), ("opacities", -1), ("positions", 3e38)],
)
def test_an_invalid_primitive_is_culled(device, kind, name, value):
    tensors = to_device(kind.random_scene(20, 16, 12, channels=5, pixels=(1, 5), spread=0.8), device)
    tensors["opacities"][-1] = 0.5
    want = kind.outputs_and_grads(tensors | {key: tensors[key][:-1] for key in PRIMITIVE_NAMES}, 16, 12)
    tensors[name][-1:].view(-1)[-1] = value
    got = kind.outputs_and_grads(tensors, 16, 12)
    for key in PRIMITIVE_NAMES:
        assert not got[key][-1].any()
        got[key] = got[key][:-1]
    assert_all_near(got, want)


@pytest.mark.parametrize("model", CAMERA_MODELS)
@pytest.mark.parametrize(("name", "element"), [("viewmat", (0, 0)), ("K", (0, 0)), ("K", (1, 2))])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_camera_renders_nothing(device, kind, model, name, element, value):
    tensors = kind.random_scene(20, 16, 12, model=model)
    tensors[name][element] = value
    del tensors["background"]
    assert not any(
        result.any()
        for result in kind.outputs_and_grads(to_device(tensors, device), 16, 12, model=model).values()
    )


def test_an_empty_pixel_passes_no_nan(device, kind):
    tensors = kind.random_scene(6, 30, 20, channels=5, pixels=(2, 4), spread=0.8)
    tensors["opacities"][:] = 0.8
    del tensors["background"]
    leaves = make_leaves(tensors, device)
    frame = kind.render(leaves, 30, 20)
    grad_output = torch.where(frame.alpha > 0, 1.0, math.nan)
    assert grad_output.isnan().any()
    torch.autograd.backward(frame, [grad_output[..., None].expand(-1, -1, 5), grad_output, grad_output])
    assert all(leaf.grad.isfinite().all() for leaf in leaves.values())


@pytest.mark.parametrize(("size", "channels"), [((300, 200), 4), ((60_000, 1), 1)])
def test_deterministic_on_any_thread_count(device, deterministic_mode, kind, size, channels):
    tensors = to_device(kind.random_scene(70_000, *size, channels=channels, pixels=(0.3, 4)), device)
    tensors["radii"][:50] *= 20
    assert_thread_count_invariant(lambda: kind.outputs_and_grads(tensors, *size).values())


def test_other_types_and_layouts_are_converted(device, kind):
    tensors = to_device(kind.random_scene(20, 16, 12), device)
    tensors["radii"][:], tensors["opacities"][:] = tensors["radii"].max(), 0.75
    want = kind.outputs_and_grads(tensors, 16, 12)
    leaves = {
        "positions": tensors["positions"].double(),
        "radii": tensors["radii"][0].cpu(),
        "features": tensors["features"].T.contiguous().T,
        "viewmat": tensors["viewmat"].cpu(),
        "K": tensors["K"],
    }
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in leaves.items()}
    with torch.autocast(device):
        frame = kind.render(leaves, np.int64(16), 12, opacities=np.float32(0.75), background=[0.2, 0.55, 0.9])
    got = frame._asdict() | gradients(frame, leaves)
    assert_all_near(want | {"radii": want["radii"].sum()}, got)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": torch.ones(4, 2)}, r"positions: expected shape \(N, 3\)"),
        ({"radii": torch.ones(5)}, "radii: expected 4 rows to match positions, got 5"),
        ({"radii": "large"}, "radii: expected a torch.Tensor"),
        ({"radii": None}, "radii: expected a torch.Tensor"),
        ({"features": torch.ones(4)}, r"features: expected shape \(N, C\)"),
        ({"features": torch.ones(4, 0)}, r"features: expected shape \(N, C\)"),
        ({"features": np.ones((4, 3))}, "features: expected a torch.Tensor"),
        ({"opacities": torch.ones(4, 1)}, r"opacities: .* reading \(4, 1\) as \(B, N\)"),
        ({"opacities": torch.ones(4, device="meta")}, "opacities: is on meta"),
        ({"background": [1, 1]}, r"background: expected shape \(3,\)"),
        ({"viewmat": torch.ones(3, 4)}, r"camera.viewmat: expected shape \(4, 4\)"),
        ({"model": "orthographic"}, "camera.model: .* pinhole, ortho, fisheye"),
        ({"width": 0}, "camera.width: expected 1 to"),
        ({"width": 2**20, "height": 2**20}, "at most 16,777,215 tiles"),
        ({"near": -1}, "near: expected a number of at least 0"),
        ({"near": 3, "far": 2}, "far: expected"),
        ({"far": math.nan}, "far: expected"),
    ],
)
def test_a_wrong_argument_is_named(kind, change, message):
    given = {**kind.random_scene(4, 8, 8), "width": 8, "height": 8, **change}
    with pytest.raises((ValueError, TypeError), match=message):
        kind.render({name: given.pop(name) for name in NAMES}, **given)


@pytest.mark.cuda
def test_the_devices_agree_on_a_large_scene(kind):
    """A few pixels may fall on either side of a rim, so errors are measured in the mean."""
    tensors = kind.random_scene(400_000, 1280, 720, pixels=(1, 5))
    got, want = (kind.outputs_and_grads(to_device(tensors, device), 1280, 720) for device in ("cuda", "cpu"))
    for name in (*ops.Frame._fields, *PRIMITIVE_NAMES):
        assert (got[name].cpu() - want[name]).abs().mean() <= 3e-3 * want[name].abs().mean()


@pytest.mark.cuda
def test_cuda_tracks_the_same_hits_in_an_overloaded_patch():
    tensors = SPHERES.random_scene(6000, 21, 10, spread=0.3, pixels=(1.2, 2), model="ortho")

    def listed(device):
        *arrays, viewmat, intrinsics = to_device(tensors, device).values()
        camera = ops.Camera(viewmat, intrinsics, 21, 10, "ortho")
        return render_spheres(arrays, camera, 0.1, 0.2, 7.0, 1e-6, n_track=12, return_hits=True)[3:]

    (indices, _, details), (want_indices, _, want_details) = listed("cuda"), listed("cpu")
    assert (indices.cpu() == want_indices).float().mean() > 0.98
    assert torch.isclose(details.cpu(), want_details, rtol=1e-3).float().mean() > 0.98
