"""Loads a capture's photos onto the device, undistorted and as uint8."""

import functools
import itertools
import math
import warnings
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from renderkit.errors import InputError
from renderkit.geometry.camera_math import transform_viewmat
from renderkit.geometry.sim3 import Similarity
from renderkit.io.captures import Intrinsics, Photo, PosedImage, read_photo
from renderkit.io.captures.intrinsics import covered_fraction
from renderkit.io.captures.panorama import CUBE_FACES, cube_face_remap, split_panorama
from renderkit.ops import Camera
from renderkit.train.data import TrainView

# Photos take at most this fraction of a GPU's free memory. The rest stay on the host.
DEVICE_FRACTION = 0.25
_CACHED_UNDISTORTIONS = len(CUBE_FACES)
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
class LoadedView:
    """An undistorted photo, or one face of a panorama, with its pose in the capture's coordinates."""

    source: PosedImage
    image: Tensor
    """`(H, W, 3)`, or premultiplied `(H, W, 4)`."""
    mask: Tensor | None
    """`(H, W)`."""
    intrinsics: Intrinsics
    up: tuple[float, float]
    checksums: tuple[int, ...]
    """CRC-32s of its camera and its photo, and then with each mask too. No decoder affects them."""
    dropped: dict[str, float]
    """As `Photo.dropped`, with what undistorting leaves out."""
    shrunk_from: tuple[int, int] | None
    """The photo's size in its file, if that is larger."""
    distorted: Intrinsics
    """The photo's own intrinsics, at the size at which it was undistorted."""
    targets: Mapping[str, Tensor] = field(default_factory=dict)
    """Its `depth` and `normal` maps, once priors.py has added them."""
    normal_turns: int = 0
    """The anticlockwise quarter turns from the pixels of its normal map's file to its own."""

    @property
    def is_hidden(self) -> bool:
        return self.mask is not None and not self.mask.any()

    def to_train_view(self, to_capture: Similarity, device: torch.device) -> TrainView:
        """The view with its camera in normalised coordinates."""
        matrices = transform_viewmat(self.source.viewmat, to_capture), self.intrinsics.matrix()
        viewmat, intrinsics = (
            torch.tensor(matrix, dtype=torch.float32, device=device) for matrix in matrices
        )
        camera = Camera(viewmat, intrinsics, *self.intrinsics.size, self.intrinsics.model)
        return TrainView(self.image, self.mask, camera, dict(self.targets), self.source.name)


class _Undistortion(NamedTuple):
    """The resampling that undistorts the photos of one camera."""

    intrinsics: Intrinsics
    grid: Tensor | None
    """Where `grid_sample` finds each pixel."""
    seen: Tensor | None
    """A mask, if some pixels have no source."""
    behind: Tensor | None
    """The pixels of a fisheye that look sideways or back, if any do."""
    cropped: float
    """The fraction of the photo that no pixel shows."""


def load_views(sources: Sequence[PosedImage], max_side: int, device: torch.device) -> list[LoadedView]:
    """A view for each photo, or each face of a panorama. One whose distortion has no inverse is skipped."""
    free_bytes = (
        DEVICE_FRACTION * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")
    )
    undistortion = functools.lru_cache(_CACHED_UNDISTORTIONS)(
        functools.partial(find_undistortion, device=device)
    )
    readers, views, refusals = ThreadPoolExecutor(torch.get_num_threads(), "renderkit-reader"), [], []
    try:
        for source, (photo, checksums) in zip(
            sources, readers.map(lambda source: _read(source, max_side), sources), strict=True
        ):
            try:
                maps = {face: undistortion(photo.intrinsics, face.face) for face in split_panorama(source)}
            except InputError as error:
                refusals.append(f"{source.path}: {error}")
                continue
            shrunk_from = photo.full_size if max(photo.full_size) > max(photo.intrinsics.size) else None
            for face, mapping in maps.items():
                image, mask, dropped = _undistort(photo, mapping, device)
                free_bytes -= image.numel() + (0 if mask is None else mask.numel())
                if free_bytes < 0:
                    image, mask = (
                        image.cpu().pin_memory(),
                        None if mask is None else mask.cpu().pin_memory(),
                    )
                views.append(
                    LoadedView(
                        face,
                        image,
                        mask,
                        mapping.intrinsics,
                        photo.up,
                        checksums,
                        dropped,
                        shrunk_from,
                        photo.intrinsics,
                    )
                )
    finally:
        readers.shutdown(cancel_futures=True)
    if refusals and not views:
        raise InputError(refusals[0])
    if refusals:
        warnings.warn(f"skipped {len(refusals):,} view(s); the first is {refusals[0]}", stacklevel=2)
    return views


def _read(source: PosedImage, max_side: int) -> tuple[Photo, tuple[int, ...]]:
    photo, intrinsics = read_photo(source, max_side), source.intrinsics
    camera = checksum_numbers(
        [*source.viewmat.ravel(), *intrinsics.matrix().ravel(), *intrinsics.radial, *intrinsics.tangential]
    )
    sums = itertools.accumulate(
        source.files, lambda sum, path: zlib.crc32(path.read_bytes(), sum), initial=camera
    )
    return photo, tuple(sums)[1:]


def checksum_numbers(numbers: ArrayLike) -> int:
    """A CRC-32 of numbers without their last digits, which depend on how they were worked out."""
    with np.errstate(over="ignore"):  # a number too large to round becomes infinite
        rounded = np.asarray(numbers, float).round(_CHECKED_DECIMALS) + 0.0  # -0 becomes 0
    return zlib.crc32(rounded.tobytes())


def find_undistortion(intrinsics: Intrinsics, face: str | None, device: torch.device) -> _Undistortion:
    undistorted, source_pixels = cube_face_remap(intrinsics, face) if face else intrinsics.undistort()
    behind = None
    if (
        undistorted.model == "fisheye"
        and not (front := undistorted.fov_mask(math.radians(_FISHEYE_DEGREES))).all()
    ):
        behind = torch.from_numpy(~front).to(device)
    if source_pixels is None:
        return _Undistortion(undistorted, None, None, behind, 0.0)
    coords = torch.from_numpy(source_pixels).to(device)
    seen = coords.isfinite().all(2)
    grid = (coords * (2 / coords.new_tensor(intrinsics.size)) - 1).nan_to_num(0)
    cropped = 0.0 if face else 1 - covered_fraction(source_pixels)
    return _Undistortion(
        undistorted, grid[None], None if seen.all() else seen.to(torch.uint8) * 255, behind, cropped
    )


def _undistort(
    photo: Photo, mapping: _Undistortion, device: torch.device
) -> tuple[Tensor, Tensor | None, dict[str, float]]:
    """The undistorted image, its mask, and the fractions of the pixels that were dropped."""
    image, mask = _resample(torch.tensor(photo.pixels, device=device), mapping.grid), mapping.seen
    dropped = photo.dropped | ({_CROPPED: mapping.cropped} if mapping.cropped > _MIN_CROP else {})
    if photo.mask is not None:
        weights = _resample(torch.tensor(photo.mask, device=device)[..., None], mapping.grid)[..., 0]
        mask = weights if mask is None else weights.minimum(mask)
    if mapping.behind is not None:
        mask = torch.full_like(image[..., 0], 255) if mask is None else mask
        dropped[_BEHIND] = mask[mapping.behind].count_nonzero().item() / mask.numel()
        mask = mask.masked_fill(mapping.behind, 0)
    return image, mask, dropped


def _resample(image: Tensor, grid: Tensor | None) -> Tensor:
    """Resamples bilinearly, as COLMAP and OpenCV undistort."""
    if grid is not None:
        planes = image.permute(2, 0, 1)[None].float()
        planes = torch.nn.functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        image = planes[0].permute(1, 2, 0).round().to(torch.uint8)
    return image.contiguous()
