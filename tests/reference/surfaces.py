"""Planes, the surface losses and TSDF fusion in plain float64 torch, with gradients by autograd."""

import torch
from torch.nn import functional

from tests.reference import gaussians3d


def rays(K, width, height, model):
    """Origins and directions `(H, W, 3)`, whose parameter is the camera z."""
    y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    xy = (torch.stack([x, y], 2).double() - K[:2, 2]) / K.diagonal()[:2]
    if model == "fisheye":
        angle = xy.norm(dim=2, keepdim=True)
        xy = xy * angle.tan() / angle
    lateral, forward = functional.pad(xy, (0, 1)), torch.tensor([0.0, 0, 1])
    return (lateral, forward + 0 * lateral) if model == "ortho" else (0 * lateral, lateral + forward)


def project(points, K, model):
    xy, z = points[..., :2], points[..., 2:]
    radius = xy.norm(dim=-1, keepdim=True)
    xy = {"pinhole": xy / z, "ortho": xy, "fisheye": xy * radius.atan2(z) / radius}[model]
    return xy * K.diagonal()[:2] + K[:2, 2]


def gaussian_geometry(means, covars, opacities, viewmat, K, width, height, model):
    """Normals, surface depth, and the pixels that are stable."""
    rotation = viewmat[:3, :3]
    points = means @ rotation.T + viewmat[:3, 3]
    toward = torch.tensor([0.0, 0, 1]).double().expand_as(points) if model == "ortho" else points
    normals = -functional.normalize(torch.linalg.solve(rotation @ covars @ rotation.T, toward), dim=1)
    planes = torch.cat([normals, -(normals * points).sum(1, keepdim=True)], 1)
    weights, planes, depths, stable = gaussians3d.composite_weights(
        means, covars, opacities, planes, viewmat, K, width, height, model=model
    )
    covered = weights.sum(2) > 0
    limits = 1.5 * (weights @ depths / weights.sum(2).where(covered, 1)).detach()[..., None]
    stable &= ~(((depths - limits).abs() < 1e-4) & (weights > 0)).any(2)
    weights = weights * (depths < limits)
    blended, expected = weights @ planes, weights @ depths / weights.sum(2).where(covered, 1)
    blended = blended.where(covered[..., None], 1)
    blended = blended / blended[..., :3].norm(dim=2, keepdim=True)
    normal, (origins, directions) = blended[..., :3], rays(K, width, height, model)
    slope, height_above = -(normal * directions).sum(2), blended[..., 3] + (normal * origins).sum(2)
    depth = torch.where(slope > 0.05, height_above / slope, (height_above + (0.05 - slope) * expected) / 0.05)
    return normal * covered[..., None], depth * covered, stable & ((slope - 0.05).abs() > 1e-3)


def bilinear(image, pixels):
    """Samples `(H, W)` at pixel coordinates. Also tells if all four pixels are inside and not negative."""
    x, y = (pixels - 0.5).unbind(-1)
    inside = (x >= 0) & (y >= 0) & (x < image.shape[1] - 1) & (y < image.shape[0] - 1)
    x, y = x.where(inside, 0), y.where(inside, 0)
    column, row = x.long(), y.long()
    a, b, c, d = (image[row + dy, column + dx] for dy in (0, 1) for dx in (0, 1))
    values = torch.lerp(a.lerp(b, x - column), c.lerp(d, x - column), y - row)
    return values, inside & (torch.stack([a, b, c, d]) >= 0).all(0)


def gray(view):
    levels = view.image[..., :3].cpu().double().sum(2)
    return levels if view.mask is None else levels.where(view.mask.cpu() > 127, -1)


def _camera(view):
    return view.camera.viewmat.cpu().double(), view.camera.K.cpu().double(), *view.camera[2:]


def _solid(depth, alpha, view):
    return (gray(view) >= 0) & (alpha > 0.5) & (depth > 0)


def normal_consistency(normal, depth, alpha, view):
    origins, directions = rays(*_camera(view)[1:])
    points, levels, solid = origins + depth[..., None] * directions, gray(view), _solid(depth, alpha, view)
    middle, before, after = slice(1, -1), slice(None, -2), slice(2, None)
    sides = (middle, before), (middle, after), (before, middle), (after, middle)
    left, right, up, down = sides
    from_depth = functional.normalize(
        torch.linalg.cross(points[down] - points[up], points[right] - points[left]), dim=2
    )
    edge = torch.maximum((levels[right] - levels[left]).abs(), (levels[down] - levels[up]).abs()) / 765
    distances = ((normal[middle, middle] - from_depth).square().sum(2) + 0.05**2).sqrt() - 0.05
    counts = torch.stack([solid[side] for side in (*sides, (middle, middle))]).all(0)
    return (distances * (1 - edge) ** 2 * counts).sum() / depth.numel()


def patch_consistency(normal, depth, alpha, view, stride, offset):
    viewmat, *intrinsics = _camera(view)
    directions, levels, (height, width) = rays(*intrinsics)[1], gray(view), depth.shape
    y, x = torch.cartesian_prod(
        torch.arange(offset // stride, height, stride), torch.arange(offset % stride, width, stride)
    ).T
    keep = (x >= 3) & (y >= 3) & (x < width - 3) & (y < height - 3) & _solid(depth, alpha, view)[y, x]
    y, x = y[keep], x[keep]
    dy, dx = torch.cartesian_prod(*[torch.arange(-3, 4)] * 2).T
    here, patch_rays = (array[y[:, None] + dy, x[:, None] + dx] for array in (levels, directions))
    variance = here.var(1, correction=0)
    textured = (here >= 0).all(1) & (variance > 0.25 * (variance + 4))
    center, n = depth[y, x, None] * directions[y, x], normal[y, x]
    points = patch_rays * ((center * n).sum(1, keepdim=True) / (patch_rays * n[:, None]).sum(2))[..., None]

    def is_facing(eye):
        return functional.cosine_similarity(n, eye - center) > 0.15

    total = 0
    for other in view.neighbors:
        other_viewmat, K, _, _, model = _camera(other)
        relative = other_viewmat @ viewmat.inverse()
        there, valid = bilinear(gray(other), project(points @ relative[:3, :3].T + relative[:3, 3], K, model))
        covariance = ((here - here.mean(1, keepdim=True)) * there).mean(1)
        cost = 1 - covariance / ((variance + 4) * (there.var(1, correction=0) + 4)).sqrt()
        valid = valid.all(1) & is_facing(torch.zeros(3)) & is_facing(relative.inverse()[:3, 3])
        total = total + (cost.clamp(max=0.5).where(valid, 0.5) * textured).sum()
    return total / (len(view.neighbors) * -(-height // stride) * -(-width // stride))


def depth_loss(depth, alpha, view, kind):
    prior = view.targets["depth"].cpu().double()
    known = (prior > 0) & _solid(depth, alpha, view)
    rendered, prior = depth[known], prior[known]
    if kind == "metric":
        return (rendered / prior).log().abs().sum() / depth.numel()
    rendered = 1 / rendered if kind == "inverse" else rendered
    weights, design = 1 / rendered.detach().clamp(min=1), torch.stack([prior, torch.ones_like(prior)], 1)
    solution = torch.linalg.lstsq(design * weights[:, None], (rendered.detach() * weights)[:, None]).solution
    return ((rendered - (design @ solution)[:, 0]) * weights).abs().sum() / depth.numel()


def normal_loss(normal, depth, alpha, view):
    prior = view.targets["normal"].cpu().double()
    return ((1 - (normal * prior).sum(2)) * prior.any(2) * _solid(depth, alpha, view)).mean()


def observe(points, depth_map, truncation):
    """Each point's distance along its ray to the surface, in truncations, or -inf; and how it is seen."""
    viewmat, K = (matrix.cpu().double() for matrix in depth_map.camera[:2])
    depths, model = depth_map.depth.cpu().double(), depth_map.camera.model
    local = points @ viewmat[:3, :3].T + viewmat[:3, 3]
    pixels = project(local, K, model)
    smooth, inside = bilinear(depths, pixels)
    column, row = pixels.where(inside[:, None], 0.5).long().T
    first_column, first_row = (pixels - 0.5).where(inside[:, None], 0).long().T
    corners = torch.stack([depths[first_row + dy, first_column + dx] for dy in (0, 1) for dx in (0, 1)])
    is_one_surface = (corners.amin(0) > 0) & (corners.amax(0) - corners.amin(0) < 2 * truncation)
    depth = smooth.where(is_one_surface, depths[row, column])
    ray = (
        torch.tensor([0.0, 0, 1]).double().expand_as(local)
        if model == "ortho"
        else functional.normalize(local)
    )
    distances = ((depth - local[:, 2]) / ray[:, 2] / truncation).where(
        inside & (depth > 0) & (local[:, 2] > 0), -torch.inf
    )
    return (
        distances,
        depth_map.normal.cpu().double()[row, column] / 127 @ viewmat[:3, :3],
        pixels,
        -ray @ viewmat[:3, :3],
    )


def integrate(points, depth_maps, truncation):
    """`(N, 5)`: the voxels at these points, as both sides' sums, their weights, and that of free space."""
    voxels, first_normals = points.new_zeros(len(points), 5), torch.zeros_like(points)
    for depth_map in depth_maps:
        along_ray, normals, _, to_camera = observe(points, depth_map, truncation)
        cosines = (normals * to_camera).sum(1).clamp(min=0)
        distances = along_ray.clamp(min=-9) * cosines
        weights = cosines * (1 + along_ray * cosines.clamp(min=0.5)).clamp(0, 1) * (distances < 1)
        first_normals = normals.where(voxels[:, 2:3] == 0, first_normals)
        sides = functional.one_hot(((normals * first_normals).sum(1) < -0.7).long(), 2) * weights[:, None]
        voxels += torch.column_stack([sides * distances[:, None], sides, cosines * (distances >= 1)])
    return voxels


def add_colors(points, normals, depth_map, truncation):
    """`(N, 4)`: what one view adds to the points' colours and weights."""
    distances, _, pixels, to_camera = observe(points, depth_map, truncation)
    weights = (normals * to_camera).sum(1).clamp(min=0) ** 4 * (1 - distances.abs()).clamp(min=0)
    colors = [bilinear(channel.cpu().double() / 255, pixels)[0] for channel in depth_map.color.unbind(2)]
    return torch.stack([*colors, torch.ones_like(weights)], 1) * weights[:, None]
