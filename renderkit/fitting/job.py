"""What to fit: the scene, the target picture and the mask, read and checked. Nothing here imports torch."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from renderkit.errors import InputError, suggestion
from renderkit.io.document import Document, Node
from renderkit.io.images import read_picture
from renderkit.io.picture import Floats, Picture
from renderkit.primitives import DEFAULT_TYPE, TYPES
from renderkit.scene.source import SCENE_FILE, Overrides, Source, is_scene, override, read_source, source_of

# The name of the object that a bare picture is fitted with.
PICTURE_OBJECT = "picture"
TYPE_KEY = f"objects.{PICTURE_OBJECT}.type"

# Past this, squared errors overflow float32.
_BRIGHTEST = 1e12


@dataclass(frozen=True)
class Job:
    source: Source
    picture: Picture
    weights: Floats | None
    """`(H, W)`, from the mask and from pixels that are not finite."""
    inputs: tuple[Path, ...]
    """The files that it was read from."""

    @property
    def starts_from_target(self) -> bool:
        """Whether the scene is one object with no values, which the fit then starts and grows."""
        return [spec.has_values for spec in self.source.spec.objects.values()] == [False]


def fit_overrides(flag: str, *, type: str | None = None, **options: Any) -> Overrides:
    """The options that were given, under their dotted names. `flag` formats an option's name for messages."""
    overrides = {
        f"fit.{key}": override(f"fit.{key}", value, flag.format(key))
        for key, value in options.items()
        if value is not None
    }
    if type is not None:
        if type.lower() not in TYPES:
            raise InputError(f"{flag.format('type')}: unknown type {type!r}{suggestion(type, TYPES)}")
        overrides[TYPE_KEY] = Node(type.lower(), flag.format("type"))
    return overrides


def describe_job(target: Path | Picture, overrides: Overrides) -> Source:
    """The scene to fit. A bare picture stands for a scene of one object with no values."""
    if isinstance(target, Path) and is_scene(target):
        if target.is_dir() and not (target / SCENE_FILE).is_file():
            raise InputError(f"{target}: is a folder; name the pictures in it, as in {target / '*.png'}")
        if TYPE_KEY in overrides and overrides[TYPE_KEY].where != "--set":
            raise InputError(f"{overrides[TYPE_KEY].where}: is for a picture; a scene names its own types")
        source = read_source(target, overrides)
        if source.spec.fit.target is None:
            raise source.error(("fit",), "a scene to fit needs `fit.target`, the picture to match")
        return source
    if "fit.target" in overrides:
        raise InputError(
            f"{overrides['fit.target'].where}: fit.target is for a scene; this target is a picture"
        )
    scene: dict[str, Any] = {"objects": {PICTURE_OBJECT: {"type": DEFAULT_TYPE}}}
    if isinstance(target, Path):
        scene["fit"] = {"target": str(target)}
    source = source_of(Document(Node.of(scene, "fit")), Path(), overrides)
    if len(source.spec.objects) > 1:
        raise source.error(("objects",), f"a picture is fitted with one object, named {PICTURE_OBJECT!r}")
    return source


def read_job(target: Path | Picture, overrides: Overrides, mask: Picture | None = None) -> Job:
    """`mask` stands in for the scene's."""
    source = describe_job(target, overrides)
    fit = source.spec.fit
    paths = {
        key: source.path(value)
        for key, value in [("target", fit.target), ("mask", fit.mask)]
        if value is not None
    }
    picture = target if isinstance(target, Picture) else read_picture(paths["target"])
    if mask is None and "mask" in paths:
        mask = read_picture(paths["mask"])
    weights = None if mask is None else _mask_weights(mask, picture.size, paths.get("mask", "mask"))
    name = paths.get("target", "target")
    stored = picture.pixels if picture.original is None else picture.original
    if picture.floating and not (finite := np.asarray(np.isfinite(stored).all(2))).all():
        warnings.warn(
            f"{name}: skipped {(~finite).sum()} pixel(s) with a NaN or infinite value", stacklevel=2
        )
        picture = Picture(np.where(finite[..., None], picture.pixels, np.float32(0)), floating=True)
        weights = finite.astype(np.float32) if weights is None else weights * finite
    if picture.floating and np.abs(picture.premultiplied()).max() > _BRIGHTEST:
        raise InputError(f"{name}: holds values beyond ±{_BRIGHTEST:g}; scale it down")
    if weights is not None and not weights.any():
        raise InputError(
            f"{paths.get('mask', name)}: leaves no pixel to fit; a mask is white where it counts"
        )
    files = [source.path(spec.file) for spec in source.spec.objects.values() if spec.file]
    own = [target / SCENE_FILE if target.is_dir() else target] if isinstance(target, Path) else []
    job = Job(source, picture, weights, (*own, *paths.values(), *files))
    if not job.starts_from_target:
        source.require_values()
        if fit.count is not None:
            raise source.error(
                ("fit", "count"), "is for an object with no values; these objects keep their items"
            )
    return job


def _mask_weights(mask: Picture, size: tuple[int, int], name: object) -> Floats:
    """Scaled so that the brightest is 1: a segmentation tool marks its pixels with level 1 of 255."""
    if mask.size != size:
        raise InputError(f"{name}: is {mask.size[0]}x{mask.size[1]}, but the target is {size[0]}x{size[1]}")
    weights: Floats = np.nan_to_num(mask.color.mean(2) * mask.alpha[..., 0]).clip(min=0)
    return weights / weights.max() if weights.any() else weights
