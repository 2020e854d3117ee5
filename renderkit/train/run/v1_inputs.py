"""Reads the inputs of a fit that renderkit 0.1.0 began as that release did, so that its checkpoint fits them.

A checkpoint's values are bound to where things stood: the objects' axes, the automatic camera, a capture's
coordinates and views. Its fingerprint is a checksum of that reading too, and nothing else can tell the same
files from others. So such a fit keeps that reading to its end (`Checkpoint.is_legacy`), and the scene that it
saves states it in full. Its steps are those of any fit.

Its target is read rightly, with true colours and all masks, as fingerprints are of the values as stored.
Where that moves the target, the last, small learning rates could not follow, so the schedule begins again.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.sim3 import Float64Array, Similarity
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
from renderkit.scene.module import Scene, get_background, get_camera, get_color_space, rebuild, resize
from renderkit.scene.serialization import read_object
from renderkit.scene.source import SceneSource
from renderkit.train.capture import LoadedCapture, Split, capture_fingerprint, default_background
from renderkit.train.capture_views import LoadedView
from renderkit.train.default_camera import default_camera
from renderkit.train.frusta import Frusta
from renderkit.train.init_points import PARALLAX_DEPTHS
from renderkit.train.normalize import find_normalization
from renderkit.train.trainer import Trainer

_PLY_READERS = {"ply": plain_ply.decode_ply, "compressed ply": compressed_ply.decode_ply}
_UNREAD_COLUMNS = ("filter_3D", "opacity_linear")
# For framing: a Gaussian's radius in sigmas, and the least opacity that counts.
_SIGMAS, _MIN_OPACITY = 2.5, 1 / 255
# The cosine within which a capture's camera looked at the origin, and how far ahead any other looked.
_FACING, _PIVOT_AHEAD = 0.85, 0.1
# In dB. The log's last score is some steps old, and one above the second is lost in rounding to 8 bits.
_MAX_DROP, _MAX_COMPARED = 2.0, 45.0
# Values that score less are a poor start: the primitives lie where the target is not, and densify no more.
_MIN_KEPT = 20.0


def load_v1_state(trainer: Trainer, state: Mapping[str, Any]) -> None:
    """Loads the state into a new trainer, or has it begin its schedule again, with a warning.

    It does if the values score far less than they did, or poorly on an emissive target, whose light that
    release could not fit with every type.
    """
    initial, log = trainer.state_dict(), state["log"]
    trainer.load_state_dict(state)
    psnr = trainer.ranks.all_gather(trainer.evaluator().fit_psnr())[0]
    has_dropped = bool(log) and psnr < min(log[-1]["psnr"], _MAX_COMPARED) - _MAX_DROP
    if (has_dropped or get_color_space(trainer.scene).emissive) and psnr < _MIN_KEPT:
        origin = "the start values"
    elif has_dropped:
        origin, initial = "the checkpoint's values", {**initial, "tensors": state["tensors"]}
    else:
        return
    trainer.load_state_dict(initial)
    warnings.warn(
        f"the checkpoint scores {psnr:.1f} dB, as renderkit 0.1.0 read or rendered its inputs "
        f"otherwise; the fit takes all its steps again, from {origin}",
        stacklevel=2,
    )


def recover_v1_split(
    fingerprint: int, background: Callable[[list[float]], object], split: Split, points: Float64Array | None
) -> tuple[Split, Similarity] | None:
    """The views and the normalisation that have this fingerprint, or None if it is another capture's.

    Masks that were not found then are used, unless they would take a whole view out of the optimiser's state.
    `background` gives the scene's, from the capture's default.
    """
    # The masks that it found: all, as with `mask_path`; those in `masks` under their photos' names; or none.
    for was_found in (lambda _: True, _is_in_masks_folder, lambda _: False):
        sources = (view.source for part in split for view in part)
        masked = {source for source in sources if source.mask_path and was_found(source.mask_path)}
        train, test = (
            [view for view in part if not (view.source in masked and view.is_hidden)] for part in split
        )
        ids = [[view.checksums[view.source in masked] for view in part] for part in (train, test)]
        for to_capture in _normalizations(train, points) if train else ():
            if (
                capture_fingerprint(ids, points, to_capture, background(default_background(split)))
                != fingerprint
            ):
                continue
            if kept := {view.source for view in train if view.is_hidden}:
                problem = "that hide all of their photos, as the fit began with those photos"
                warnings.warn(f"ignored {len(kept):,} mask(s) {problem}", stacklevel=2)
            unmasked = [replace(view, mask=None) if view.source in kept else view for view in split[0]]
            return (unmasked, split[1]), to_capture
    return None


def _is_in_masks_folder(mask: Path) -> bool:
    in_folder = any(part.lower().startswith("masks") for part in mask.parent.parts)
    return in_folder and not mask.stem.lower().endswith((".mask", "_mask"))


def _normalizations(views: Sequence[LoadedView], points: Float64Array | None) -> Iterator[Similarity]:
    """Each that it may have chosen. It followed the optical axes, wherever the principal points were.

    Which depth the parallax gave depends on the photos' colours and masks, so all are tried.
    """
    centered = [
        replace(
            view,
            intrinsics=replace(
                view.intrinsics, cx=view.intrinsics.size[0] / 2, cy=view.intrinsics.size[1] / 2
            ),
        )
        for view in views
    ]
    depths = iter(PARALLAX_DEPTHS.tolist())
    for _ in PARALLAX_DEPTHS:
        yield find_normalization(centered, points, lambda *_: next(depths))


def build_v1_scene(source: SceneSource, device: torch.device, default_size: tuple[int, int]) -> Scene:
    """Builds a scene with a voxel budget for each object, no colours converted, and haze in the frame."""
    scene = assemble_scene(source, *read_objects(source, _read_object), default_size)
    if camera := get_camera(scene):
        models = (model for _, model in scene.objects.items() if isinstance(model, Primitive3D))
        camera.bounds = SceneBounds.union(map(_bounds, models))
    return scene.to(device)


def restore_v1_camera(scene: Scene, capture: LoadedCapture) -> None:
    """Gives a capture's finished fit the camera of its results, which its checkpoint does not hold.

    That stood at the photo that best faced the origin.
    """
    camera, frusta = get_camera(scene), Frusta.from_views(capture.train, capture.to_capture)
    assert camera
    centers, forwards = frusta.centers, frusta.forwards
    facing = -(centers * forwards).sum(1) / np.linalg.norm(centers, axis=1).clip(min=1e-9)
    best = int((2 * facing + forwards @ forwards.mean(0)).argmax())
    look_at = np.zeros(3) if facing[best] > _FACING else centers[best] + _PIVOT_AHEAD * forwards[best]
    keys, size = default_camera([capture.train[best]], capture.to_capture)
    keys.update(position=centers[best].tolist(), look_at=look_at.tolist(), swing=None)
    resize(scene, size)
    rebuild(scene, camera.spec.model_copy(update=keys), get_background(scene))


def _read_object(path: Path, name: str, spec: ObjectSpec) -> tuple[dict[str, Any], Arrays]:
    """Reads as `read_object` does, without what a PLY's comments and an SPZ's records say."""
    if not (isinstance(spec, Gaussians3DSpec) and path.is_file() and spec.can_open(path)):
        settings, arrays = read_object(path, name, spec)
        if path.suffix.lower() == ".ply":  # a cloud, whose colours may show its height
            settings |= dict.fromkeys(settings.keys() & {"up", "colors"}, "y")
        return settings, arrays
    read_ply = _PLY_READERS.get(detect_format(path))
    splats = (
        read_ply(_without_comments(open_ply(path))) if read_ply else read_splats(path, spz_axes=spec.spz_axes)
    )
    arrays = {key: array for key, array in splats.arrays().items() if splats.degree or key != "harmonics"}
    return {"up": FILE_UP, "antialiased": splats.antialiased}, arrays


def _without_comments(ply: Ply) -> Ply:
    """The PLY without comments, and with the unread columns renamed, so that a warning names them."""
    vertex = ply.element("vertex")
    properties = {
        f"{name} (as when the fit began)" if name in _UNREAD_COLUMNS else name: kind
        for name, kind in vertex.properties.items()
    }
    return replace(
        ply, comments=[], elements=ply.elements | {"vertex": replace(vertex, properties=properties)}
    )


def _bounds(model: Primitive3D) -> SceneBounds:
    whole, trim = sample_world_spheres(model, partial(_bounding_spheres, model))
    kept = whole.inliers(trim) if trim else slice(None)
    return SceneBounds(whole.centers[kept], whole.radii[kept])


def _bounding_spheres(model: Primitive3D, rows: slice) -> tuple[Tensor, Tensor]:
    """The bounding spheres of all that is rendered, however faint."""
    if isinstance(model, CloudPrimitive):
        return CloudPrimitive.bounding_spheres(model, rows)
    if not isinstance(model, gaussians3d.Gaussians3D):
        return model.bounding_spheres(rows)
    means, radii = model.means[rows], _SIGMAS * model.scales[rows].amax(1)
    rendered = (model.opacities[rows] >= _MIN_OPACITY) & (means.abs().amax(1) + radii < MAX_DISTANCE)
    return means[rendered], radii[rendered]
