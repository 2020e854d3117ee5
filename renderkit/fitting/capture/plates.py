"""Reading a capture's photos onto the device, in 8 bits and without their lens distortion."""

import functools
import itertools
import math
import warnings
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from renderkit.errors import InputError
from renderkit.io.captures import Intrinsics, Photo, PosedImage, read_photo
from renderkit.io.captures.intrinsics import covered_fraction
from renderkit.io.captures.panorama import CUBE_FACES, cube_face_remap, split_panorama

# Photos take at most this share of a GPU's free memory. The rest stay on the host.
DEVICE_SHARE = 0.25
_CACHED_LENSES = len(CUBE_FACES)
_CHECKED_DECIMALS = 6
# Undistorting always trims a thin border, which is not worth a warning.
_MIN_CROP = 0.02
# Primitives centred behind the near plane are culled, so a fisheye lacks those that reach in from past 90°.
_FISHEYE_DEGREES = 85

_CROPPED = "lie outside the undistorted image, and are left out"
_BEHIND = (
    f"lie over {_FISHEYE_DEGREES}° from the fisheye's axis, where too little is rendered, and are left out"
)


@dataclass(frozen=True)
class Plate:
    shot: PosedImage
    levels: Tensor
    """`(H, W, 3)`, or premultiplied `(H, W, 4)`."""
    mask: Tensor | None
    """`(H, W)`."""
    lens: Intrinsics
    up: tuple[float, float]
    checksums: tuple[int, ...]
    """Of its camera and its photo, and then with each mask too. They are the same with any decoder."""
    dropped: dict[str, float]
    """As `Photo.dropped`, with what undistorting leaves out."""
    shrunk_from: tuple[int, int] | None
    """The photo's size in its file, if that is larger."""


class _Undistortion(NamedTuple):
    lens: Intrinsics
    grid: Tensor | None
    """Where `grid_sample` finds each pixel."""
    seen: Tensor | None
    """A mask, if some pixels have no source."""
    behind: Tensor | None
    """The pixels of a fisheye that look sideways or back, if any do."""
    cropped: float
    """The fraction of the photo that no pixel shows."""


def read_plates(shots: Sequence[PosedImage], max_side: int, device: torch.device) -> list[Plate]:
    """A plate for each photo, or each face of a panorama. One whose distortion has no inverse is skipped."""
    room = DEVICE_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")
    undistortion = functools.lru_cache(_CACHED_LENSES)(functools.partial(_undistortion, device=device))
    readers, plates, refusals = ThreadPoolExecutor(torch.get_num_threads(), "renderkit-reader"), [], []
    try:
        for shot, (photo, checksums) in zip(
            shots, readers.map(lambda shot: _read(shot, max_side), shots), strict=True
        ):
            try:
                maps = {view: undistortion(photo.intrinsics, view.face) for view in split_panorama(shot)}
            except InputError as error:
                refusals.append(f"{shot.path}: {error}")
                continue
            shrunk_from = photo.full_size if max(photo.full_size) > max(photo.intrinsics.size) else None
            for view, mapping in maps.items():
                levels, mask, dropped = _undistorted(photo, mapping, device)
                room -= levels.numel() + (0 if mask is None else mask.numel())
                if room < 0:
                    levels, mask = (
                        levels.cpu().pin_memory(),
                        None if mask is None else mask.cpu().pin_memory(),
                    )
                plates.append(
                    Plate(view, levels, mask, mapping.lens, photo.up, checksums, dropped, shrunk_from)
                )
    finally:
        readers.shutdown(cancel_futures=True)
    if refusals and not plates:
        raise InputError(refusals[0])
    if refusals:
        warnings.warn(f"skipped {len(refusals):,} view(s); the first is {refusals[0]}", stacklevel=2)
    return plates


def _read(shot: PosedImage, max_side: int) -> tuple[Photo, tuple[int, ...]]:
    photo, lens = read_photo(shot, max_side), shot.intrinsics
    camera = checksum_of([*shot.viewmat.ravel(), *lens.matrix().ravel(), *lens.radial, *lens.tangential])
    sums = itertools.accumulate(
        shot.files, lambda sum, path: zlib.crc32(path.read_bytes(), sum), initial=camera
    )
    return photo, tuple(sums)[1:]


def checksum_of(numbers: ArrayLike) -> int:
    """Without their last digits, which depend on how they were worked out."""
    with np.errstate(over="ignore"):  # a number too large to round becomes infinite
        rounded = np.asarray(numbers, float).round(_CHECKED_DECIMALS) + 0.0  # -0 becomes 0
    return zlib.crc32(rounded.tobytes())


def _undistortion(lens: Intrinsics, face: str | None, device: torch.device) -> _Undistortion:
    straight, sources = cube_face_remap(lens, face) if face else lens.undistort()
    behind = None
    if straight.model == "fisheye" and not (front := straight.fov_mask(math.radians(_FISHEYE_DEGREES))).all():
        behind = torch.from_numpy(~front).to(device)
    if sources is None:
        return _Undistortion(straight, None, None, behind, 0.0)
    places = torch.from_numpy(sources).to(device)
    seen = places.isfinite().all(2)
    grid = (places * (2 / places.new_tensor(lens.size)) - 1).nan_to_num(0)
    cropped = 0.0 if face else 1 - covered_fraction(sources)
    return _Undistortion(
        straight, grid[None], None if seen.all() else seen.to(torch.uint8) * 255, behind, cropped
    )


def _undistorted(
    photo: Photo, mapping: _Undistortion, device: torch.device
) -> tuple[Tensor, Tensor | None, dict[str, float]]:
    """The levels, the mask, and the fractions of the pixels that were dropped."""
    levels, mask = _resampled(torch.tensor(photo.pixels, device=device), mapping.grid), mapping.seen
    dropped = photo.dropped | ({_CROPPED: mapping.cropped} if mapping.cropped > _MIN_CROP else {})
    if photo.mask is not None:
        weights = _resampled(torch.tensor(photo.mask, device=device)[..., None], mapping.grid)[..., 0]
        mask = weights if mask is None else weights.minimum(mask)
    if mapping.behind is not None:
        mask = torch.full_like(levels[..., 0], 255) if mask is None else mask
        dropped[_BEHIND] = mask[mapping.behind].count_nonzero().item() / mask.numel()
        mask = mask.masked_fill(mapping.behind, 0)
    return levels, mask, dropped


def _resampled(levels: Tensor, grid: Tensor | None) -> Tensor:
    """Bilinear, as COLMAP and OpenCV undistort."""
    if grid is not None:
        planes = levels.permute(2, 0, 1)[None].float()
        planes = torch.nn.functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        levels = planes[0].permute(1, 2, 0).round().to(torch.uint8)
    return levels.contiguous()
