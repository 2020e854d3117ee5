"""Cropping a mesh, removing its islands, and decimating it."""

import numpy as np

from renderkit.extras import import_optional
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.meshes import Mesh

# A connected component is an island if it has under this fraction of the largest one's faces.
_ISLAND_FRACTION = 0.01
# fast-simplification's error thresholds are absolute, so it gets lengths in units of this many voxels.
_ERROR_UNIT_VOXELS = 300
# How fast those thresholds rise, in each round that is needed. A slow rise leaves fewer slivers.
_AGGRESSIVENESS = 5, 7, 9, 9


def crop(mesh: Mesh, box: Float64Array) -> Mesh:
    """The faces that lie wholly within the box."""
    inside = ((box[0] <= mesh.vertices) & (mesh.vertices <= box[1])).all(1)
    return mesh.select_faces(inside[mesh.faces].all(1))


def remove_islands(mesh: Mesh) -> tuple[Mesh, int]:
    """The mesh without its small connected components, and their number."""
    sparse, count = import_optional("scipy.sparse", "a mesh"), len(mesh.vertices)
    edges = mesh.faces[:, [0, 0]].ravel(), mesh.faces[:, 1:].ravel()
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), (count, count))
    labels = import_optional("scipy.sparse.csgraph", "a mesh").connected_components(graph, directed=False)[1]
    sizes = np.bincount(face_labels := labels[mesh.faces[:, 0]])
    is_island = sizes < _ISLAND_FRACTION * sizes.max()
    return mesh.select_faces(~is_island[face_labels]), int(is_island.sum())


def decimate(mesh: Mesh, faces: int, voxel_size: float) -> Mesh:
    """At most this many faces, by quadric error (Garland and Heckbert, 1997), unless its holes need more."""
    simplify = import_optional("fast_simplification", "a mesh").simplify
    unit, center = _ERROR_UNIT_VOXELS * voxel_size, mesh.vertices.mean(0)
    for aggressiveness in _AGGRESSIVENESS:
        if len(mesh.faces) > faces:
            vertices, kept = simplify(
                (mesh.vertices - center) / unit, mesh.faces, target_count=faces, agg=aggressiveness
            )
            mesh = Mesh(vertices * unit + center, kept.astype(np.int64))
    return mesh
