"""What to fit: the scene, the target picture and the mask, read and checked. Nothing here imports torch."""

import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from renderkit.errors import InputError, suggestion
from renderkit.io.document import Document, Node
from renderkit.io.images import read_picture
from renderkit.io.picture import Floats, Picture
from renderkit.primitives import DEFAULT_TYPE, TYPES
from renderkit.scene.source import SCENE_FILE, Overrides, Source, is_scene, read_source, source_of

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

    def fingerprint(self) -> int:
        """Tells a checkpoint of this target and mask from one of another."""
        checksum = zlib.crc32(str(self.picture.pixels.shape).encode())
        for array in (self.picture.pixels, self.weights):
            if array is not None:
                checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum


def fit_overrides(flag: str, *, mask: Any = None, type: str | None = None, **options: Any) -> Overrides:
    """The options that were given, under their dotted names. `flag` formats an option's name for messages."""
    if mask is not None:
        options["mask"] = str(Path(mask).absolute())
    overrides = {
        f"fit.{key}": Node.of(value, flag.format(key)) for key, value in options.items() if value is not None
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
    scene: dict[str, Any] = {"objects": {PICTURE_OBJECT: {"type": DEFAULT_TYPE}}}
    if isinstance(target, Path):
        scene["fit"] = {"target": str(target)}
    source = source_of(Document(Node.of(scene, "fit")), Path(), overrides)
    for name in source.spec.objects.keys() - {PICTURE_OBJECT}:
        raise source.error(
            ("objects", name), f"a picture is fitted with one object, named {PICTURE_OBJECT!r}"
        )
    return source


def read_job(target: Path | Picture, overrides: Overrides) -> Job:
    source = describe_job(target, overrides)
    fit = source.spec.fit
    paths = {
        key: source.path(value)
        for key, value in [("target", fit.target), ("mask", fit.mask)]
        if value is not None
    }
    picture = target if isinstance(target, Picture) else read_picture(paths["target"])
    weights = _read_mask(paths["mask"], picture.size) if "mask" in paths else None
    name = paths.get("target", "target")
    if picture.floating and not (finite := np.asarray(np.isfinite(picture.pixels).all(2))).all():
        warnings.warn(
            f"{name}: skipped {(~finite).sum()} pixel(s) with a NaN or infinite value", stacklevel=2
        )
        picture = replace(picture, pixels=np.where(finite[..., None], picture.pixels, np.float32(0)))
        weights = finite.astype(np.float32) if weights is None else weights * finite
    if picture.floating and np.abs(picture.pixels).max() > _BRIGHTEST:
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


def _read_mask(path: Path, size: tuple[int, int]) -> Floats:
    mask = read_picture(path)
    if mask.size != size:
        raise InputError(
            f"{path}: the mask is {mask.size[0]}x{mask.size[1]}, but the target is {size[0]}x{size[1]}"
        )
    weights: Floats = np.nan_to_num(mask.color.mean(2) * mask.alpha[..., 0]).clip(0, 1)
    return weights
