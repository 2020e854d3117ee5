"""MVP objects and 3D Gaussians together, in float64: every pair of a sample and a Gaussian in every pixel."""

import math

import torch

from tests.reference import gaussians3d, mvp


def render(objects, gaussians, viewmat, K, width, height, step, steps, model="pinhole", limit=math.inf):
    """Colour, alpha, depth, and the pixels that rounding cannot change much.

    `objects` has the tensors, the fade's scale, its exponent and the stride of each. `gaussians` has the
    arguments of `gaussians3d.blend_weights` up to the camera, or is None.
    """
    rays = mvp.camera_rays(viewmat, K, width, height, model, math.inf)
    samples = []
    for tensors, *fade, stride in objects:
        alpha, shade, doubtful = mvp.sample(
            tensors, rays, step, *fade, lambda x: x @ viewmat[2, :3] + viewmat[2, 3], 0.0, limit, steps
        )
        samples.append((alpha * stride * (torch.arange(steps) % stride == 0), shade, doubtful))
    weights, shades, unstable = mvp.saturate(*map(torch.cat, zip(*samples, strict=True)))

    if gaussians:
        own, colors, depths, stable = gaussians3d.blend_weights(
            *gaussians, viewmat, K, width, height, model=model
        )
        own = own.flatten(0, 1) * (depths < torch.as_tensor(limit).reshape(-1, 1))
        thickness = step * (rays[1] @ viewmat[2, :3]).reshape(-1, 1, 1)
        # (rays, samples, Gaussians): how much of a sample's step lies in front of a Gaussian.
        ahead = (depths - shades[..., 3:]) / thickness + 0.5
        at_a_kink = ((ahead - 0.5).abs() - 0.5).abs() < 1e-4
        unstable |= ~stable.flatten() | (at_a_kink & (weights[..., None] * own[:, None] != 0)).any((1, 2))
        ahead, clear = ahead.clamp(0, 1), 1 - weights.sum(1, keepdim=True)
        clear = clear.where(clear.abs() > 1e-12, 0)  # a saturated ray's, but for rounding
        weights = torch.cat(
            [
                weights * (1 - (own[:, None] * (1 - ahead)).sum(2)),
                own * (clear + (weights[..., None] * (1 - ahead)).sum(1)),
            ],
            1,
        )
        shades = torch.cat([shades, torch.cat([colors, depths[:, None]], 1).expand(len(own), -1, -1)], 1)
    total, alpha = (weights[..., None] * shades).sum(1), weights.sum(1)
    planes = total[:, :3], alpha, total[:, 3] / alpha.clamp(min=1e-10), ~unstable
    return [plane.unflatten(0, (height, width)) for plane in planes]
