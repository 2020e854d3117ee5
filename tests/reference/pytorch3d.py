"""PyTorch3D's point rasteriser and compositors, written out in its own coordinates."""

import torch


def rasterize(clouds, radii, height, width, points_per_pixel):
    """The packed indices, depths and squared distances `(N, H, W, K)` of lists of NDC points and radii."""
    x, y = ((side - 1 - 2 * torch.arange(side).double()) / min(height, width) for side in (width, height))
    images, first = [], 0
    for points, radius in zip(clouds, radii, strict=True):
        dists = (x[None, :, None] - points[:, 0]) ** 2 + (y[:, None, None] - points[:, 1]) ** 2
        covers = (dists < radius**2) & (points[:, 2] > 0)
        order = points[:, 2].where(covers, torch.inf).argsort(dim=-1, stable=True)[..., :points_per_pixel]
        lists = first + order, points[order, 2], dists.gather(-1, order)
        images.append([values.where(covers.gather(-1, order), -1) for values in lists])
        first += len(points)
    return [torch.stack(each) for each in zip(*images, strict=True)]


def composite(mode, index, alphas, features):
    """Takes `(..., K)` and `(P, C)`, and returns `(..., C)`."""
    color, total, transmittance = 0, 0, 1
    for rows, alpha in zip(index.unbind(-1), alphas.where(index >= 0, 0)[..., None].unbind(-2), strict=True):
        color = color + alpha * features[rows] * (transmittance if mode == "alpha" else 1)
        total, transmittance = total + alpha, transmittance * (1 - alpha)
    return color / total.clamp(min=1e-4) if mode == "norm" else color
