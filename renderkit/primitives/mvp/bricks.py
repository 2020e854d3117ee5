"""Splits a dense volume into bricks, each of which is one box. Nothing here imports torch.

Each voxel's density belongs to one brick, which also has a border of its neighbours' voxels, with their
colours and no density. The bricks overlap by one cell and add up to exactly the interpolated volume. Bricks
that only touched would lose every ray that runs along the face between them.
"""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from renderkit.errors import InputError
from renderkit.io.tensors import Arrays
from renderkit.io.volumes import read_volume
from renderkit.limits import check_voxels
from renderkit.primitives.mvp.schema import VolumetricPrimitivesSpec
from renderkit.primitives.mvp.templates import Floats, self_shadow

# A brick's voxels along each axis, without its border.
_BRICK_SIZE = 16
# A scalar volume is scaled so that this percentile of its non-empty columns along z has this opacity.
_PERCENTILE, _OPACITY = 90, 2.0


def read_bricks(path: Path, spec: VolumetricPrimitivesSpec) -> Arrays:
    """Reads a volume as the arrays of its non-empty bricks.

    The volume is centred, and its longest side runs from -1 to 1.
    """
    volume, has_opacity = read_volume(path)
    voxel_size = np.array(spec.spacing[::-1])  # z, y, x, as the array's axes
    voxel_size *= 2 / (voxel_size * volume.shape[:3]).max()
    if volume.ndim == 3:
        density = _scalar_to_density(volume, spec.window, voxel_size[0])
        if spec.window and not density.any():
            low, high = np.fmin.reduce(volume, None), np.fmax.reduce(volume, None)
            warnings.warn(
                f"{path}: `window` leaves it empty; its values are {low:g} to {high:g}", stacklevel=2
            )
        return _split_into_bricks(
            lambda: self_shadow(density, spec.shadow)[..., None], density, voxel_size, path
        )
    if spec.window:
        raise InputError(f"{path}: has colours and densities, and `window` is for a volume of single values")
    volume[np.isnan(volume[..., 3])] = 0
    if has_opacity:
        volume[..., 3] /= voxel_size.min()
    return _split_into_bricks(lambda: volume[..., :3], volume[..., 3], voxel_size, path)


def _scalar_to_density(values: Floats, window: list[float] | None, voxel_size: float) -> Floats:
    """Maps a scalar volume to densities by a linear ramp over `window`. `voxel_size` is along z."""
    low, high = window or (float(np.nanmin(values, initial=0)), float(np.fmax.reduce(values, None)))
    if not abs(high - low) > 0:
        return np.zeros_like(values)
    density = np.empty_like(values)
    for slab, result in zip(values, density, strict=True):  # in float64, which holds any window
        result[:] = np.nan_to_num(((slab.astype(np.float64) - low) / (high - low)).clip(0, 1))
    columns = density.sum(0, dtype=np.float64) * voxel_size
    if columns.any():
        density *= _OPACITY / max(
            float(np.percentile(columns[columns > 0], _PERCENTILE)), 1e-3 * columns.max(), 1e-30
        )
    return density


def _split_into_bricks(
    make_colors: Callable[[], Floats], density: Floats, voxel_size: np.ndarray, path: Path
) -> Arrays:
    """Cuts out the non-empty bricks. `make_colors` runs only once they are within the voxel limit."""
    shape = np.array(density.shape)
    core = np.minimum(shape, _BRICK_SIZE)
    counts = -(-shape // core)
    padding = (counts * core - shape).tolist()
    cores = np.pad(density, [(0, extra) for extra in padding]).reshape(np.stack([counts, core], 1).ravel())
    z, y, x = np.nonzero(cores.any((1, 3, 5)))
    check_voxels(len(z) * int((core + 2).prod()), f"{path}, in boxes with their borders")

    colors = make_colors()
    template = np.zeros((len(z), *core + 2, colors.shape[-1] + 1), np.float32)
    template[:, 1:-1, 1:-1, 1:-1, -1] = cores[z, :, y, :, x]
    bordered = np.pad(colors, [*((1, 1 + extra) for extra in padding), (0, 0)], mode="edge")
    windows = sliding_window_view(bordered, (*core + 2, colors.shape[-1]))
    template[..., :-1] = windows[z * core[0], y * core[1], x * core[2], 0]
    centers = ((np.stack([z, y, x], 1) + 0.5) * core - shape / 2) * voxel_size
    return {
        "positions": centers[:, ::-1].copy(),
        "scales": ((core + 1) / 2 * voxel_size)[None, ::-1].copy(),
        "template": template,
    }
