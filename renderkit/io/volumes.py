"""Dense volumes, from NumPy's .npy files."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.npy import open_npy
from renderkit.limits import check_voxels

_CHANNELS = 4
_MAX_PLAUSIBLE_COLOR = 16
_LAYOUTS = "(Z, Y, X) for one value a voxel, or (Z, Y, X, 4) for red, green, blue and density"


class Volume(NamedTuple):
    """A dense voxel grid of scalars, or of colour and density."""

    voxels: NDArray[np.float32]
    """`(Z, Y, X)` or `(Z, Y, X, 4)`. A voxel with a value that is not finite is NaN throughout."""
    has_opacity: bool
    """Whether the last channel is each voxel's opacity, as in RGBA bytes, and not a density."""


def read_volume(path: Path) -> Volume:
    """Reads a .npy volume. Scalars are kept as stored, and integer colours are scaled to 0 to 1."""
    stored = open_npy(path, "a volume")
    voxels = _channels_last(stored, path)
    check_voxels(int(np.prod(voxels.shape[:3])), path)
    with np.errstate(over="ignore", invalid="ignore"):
        volume = np.array(voxels, np.float32, order="C")
    has_opacity = volume.ndim == 4 and stored.dtype.kind != "f"
    if has_opacity and stored.dtype.kind != "b":
        if stored.dtype.itemsize > 2:
            raise InputError(
                f"{path}: holds {stored.dtype}; colours are floats, or whole numbers of 8 or 16 bits"
            )
        volume /= np.iinfo(stored.dtype).max
    finite = np.isfinite(volume).all(tuple(range(3, volume.ndim)))
    if not finite.all():
        warnings.warn(
            f"{path}: skipped {(~finite).sum()} voxel(s) with a NaN or infinite value", stacklevel=2
        )
        volume[~finite] = np.nan
    if volume.ndim == 3 and volume.shape[2] in (3, 4):
        warnings.warn(
            f"{path}: has shape {stored.shape}, as an image or a list of points may; read as (Z, Y, X)",
            stacklevel=2,
        )
    if volume.ndim == 4 and np.fmax.reduce(volume[..., :3], None) > _MAX_PLAUSIBLE_COLOR:
        warnings.warn(
            f"{path}: has colours far brighter than white, which is 1; divide by 255?", stacklevel=2
        )
    return Volume(volume, has_opacity)


def _channels_last(stored: NDArray[np.generic], path: Path) -> NDArray[np.generic]:
    """Views the array as `(Z, Y, X)` or `(Z, Y, X, 4)`: channels last, no batch or channel axis of 1."""
    array = stored
    while array.ndim > 4 and array.shape[0] == 1:
        array = array[0]
    if array.ndim == 4:
        first, *_, last = array.shape
        if last not in (1, _CHANNELS) and first in (1, _CHANNELS):
            array = np.moveaxis(array, 0, -1)
        elif (first == _CHANNELS and last == 1) or first == last == _CHANNELS:
            warnings.warn(
                f"{path}: has shape {stored.shape}; taking its last axis for the channels", stacklevel=2
            )
        if array.shape[-1] == 1:
            array = array[..., 0]
    if array.ndim < 3 or array.shape[3:] not in ((), (_CHANNELS,)) or not array.size:
        hint = ". For a point cloud, write it with numpy.savetxt as an .xyz" if array.ndim == 2 else ""
        raise InputError(f"{path}: has shape {stored.shape}; a volume is {_LAYOUTS}{hint}")
    return array
