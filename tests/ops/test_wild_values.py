"""Every op on arrays strewn with wild values, in any mixture. `.ci/sanitize` shows what the kernels touch."""

import math

import pytest
import torch

from renderkit import ops
from renderkit.ops.native import kernels, place_of, view

WILD = [math.nan, math.inf, 0.0, 1e-42, 1e-30, 1e-19, 1e-6, 1e6, 2.0**31, 1e19, 1e30, 3e38]
COUNT, WIDTH, HEIGHT, TRIALS = 70, 37, 21, 12


class Draws:
    """Arrays of which a share of the values are wild."""

    def __init__(self, device, seed):
        self.device, self.seed, self.leaves = device, seed, []
        self.generator = torch.Generator().manual_seed(seed)

    def strewn(self, values, share):
        picks = torch.randint(2 * len(WILD), values.shape, generator=self.generator)
        wild = torch.tensor(WILD + [-value for value in WILD])[picks]
        chosen = torch.rand(values.shape, generator=self.generator) < share
        self.leaves.append(torch.where(chosen, wild, values).to(self.device).requires_grad_())
        return self.leaves[-1]

    def between(self, low, high, *shape):
        values = low + (high - low) * torch.rand(shape, generator=self.generator)
        return self.strewn(values, share=0.02 if self.seed % 2 else 0.3)

    def camera(self):
        viewmat = torch.eye(4)
        viewmat[2, 3] = 3
        intrinsics = torch.tensor([[30, 0, WIDTH / 2], [0, 30, HEIGHT / 2], [0, 0, 1]])
        share = 0.1 if self.seed % 4 > 1 else 0
        model = ("pinhole", "ortho", "fisheye")[self.seed % 3]
        return ops.Camera(self.strewn(viewmat, share), self.strewn(intrinsics, share), WIDTH, HEIGHT, model)


def gaussians2d(draw):
    means, cholesky = draw.between(0, WIDTH, COUNT, 2), draw.between(-3, 3, COUNT, 3)
    return [ops.gaussians2d(means, cholesky, draw.between(0, 1, COUNT, 5), WIDTH, HEIGHT)]


def gaussians3d(draw):
    means, quats = draw.between(-1, 1, COUNT, 3), draw.between(-1, 1, COUNT, 4)
    scales, opacities = draw.between(0, 0.3, COUNT, 3), draw.between(0, 1, COUNT)
    harmonics = draw.between(-1, 1, COUNT, 4, 3)
    return ops.gaussians3d(means, quats, scales, opacities, harmonics, draw.camera(), sh_degree=1)


def spheres(draw):
    positions, radii = draw.between(-1, 1, COUNT, 3), draw.between(0, 0.4, COUNT)
    features, opacities = draw.between(0, 1, COUNT, 5), draw.between(0, 1, COUNT)
    return ops.spheres(positions, radii, features, draw.camera(), opacities)


def points(draw):
    positions, radii = draw.between(-1, 1, COUNT, 3), draw.between(0, 15, COUNT)
    features, opacities = draw.between(0, 1, COUNT, 5), draw.between(0, 1, COUNT)
    return ops.points(positions, radii, features, draw.camera(), points_per_pixel=11, opacities=opacities)


def mvp(draw):
    poses = draw.between(-1, 1, COUNT, 3), draw.between(-1, 1, COUNT, 3, 3), draw.between(3, 6, COUNT, 3)
    template, warp = draw.between(0, 1, COUNT, 2, 3, 2, 4), draw.between(-1, 1, COUNT, 2, 2, 2, 3)
    # Without the cube, a vast box would rightly take a billion steps.
    return ops.mvp(*poses, template, draw.camera(), 0.2, warp, volume_radius=1.5)


def hashgrid(draw):
    x, table = draw.between(0, 1, COUNT, 3), draw.between(-1, 1, 400, 2)
    return [ops.hashgrid(x, table, [0, 300, 400], 4.0, 4, "fast_hash" if draw.seed % 3 else "grid_hash")]


def searches(draw):
    cloud, queries = draw.between(0, 1, 10 * COUNT, 3).detach(), draw.between(0, 1, COUNT, 3).detach()
    return [*ops.knn(cloud, queries, 5), ops.farthest_points(cloud, COUNT)]


def ssim(draw):
    return [ops.ssim(draw.between(0, 1, HEIGHT, WIDTH, 3), draw.between(0, 1, HEIGHT, WIDTH, 3))]


def both_passes(op, device, seed):
    draw = Draws(device, seed)
    outputs = list(op(draw))
    inputs = list(draw.leaves)
    if ends := [output for output in outputs if output.requires_grad]:
        upstream = [draw.between(-1, 1, *end.shape) for end in ends]
        outputs += torch.autograd.grad(ends, inputs, upstream)
    return outputs


@pytest.mark.parametrize("op", [gaussians2d, gaussians3d, spheres, points, mvp, hashgrid, searches, ssim])
def test_both_passes_end_and_repeat(device, repeatable, op):
    for seed in range(TRIALS):
        first, second = both_passes(op, device, seed), both_passes(op, device, seed)
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("level", [1e12, 1e16, math.inf, math.nan])
def test_the_loss_of_a_vast_render_is_not_negative(device, level):
    generator = torch.Generator().manual_seed(0)
    levels = torch.randint(256, (50, 75, 3), generator=generator, dtype=torch.uint8).to(device)
    drawn = (level * (1 + 1e-6 * torch.rand(levels.shape, generator=generator))).to(device)
    errors, background = drawn.new_zeros(2, dtype=torch.int64), drawn.new_zeros(3)
    photo = kernels.ssim.Photo(
        place_of(drawn.device), view(levels), None, view(background), view(errors), 0, 0, 1
    )
    photo.compare(view(drawn), view(torch.empty_like(drawn)))
    assert (errors >= 0).all()
