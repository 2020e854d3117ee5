"""The rate-aware step, rounding and matching pursuit, against float64 references."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from renderkit.ops.native import choose_device, kernels
from renderkit.primitives.gaussians2d import codec
from renderkit.train.codec.rate_control import longest_prefix
from renderkit.train.codec.strategy import CodecStrategy
from tests.agreement import assert_near
from tests.io.test_g2d import make_header
from tests.reference import g2d as reference
from tests.train.test_fused_gaussians2d import CUTOFF, HEIGHT, SETTINGS, WIDTH, NativeFit, make_problem

RATE = {
    "amplitude_weight": 30.0,
    "amplitude_floor": 1.5,
    "chroma_weight": 12.0,
    "chroma_floor": 0.7,
    "area_weight": 8.0,
    "ratio_weight": 15.0,
    "lr_power": 0.3,
    "lr_amplitude": 4.0,
}
STEP = 0.25


def rate_fit(device, channels, **weights):
    gaussians, target, _ = make_problem(channels)
    header = make_header(channels, (WIDTH, HEIGHT), STEP, 8)
    rate = kernels.gaussians2d.RateSettings(codec.quantizer(header), **RATE | weights)
    return NativeFit(device, gaussians, target, rate=rate), gaussians, target, header


def amplitudes_of(rows):
    return rows[:, 5:] * (math.pi / (rows[:, 2] * rows[:, 4])).sqrt()[:, None] / STEP


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_gradient_is_that_of_error_plus_rate(device, channels):
    fit, gaussians, target, _ = rate_fit(device, channels)
    fit.run([1, 0, 0, 0])

    # The parameters: offsets, log stretches and shear in the whitened frame; and colours at the first shape.
    rows, delta = gaussians.double(), torch.zeros(gaussians.shape, dtype=torch.float64, requires_grad=True)
    shrink_u, shrink_v = (-delta[:, 2]).exp(), (-delta[:, 3]).exp()
    a, b, c = rows[:, 2] * shrink_u, (rows[:, 3] - delta[:, 4] * rows[:, 4]) * shrink_u, rows[:, 4] * shrink_v
    colors = (rows[:, 5:] + delta[:, 5:]) * (shrink_u * shrink_v).sqrt()[:, None]
    dx, dy = (
        torch.arange(WIDTH) - rows[:, 0, None, None],
        torch.arange(HEIGHT)[:, None] - rows[:, 1, None, None],
    )
    u = a[:, None, None] * dx + b[:, None, None] * dy - delta[:, 0, None, None]
    q = u**2 + (c[:, None, None] * dy - delta[:, 1, None, None]) ** 2
    image = torch.einsum("nhw,nc->chw", torch.exp(-q / 2) * (q <= CUTOFF**2), colors)
    squares = amplitudes_of(torch.column_stack([rows[:, :2], a, b, c, colors])).square()
    sigmas = 1 / torch.linalg.svdvals(torch.stack([a, b, 0 * a, c], 1).view(-1, 2, 2))
    rate = (
        RATE["amplitude_weight"] * (squares.sum(1) + RATE["amplitude_floor"] ** 2).log() / 2
        + RATE["chroma_weight"] * (squares[:, 1:] + RATE["chroma_floor"] ** 2).log().sum(1) / 2
        - RATE["area_weight"] * sigmas.prod(1).log()
        + RATE["ratio_weight"] * (sigmas[:, 0] / sigmas[:, 1] + sigmas[:, 1] / sigmas[:, 0]).log()
    )
    (gradient,) = torch.autograd.grad((image - target).square().sum() / 2 + STEP**2 * rate.sum(), delta)
    small = gaussians[:, 2] * gaussians[:, 4] > 0.3  # where the rate term is most of the gradient
    for part in (small, ~small):
        for column in range(gaussians.shape[1]):
            assert_near(
                fit.moments[0].cpu()[part, column] / (1 - SETTINGS["beta1"]), gradient[part, column], 3e-4
            )

    size = (amplitudes_of(gaussians).square().sum(1, True) + RATE["lr_amplitude"] ** 2).sqrt()
    lrs = torch.tensor([SETTINGS["luma_lr"], *[SETTINGS["chroma_lr"]] * (channels - 1)])
    expected = -gradient[:, 5:].sign() * lrs * size * (size / RATE["lr_amplitude"]) ** -RATE["lr_power"]
    assert_near(amplitudes_of(fit.gaussians.cpu()) - amplitudes_of(gaussians), expected, 2e-3)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_gaussians_near_the_lattice_are_rounded_to_it_and_stay(device, channels):
    fit, _, _, header = rate_fit(device, channels)
    fit.run([1, 0, 0, 0.5])
    frozen, rounded = fit.frozen.cpu().bool(), fit.gaussians.cpu().clone()
    assert 5 < frozen.sum() < len(frozen) - 5
    codes = codec.quantize(header, rounded[frozen].numpy())
    x, y, major, minor, _ = np.array([reference.gaussian(code, 8) for code in codes.tolist()]).T
    np.testing.assert_allclose(rounded[frozen, :2], np.stack([x, y], 1) - 0.5, atol=1e-4)
    np.testing.assert_allclose(rounded[frozen, 2] * rounded[frozen, 4], 1 / (major * minor), rtol=1e-4)
    np.testing.assert_allclose(amplitudes_of(rounded[frozen]), codes[:, :channels], rtol=1e-4, atol=1e-5)

    fit.run([1, 1, 0, 0], [1, 0, 0, 0])
    moved = (fit.gaussians.cpu() != rounded).any(1)
    assert torch.equal(moved, ~frozen)
    fit.run([1, 0, 0, 1e30])
    assert fit.frozen.all()


@pytest.mark.parametrize(("channels", "size"), [(1, (37, 50)), (3, (64, 41)), (4, (2, 90))])
def test_matching_pursuit_picks_the_largest_maxima_of_the_pyramid(device, channels, size):
    rng, strategy = np.random.default_rng(0), CodecStrategy()
    residual = ndimage.gaussian_filter(rng.normal(size=(channels, *size)), (0, 1.5, 1.5)).astype(np.float32)
    level, atoms = residual.astype(np.float64), []
    for pitch in (1, 2, 4, 8):
        products = ndimage.correlate(level, np.outer([1, 2, 1], [1, 2, 1])[None] / 16, mode="constant")
        scores = np.square(products).sum(0)
        for y, x in np.argwhere(scores >= ndimage.maximum_filter(scores, 3, mode="nearest")):
            center = np.minimum((np.array([x, y]) + 0.5) * pitch, size[::-1]) - 0.5
            inverse = 1 / (strategy.pursuit_sigma * pitch)
            atoms.append([scores[y, x] * pitch**2, *center, inverse, 0, inverse, *-2 * products[:, y, x]])
        even = np.pad(level, [(0, 0), *((0, side % 2) for side in level.shape[1:])])
        level = even.reshape(channels, -1, 2, even.shape[2] // 2, 2).mean((2, 4))
    tensor = torch.from_numpy(residual).to(choose_device(device))
    found = strategy.pursue(tensor, len(atoms) + 5, 10 * strategy.pursuit_sigma, 0, exact=True).cpu()
    np.testing.assert_allclose(found[:-5], np.array(sorted(atoms, reverse=True))[:, 1:], atol=1e-6, rtol=1e-5)
    assert not found[-5:, 5:].any()
    first, second = (strategy.pursue(tensor, 8, 6.6, seed, exact=False) for seed in (1, 2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("seed", range(20))
def test_the_search_for_a_size_ends_under_the_budget_and_close_to_it(seed):
    rng = np.random.default_rng(seed)
    sizes = 50 + np.cumsum([0, *rng.integers(0, rng.integers(2, 30), 3000)])
    budget = int(rng.integers(50, sizes[-1]))
    found = len(longest_prefix(lambda count: bytes(sizes[count]), int(rng.integers(3000)), 3000, budget))
    assert min(0.998 * budget, sizes[sizes <= budget].max()) <= found <= budget
