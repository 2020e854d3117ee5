"""Seeded random 3D Gaussians, in front of a camera with a random pose and asymmetric intrinsics."""

import math

import torch

from tests.reference.gaussians3d import quat_to_rotmat

NAMES = ("means", "quats", "scales", "opacities", "colors", "viewmat", "K")


def random_gaussians(
    count, width, height, *, row=(3,), sigmas=(0.3, 6.0), model="pinhole", spread=1.3, seed=0
):
    """The op's input tensors by name. `sigmas` is in pixels, and `spread` in half image sizes."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low, high, *shape):
        return low + (high - low) * torch.rand(*shape, generator=generator)

    side = max(width, height, 8)
    focal = torch.tensor([0.9, 0.8]) * side / (3 if model == "ortho" else 1)
    principal = torch.tensor([0.45 * width, 0.56 * height])
    K = torch.tensor([[focal[0], 0, principal[0]], [0, focal[1], principal[1]], [0, 0, 1]])
    viewmat = torch.eye(4)
    viewmat[:3, :3] = quat_to_rotmat(torch.randn(1, 4, generator=generator))[0]
    viewmat[:3, 3] = uniform(-1, 1, 3)

    depths = 2 + 2 * (torch.randperm(count, generator=generator)[:, None] + 0.5) / max(count, 1)
    pixel = 1 / focal * (1 if model == "ortho" else depths)
    pixels = (1 + uniform(-spread, spread, count, 2)) * torch.tensor([width, height]) / 2
    points = torch.cat([(pixels - principal) * pixel, depths], 1)
    arrays = [
        (points - viewmat[:3, 3]) @ viewmat[:3, :3],
        torch.randn(count, 4, generator=generator),
        uniform(*map(math.log, sigmas), count, 3).exp() * pixel[..., :1],
        uniform(-0.05, 1.2, count).clamp(0, 1),
        torch.randn(count, *row, generator=generator) * 0.5,
    ]
    return dict(zip(NAMES, [*arrays, viewmat, K], strict=True))


def to_device(tensors, device):
    return {name: tensor.to(device) for name, tensor in tensors.items()}
