"""MVP objects and 3D Gaussians together, in float64: every pair of a sample and a Gaussian in every pixel."""

import math

import torch

from tests.reference import gaussians3d, mvp


def render(objects, gaussians, viewmat, K, width, height, step, steps, model="pinhole", depth_limit=math.inf):
    """Colour, alpha, depth, and the pixels that rounding cannot change much.

    `objects` has the tensors, the fade's scale, its exponent and the stride of each. `gaussians` has the
    arguments of `gaussians3d.composite_weights` up to the camera, or is None.
    """
    rays = mvp.camera_rays(viewmat, K, width, height, model, math.inf)
    samples = []
    for tensors, *fade, stride in objects:
        alpha, rgbz, borderline = mvp.sample(
            tensors, rays, step, *fade, lambda x: x @ viewmat[2, :3] + viewmat[2, 3], 0.0, depth_limit, steps
        )
        samples.append((alpha * stride * (torch.arange(steps) % stride == 0), rgbz, borderline))
    weights, rgbz_all, unstable = mvp.saturate(*map(torch.cat, zip(*samples, strict=True)))

    if gaussians:
        splat_weights, colors, depths, stable = gaussians3d.composite_weights(
            *gaussians, viewmat, K, width, height, model=model
        )
        splat_weights = splat_weights.flatten(0, 1) * (depths < torch.as_tensor(depth_limit).reshape(-1, 1))
        thickness = step * (rays[1] @ viewmat[2, :3]).reshape(-1, 1, 1)
        # (rays, samples, Gaussians): how much of a sample's step lies in front of a Gaussian.
        ahead = (depths - rgbz_all[..., 3:]) / thickness + 0.5
        at_a_kink = ((ahead - 0.5).abs() - 0.5).abs() < 1e-4
        unstable |= ~stable.flatten() | (at_a_kink & (weights[..., None] * splat_weights[:, None] != 0)).any(
            (1, 2)
        )
        ahead, transmittance = ahead.clamp(0, 1), 1 - weights.sum(1, keepdim=True)
        transmittance = transmittance.where(
            transmittance.abs() > 1e-12, 0
        )  # a saturated ray's, but for rounding
        weights = torch.cat(
            [
                weights * (1 - (splat_weights[:, None] * (1 - ahead)).sum(2)),
                splat_weights * (transmittance + (weights[..., None] * (1 - ahead)).sum(1)),
            ],
            1,
        )
        rgbz_all = torch.cat(
            [rgbz_all, torch.cat([colors, depths[:, None]], 1).expand(len(splat_weights), -1, -1)], 1
        )
    total, alpha = (weights[..., None] * rgbz_all).sum(1), weights.sum(1)
    outputs = total[:, :3], alpha, total[:, 3] / alpha.clamp(min=1e-10), ~unstable
    return [output.unflatten(0, (height, width)) for output in outputs]
