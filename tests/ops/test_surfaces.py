"""What holds for both spheres and points."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from renderkit.ops.spheres import draw as draw_spheres
from tests import frames
from tests.agreement import GRADIENT_TOLERANCE, assert_near
from tests.clouds import moved
from tests.frames import MODELS, ON_GPU, assert_same, gradients, leaves_of
from tests.surfaces import ITEM_NAMES, NAMES, POINTS, SPHERES


@pytest.fixture(params=[SPHERES, POINTS], ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.mark.parametrize("model", MODELS)
def test_cameras(device, kind, model):
    assert (
        kind.assert_agrees(kind.items(120, 45, 37, model=model), 45, 37, device, model=model).alpha.mean()
        > 0.3
    )


@pytest.mark.parametrize("model", MODELS)
def test_a_mirrored_camera(device, kind, model):
    tensors = kind.items(60, 30, 22, model=model)
    tensors["K"][0, 0] *= -1
    assert kind.assert_agrees(tensors, 30, 22, device, model=model).alpha.mean() > 0.2


@pytest.mark.parametrize("channels", [1, 2, 4, 8, 9, 11, 12, 32, 33, 35, 70])
def test_any_channel_count(device, kind, channels):
    kind.assert_agrees(kind.items(40, 27, 18, channels=channels), 27, 18, device)


@pytest.mark.parametrize("pixels", [(0.01, 1), (8, 16), (16, 32), (32, 70)])
def test_from_far_under_a_pixel_to_most_of_the_picture(device, kind, pixels):
    assert kind.assert_agrees(kind.items(30, 150, 70, pixels=pixels), 150, 70, device).alpha.any()


@pytest.mark.parametrize("count", [1, 31, 32, 33, 96, 97, 255, 256, 257, 512, 513, 4097])
def test_counts_around_block_sizes(device, kind, count):
    """Most of them lie within one patch."""
    tensors = kind.items(count, 24, 20, spread=0.1, pixels=(1.2, 2), model="ortho")
    tensors["opacities"] = 0.1 + 0.5 * tensors["opacities"]
    kind.assert_agrees(tensors, 24, 20, device, model="ortho")


@given(
    seed=st.integers(0, 2**31),
    count=st.integers(1, 80),
    width=st.integers(1, 70),
    height=st.integers(1, 40),
    model=st.sampled_from(MODELS),
)
def test_random_scenes(device, kind, seed, count, width, height, model):
    tensors = kind.items(count, width, height, channels=2, pixels=(1, 5), model=model, seed=seed)
    kind.assert_agrees(tensors, width, height, device, model=model)


def test_a_few_huge_among_many_small_in_a_large_picture(device, kind):
    """A window of the picture is what a camera with its principal point moved sees."""
    size, (left, top) = (2300, 1100), (1501, 703)
    tensors = kind.items(3000, *size, pixels=(10, 40), model="ortho")
    tensors["radii"][:40] *= 25
    leaves, exact = leaves_of(tensors, device), leaves_of(tensors, torch.float64)
    got = [plane[top : top + 20, left : left + 24] for plane in kind.draw(leaves, *size, "ortho")]
    shifted = exact["K"] - torch.tensor([[0, 0, left], [0, 0, top], [0, 0, 0]])
    *want, stable = kind.reference({**exact, "K": shifted}, 24, 20, model="ortho")
    assert want[1].min() > 0 and stable.float().mean() > 0.5
    assert_near(got[0].cpu()[stable], want[0][stable], kind.tolerances[0])
    assert_same(gradients(got, leaves, stable), gradients(want, exact, stable), (3e-3, 3e-3))


@pytest.mark.parametrize("channels", [3, 8, 40])
def test_crowds_in_a_few_patches(device, kind, channels):
    """On the GPU a block draws a patch that has over 4,096 candidates."""
    copies = 1 if kind is POINTS else 100  # so many different rims would leave no pixel clear of them all
    tensors = kind.items(
        6000 // copies, 21, 10, channels=channels, spread=0.3, pixels=(1.2, 2), model="ortho"
    )
    tensors |= {name: tensors[name].repeat_interleave(copies, 0) for name in ITEM_NAMES}
    tensors["opacities"] = 0.1 + 0.5 * tensors["opacities"]
    options = {"points_per_pixel": 20} if kind is POINTS else {}
    kind.assert_agrees(tensors, 21, 10, device, model="ortho", **options)


@pytest.mark.parametrize(("count", "height"), [(5, 170), (300, 12)])
def test_giants(device, kind, count, height):
    """The GPU cuts the first 256 boxes of over 129 pixels into bands."""
    tensors = kind.items(count, 200, height, spread=0.2, pixels=(110, 300), model="ortho")
    kind.assert_agrees(tensors, 200, height, device, model="ortho")


def bytes_kept(kind, device, count, side, **options):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
        kind.draw(leaves_of(kind.items(count, side, side, **options), device), side, side)
    return sum(sizes)


def test_four_times_the_items_and_pixels_keep_four_times_the_memory(device, kind):
    ratio = bytes_kept(kind, device, 20_000, 512) / bytes_kept(kind, device, 5000, 256)
    assert ratio == pytest.approx(4, rel=0.05)


def test_large_items_make_no_lists_of_tiles_that_could_overflow(device, kind):
    assert bytes_kept(kind, device, 300, 256, pixels=(100, 200)) == bytes_kept(kind, device, 300, 256)


@pytest.mark.parametrize("batched", [("viewmat",), ("K", "background"), ("features",), ("radii",), NAMES])
def test_a_batch_is_its_pictures(device, kind, batched):
    base = moved(kind.items(75, 40, 21, channels=5), device)
    tensors = base | {name: torch.stack([base[name] * (1 - 0.04 * k) for k in range(3)]) for name in batched}

    def one_by_one(leaves, *size):
        singles = [leaves | {name: leaves[name][k] for name in batched} for k in range(3)]
        return ops.Frame(*map(torch.stack, zip(*(kind.draw(one, *size) for one in singles), strict=True)))

    assert_same(kind.results(tensors, 40, 21), frames.results(one_by_one, tensors, 40, 21))


@pytest.mark.parametrize("output", ops.Frame._fields)
def test_one_output_and_one_input_at_a_time(device, kind, output):
    tensors = moved(kind.items(40, 20, 12, channels=4), device)
    every = leaves_of(tensors)
    frame = kind.draw(every, 20, 12)
    (getattr(frame, output).square().sum() + 0 * sum(plane.sum() for plane in frame)).backward()
    for name in NAMES:
        leaf = tensors[name].clone().requires_grad_()
        getattr(kind.draw(tensors | {name: leaf}, 20, 12), output).square().sum().backward()
        assert_near(leaf.grad, every[name].grad.cpu(), GRADIENT_TOLERANCE)


@pytest.mark.parametrize("case", ["none", "behind", "aside", "no cameras"])
def test_nothing_to_draw(device, kind, case):
    tensors = kind.items(0 if case == "none" else 9, 12, 10, channels=5, pixels=(1, 2))
    tensors["viewmat"][2, 3] -= 100 * (case == "behind")
    tensors["K"][0, 2] += 1000
    if case == "no cameras":
        tensors["viewmat"] = torch.zeros(0, 4, 4)
    got = kind.results(moved(tensors, device), 12, 10)
    assert got["color"].shape[-3:] == (10, 12, 5)
    assert (got["color"].cpu() == tensors["background"]).all()
    assert not got["alpha"].any() and not got["depth"].any()
    for name in (*ITEM_NAMES, "viewmat", "K"):
        assert got[name].shape == tensors[name].shape and not got[name].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in ITEM_NAMES for value in (math.nan, math.inf, -math.inf)]
    + [("radii", 0), ("radii", -1), ("radii", 1e30), ("opacities", -1), ("positions", 3e38)],
)
def test_a_broken_item_is_skipped(device, kind, name, value):
    tensors = moved(kind.items(20, 16, 12, channels=5, pixels=(1, 5), spread=0.8), device)
    tensors["opacities"][-1] = 0.5
    want = kind.results(tensors | {key: tensors[key][:-1] for key in ITEM_NAMES}, 16, 12)
    tensors[name][-1:].view(-1)[-1] = value
    got = kind.results(tensors, 16, 12)
    for key in ITEM_NAMES:
        assert not got[key][-1].any()
        got[key] = got[key][:-1]
    assert_same(got, want)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("name", "place"), [("viewmat", (0, 0)), ("K", (0, 0)), ("K", (1, 2))])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_camera_sees_nothing(device, kind, model, name, place, value):
    tensors = kind.items(20, 16, 12, model=model)
    tensors[name][place] = value
    del tensors["background"]
    assert not any(
        result.any() for result in kind.results(moved(tensors, device), 16, 12, model=model).values()
    )


def test_an_empty_pixel_passes_no_nan(device, kind):
    tensors = kind.items(6, 30, 20, channels=5, pixels=(2, 4), spread=0.8)
    tensors["opacities"][:] = 0.8
    del tensors["background"]
    leaves = leaves_of(tensors, device)
    frame = kind.draw(leaves, 30, 20)
    spoil = torch.where(frame.alpha > 0, 1.0, math.nan)
    assert spoil.isnan().any()
    torch.autograd.backward(frame, [spoil[..., None].expand(-1, -1, 5), spoil, spoil])
    assert all(leaf.grad.isfinite().all() for leaf in leaves.values())


@pytest.mark.parametrize(("size", "channels"), [((300, 200), 4), ((60_000, 1), 1)])
def test_results_repeat_bit_for_bit_on_any_thread_count(device, kind, size, channels):
    tensors = moved(kind.items(70_000, *size, channels=channels, pixels=(0.3, 4)), device)
    tensors["radii"][:50] *= 20
    threads, runs = torch.get_num_threads(), []
    torch.use_deterministic_algorithms(True)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(kind.results(tensors, *size))
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)
    for name in runs[0]:
        assert torch.equal(runs[0][name], runs[1][name])


def test_the_portable_code_agrees(root, monkeypatch):
    monkeypatch.setenv("RENDERKIT_PORTABLE", "1")
    script = "from tests.ops.test_surfaces import *; "
    script += "[test_cameras('cpu', kind, 'fisheye') for kind in (SPHERES, POINTS)]"
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True)


def test_other_types_and_layouts_are_converted(device, kind):
    tensors = moved(kind.items(20, 16, 12), device)
    tensors["radii"][:], tensors["opacities"][:] = tensors["radii"].max(), 0.75
    want = kind.results(tensors, 16, 12)
    leaves = {
        "positions": tensors["positions"].double(),
        "radii": tensors["radii"][0].cpu(),
        "features": tensors["features"].T.contiguous().T,
        "viewmat": tensors["viewmat"].cpu(),
        "K": tensors["K"],
    }
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in leaves.items()}
    with torch.autocast(device):
        frame = kind.draw(leaves, np.int64(16), 12, opacities=np.float32(0.75), background=[0.2, 0.55, 0.9])
    got = frame._asdict() | gradients(frame, leaves)
    assert_same(want | {"radii": want["radii"].sum()}, got)


def test_the_frame_may_be_changed_in_place_and_used_twice(device, kind):
    leaves = leaves_of(kind.items(20, 16, 12), device)
    (want,) = torch.autograd.grad(
        sum(2 * plane.sum() for plane in kind.draw(leaves, 16, 12)), leaves["positions"]
    )
    loss = sum(plane.mul_(2).sum() for plane in kind.draw(leaves, 16, 12))
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, leaves["positions"], retain_graph=True)[0], want)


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
    given = {**kind.items(4, 8, 8), "width": 8, "height": 8, **change}
    with pytest.raises((ValueError, TypeError), match=message):
        kind.draw({name: given.pop(name) for name in NAMES}, **given)


@pytest.mark.parametrize("listed", [False, True])
def test_opcheck(device, kind, listed, filled_memory):
    settings = [0.1, 1e-6, 0.0] if kind is SPHERES else [1.0]
    arguments = (
        *leaves_of(kind.items(10, 12, 9), device).values(),
        12,
        9,
        0,
        3,
        0.2,
        7.0,
        True,
        settings,
        listed,
    )
    report = torch.library.opcheck(getattr(torch.ops.renderkit, kind.name).default, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiles_once_for_all_sizes(device, kind, fullgraph):
    torch.compiler.reset()
    tensors = moved(kind.items(30, 12, 9), device)
    compiled = torch.compile(kind.draw, fullgraph=fullgraph, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=fullgraph):
        for width in range(12, 22):  # more than it would compile for, one by one
            assert_same(frames.results(compiled, tensors, width, 9), kind.results(tensors, width, 9))


def test_forward_mode_is_refused_rather_than_zero(kind):
    tensors = kind.items(5, 12, 9)

    def draw(radii):
        return kind.draw(tensors | {"radii": radii}, 12, 9).color

    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(draw, (tensors["radii"],), (torch.ones(5),))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        draw(torch.autograd.forward_ad.make_dual(tensors["radii"], torch.ones(5)))


def test_shapes_on_the_meta_device(kind):
    assert kind.draw(moved(kind.items(5, 12, 9), "meta"), 12, 9).color.shape == (9, 12, 3)


@ON_GPU
def test_a_cuda_graph_on_a_side_stream_replays_both_passes(kind):
    tensors, stream = moved(kind.items(2000, 200, 100), "cuda"), torch.cuda.Stream()

    def step():
        leaves = leaves_of(tensors)
        color = kind.draw(leaves, 200, 100).color
        return color.detach(), *torch.autograd.grad(color.square().sum(), list(leaves.values()))

    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph, stream=stream):
        got = step()
    tensors["radii"] *= 3
    graph.replay()
    assert all(map(torch.equal, got, step()))


@ON_GPU
def test_the_devices_agree_on_a_large_scene(kind):
    """A few pixels may fall on either side of a rim, so errors are measured in the mean."""
    tensors = kind.items(400_000, 1280, 720, pixels=(1, 5))
    got, want = (kind.results(moved(tensors, device), 1280, 720) for device in ("cuda", "cpu"))
    for name in (*ops.Frame._fields, *ITEM_NAMES):
        assert (got[name].cpu() - want[name]).abs().mean() <= 3e-3 * want[name].abs().mean()


@ON_GPU
def test_cuda_tracks_the_same_hits_in_a_crowd():
    tensors = SPHERES.items(6000, 21, 10, spread=0.3, pixels=(1.2, 2), model="ortho")

    def listed(device):
        *arrays, viewmat, intrinsics = moved(tensors, device).values()
        camera = ops.Camera(viewmat, intrinsics, 21, 10, "ortho")
        return draw_spheres(arrays, camera, 0.1, 0.2, 7.0, 1e-6, tracked=12, listed=True)[3:]

    (items, _, details), (wanted_items, _, wanted_details) = listed("cuda"), listed("cpu")
    assert (items.cpu() == wanted_items).float().mean() > 0.98
    assert torch.isclose(details.cpu(), wanted_details, rtol=1e-3).float().mean() > 0.98
