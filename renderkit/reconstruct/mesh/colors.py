"""A mesh's vertex colours, or its UV atlas and baked texture, from the views that see each point."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from renderkit import ops
from renderkit.extras import import_optional
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.meshes import Mesh
from renderkit.ops.native import to_dlpack
from renderkit.reconstruct.mesh.depth_maps import DepthMaps

# xatlas's time grows faster than a mesh's faces, so it is given pieces of at most this many.
_PIECE_FACES = 1500
# Texels between two charts, for filtering.
_PADDING = 2
# Texels are found for triangles whose bounding boxes hold about this many at a time.
_TEXELS_PER_CHUNK = 2**20
# In texels: a texel this far outside a triangle is still filtered into it.
_TEXEL_REACH = 0.75
_TINY = 1e-12


def with_vertex_colors(mesh: Mesh, depth_maps: DepthMaps, tolerance: float) -> Mesh:
    """`tolerance` is how far from a view's surface a point may lie, and still be seen by it."""
    points, normals = (
        torch.tensor(array, dtype=torch.float32, device=depth_maps.device)
        for array in (mesh.vertices, mesh.normals)
    )
    return replace(mesh, colors=_observe(points, normals, depth_maps, tolerance).cpu().numpy())


def with_texture(mesh: Mesh, size: int, depth_maps: DepthMaps, tolerance: float) -> Mesh:
    """Bakes a texture of `size` x `size` into a mesh that has UVs."""
    assert mesh.uvs is not None
    vertices, normals, corners = (
        torch.tensor(array, dtype=torch.float32, device=depth_maps.device)
        for array in (mesh.vertices, mesh.normals, (mesh.uvs * (1, -1) + (0, 1)) * size)
    )
    faces = torch.from_numpy(mesh.faces).to(depth_maps.device)
    texels, rows = _rasterize(corners[faces], size)
    surface = vertices.new_empty(2, len(texels), 3)
    for first in range(0, len(texels), _TEXELS_PER_CHUNK):
        chunk = slice(first, first + _TEXELS_PER_CHUNK)
        triangles, xy = faces[rows[chunk]], torch.stack([texels[chunk] % size, texels[chunk] // size], 1)
        weights = _barycentrics(corners[triangles], xy)[0][..., None]
        for values, array in zip(surface, (vertices, normals), strict=True):
            values[chunk] = (array[triangles] * weights).sum(1)
    colors = _observe(surface[0], surface[1], depth_maps, tolerance).mul_(255).round_().byte().cpu().numpy()
    # The gaps take the nearest chart's colour, so that no mipmap shows a seam.
    sources = np.full(size * size, -1, np.int32)
    sources[texels.cpu().numpy()] = np.arange(len(texels))
    ndimage = import_optional("scipy.ndimage", "a mesh")
    nearest = ndimage.distance_transform_edt(
        sources.reshape(size, size) < 0, return_distances=False, return_indices=True
    )
    return replace(mesh, texture=colors[sources.reshape(size, size)[tuple(nearest)]])


def with_uvs(mesh: Mesh, size: int) -> Mesh:
    """Cuts the mesh into charts, and packs them for a texture of `size` x `size`. Seams repeat vertices."""
    assert mesh.normals is not None
    xatlas = import_optional("xatlas", "a mesh's texture")
    atlas, pieces = xatlas.Atlas(), []
    # xatlas's tolerances are absolute, so it gets edges of about unit length.
    edge = np.linalg.norm(np.subtract(*mesh.vertices[mesh.faces[:, :2].T]), axis=1).mean()
    for rows in _split(mesh.vertices[mesh.faces].mean(1), np.arange(len(mesh.faces))):
        used, corners = np.unique(mesh.faces[rows], return_inverse=True)
        vertices = (mesh.vertices[used] - mesh.vertices[used].mean(0)) / edge
        atlas.add_mesh(vertices.astype(np.float32), corners.reshape(-1, 3).astype(np.uint32))
        pieces.append(used)
    packing = xatlas.PackOptions()
    packing.resolution, packing.padding, packing.blockAlign = size, _PADDING, True
    atlas.generate(pack_options=packing)
    sources, faces, uvs, count = [], [], [], 0
    for index, used in enumerate(pieces):
        rows, piece_faces, piece_uvs = atlas[index]
        sources.append(used[rows])
        faces.append(piece_faces.astype(np.int64) + count)
        uvs.append(piece_uvs)
        count += len(rows)
    rows = np.concatenate(sources)
    return Mesh(mesh.vertices[rows], np.concatenate(faces), mesh.normals[rows], uvs=np.concatenate(uvs))


def _split(centers: Float64Array, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The faces' rows in compact pieces, by halving them along their longest axis."""
    if len(rows) <= _PIECE_FACES:
        return [rows]
    order = centers[rows, np.ptp(centers[rows], axis=0).argmax()].argsort(kind="stable")
    return [piece for half in np.array_split(rows[order], 2) for piece in _split(centers, half)]


def _rasterize(triangles: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The texels that triangles `(F, 3, 2)` cover or touch: each one's index and triangle."""
    low = (triangles.amin(1) - 0.5).floor().clamp(0, size - 1).long()
    sides = (triangles.amax(1) - 0.5).ceil().clamp(0, size - 1).long() - low + 1
    areas, device = sides.prod(1), triangles.device
    # For each texel, its distance outside the nearest triangle in the high bits, and that triangle.
    nearest = torch.full((size * size,), empty := 2**62, device=device)
    for rows in torch.arange(len(areas), device=device).chunk(
        math.ceil(int(areas.sum()) / _TEXELS_PER_CHUNK)
    ):
        repeated = rows.repeat_interleave(areas[rows])
        within = (
            torch.arange(len(repeated), device=device)
            - (areas[rows].cumsum(0) - areas[rows])[repeated - rows[0]]
        )
        xy = low[repeated] + torch.stack([within % sides[repeated, 0], within // sides[repeated, 0]], 1)
        outside = _barycentrics(triangles[repeated], xy)[1]
        keys = ((outside * 1024).long() << 32 | repeated).where(outside <= _TEXEL_REACH, empty)
        nearest.scatter_reduce_(0, xy[:, 1] * size + xy[:, 0], keys, "amin")
    texels = (nearest < empty).nonzero()[:, 0]
    return texels, nearest[texels] & 2**32 - 1


def _barycentrics(triangles: Tensor, texels: Tensor) -> tuple[Tensor, Tensor]:
    """The barycentrics of texels' centres, clamped into their triangles, and their distances outside."""
    offsets = triangles - (texels[:, None] + 0.5)
    first, second = offsets.roll(-1, 1), offsets.roll(-2, 1)
    areas = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
    areas = areas * areas.sum(1, keepdim=True).sign()
    outside = (-areas / (first - second).norm(dim=2).clamp(min=_TINY)).amax(1).clamp(min=0)
    weights = areas.clamp(min=_TINY)
    return weights / weights.sum(1, keepdim=True), outside


def _observe(points: Tensor, normals: Tensor, depth_maps: DepthMaps, tolerance: float) -> Tensor:
    """`(N, 3)`: the points' colours, from 0 to 1. An unseen point takes the nearest seen one's."""
    sums = points.new_zeros(len(points), 4)
    for depth_map in depth_maps.each("baking colours"):
        depth_map.native(tolerance).add_colors(
            *map(to_dlpack, (depth_map.color / 255, points, normals, sums))
        )
    is_seen = sums[:, 3] > 0
    colors = (sums[:, :3] / sums[:, 3:]).where(is_seen[:, None], 0.5)
    if is_seen.any() and not is_seen.all():
        colors[~is_seen] = colors[is_seen][ops.knn(points[is_seen], points[~is_seen], 1)[0][:, 0]]
    return colors
