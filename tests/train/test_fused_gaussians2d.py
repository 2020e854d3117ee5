"""The fused training step of 2D Gaussians, against the same step in float64 autograd."""

import numpy as np
import pytest
import torch

from renderkit.ops.native import choose_device, kernels, launch_context, to_dlpack, workspace
from renderkit.train import Dataset
from renderkit.train.strategies.image import pack_gaussians, unpack_gaussians
from tests.agreement import assert_near

WIDTH, HEIGHT, CUTOFF = 150, 90, 7.0
SETTINGS = {
    "position_lr": 0.05,
    "shape_lr": 0.03,
    "luma_lr": 0.004,
    "chroma_lr": 0.001,
    "full_lr_area": 1e9,
    "min_color_lr_scale": 1.0,
    "beta1": 0.9,
    "beta2": 0.95,
    "min_sigma": 0.3,
    "max_sigma": 100.0,
    "cutoff": CUTOFF,
    "subpixel": kernels.gaussians2d.SubpixelSettings(flat_weight=2, edge_weight=0.1, flat_contrast=0.3),
}
TO_RGB = torch.tensor([[1, 1, 1], [1, 0, -1], [0.5, -1, 0.5]], dtype=torch.float64)


def make_problem(channels, count=70):
    """Small, medium and large Gaussians, so that every size of CUDA thread group has work."""
    rng = np.random.default_rng(channels)
    inverse = np.exp(-rng.uniform(np.log(0.6), np.log(25), count))
    shapes = inverse * rng.uniform((0.8, -0.4, 0.8), (1.2, 0.4, 1.2), (count, 3)).T
    columns = [rng.uniform(0, WIDTH, count), rng.uniform(0, HEIGHT, count), *shapes]
    gaussians = np.column_stack([*columns, rng.normal(0, 0.2, (count, channels))])
    arrays = gaussians, rng.random((channels, HEIGHT, WIDTH)), rng.random((HEIGHT, WIDTH))
    return [torch.tensor(array, dtype=torch.float32) for array in arrays]


def render(gaussians, delta):
    """Renders the Gaussians after a small `delta` in their whitened coordinates, and in luma and chroma."""
    x, y, a, b, c = (column[:, None, None] for column in gaussians.double()[:, :5].unbind(1))
    offset_u, offset_v, stretch_u, stretch_v, shear = (
        column[:, None, None] for column in delta[:, :5].unbind(1)
    )
    dx, dy = torch.arange(WIDTH) - x, torch.arange(HEIGHT)[:, None] - y
    u, v = a * dx + b * dy, c * dy
    q = (u - offset_u - stretch_u * u - shear * v) ** 2 + (v - offset_v - stretch_v * v) ** 2
    color_delta = delta[:, 5:]
    if color_delta.shape[1] >= 3:
        color_delta = torch.cat([color_delta[:, :3] @ TO_RGB, color_delta[:, 3:]], 1)
    return torch.einsum("nhw,nc->chw", torch.exp(-q / 2) * (q <= CUTOFF**2), gaussians[:, 5:] + color_delta)


class NativeFit:
    """The native fitter, with its state."""

    def __init__(self, device, gaussians, target, weights=None, deep=False, rate=None, **settings):
        device = choose_device(device)
        self.ctx, self.gaussians, self.target = (
            launch_context(device),
            gaussians.to(device).clone(),
            target.to(device),
        )
        self.native = kernels.gaussians2d.FusedFit(
            self.ctx,
            to_dlpack(self.target),
            None if weights is None else to_dlpack(weights.to(device)),
            deep,
            kernels.gaussians2d.FitSettings(**{**SETTINGS, **settings}),
            rate,
            len(gaussians),
        )
        self.moments = self.gaussians.new_zeros(2, *gaussians.shape)
        classes, self.frozen = self.gaussians.new_zeros(2, len(gaussians), dtype=torch.int32)
        arrays = (
            workspace(self.native.workspace_bytes(self.ctx), device),
            self.gaussians,
            self.moments,
            classes,
        )
        self.native.load(self.ctx, *map(to_dlpack, arrays), rate and to_dlpack(self.frozen), 0)

    def run(self, *plans):
        self.native.run_steps(self.ctx, np.array(plans, np.float32))

    def residual(self):
        self.native.residual(self.ctx, to_dlpack(out := torch.empty_like(self.target)))
        return out.cpu()


def native_step(device, gaussians, target, weights, deep=False, **settings):
    """Runs one step. Returns the residual before it, Adam's first moment, the new Gaussians and residual."""
    fit = NativeFit(device, gaussians, target, weights, deep, **settings)
    before = fit.residual()
    fit.run([1, 0, 0, 0])
    return before, fit.moments[0].cpu(), fit.gaussians.cpu(), fit.residual()


def subpixel_target(target, mask, dx, dy):
    """The target at an offset in half pixels, and its weights, in float64."""
    padded = np.pad(np.concatenate([target, mask[None]]).astype(np.float64), [(0, 0), (3, 3), (3, 3)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (7, 7), (1, 2))
    distances = np.arange(-3, 4) - np.array([[dy], [dx]]) / 2
    taps = np.sinc(distances) * np.sinc(distances / 3) * (np.abs(distances) < 3)
    values = np.einsum("chwij,i,j->chw", windows[:-1], *taps / taps.sum(1, keepdims=True))
    nearest = windows[..., [3, 3, 3 + dy, 3 + dy], [3, 3 + dx, 3, 3 + dx]]
    low, spread = nearest[:-1].min(3), np.ptp(nearest[:-1], 3)
    weights = 0.1 + (2 - 0.1) / (1 + (spread.max(0) / 0.3) ** 2)
    values = values.clip(low - spread / 4, low + 1.25 * spread)
    return torch.from_numpy(values), torch.from_numpy(weights * nearest[-1].min(2))


@pytest.mark.parametrize(("channels", "offset"), [(1, (1, 1)), (2, (-1, 0)), (3, (-1, 1)), (4, (0, -1))])
@pytest.mark.parametrize("masked", [False, True])
def test_a_subpixel_step_matches_autograd(device, channels, offset, masked):
    gaussians, target, mask = make_problem(channels)
    fit = NativeFit(device, gaussians, target, mask if masked else None, beta1=0)
    before = fit.residual()
    fit.run([0, *offset, 0])
    values, weights = subpixel_target(target, mask if masked else torch.ones_like(mask), *offset)
    shifted = gaussians.double()
    shifted[:, :2] -= torch.tensor(offset) / 2
    delta = torch.zeros(gaussians.shape, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(((render(shifted, delta) - values).square() * weights).sum() / 2, delta)
    for column in range(gaussians.shape[1]):
        assert_near(fit.moments[0, :, column].cpu(), gradient[:, column], 2e-4)
    assert_near(fit.residual(), before, 1e-5)

    out = torch.empty_like(fit.target), torch.empty_like(fit.target[0])
    inputs = to_dlpack(fit.target), to_dlpack(mask.to(fit.target.device)) if masked else None
    kernels.gaussians2d.subpixel_target(fit.ctx, *inputs, *offset, SETTINGS["subpixel"], *map(to_dlpack, out))
    assert_near(out[0].cpu(), values, 2e-5)
    assert_near(out[1].cpu(), weights, 1e-5)


@pytest.mark.parametrize(("channels", "deep"), [(1, False), (2, False), (3, False), (3, True), (4, False)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_step_matches_autograd(device, channels, deep, masked):
    gaussians, target, weights = make_problem(channels)
    before, exp_avg, updated, after = native_step(
        device, gaussians, target, weights if masked else None, deep
    )

    delta = torch.zeros(gaussians.shape, dtype=torch.float64, requires_grad=True)
    residual = render(gaussians, delta) - target
    (gradient,) = torch.autograd.grad((residual.square() * (weights if masked else 1)).sum() / 2, delta)
    assert_near(before, residual, 5e-5)
    for column in range(gaussians.shape[1]):
        assert_near(exp_avg[:, column] / (1 - SETTINGS["beta1"]), gradient[:, column], 2e-4)

    # Adam's first step is -lr * sign(gradient). The two agree to first order in the learning rate.
    lrs = [0.05, 0.05, 0.03, 0.03, 0.03, *([0.004, 0.001, 0.001, 0.004] if channels >= 3 else [0.004] * 2)]
    expected = render(gaussians, -exp_avg.sign().double() * torch.tensor(lrs[: 5 + channels])) - target
    assert_near(after - before, expected - residual, 0.1)
    assert_near(after, render(updated, torch.zeros_like(delta)) - target, 5e-5)


def test_a_gaussian_above_its_part_of_the_full_lr_area_takes_a_smaller_step(device):
    gaussians, target, _ = make_problem(3)
    full, damped = (
        native_step(device, gaussians, target, None, full_lr_area=area)[2] - gaussians
        for area in (1e9, 9.0 * len(gaussians))
    )
    width = (gaussians[:, 2] * gaussians[:, 4]).rsqrt()
    assert width.min() < 3 < width.max() / 4
    y_and_color = [1, 5, 6, 7]
    assert_near(damped[:, y_and_color], full[:, y_and_color] * (3 / width).clamp(max=1)[:, None], 1e-4)


def test_sigmas_are_clamped_and_axes_keep_their_direction(device):
    gaussians, target, _ = make_problem(3)
    frozen = {"position_lr": 0.0, "shape_lr": 0.0}
    updated = native_step(device, gaussians, target, None, min_sigma=2.0, max_sigma=6.0, **frozen)[2]

    def inverse_covariance(rows):
        a, b, c = rows[:, 2:5].double().unbind(1)
        return torch.stack([a * a, a * b, a * b, b * b + c * c], 1).view(-1, 2, 2)

    values, vectors = torch.linalg.eigh(inverse_covariance(gaussians))
    expected = vectors @ values.clamp(1 / 6**2, 1 / 2**2).diag_embed() @ vectors.mT
    assert_near(inverse_covariance(updated), expected, 1e-5)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_unpacked_gaussians_have_the_same_covariances_and_pack_again(device, channels):
    packed, image, _ = make_problem(channels)
    packed[::7, 4] *= 1e-3  # needles
    target = Dataset.from_image(0.5 * image.permute(1, 2, 0), device=device).target
    arrays = unpack_gaussians(packed.to(device), target)
    means, scales, angles, colors = (array.cpu().double() for array in list(arrays.values())[:4])
    cos, sin = torch.deg2rad(angles).cos(), torch.deg2rad(angles).sin()
    whitening = torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2) / scales[..., None]
    a, b, c = packed.double()[:, 2:5].unbind(1)
    factor = torch.stack([a, b, 0 * a, c], 1).view(-1, 2, 2)
    torch.testing.assert_close(whitening.mT @ whitening, factor.mT @ factor, rtol=1e-4, atol=1e-9)
    torch.testing.assert_close(scales.prod(1), 1 / (a * c), rtol=1e-6, atol=0)
    assert_near(means, packed[:, :2] + 0.5, 1e-6)
    assert_near(colors, packed[:, 5 : 5 + target.color_channels] * target.peak, 1e-6)
    torch.testing.assert_close(pack_gaussians(arrays, target).cpu(), packed, rtol=1e-4, atol=1e-7)
