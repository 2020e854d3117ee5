"""Reading a capture's photos onto the device, in 8 bits and without their lens distortion."""

import functools
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from renderkit.errors import InputError
from renderkit.io.captures import Lens, Photo, Shot, read_photo

# Photos take at most this share of a GPU's free memory. The rest stay on the host.
DEVICE_SHARE = 0.25
_CACHED_LENSES = 4
_CHECKED_DECIMALS = 6


@dataclass(frozen=True)
class Plate:
    shot: Shot
    levels: Tensor
    """`(H, W, 3)`, or premultiplied `(H, W, 4)`."""
    mask: Tensor | None
    """`(H, W)`."""
    lens: Lens
    up: tuple[float, float]
    checksum: int
    """Of its files and its camera, so it is the same on any device and with any decoder."""


def read_plates(shots: Sequence[Shot], max_side: int, device: torch.device) -> list[Plate]:
    room = DEVICE_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")
    straightened = functools.lru_cache(_CACHED_LENSES)(functools.partial(_straightened, device=device))
    readers, plates = ThreadPoolExecutor(torch.get_num_threads(), "renderkit-reader"), []
    try:
        for shot, (photo, checksum) in zip(
            shots, readers.map(lambda shot: _read(shot, max_side), shots), strict=True
        ):
            try:
                lens, grid, seen = straightened(photo.lens)
            except InputError as error:
                raise InputError(f"{shot.photo}: {error}") from None
            levels = _resampled(torch.tensor(photo.levels, device=device), grid)
            mask = seen
            if photo.weights is not None:
                mask = _resampled(torch.tensor(photo.weights, device=device)[..., None], grid)[..., 0]
                mask = mask if seen is None else mask.minimum(seen)
            room -= levels.numel() + (0 if mask is None else mask.numel())
            if room < 0:
                levels, mask = levels.cpu().pin_memory(), None if mask is None else mask.cpu().pin_memory()
            plates.append(Plate(shot, levels, mask, lens, photo.up, checksum))
    finally:
        readers.shutdown(cancel_futures=True)
    return plates


def _read(shot: Shot, max_side: int) -> tuple[Photo, int]:
    photo, lens = read_photo(shot, max_side), shot.lens
    checksum = checksum_of([*shot.viewmat.ravel(), *lens.matrix().ravel(), *lens.radial, *lens.tangential])
    for path in filter(None, (shot.photo, shot.mask)):
        checksum = zlib.crc32(path.read_bytes(), checksum)
    return photo, checksum


def checksum_of(numbers: ArrayLike) -> int:
    """Without their last digits, which depend on how they were worked out."""
    return zlib.crc32((np.asarray(numbers, float).round(_CHECKED_DECIMALS) + 0.0).tobytes())  # -0 becomes 0


def _straightened(lens: Lens, device: torch.device) -> tuple[Lens, Tensor | None, Tensor | None]:
    """With where `grid_sample` finds each pixel, and a mask if some have no source."""
    straight, sources = lens.straightened()
    if sources is None:
        return straight, None, None
    places = torch.from_numpy(sources).to(device)
    seen = places.isfinite().all(2)
    grid = (places * (2 / places.new_tensor(lens.size)) - 1).nan_to_num(0)
    return straight, grid[None], None if seen.all() else seen.to(torch.uint8) * 255


def _resampled(levels: Tensor, grid: Tensor | None) -> Tensor:
    """Bilinear, as COLMAP and OpenCV undistort."""
    if grid is not None:
        planes = levels.permute(2, 0, 1)[None].float()
        planes = torch.nn.functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        levels = planes[0].permute(1, 2, 0).round().to(torch.uint8)
    return levels.contiguous()
