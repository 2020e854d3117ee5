import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from tests.agreement import (
    assert_agrees,
    assert_near,
    assert_results_near,
    assert_thread_count_invariant,
    forward_backward,
)
from tests.reference.gaussians2d import CUTOFF, cholesky_distances, render_cholesky


def random_gaussians(count, width, height, channels=3, sigmas=(0.5, 6), seed=0, cutoff=CUTOFF):
    """Gaussians with factors of either sign, some off screen. None has a pixel right on its cut-off."""
    rng = np.random.default_rng(seed)
    means = rng.uniform(-0.1, 1.1, (count, 2)) * (width, height)
    size = np.exp(rng.uniform(*np.log(sigmas), (count, 1)))
    cholesky = size * rng.uniform((0.5, 0, 0.5), 1.5, (count, 3)) * rng.choice([-1, 1], (count, 3))
    arrays = [
        torch.tensor(a, dtype=torch.float32) for a in (means, cholesky, rng.normal(size=(count, channels)))
    ]
    q = cholesky_distances(arrays[0].double(), arrays[1].double(), width, height)
    stable = ((q / cutoff**2 - 1).abs() > 2e-6).flatten(1).all(1) | (cutoff > 6)
    return [array[stable] for array in arrays]


def renderer(width, height, **options):
    return partial(ops.gaussians2d, width=width, height=height, **options)


def check(inputs, width, height, device, cutoff=CUTOFF):
    reference = partial(render_cholesky, width=width, height=height, cutoff=cutoff)
    assert_agrees(renderer(width, height, cutoff=cutoff), reference, inputs, device)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 8, 11])
def test_any_channel_count(device, channels):
    check(random_gaussians(60, 45, 37, channels), 45, 37, device)


@pytest.mark.parametrize("sigmas", [(0.05, 0.3), (2, 30), (100, 1e4), (0.2, 300)])
def test_from_far_under_a_pixel_to_larger_than_the_image(device, sigmas):
    check(random_gaussians(80, 300, 70, sigmas=sigmas), 300, 70, device)


@pytest.mark.parametrize("count", [1, 31, 32, 33, 255, 256, 257, 512, 513])
def test_counts_around_block_sizes(device, count):
    inputs = random_gaussians(count, 20, 17, cutoff=7)
    assert len(inputs[0]) == count
    check(inputs, 20, 17, device, cutoff=7)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 70), (7, 3000), (20_000, 2), (257, 33)])
def test_odd_sizes(device, width, height):
    check(
        random_gaussians(40, width, height, sigmas=(0.6, max(width, height)), cutoff=7),
        width,
        height,
        device,
        cutoff=7,
    )


@given(
    seed=st.integers(0, 2**31),
    count=st.integers(1, 40),
    width=st.integers(1, 70),
    height=st.integers(1, 70),
    channels=st.integers(1, 6),
    cutoff=st.floats(2, 20),
)
def test_random_scenes(device, seed, count, width, height, channels, cutoff):
    check(
        random_gaussians(count, width, height, channels, (1, 40), seed, cutoff), width, height, device, cutoff
    )


def test_needles(device):
    means = torch.tensor([[40.3, 30.1], [10.2, 50.7], [70.9, 5.4]])
    cholesky = torch.tensor([[60.0, 45.0, 0.4], [0.3, 0.1, 80.0], [-50.0, 20.0, 0.5]])
    check([means, cholesky, torch.eye(3)], 90, 64, device, cutoff=7)


def test_tens_of_thousands_overlap(device):
    check(random_gaussians(30_000, 6, 5, sigmas=(1, 3), cutoff=7), 6, 5, device, cutoff=7)


@pytest.mark.parametrize("count", [4095, 4096, 4097, 300_000, 600_000])
def test_counts_around_the_sorts_limits(device, count):
    """Many Gaussians render the sum of their chunks' images, and have the same gradients."""
    generator = torch.Generator().manual_seed(count)
    means, shapes, colors = (
        torch.rand(count, columns, generator=generator).to(device) for columns in (2, 3, 2)
    )
    inputs = [means * 220 - 10, 0.3 / (shapes + 0.05), colors]
    image, *gradients = forward_backward(renderer(200, 200), inputs)
    parts = [
        forward_backward(renderer(200, 200), part)
        for part in zip(*(t.split(4000) for t in inputs), strict=True)
    ]
    assert_near(image, sum(part[0] for part in parts).cpu(), 2e-5)
    for index, gradient in enumerate(gradients, start=1):
        assert torch.equal(gradient, torch.cat([part[index] for part in parts]))


def test_a_gaussian_over_millions_of_pixels_keeps_its_precision(device):
    inputs = [torch.tensor([[900.0, 700.0]]), torch.tensor([[900.0, 100.0, 800.0]]), torch.ones(1, 1)]
    grad_output = torch.ones(1500, 2000, 1)
    got = forward_backward(renderer(2000, 1500), [tensor.to(device) for tensor in inputs], grad_output)
    reference = partial(render_cholesky, width=2000, height=1500)
    assert_results_near(got, forward_backward(reference, [tensor.double() for tensor in inputs], grad_output))


def test_pixel_centers_and_the_cut_off_are_included(device):
    means, cholesky = torch.tensor([[4.5, 2.5]], device=device), torch.tensor([[1.0, 0, 1]], device=device)
    image = ops.gaussians2d(means, cholesky, torch.ones(1, 1, device=device), 9, 5, cutoff=2)[..., 0]
    rim, near = math.exp(-2), math.exp(-0.5)
    assert image[2].tolist() == pytest.approx([0, 0, rim, near, 1, near, rim, 0, 0], abs=1e-6)


def test_a_batch_matches_its_images_one_by_one(device):
    scenes = [random_gaussians(50, 33, 41, sigmas=(0.5, 40), seed=seed, cutoff=7) for seed in range(3)]

    def reference(*batch):
        return torch.stack([render_cholesky(*scene, 33, 41, 7) for scene in zip(*batch, strict=True)])

    batch = [torch.stack(arrays) for arrays in zip(*scenes, strict=True)]
    assert_agrees(renderer(33, 41, cutoff=7), reference, batch, device)


def test_an_unbatched_array_is_broadcast(device):
    means, cholesky, colors = random_gaussians(20, 16, 16, cutoff=7)

    def reference(means, cholesky, colors):
        return torch.stack([render_cholesky(means, cholesky, one, 16, 16, 7) for one in colors])

    assert_agrees(
        renderer(16, 16, cutoff=7), reference, [means, cholesky, torch.stack([colors, -2 * colors])], device
    )


@pytest.mark.parametrize("leading", [(0,), (2, 0), (0, 5)])
def test_nothing_to_render(device, leading):
    inputs = [torch.ones(*leading, columns, device=device) for columns in (2, 3, 4)]
    image, *gradients = forward_backward(renderer(9, 7), inputs)
    assert image.shape == (*leading[:-1], 7, 9, 4)
    assert not image.any()
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]


@pytest.mark.parametrize(
    ("array", "column", "value"),
    [
        *[
            (a, c, v)
            for a, c in [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (2, 4)]
            for v in (math.nan, -math.inf)
        ],
        (1, 0, 0.0),
        (1, 2, 0.0),
        (0, 0, 1e30),
        (0, 1, -3e38),
        (1, 0, 1e-42),
    ],
)
def test_an_invalid_or_off_screen_gaussian_is_culled(device, array, column, value):
    inputs = [tensor.to(device) for tensor in random_gaussians(12, 24, 24, channels=5)]
    want = forward_backward(renderer(24, 24), [tensor[1:] for tensor in inputs])
    inputs[array][0, column] = value
    image, *gradients = forward_backward(renderer(24, 24), inputs)
    assert torch.equal(image, want[0])
    for gradient, expected in zip(gradients, want[1:], strict=True):
        assert not gradient[0].any()
        assert torch.equal(gradient[1:], expected)


@pytest.mark.parametrize("sigma", [1e-25, 1e-6, 1e6, 1e25])
def test_extreme_but_valid_sizes_stay(device, sigma):
    inputs = [torch.tensor([row], device=device) for row in ([3.5, 2.5], [sigma, sigma / 2, sigma], [1.0])]
    results = forward_backward(renderer(20, 6), inputs)
    assert results[0][2, 3].item() == pytest.approx(1)
    assert results[0].sum().item() == pytest.approx(1 if sigma < 1 else 120)
    assert all(result.isfinite().all() for result in results)


def test_deterministic_on_any_thread_count(device):
    inputs = [tensor.repeat(40, 1).to(device) for tensor in random_gaussians(100, 300, 90, sigmas=(0.5, 50))]
    assert_thread_count_invariant(lambda: forward_backward(renderer(300, 90), inputs), (1, 2, 5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"means": torch.ones(4, 3)}, r"means: expected shape \(N, 2\)"),
        ({"cholesky": torch.ones(5, 3)}, "cholesky: expected 4 rows to match means, got 5"),
        ({"colors": torch.ones(4)}, "colors: expected shape"),
        ({"colors": torch.ones(4, 0)}, "colors: expected shape"),
        ({"colors": np.ones((4, 3))}, "colors: expected a torch.Tensor"),
        ({"colors": torch.ones(4, 3, device="meta")}, "colors: is on meta"),
        ({"means": torch.ones(2, 4, 2), "colors": torch.ones(3, 4, 3)}, "colors: expected a batch of 2"),
        ({"width": 0}, "width: expected 1 to"),
        ({"height": 2.5}, "height: expected a whole number"),
        ({"cutoff": math.nan}, "cutoff: expected a positive"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    good = {"means": torch.ones(4, 2), "cholesky": torch.ones(4, 3), "colors": torch.ones(4, 3)}
    with pytest.raises((ValueError, TypeError), match=message):
        ops.gaussians2d(**{**good, "width": 8, "height": 8, **change})


def test_conformance_with_gaussian_image(device, shared):
    vectors = {
        k: torch.tensor(v) for k, v in np.load(shared / "conformance/gaussians2d_chol_basic.npz").items()
    }
    height, width = vectors["grad_out"].shape[:2]

    def render(means, cholesky, colors):
        return ops.gaussians2d(
            (means + 1) / 2 * means.new_tensor([width, height]) + 0.5, cholesky, colors, width, height
        )

    inputs = [vectors[name].to(device) for name in ("means", "cholesky", "colors")]
    got = forward_backward(render, inputs, vectors["grad_out"])
    assert_results_near(
        got, [vectors[name] for name in ("out", "grad_means", "ref_grad_cholesky", "grad_colors")]
    )
    assert_near(got[2][:, 2], vectors["grad_l22"], 2e-4)
