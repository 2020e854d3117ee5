"""Which photos share a camera, and its focal length, by their EXIF."""

import math
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from PIL import ExifTags

from renderkit.io.images.reader import open_8_bit

_FILM_DIAGONAL = math.hypot(36, 24)  # in mm
# In mm on 35 mm film. EXIF writes 0 for an unknown one.
_MIN_FOCAL, _MAX_FOCAL = 8, 2000
_TAGS = ExifTags.Base


@dataclass(frozen=True)
class Lens:
    """A lens at one zoom. Photos of one size with equal values share their intrinsics."""

    identity: tuple[object, ...] = ()
    focal: float | None = None
    """The focal length, as a fraction of the image's diagonal."""


def read_lens(photo: Path) -> Lens:
    """A photo's lens. Its folder counts too, as a rig's cameras often have one each and no EXIF."""
    with open_8_bit(photo) as image:
        if image is None:
            return Lens((photo.parent,))
        exif = image.getexif()
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    names = (str(tags.get(tag)) for tag in (_TAGS.Make, _TAGS.Model, _TAGS.LensModel))
    focal, equivalent, zoom = (
        _rounded(tags.get(tag))
        for tag in (_TAGS.FocalLength, _TAGS.FocalLengthIn35mmFilm, _TAGS.DigitalZoomRatio)
    )
    prior = equivalent / _FILM_DIAGONAL if _MIN_FOCAL <= equivalent <= _MAX_FOCAL else None
    return Lens((photo.parent, *names, focal, zoom or 1), prior)


def _rounded(value: object) -> float:
    """A number to one decimal, as some phones' focal lengths change with focus; 0 for anything else."""
    return round(float(value), 1) if isinstance(value, Real) and math.isfinite(value) else 0
