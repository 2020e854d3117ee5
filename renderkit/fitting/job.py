"""What to fit: the scene, its target and the mask, read and checked. Nothing here imports torch."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, suggestion
from renderkit.io.captures.formats import (
    has_poses,
    is_capture,
    is_unposed_photo_folder,
    not_a_capture_error,
    reject_unsupported_capture,
)
from renderkit.io.document import Document, Node
from renderkit.io.images.buffer import Floats, ImageBuffer
from renderkit.io.images.reader import ImageReader, read_image
from renderkit.primitives import DEFAULT_CAPTURE_TYPE, DEFAULT_TYPE, TYPES, types_3d
from renderkit.scene.source import (
    SCENE_FILE,
    Overrides,
    SceneSource,
    is_scene,
    read_source,
    source_from_document,
)

# The names of the objects that a bare picture and a bare capture are fitted with.
PICTURE_OBJECT, CAPTURE_OBJECT = "picture", "capture"
TYPE_KEY = f"objects.{PICTURE_OBJECT}.type"
_CAPTURE_KEYS = ("holdout", "max_side", "sh_degree", "refine")

# Past this, squared errors overflow float32.
_BRIGHTEST = 1e12


@dataclass(frozen=True)
class Job:
    source: SceneSource
    picture: ImageBuffer
    weights: Floats | None
    """`(H, W)`, from the mask and from pixels that are not finite."""
    inputs: tuple[Path, ...]
    """The files that it was read from."""
    stored: tuple[ImageBuffer, Floats | None]
    """The picture and the weights before any conversion of colours, by which a checkpoint knows them."""

    @property
    def starts_from_target(self) -> bool:
        """Whether the scene is one object with no values, which the fit then starts and grows."""
        return [spec.has_values for spec in self.source.spec.objects.values()] == [False]


def fit_overrides(flag: str, *, type: str | None = None, **options: Any) -> Overrides:
    """The options that were given, under their dotted names. `flag` formats an option's name for messages."""
    overrides = {
        f"fit.{key}": Node.from_data(value, _flag(flag, key))
        for key, value in options.items()
        if value is not None
    }
    if type is not None:
        if type.lower() not in TYPES:
            raise InputError(f"{flag.format('type')}: unknown type {type!r}{suggestion(type, TYPES)}")
        overrides[TYPE_KEY] = Node(type.lower(), flag.format("type"))
    return overrides


def _flag(flag: str, key: str) -> str:
    return flag.format(key.replace("_", "-") if flag.startswith("-") else key)


def describe_job(target: Path | ImageBuffer, overrides: Overrides) -> SceneSource:
    """The scene to fit. A bare picture or capture stands for a scene of one object with no values."""
    if isinstance(target, Path):
        reject_unsupported_capture(target)
    if isinstance(target, Path) and is_capture(target):
        own_type = {
            f"objects.{CAPTURE_OBJECT}.type" if key == TYPE_KEY else key: node
            for key, node in overrides.items()
        }
        source = _bare(target, CAPTURE_OBJECT, DEFAULT_CAPTURE_TYPE, own_type)
    elif isinstance(target, Path) and is_scene(target):
        source = _scene(target, overrides)
    else:
        source = _bare(target, PICTURE_OBJECT, DEFAULT_TYPE, overrides)
    if capture_of(source):
        _check_for_capture(source)
    elif given := [key for key in _CAPTURE_KEYS if getattr(source.spec.fit, key) is not None]:
        raise source.error(("fit", given[0]), "is for a capture, and this target is an image")
    return source


def capture_of(source: SceneSource) -> Path | None:
    """The fit's target, unless that is a picture."""
    if source.spec.fit.target is None:
        return None
    path = source.path(source.spec.fit.target)
    if is_capture(path) or has_poses(path):  # the scene itself may lie in the capture's folder
        return path
    reject_unsupported_capture(path)
    if path.is_dir():
        raise not_a_capture_error(path)
    return None


def _scene(path: Path, overrides: Overrides) -> SceneSource:
    if path.is_dir() and not (path / SCENE_FILE).is_file():
        each = (
            f"; to fit each image by itself, name them, as in {path / '*'}"
            if is_unposed_photo_folder(path)
            else ""
        )
        raise InputError(f"{not_a_capture_error(path)}{each}")
    if TYPE_KEY in overrides and overrides[TYPE_KEY].location != "--set":
        raise InputError(f"{overrides[TYPE_KEY].location}: is for an image; a scene names its own types")
    source = read_source(path, overrides)
    if source.spec.fit.target is None:
        raise source.error(("fit",), "a scene to fit needs `fit.target`, the image to match")
    return source


def _bare(target: Path | ImageBuffer, name: str, type: str, overrides: Overrides) -> SceneSource:
    kind = "an image" if name == PICTURE_OBJECT else "a capture"
    if "fit.target" in overrides:
        raise InputError(
            f"{overrides['fit.target'].location}: fit.target is for a scene; this target is {kind}"
        )
    scene: dict[str, Any] = {"objects": {name: {"type": type}}}
    if isinstance(target, Path):
        scene["fit"] = {"target": str(target)}
    source = source_from_document(Document(Node.from_data(scene, "fit")), Path(), overrides)
    if len(source.spec.objects) > 1:
        raise source.error(("objects",), f"{kind} is fitted with one object, named {name!r}")
    return source


def _check_for_capture(source: SceneSource) -> None:
    spec = source.spec
    if [one.has_values for one in spec.objects.values()] != [False]:
        raise source.error(("objects",), "a capture is fitted with one object that has no values of its own")
    if not spec.is_3d or spec.camera:
        kinds = ", ".join(types_3d())
        keys = ("camera",) if spec.camera else ("objects", *spec.objects, "type")
        raise source.error(keys, f"a capture brings its own cameras, and is fitted with one of {kinds}")
    if spec.image.size:
        raise source.error(("image", "size"), "comes from the photos; `fit.max_side` downscales those")
    if spec.fit.mask:
        raise source.error(("fit", "mask"), "is for an image; a capture's masks go in its folder `masks`")
    if "optimize" in spec.fit.model_fields_set:
        raise source.error(("fit", "optimize"), "is for an image; `fit.refine` corrects a capture's cameras")


def read_job(
    target: Path | ImageBuffer, source: SceneSource, mask: ImageBuffer | None, read: ImageReader
) -> Job:
    """Of a picture. `mask` stands in for the scene's, and `read` decodes the target."""
    fit = source.spec.fit
    paths = {
        key: source.path(value)
        for key, value in [("target", fit.target), ("mask", fit.mask)]
        if value is not None
    }
    picture = target if isinstance(target, ImageBuffer) else read(paths["target"])
    if mask is None and "mask" in paths:
        mask = read_image(paths["mask"])
    name = paths.get("target", "target")
    if mask is not None and mask.size != picture.size:
        sizes = "is {}x{}, but the target is {}x{}".format(*mask.size, *picture.size)
        raise InputError(f"{paths.get('mask', 'mask')}: {sizes}")
    finite = np.asarray(np.isfinite(picture.premultiply()).all(2)) if picture.is_float else None
    if finite is None or finite.all():
        finite = None
    else:
        warnings.warn(
            f"{name}: skipped {(~finite).sum()} pixel(s) with a NaN or infinite value", stacklevel=2
        )
    stored = _weighted(picture.as_stored, mask and mask.as_stored, finite)
    converted = picture.unconverted or (mask and mask.unconverted)
    picture, weights = _weighted(picture, mask, finite) if converted else stored
    if picture.is_float and np.abs(picture.premultiply()).max() > _BRIGHTEST:
        raise InputError(f"{name}: holds values beyond ±{_BRIGHTEST:g}; scale it down")
    if weights is not None and not weights.any():
        raise InputError(
            f"{paths.get('mask', name)}: leaves no pixel to fit; a mask is white where it counts"
        )
    job = Job(source, picture, weights, (*paths.values(), *source.object_files()), stored)
    if not job.starts_from_target:
        source.require_values()
        if fit.count is not None:
            raise source.error(
                ("fit", "count"), "is for an object with no values; these objects keep their primitives"
            )
    return job


def _weighted(
    picture: ImageBuffer, mask: ImageBuffer | None, finite: NDArray[np.bool_] | None
) -> tuple[ImageBuffer, Floats | None]:
    """The picture and its weights, both 0 at the pixels that are not `finite`."""
    weights = None if mask is None else _mask_weights(mask)
    if finite is None:
        return picture, weights
    return picture.zero_where(~finite), finite.astype(np.float32) if weights is None else weights * finite


def _mask_weights(mask: ImageBuffer) -> Floats:
    """Scaled so that the brightest is 1: a segmentation tool marks its pixels with level 1 of 255."""
    weights: Floats = np.nan_to_num(mask.color.mean(2) * mask.alpha[..., 0]).clip(min=0)
    return weights / weights.max() if weights.any() else weights
