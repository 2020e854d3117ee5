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
from renderkit.primitives.mvp.schema import Spec
from renderkit.primitives.mvp.shapes import Floats, self_lit

# A brick's voxels along each axis, without its border.
_CORE = 16
# A scalar volume is scaled so that this percentile of its non-empty columns along z has this opacity.
_PERCENTILE, _THICKNESS = 90, 2.0


def bricks_of(path: Path, spec: Spec) -> Arrays:
    """Reads a volume as the arrays of its non-empty bricks.

    The volume is centred, and its longest side runs from -1 to 1.
    """
    volume, has_opacity = read_volume(path)
    pitch = np.array(spec.spacing[::-1])  # z, y, x, as the array's axes
    pitch *= 2 / (pitch * volume.shape[:3]).max()
    if volume.ndim == 3:
        density = _density(volume, spec.window, pitch[0])
        if spec.window and not density.any():
            low, high = np.fmin.reduce(volume, None), np.fmax.reduce(volume, None)
            warnings.warn(
                f"{path}: `window` leaves it empty; its values are {low:g} to {high:g}", stacklevel=2
            )
        return _cut(lambda: self_lit(density, spec.shadow)[..., None], density, pitch, path)
    if spec.window:
        raise InputError(f"{path}: has colours and densities, and `window` is for a volume of single values")
    volume[np.isnan(volume[..., 3])] = 0
    if has_opacity:
        volume[..., 3] /= pitch.min()
    return _cut(lambda: volume[..., :3], volume[..., 3], pitch, path)


def _density(values: Floats, window: list[float] | None, pitch: float) -> Floats:
    """Maps a scalar volume to densities by a linear ramp over `window`. `voxel_size` is along z."""
    low, high = window or (float(np.nanmin(values, initial=0)), float(np.fmax.reduce(values, None)))
    if not abs(high - low) > 0:
        return np.zeros_like(values)
    density = np.empty_like(values)
    for plane, result in zip(values, density, strict=True):  # in float64, which holds any window
        result[:] = np.nan_to_num(((plane.astype(np.float64) - low) / (high - low)).clip(0, 1))
    lines = density.sum(0, dtype=np.float64) * pitch
    if lines.any():
        density *= _THICKNESS / max(
            float(np.percentile(lines[lines > 0], _PERCENTILE)), 1e-3 * lines.max(), 1e-30
        )
    return density


def _cut(paint: Callable[[], Floats], density: Floats, pitch: np.ndarray, path: Path) -> Arrays:
    """Cuts out the non-empty bricks. `make_colors` runs only once they are within the voxel limit."""
    shape = np.array(density.shape)
    core = np.minimum(shape, _CORE)
    counts = -(-shape // core)
    spare = (counts * core - shape).tolist()
    cores = np.pad(density, [(0, extra) for extra in spare]).reshape(np.stack([counts, core], 1).ravel())
    z, y, x = np.nonzero(cores.any((1, 3, 5)))
    check_voxels(len(z) * int((core + 2).prod()), f"{path}, in boxes with their borders")

    colors = paint()
    template = np.zeros((len(z), *core + 2, colors.shape[-1] + 1), np.float32)
    template[:, 1:-1, 1:-1, 1:-1, -1] = cores[z, :, y, :, x]
    bordered = np.pad(colors, [*((1, 1 + extra) for extra in spare), (0, 0)], mode="edge")
    windows = sliding_window_view(bordered, (*core + 2, colors.shape[-1]))
    template[..., :-1] = windows[z * core[0], y * core[1], x * core[2], 0]
    centres = ((np.stack([z, y, x], 1) + 0.5) * core - shape / 2) * pitch
    return {
        "positions": centres[:, ::-1].copy(),
        "scales": ((core + 1) / 2 * pitch)[None, ::-1].copy(),
        "template": template,
    }
