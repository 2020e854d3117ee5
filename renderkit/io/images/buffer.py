"""An image in memory: float pixels, with their alpha convention and colour profile."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.threads import map_row_chunks
from renderkit.limits import check_image_size

Floats = NDArray[np.float32]
UInts = NDArray[np.unsignedinteger]

CHECKER_SIZE = 8
"""The side of a checkerboard's square, in pixels."""


@dataclass(frozen=True)
class ImageBuffer:
    """An image as float32 pixels, and what is needed to interpret them."""

    pixels: Floats
    """`(H, W, C)`: grey, grey and alpha, RGB or RGBA, with straight alpha. Integer files span 0 to 1."""
    is_float: bool = False
    """Whether it was stored as floats, which may lie outside 0 to 1."""
    stored_premultiplied: Floats | None = None
    """The premultiplied pixels, if it was made from such. Straight alpha cannot hold emission at alpha 0."""
    profile: bytes | None = None
    """The ICC profile of the values."""
    emissive: bool = False
    """Whether colour in excess of alpha is emission to keep, rather than a fit's overshoot."""
    unconverted: "ImageBuffer | None" = None
    """What its file decodes to without colour management, if the reader converted its colours."""
    is_16_bit: bool = False
    """Whether a PNG gives it 16 bits, which only one channel may have."""

    @property
    def as_stored(self) -> "ImageBuffer":
        """The image before any colour conversion by the reader."""
        return self.unconverted or self

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def has_alpha(self) -> bool:
        return self.pixels.shape[2] in (2, 4)

    @property
    def color(self) -> Floats:
        return self.pixels[..., :-1] if self.has_alpha else self.pixels

    @property
    def alpha(self) -> Floats:
        """The `(H, W, 1)` alpha; ones if the image is opaque."""
        if self.has_alpha:
            return self.pixels[..., -1:]
        return np.broadcast_to(np.float32(1), (*self.pixels.shape[:2], 1))

    @classmethod
    def from_array(cls, array: Any, name: str) -> "ImageBuffer":
        """Converts a tensor or an array. Floats are kept, and uint8 and uint16 are scaled to 0 to 1."""
        if hasattr(array, "detach"):
            array = array.detach().cpu()
            array = array.float() if array.is_floating_point() else array
        values = np.asarray(array)
        if values.dtype == object:
            raise InputError(f"{name}: expected a path or an array, got a {type(array).__name__}")
        if values.ndim not in (2, 3) or np.atleast_3d(values).shape[2] not in (1, 2, 3, 4):
            raise InputError(f"{name}: expected shape (H, W) or (H, W, 1 to 4 channels), got {values.shape}")
        check_image_size(values.shape[1], values.shape[0], name)
        if values.dtype in (np.uint8, np.uint16):
            return cls(np.divide(np.atleast_3d(values), np.iinfo(values.dtype).max, dtype=np.float32))
        if values.dtype.kind not in "fb":
            raise InputError(f"{name}: expected floats, uint8 or uint16, got {values.dtype}")
        pixels = np.atleast_3d(values).astype(np.float32)
        return cls(pixels, is_float=not (pixels.min() >= 0 and pixels.max() <= 1))

    def clip(self) -> "ImageBuffer":
        """A copy within 0 to 1, with any emission folded into alpha."""
        return ImageBuffer(np.clip(self.fold_emission_into_alpha().pixels, 0, 1), profile=self.profile)

    def zero_where(self, mask: NDArray[np.bool_]) -> "ImageBuffer":
        """A copy with 0 in every channel where the `(H, W)` mask is true."""
        mask, zero = mask[..., None], np.float32(0)
        stored = (
            None if self.stored_premultiplied is None else np.where(mask, zero, self.stored_premultiplied)
        )
        return replace(self, pixels=np.where(mask, zero, self.pixels), stored_premultiplied=stored)

    def fold_emission_into_alpha(self) -> "ImageBuffer":
        """Raises an `emissive` image's alpha to its colour, so that straight alpha can hold the emission.

        Over black it looks the same. Any other image is returned as it is.
        """
        if not (self.emissive and self.has_alpha):
            return self
        stored = ImageBuffer(self.premultiply())
        raised = np.concatenate([stored.color, np.fmax(stored.alpha, stored.max_channel())], 2)
        return ImageBuffer(ImageBuffer.from_premultiplied(raised).pixels, self.is_float, profile=self.profile)

    def max_channel(self) -> Floats:
        """Each pixel's largest colour value, clipped to 0 to 1, as `(H, W, 1)`."""
        largest: Floats = functools.reduce(np.fmax, np.moveaxis(self.color, 2, 0))
        return np.fmax(largest, 0).clip(max=1)[..., None]

    def premultiply(self) -> Floats:
        """The `(H, W, C)` pixels with colour multiplied by alpha."""
        if self.stored_premultiplied is not None:
            return self.stored_premultiplied
        return np.concatenate([self.color * self.alpha, self.alpha], 2) if self.has_alpha else self.pixels

    @classmethod
    def from_premultiplied(cls, pixels: Floats, is_float: bool = False) -> "ImageBuffer":
        """Divides colour by alpha, and keeps the premultiplied pixels too."""
        image = cls(pixels, is_float)
        if not image.has_alpha:
            return image
        visible = image.alpha > 0
        color = np.divide(image.color, image.alpha, out=np.zeros_like(image.color), where=visible)
        return cls(np.concatenate([color, image.alpha], 2), is_float, pixels)

    def over(self, background: Floats) -> "ImageBuffer":
        """Composites the image over an opaque background."""
        pixels = ImageBuffer(self.premultiply()).color + background * (1 - self.alpha)
        return ImageBuffer(pixels, self.is_float, profile=self.profile)

    def over_checkerboard(self) -> "ImageBuffer":
        """Composites the image over a grey checkerboard. The result is RGB."""
        image = self
        if self.has_alpha:
            rows, columns = np.ogrid[: self.size[1], : self.size[0]]
            light = (rows // CHECKER_SIZE + columns // CHECKER_SIZE) % 2
            image = self.over((0.6 + 0.2 * light[..., None]).astype(np.float32))
        return image.expand_channels(rgb=True, alpha=False)

    def expand_channels(self, *, rgb: bool, alpha: bool) -> "ImageBuffer":
        """Expands grey to RGB if `rgb`, and adds an opaque alpha if `alpha`. No channel is dropped."""
        planes = [np.broadcast_to(self.color, (*self.pixels.shape[:2], 3)) if rgb else self.color]
        if alpha or self.has_alpha:
            planes.append(self.alpha)
        if sum(plane.shape[2] for plane in planes) == self.pixels.shape[2]:
            return self
        stored = self.stored_premultiplied
        if stored is not None:
            stored = ImageBuffer(stored).expand_channels(rgb=rgb, alpha=alpha).pixels
        return replace(self, pixels=np.concatenate(planes, 2), stored_premultiplied=stored)

    def to_uint8(self) -> UInts:
        """The pixels clipped and rounded to 8 bits. NaN, and colour under an alpha of 0, give 0."""
        return self._quantize(255)

    def to_uint16(self) -> UInts:
        """The pixels clipped and rounded to 16 bits, as by `to_uint8`."""
        return self._quantize(65_535)

    def _quantize(self, max_value: int) -> UInts:
        pixels = self.fold_emission_into_alpha().pixels
        rounded = np.empty(pixels.shape, np.min_scalar_type(max_value))

        def round_chunk(rows: slice) -> None:
            scaled, chunk = np.clip(pixels[rows], 0, 1), rounded[rows]
            scaled[np.isnan(scaled)] = 0
            scaled *= max_value
            chunk[:] = np.rint(scaled, out=scaled)
            if self.has_alpha:
                chunk[..., :-1] *= chunk[..., -1:] > 0  # at alpha 0, a rendered colour is noise

        map_row_chunks(round_chunk, rounded.shape)
        return rounded

    def round_to_8_bit(self) -> "ImageBuffer":
        """The image as it would be read back from a PNG."""
        uint8, pixels = self.to_uint8(), np.empty(self.pixels.shape, np.float32)
        map_row_chunks(
            lambda rows: np.divide(uint8[rows], 255, out=pixels[rows], dtype=np.float32), pixels.shape
        )
        return ImageBuffer(pixels, profile=self.profile)
