"""The stages from depth maps to a coloured mesh: bounds, fusion, marching cubes, cleanup and baking."""

import math
import warnings
from typing import Any

import numpy as np
import torch

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.meshes import Mesh
from renderkit.reconstruct.mesh import bounds, cleanup, colors
from renderkit.reconstruct.mesh.depth_maps import DepthMaps
from renderkit.reconstruct.mesh.options import MeshOptions, Progress
from renderkit.reconstruct.mesh.tsdf import MAX_COORDINATE, TSDF, find_bricks

# A brick takes 17 KiB. The default voxels grow by this factor until there are no more bricks than the first.
_DEFAULT_MAX_BRICKS, _MAX_BRICKS, _COARSENING = 64_000, 400_000, 1.25
# Nor are there more than this many for each face that is asked for: decimation cannot remove fine holes and
# handles.
_BRICKS_PER_FACE, _MIN_BRICKS = 3, 100
# In pixels at the subject. Depth maps hold nothing finer.
_MIN_VOXEL_SIZE = 0.25
# A pixel that spans more voxels than this is too far away to give them a surface.
_MAX_FOOTPRINT_VOXELS = 16
# The truncation is this many times the views' disagreement, and at least this many voxels. The default voxels
# grow to keep it within that many.
_TRUNCATION_NOISES, _TRUNCATION_VOXELS, _MAX_TRUNCATION_VOXELS = 10.0, 6.0, 20.0
# A voxel needs the weight of one view that faces it; with few views, this much for each.
_MIN_WEIGHT, _MIN_WEIGHT_PER_VIEW = 0.5, 0.025
_DEFAULT_FACES, _DEFAULT_TEXTURED_FACES = 1_000_000, 200_000
# A default texture has about this many texels for a pixel of the photos, charts' gaps included, within these
# sizes.
_TEXELS_PER_PIXEL, _TEXTURE_SIZES = 3.0, (512, 4096)
# How far a decimated face may lie from a view's surface, in truncations and in its own mean edges.
_TOLERANCE_TRUNCATIONS, _TOLERANCE_EDGES = 2.0, 0.5


@torch.no_grad()
def extract_mesh(
    depth_maps: DepthMaps, options: MeshOptions, name: object, progress: Progress, *, textured: bool
) -> tuple[Mesh, dict[str, Any]]:
    """The mesh in the scene's coordinates, and its keys of the summary. Messages begin with `name`."""
    box, samples = _find_bounds(depth_maps, options, name)
    extent = np.clip(bounds.bounding_box(samples.points), *box) if options.crop else box
    footprint, noise = float(samples.footprints.median()), bounds.depth_noise(depth_maps, samples)
    field = _allocate(depth_maps, box, extent, footprint, _TRUNCATION_NOISES * noise, options)
    for depth_map in depth_maps.each("fusing"):
        field.integrate(depth_map)
    min_weight = min(_MIN_WEIGHT, _MIN_WEIGHT_PER_VIEW * len(depth_maps.cameras))
    mesh = cleanup.crop(field.extract(min_weight, lambda done: progress(done, "marching cubes")), box)
    voxel_size, truncation, voxels = field.voxel_size, field.truncation, field.voxels[..., 0].numel()
    del field
    if not len(mesh.faces):
        advice = (
            f"give a smaller {options.label('voxel_size')}" if options.voxel_size else "train it for longer"
        )
        raise InputError(f"{name}: its views agree on no surface; {advice}")
    mesh, islands = cleanup.remove_islands(mesh)
    fused_faces = len(mesh.faces)

    progress(0, "decimating")
    faces = options.faces or (_DEFAULT_TEXTURED_FACES if textured else _DEFAULT_FACES)
    mesh = cleanup.decimate(mesh, faces, voxel_size).with_normals()
    if not len(mesh.faces):
        raise InputError(f"{options.label('faces')}: {faces} leaves nothing of the surface")
    if len(mesh.faces) > faces:
        advice = f"a larger {options.label('voxel_size')} closes some"
        warnings.warn(
            f"{name}: its holes need {len(mesh.faces):,} faces, and not {faces:,}; {advice}", stacklevel=2
        )
    area = (
        np.linalg.norm(np.cross(*np.diff(mesh.vertices[mesh.faces], axis=1).swapaxes(0, 1)), axis=1).sum() / 2
    )
    tolerance = max(
        _TOLERANCE_TRUNCATIONS * truncation, _TOLERANCE_EDGES * math.sqrt(2 * area / len(mesh.faces))
    )
    size = None
    if textured:
        progress(0, "unwrapping")
        size = options.texture_size or _texture_size(area / footprint**2)
        mesh = colors.with_texture(colors.with_uvs(mesh, size), size, depth_maps, tolerance)
    else:
        mesh = colors.with_vertex_colors(mesh, depth_maps, tolerance)
    return mesh, {
        "faces": len(mesh.faces),
        "vertices": len(mesh.vertices),
        "texture_size": size,
        "fused_faces": fused_faces,
        "islands": islands,
        "crop": box.ravel().tolist(),
        "voxel_size": voxel_size,
        "voxels": voxels,
        "depth_noise": noise / footprint,
    }


def _find_bounds(
    depth_maps: DepthMaps, options: MeshOptions, name: object
) -> tuple[Float64Array, bounds.Samples]:
    """The box to mesh, and samples of the surface within it."""
    samples = bounds.sample_surface(depth_maps)
    if not len(samples.points):
        raise InputError(f"{name}: shows no opaque surface in any of its {len(depth_maps.cameras):,} views")
    if not options.crop:
        box = bounds.subject_box(samples, depth_maps.cameras[0].unit)
        return box, samples.within(box)
    given, subject = np.reshape(options.crop, (2, 3)), bounds.subject_box(samples, depth_maps.cameras[0].unit)
    if not len((samples := samples.within(given)).points):
        corners = ",".join(f"{value:.3g}" for value in subject.ravel())
        raise InputError(f"{options.label('crop')}: holds no surface; the subject lies within {corners}")
    samples = samples.near(depth_maps.cameras[0].unit)
    return np.where(np.isfinite(given), given, bounds.bounding_box(samples.points)), samples


def _allocate(
    depth_maps: DepthMaps,
    box: Float64Array,
    extent: Float64Array,
    footprint: float,
    truncation: float,
    options: MeshOptions,
) -> TSDF:
    """An empty field around the depth maps' surfaces in the box. `extent` is where most of those lie."""
    voxel_size, label = (
        options.voxel_size
        or max(bounds.default_voxel_size(extent, footprint), truncation / _MAX_TRUNCATION_VOXELS),
        options.label("voxel_size"),
    )
    finest = max(_MIN_VOXEL_SIZE * footprint, float(np.abs(extent).max()) / MAX_COORDINATE)
    if voxel_size < finest and options.voxel_size:
        raise InputError(f"{label}: is finer than the photos can tell; the least is {1.01 * finest:.3g}")
    voxel_size = max(voxel_size, finest)
    limit = min(max(_BRICKS_PER_FACE * (options.faces or _DEFAULT_FACES), _MIN_BRICKS), _DEFAULT_MAX_BRICKS)
    while True:
        stride = min(max(int(2 * voxel_size / footprint), 1), 4)
        reach = _MAX_FOOTPRINT_VOXELS * voxel_size
        points = (depth_map.points(stride, reach) for depth_map in depth_maps.each("allocating"))
        bricks = find_bricks(
            points,
            box.clip(-(furthest := MAX_COORDINATE * voxel_size), furthest),
            voxel_size,
            _MAX_BRICKS if options.voxel_size else limit,
        )
        if bricks is not None:
            return TSDF.empty(bricks, voxel_size, max(truncation, _TRUNCATION_VOXELS * voxel_size))
        if options.voxel_size:
            advice = f"give a larger one, or a smaller {options.label('crop')}"
            raise InputError(f"{label}: needs over {_MAX_BRICKS:,} bricks of voxels; {advice}")
        voxel_size *= _COARSENING


def _texture_size(pixels: float) -> int:
    """A power of 2, for a surface of this many pixels."""
    size: int = 2 ** math.ceil(math.log2(max(_TEXELS_PER_PIXEL * pixels, 1)) / 2)
    return min(max(size, _TEXTURE_SIZES[0]), _TEXTURE_SIZES[1])
