"""A scene as renderkit 0.1.0 built it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from renderkit.io.ply import Ply, open_ply
from renderkit.io.splats import compressed_ply, plain_ply, read_splats
from renderkit.io.splats.formats import format_of
from renderkit.io.tensors import Arrays
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.fields import ObjectSpec
from renderkit.primitives.gaussians3d import model as gaussians3d
from renderkit.primitives.gaussians3d.schema import FILE_UP
from renderkit.primitives.gaussians3d.schema import Spec as SplatsSpec
from renderkit.primitives.spatial import FURTHEST, SpatialPrimitive
from renderkit.scene.build import assemble_scene, read_objects
from renderkit.scene.framing import Subject, placed_balls
from renderkit.scene.module import Scene, rig_of
from renderkit.scene.source import Source
from renderkit.scene.store import read_object

_PLY_READERS = {"ply": plain_ply.read, "compressed ply": compressed_ply.read}
_UNREAD_COLUMNS = ("filter_3D", "opacity_linear")
# For framing: a Gaussian's radius in sigmas, and the least opacity that counts.
_SIGMAS, _MIN_OPACITY = 2.5, 1 / 255


def build_legacy_scene(source: Source, device: torch.device, default_size: tuple[int, int]) -> Scene:
    """As `build_scene`, with a voxel budget for each object, no colours converted, and haze in the frame."""
    scene = assemble_scene(source, *read_objects(source, _read_object), default_size)
    if rig := rig_of(scene):
        models = (model for _, model in scene.objects.items() if isinstance(model, SpatialPrimitive))
        rig.subject = Subject.joined(map(_subject, models))
    return scene.to(device)


def _read_object(path: Path, name: str, spec: ObjectSpec) -> tuple[dict[str, Any], Arrays]:
    """As `read_object`, without what a PLY's comments and an SPZ's records say."""
    if not (isinstance(spec, SplatsSpec) and path.is_file() and spec.claims(path)):
        settings, arrays = read_object(path, name, spec)
        if path.suffix.lower() == ".ply":  # a cloud, whose colours may show its height
            settings |= dict.fromkeys(settings.keys() & {"up", "colors"}, "y")
        return settings, arrays
    read_ply = _PLY_READERS.get(format_of(path))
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


def _subject(model: SpatialPrimitive) -> Subject:
    whole, trim = placed_balls(model, partial(_balls, model))
    kept = whole.inliers(trim) if trim else slice(None)
    return Subject(whole.centres[kept], whole.radii[kept])


def _balls(model: SpatialPrimitive, rows: slice) -> tuple[Tensor, Tensor]:
    """As `model.balls`, with all that is drawn, however faint."""
    if isinstance(model, CloudPrimitive):
        return CloudPrimitive.balls(model, rows)
    if not isinstance(model, gaussians3d.Model):
        return model.balls(rows)
    means, radii = model.means[rows], _SIGMAS * model.scales[rows].amax(1)
    drawn = (model.opacities[rows] >= _MIN_OPACITY) & (means.abs().amax(1) + radii < FURTHEST)
    return means[drawn], radii[drawn]
