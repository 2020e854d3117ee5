"""Spheres and points in plain float64 torch: every primitive at every pixel, with gradients by autograd.

Each also gives a mask of the pixels that are not so close to a threshold that float32 could fall on its other
side.
"""

import math

import torch

_MARGIN = 1e-3


def _pixel_centers(K, width, height):
    """The pixels' centres as `(H, W, 1, 2)`."""
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([columns, rows], -1).to(K)[:, :, None] + 0.5


def _safe_sqrt(square):
    """A square root whose value and gradient are zero at zero and below."""
    return torch.where(square > 0, square.where(square > 0, 1).sqrt(), 0)


def _mean_depth(weights, depths):
    total = weights.sum(-1)
    return ((weights * depths).sum(-1) / total.where(total > 0, 1)).where(total > 0, 0)


def _directions(normalized, model):
    if model == "pinhole":
        return torch.nn.functional.normalize(torch.nn.functional.pad(normalized, (0, 1), value=1), dim=-1)
    angle = (normalized.square().sum(-1, keepdim=True) + 1e-30).sqrt()
    return torch.cat([normalized * (angle / math.pi).sinc(), angle.cos()], -1)


def sphere_hits(positions, radii, viewmat, K, width, height, model, near, far):
    """The hits, their closeness k, ray distance and camera z, each `(H, W, N)`, and the stable pixels."""
    c, focal = positions @ viewmat[:3, :3].T + viewmat[:3, 3], K.diagonal()[:2]
    radii = radii * viewmat[:3, :3].norm() / math.sqrt(3)
    normalized = (_pixel_centers(K, width, height) - K[:2, 2]) / focal
    if model == "ortho":
        distance, pixel, ray_z = c[:, 2], 1 / focal.prod().abs().sqrt(), 1
        q = _safe_sqrt((c[:, :2] - normalized).square().sum(-1))
        closest, miss = distance, q * q
    else:
        distance, d = c.norm(dim=1), _directions(normalized, model)
        pixel, ray_z = distance / focal.prod().abs().sqrt(), d[..., 2]
        q = _safe_sqrt((c - distance[:, None] * d).square().sum(-1))
        closest = (c * d).sum(-1)
        miss = distance**2 - closest**2
    visible = (c[:, 2] > 0) & (near <= distance - radii) & (distance - radii <= far)
    dot = (radii < pixel) & (q < 0.75 * pixel)
    hit = visible & (dot | (q < radii))
    if model == "fisheye":
        hit &= normalized.norm(dim=-1) <= math.pi
    z = closest - _safe_sqrt(radii**2 - miss)
    close = ((q / radii - 1).abs() < _MARGIN) | ((radii < pixel) & ((q / pixel - 0.75).abs() < _MARGIN))
    return hit, torch.where(dot, 1, 1 - q / radii), z, z * ray_z, ~(close & visible).any(-1)


def spheres(
    positions, radii, features, viewmat, K, width, height, opacities=1.0, background=0.0, model="pinhole",
    gamma=1e-4, near=0.01, far=100.0, background_depth=1e-6, n_track=None,
):  # fmt: skip
    """Renders spheres. With `n_track`, only that many of each pixel's nearest hits pass a gradient."""
    hit, k, z, depths, stable = sphere_hits(positions, radii, viewmat, K, width, height, model, near, far)
    exponents = torch.where(hit, opacities * (far - z) / (far - near) / gamma, -math.inf)
    max_exponent = exponents.amax(-1).clamp(min=background_depth / gamma).detach()
    weights = opacities * k.where(hit, 0) * (exponents - max_exponent[..., None]).exp()
    colors = weights[..., None] * features
    if n_track:
        passes = z.where(hit, math.inf).argsort(-1).argsort(-1) < n_track
        weights, colors = (
            weights.where(passes, weights.detach()),
            colors.where(passes[..., None], colors.detach()),
        )
    background_weight = (background_depth / gamma - max_exponent).exp()
    total = weights.sum(-1) + background_weight
    color = (colors.sum(-2) + background_weight[..., None] * background) / total[..., None]
    return color, weights.sum(-1) / total, _mean_depth(weights, depths), stable


def fragments(positions, radii, viewmat, K, width, height, model, points_per_pixel, near=0.0, far=math.inf):
    """Indices, depths and squared distances, each `(H, W, M)` padded with -1, and the stable pixels."""
    c = positions @ viewmat[:3, :3].T + viewmat[:3, 3]
    flat, z = c[:, :2], c[:, 2]
    if model == "fisheye":
        radial = (flat.square().sum(1) + 1e-30).sqrt()
        flat = flat * (torch.atan2(radial, z) / radial)[:, None]
    elif model == "pinhole":
        flat = flat / z[:, None]
    dist2 = (_pixel_centers(K, width, height) - (flat * K.diagonal()[:2] + K[:2, 2])).square().sum(-1)
    visible = (z > near) & (z <= far)
    covers = visible & (dist2 < radii**2)
    stable = ~(visible & ((dist2.sqrt() - radii).abs() < _MARGIN / 10)).any(-1)
    order = z.expand_as(dist2).where(covers, math.inf).argsort(dim=-1, stable=True)[..., :points_per_pixel]
    valid, padding = covers.gather(-1, order), (0, points_per_pixel - order.shape[-1])
    lists = order, z[order], dist2.gather(-1, order)
    return *(torch.nn.functional.pad(one.where(valid, -1), padding, value=-1) for one in lists), stable


def points(
    positions, radii, features, viewmat, K, width, height, opacities=None, background=0.0, model="pinhole",
    mode="alpha", points_per_pixel=8, **planes,
):  # fmt: skip
    rows, z, dist2, stable = fragments(
        positions, radii, viewmat, K, width, height, model, points_per_pixel, **planes
    )
    peaks = (rows >= 0) * (1.0 if opacities is None else opacities[rows])
    a = (1 - dist2 / radii[rows] ** 2) * peaks
    transmittance = torch.nn.functional.pad(1 - a, (1, 0), value=1).cumprod(-1)
    weights = a * transmittance[..., :-1] if mode == "alpha" else a
    color = (weights[..., None] * features[rows]).sum(-2)
    if mode == "norm":
        color = color / a.sum(-1, keepdim=True).clamp(min=1e-4)
    # Just inside a rim, a mean over the weights is all rounding.
    stable &= a.sum(-1) >= 30 * _MARGIN * peaks.sum(-1)
    return (
        color.where(rows[..., :1] >= 0, background),
        1 - transmittance[..., -1],
        _mean_depth(weights, z),
        stable,
    )
