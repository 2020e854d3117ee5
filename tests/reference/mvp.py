"""MVP by brute force, in float64: every box at every step of every ray, with gradients by autograd."""

import math

import torch
from torch.nn import functional

# A sample this near a face, a cell boundary or saturation could fall on the other side in float32.
MARGIN = 2e-6


def camera_rays(viewmat, K, width, height, model="pinhole", volume_radius=1.0):
    v, u = torch.meshgrid(
        [torch.arange(side, dtype=K.dtype) + 0.5 for side in (height, width)], indexing="ij"
    )
    x, y = (u - K[0, 2]) / K[0, 0], (v - K[1, 2]) / K[1, 1]
    start = torch.zeros(height, width, 3, dtype=x.dtype)
    direction = torch.stack([x, y, torch.ones_like(x)], -1)
    if model == "ortho":
        start, direction = torch.stack([x, y, 0 * x], -1), start + torch.tensor([0, 0, 1])
    elif model == "fisheye":
        angle = (x * x + y * y + 1e-300).sqrt()
        direction = torch.stack([x * angle.sin() / angle, y * angle.sin() / angle, angle.cos()], -1)
    to_world = viewmat[:3, :3].inverse().T
    origins = (start - viewmat[:3, 3]) @ to_world
    directions = functional.normalize(direction.to(x) @ to_world, dim=-1)
    if volume_radius == math.inf:
        return origins, directions, torch.tensor([0, math.inf]).expand(height, width, 2).to(x)
    safe_directions = torch.where(directions == 0, 1e-100, directions)
    low, high = (-volume_radius - origins) / safe_directions, (volume_radius - origins) / safe_directions
    enter, leave = torch.minimum(low, high).amax(-1).clamp(min=0), torch.maximum(low, high).amin(-1)
    return origins, directions, torch.stack([enter, leave], -1)


def _trilinear(grids, positions):
    """Samples (N, Z, Y, X, C) grids at (N, R, S, 3), and flags the positions near a cell boundary."""
    values = functional.grid_sample(grids.movedim(-1, 1), positions[:, None], align_corners=True)
    cells = torch.tensor(grids.shape[1:4]).flip(0) - 1
    index = (positions + 1) / 2 * cells
    return values[:, :, 0].movedim(1, -1), ((index - index.round()).abs() < MARGIN * cells).any(-1)


def sample(
    tensors, rays, step, fade_scale=8.0, fade_exponent=8.0, to_depth=None, near=-math.inf, far=math.inf,
    steps=None,
):  # fmt: skip
    """Each sample's opacity, colour and depth, and whether it is borderline, as `(boxes, rays, steps)`."""
    positions, rotations, inverse_scales = (
        tensors[key] for key in ("positions", "rotations", "inverse_scales")
    )
    origins, directions, spans = (array.reshape(-1, 1, array.shape[-1]) for array in rays)
    max_distance = (origins - positions).norm(dim=-1) + 3 * (1 / inverse_scales).norm(dim=-1)
    furthest = torch.minimum(spans[..., 1], max_distance.amax(1, keepdim=True) / directions.norm(dim=-1))
    steps = steps or max(int((furthest - spans[..., 0]).max().item() / step) + 2, 1)
    t = spans[..., 0] + step * torch.arange(steps, dtype=torch.float64)
    points = origins + t[..., None] * directions
    z = t if to_depth is None else to_depth(points)
    far = torch.as_tensor(far).reshape(-1, 1)
    range_margin = torch.stack([spans[..., 1] + 1e-5 - t, z - near + 1e-300, far - z]).amin(0)

    y = (
        torch.einsum("nrsi,nij->nrsj", points - positions[:, None, None], rotations)
        * inverse_scales[:, None, None]
    )
    depth_inside = torch.minimum(1 - y.abs().amax(-1), range_margin)
    y = torch.where(depth_inside[..., None] > 0, y, 0.123)
    coords, near_warp_boundary = _trilinear(tensors["warp"], y) if "warp" in tensors else (y, False)
    voxel, near_template_boundary = _trilinear(tensors["template"], coords)
    alpha = (
        voxel[..., 3]
        * torch.exp(-fade_scale * (y.abs() ** fade_exponent).sum(-1))
        * step
        * (depth_inside > 0)
    )
    borderline = (depth_inside.abs() < MARGIN * inverse_scales.abs().max()) & (range_margin != 1e-300)
    borderline |= (near_warp_boundary | near_template_boundary) & (depth_inside > 0)

    return alpha, torch.cat([voxel[..., :3], z.expand_as(alpha)[..., None]], -1), borderline


def saturate(*samples):
    """Weights and values as `(rays, samples)`, ordered by step and then by box, and the unstable rays."""
    alpha, rgbz, borderline = (values.movedim(0, 2).flatten(1, 2) for values in samples)
    after = alpha.cumsum(1)
    ended = (after >= 1).cumsum(1)
    last = (ended == 1) & (after >= 1)
    weights = torch.where(ended == 0, alpha, torch.where(last, 1 - after + alpha, 0))
    return weights, rgbz, ((borderline | ((after - 1).abs() < 10 * MARGIN)) & ((ended == 0) | last)).any(1)


def march(tensors, rays, step, **options):
    """Gives colour, alpha, depth, and the rays that rounding cannot change much."""
    shape = rays[0].shape[:-1]
    weights, rgbz, unstable = saturate(*sample(tensors, rays, step, **options))
    total, coverage = (weights[..., None] * rgbz).sum(1), weights.sum(1)
    depth = torch.where(coverage > 0, total[:, 3] / torch.where(coverage > 0, coverage, 1), 0)
    # A mean under weights that nearly cancel is lost in rounding.
    unstable |= coverage.abs() < 0.05 * weights.abs().sum(1)
    return (
        total[:, :3].reshape(*shape, 3),
        coverage.reshape(shape),
        depth.reshape(shape),
        ~unstable.reshape(shape),
    )


def render(tensors, width, height, step, model="pinhole", volume_radius=1.0, near=0.0, **options):
    """Renders through the tensors' rays if they have any, or else through their camera."""
    if "origins" in tensors:
        return march(tensors, [tensors[key] for key in ("origins", "directions", "spans")], step, **options)
    viewmat = tensors["viewmat"]
    rays = camera_rays(viewmat, tensors["K"], width, height, model, volume_radius)
    return march(
        tensors, rays, step, to_depth=lambda x: x @ viewmat[2, :3] + viewmat[2, 3], near=near, **options
    )
