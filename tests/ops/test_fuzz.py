"""Every op on arrays with extreme values mixed in. `.ci/sanitize` checks the kernels' memory accesses."""

import math

import pytest
import torch

from renderkit import ops
from renderkit.ops.native import kernels, launch_context, to_dlpack

EXTREMES = [math.nan, math.inf, 0.0, 1e-42, 1e-30, 1e-19, 1e-6, 1e6, 2.0**31, 1e19, 1e30, 3e38]
COUNT, WIDTH, HEIGHT, TRIALS = 70, 37, 21, 12


class Fuzzer:
    """Makes random leaf tensors in which a fraction of the values are extreme."""

    def __init__(self, device, seed):
        self.device, self.seed, self.leaves = device, seed, []
        self.generator = torch.Generator().manual_seed(seed)

    def corrupt(self, values, fraction):
        picks = torch.randint(2 * len(EXTREMES), values.shape, generator=self.generator)
        extremes = torch.tensor(EXTREMES + [-value for value in EXTREMES])[picks]
        chosen = torch.rand(values.shape, generator=self.generator) < fraction
        self.leaves.append(torch.where(chosen, extremes, values).to(self.device).requires_grad_())
        return self.leaves[-1]

    def uniform(self, low, high, *shape):
        values = low + (high - low) * torch.rand(shape, generator=self.generator)
        return self.corrupt(values, fraction=0.02 if self.seed % 2 else 0.3)

    def camera(self):
        viewmat = torch.eye(4)
        viewmat[2, 3] = 3
        intrinsics = torch.tensor([[30, 0, WIDTH / 2], [0, 30, HEIGHT / 2], [0, 0, 1]])
        fraction = 0.1 if self.seed % 4 > 1 else 0
        model = ("pinhole", "ortho", "fisheye")[self.seed % 3]
        return ops.Camera(
            self.corrupt(viewmat, fraction), self.corrupt(intrinsics, fraction), WIDTH, HEIGHT, model
        )


def gaussians2d(fuzzer):
    means, cholesky = fuzzer.uniform(0, WIDTH, COUNT, 2), fuzzer.uniform(-3, 3, COUNT, 3)
    return [ops.gaussians2d(means, cholesky, fuzzer.uniform(0, 1, COUNT, 5), WIDTH, HEIGHT)]


def gaussians3d(fuzzer):
    means, quats = fuzzer.uniform(-1, 1, COUNT, 3), fuzzer.uniform(-1, 1, COUNT, 4)
    scales, opacities = fuzzer.uniform(0, 0.3, COUNT, 3), fuzzer.uniform(0, 1, COUNT)
    sh = fuzzer.uniform(-1, 1, COUNT, 4, 3)
    return ops.gaussians3d(means, quats, scales, opacities, sh, fuzzer.camera(), sh_degree=1)


def spheres(fuzzer):
    positions, radii = fuzzer.uniform(-1, 1, COUNT, 3), fuzzer.uniform(0, 0.4, COUNT)
    features, opacities = fuzzer.uniform(0, 1, COUNT, 5), fuzzer.uniform(0, 1, COUNT)
    return ops.spheres(positions, radii, features, fuzzer.camera(), opacities)


def points(fuzzer):
    positions, radii = fuzzer.uniform(-1, 1, COUNT, 3), fuzzer.uniform(0, 15, COUNT)
    features, opacities = fuzzer.uniform(0, 1, COUNT, 5), fuzzer.uniform(0, 1, COUNT)
    return ops.points(positions, radii, features, fuzzer.camera(), points_per_pixel=11, opacities=opacities)


def mvp(fuzzer):
    poses = (
        fuzzer.uniform(-1, 1, COUNT, 3),
        fuzzer.uniform(-1, 1, COUNT, 3, 3),
        fuzzer.uniform(3, 6, COUNT, 3),
    )
    template, warp = fuzzer.uniform(0, 1, COUNT, 2, 3, 2, 4), fuzzer.uniform(-1, 1, COUNT, 2, 2, 2, 3)
    # Without the cube, a vast box would rightly take a billion steps.
    return ops.mvp(*poses, template, fuzzer.camera(), 0.2, warp, volume_radius=1.5)


def hashgrid(fuzzer):
    x, table = fuzzer.uniform(0, 1, COUNT, 3), fuzzer.uniform(-1, 1, 400, 2)
    return [ops.hashgrid(x, table, [0, 300, 400], 4.0, 4, "fast_hash" if fuzzer.seed % 3 else "grid_hash")]


def searches(fuzzer):
    cloud, queries = fuzzer.uniform(0, 1, 10 * COUNT, 3).detach(), fuzzer.uniform(0, 1, COUNT, 3).detach()
    return [*ops.knn(cloud, queries, 5), ops.farthest_points(cloud, COUNT)]


def ssim(fuzzer):
    return [ops.ssim(fuzzer.uniform(0, 1, HEIGHT, WIDTH, 3), fuzzer.uniform(0, 1, HEIGHT, WIDTH, 3))]


def forward_backward(op, device, seed):
    fuzzer = Fuzzer(device, seed)
    outputs = list(op(fuzzer))
    inputs = list(fuzzer.leaves)
    if differentiable := [output for output in outputs if output.requires_grad]:
        grad_outputs = [fuzzer.uniform(-1, 1, *output.shape) for output in differentiable]
        outputs += torch.autograd.grad(differentiable, inputs, grad_outputs)
    return outputs


@pytest.mark.parametrize("op", [gaussians2d, gaussians3d, spheres, points, mvp, hashgrid, searches, ssim])
def test_both_passes_terminate_and_are_deterministic(device, deterministic_mode, op):
    for seed in range(TRIALS):
        first, second = forward_backward(op, device, seed), forward_backward(op, device, seed)
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("level", [1e12, 1e16, math.inf, math.nan])
def test_the_loss_of_a_huge_render_is_not_negative(device, level):
    generator = torch.Generator().manual_seed(0)
    photo_uint8 = torch.randint(256, (50, 75, 3), generator=generator, dtype=torch.uint8).to(device)
    rendered = (level * (1 + 1e-6 * torch.rand(photo_uint8.shape, generator=generator))).to(device)
    errors, background = rendered.new_zeros(2, dtype=torch.int64), rendered.new_zeros(3)
    photo = kernels.ssim.PhotometricLoss(
        launch_context(rendered.device),
        to_dlpack(photo_uint8),
        None,
        to_dlpack(background),
        to_dlpack(errors),
        0,
        0,
        1,
    )
    photo.loss_and_grad(to_dlpack(rendered), to_dlpack(torch.empty_like(rendered)))
    assert (errors >= 0).all()
