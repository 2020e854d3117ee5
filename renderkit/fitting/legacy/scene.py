"""A scene as renderkit 0.1.0 built it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from renderkit.io.ply import Ply, open_ply
from renderkit.io.splats import compressed_ply, plain_ply, read_splats
from renderkit.io.splats.formats import detect_format
from renderkit.io.tensors import Arrays
from renderkit.primitives.base3d import MAX_DISTANCE, Primitive3D
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians3d import model as gaussians3d
from renderkit.primitives.gaussians3d.schema import FILE_UP, Gaussians3DSpec
from renderkit.scene.build import assemble_scene, read_objects
from renderkit.scene.framing import SceneBounds, sample_world_spheres
from renderkit.scene.module import Scene, get_camera
from renderkit.scene.serialization import read_object
from renderkit.scene.source import SceneSource

_PLY_READERS = {"ply": plain_ply.decode_ply, "compressed ply": compressed_ply.decode_ply}
_UNREAD_COLUMNS = ("filter_3D", "opacity_linear")
# For framing: a Gaussian's radius in sigmas, and the least opacity that counts.
_SIGMAS, _MIN_OPACITY = 2.5, 1 / 255


def build_legacy_scene(source: SceneSource, device: torch.device, default_size: tuple[int, int]) -> Scene:
    """As `build_scene`, with a voxel budget for each object, no colours converted, and haze in the frame."""
    scene = assemble_scene(source, *read_objects(source, _read_object), default_size)
    if rig := get_camera(scene):
        models = (model for _, model in scene.objects.items() if isinstance(model, Primitive3D))
        rig.bounds = SceneBounds.union(map(_subject, models))
    return scene.to(device)


def _read_object(path: Path, name: str, spec: ObjectSpec) -> tuple[dict[str, Any], Arrays]:
    """As `read_object`, without what a PLY's comments and an SPZ's records say."""
    if not (isinstance(spec, Gaussians3DSpec) and path.is_file() and spec.can_open(path)):
        settings, arrays = read_object(path, name, spec)
        if path.suffix.lower() == ".ply":  # a cloud, whose colours may show its height
            settings |= dict.fromkeys(settings.keys() & {"up", "colors"}, "y")
        return settings, arrays
    read_ply = _PLY_READERS.get(detect_format(path))
    splats = read_ply(_plain(open_ply(path))) if read_ply else read_splats(path, spz_axes=spec.spz_axes)
    arrays = {key: array for key, array in splats.arrays().items() if splats.degree or key != "harmonics"}
    return {"up": FILE_UP, "antialiased": splats.antialiased}, arrays


def _plain(ply: Ply) -> Ply:
    """Without comments, and with the unread columns renamed, so that the reader's warning names them."""
    vertex = ply.element("vertex")
    properties = {
        f"{name} (as when the fit began)" if name in _UNREAD_COLUMNS else name: kind
        for name, kind in vertex.properties.items()
    }
    return replace(
        ply, comments=[], elements=ply.elements | {"vertex": replace(vertex, properties=properties)}
    )


def _subject(model: Primitive3D) -> SceneBounds:
    whole, trim = sample_world_spheres(model, partial(_balls, model))
    kept = whole.inliers(trim) if trim else slice(None)
    return SceneBounds(whole.centers[kept], whole.radii[kept])


def _balls(model: Primitive3D, rows: slice) -> tuple[Tensor, Tensor]:
    """As `model.bounding_spheres`, with all that is drawn, however faint."""
    if isinstance(model, CloudPrimitive):
        return CloudPrimitive.bounding_spheres(model, rows)
    if not isinstance(model, gaussians3d.Gaussians3D):
        return model.bounding_spheres(rows)
    means, radii = model.means[rows], _SIGMAS * model.scales[rows].amax(1)
    drawn = (model.opacities[rows] >= _MIN_OPACITY) & (means.abs().amax(1) + radii < MAX_DISTANCE)
    return means[drawn], radii[drawn]
