"""Dense float64 evaluations, straight from the formulas. Autograd gives their gradients."""

import math

import torch

CUTOFF = math.sqrt(2 * math.log(255))


def cholesky_distances(means, cholesky, width, height):
    """The squared Mahalanobis distance q of each Gaussian at each pixel, as (N, H, W)."""
    x, y = (column[:, None, None] for column in means.unbind(1))
    l11, l21, l22 = (column[:, None, None] for column in cholesky.unbind(1))
    u = (torch.arange(width, dtype=torch.float64) + 0.5 - x) / l11
    v = (torch.arange(height, dtype=torch.float64)[:, None] + 0.5 - y - l21 * u) / l22
    return u * u + v * v


def render_cholesky(means, cholesky, colors, width, height, cutoff=CUTOFF):
    q = cholesky_distances(means, cholesky, width, height)
    return torch.einsum("nhw,nc->hwc", torch.exp(-q / 2) * (q <= cutoff**2), colors)


def render_sigma_rho(sigmas, coords, colors, image_size, dmax=math.inf):
    height, width = image_size
    x, y = (column[:, None, None] for column in coords.unbind(1))
    sigma_x, sigma_y, rho = (column[:, None, None] for column in sigmas.unbind(1))
    dx = torch.linspace(-1, 1, width, dtype=torch.float64) - x
    dy = torch.linspace(-1, 1, height, dtype=torch.float64)[:, None] - y
    u, v = dx / sigma_x, dy / sigma_y
    q = (u * u - 2 * rho * u * v + v * v) / (1 - rho * rho)
    return torch.einsum("nhw,nc->hwc", torch.exp(-q / 2) * (dx.abs() <= dmax) * (dy.abs() <= dmax), colors)


def render_axes(means, scales, angles, colors, width, height, cutoff):
    """Renders from the scene format's standard deviations and angles."""
    dx = torch.arange(width, dtype=torch.float64) + 0.5 - means[:, 0, None, None]
    dy = torch.arange(height, dtype=torch.float64)[:, None] + 0.5 - means[:, 1, None, None]
    radians = torch.deg2rad(angles)[:, None, None]
    along = (dx * radians.cos() + dy * radians.sin()) / scales[:, 0, None, None]
    across = (dy * radians.cos() - dx * radians.sin()) / scales[:, 1, None, None]
    q = along * along + across * across
    return torch.einsum("nhw,nc->hwc", torch.exp(-q / 2) * (q <= cutoff**2), colors)
