"""A picture in memory."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.threads import in_bands
from renderkit.limits import check_size

Floats = NDArray[np.float32]

CHECK_SIDE = 8


@dataclass(frozen=True)
class Picture:
    pixels: Floats
    """`(H, W, C)`: grey, grey and alpha, RGB or RGBA, with straight alpha. Integer files span 0 to 1."""
    floating: bool = False
    """Whether it was stored as floats, which may lie outside 0 to 1."""
    original: Floats | None = None
    """The premultiplied values, if it came from such. Straight ones cannot hold light that covers nothing."""
    profile: bytes | None = None
    """The ICC profile of the values."""
    emissive: bool = False
    """Whether colour in excess of alpha in `original` is light to keep, rather than a fit's overshoot."""
    unconverted: "Picture | None" = None
    """What its file decodes to without colour management, if the reader converted its colours."""

    @property
    def as_stored(self) -> "Picture":
        return self.unconverted or self

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def has_alpha(self) -> bool:
        return self.pixels.shape[2] in (2, 4)

    @property
    def color(self) -> Floats:
        return self.pixels[..., :-1] if self.has_alpha else self.pixels

    @property
    def alpha(self) -> Floats:
        """`(H, W, 1)`; ones if the picture is opaque."""
        if self.has_alpha:
            return self.pixels[..., -1:]
        return np.broadcast_to(np.float32(1), (*self.pixels.shape[:2], 1))

    @classmethod
    def from_array(cls, array: Any, name: str) -> "Picture":
        """Takes a tensor or an array: floats as they are, uint8 and uint16 over their range."""
        if hasattr(array, "detach"):
            array = array.detach().cpu()
            array = array.float() if array.is_floating_point() else array
        values = np.asarray(array)
        if values.dtype == object:
            raise InputError(f"{name}: expected a path or an array, got a {type(array).__name__}")
        if values.ndim not in (2, 3) or np.atleast_3d(values).shape[2] not in (1, 2, 3, 4):
            raise InputError(f"{name}: expected shape (H, W) or (H, W, 1 to 4 channels), got {values.shape}")
        check_size(values.shape[1], values.shape[0], name)
        if values.dtype in (np.uint8, np.uint16):
            return cls(np.divide(np.atleast_3d(values), np.iinfo(values.dtype).max, dtype=np.float32))
        if values.dtype.kind not in "fb":
            raise InputError(f"{name}: expected floats, uint8 or uint16, got {values.dtype}")
        pixels = np.atleast_3d(values).astype(np.float32)
        return cls(pixels, floating=not (pixels.min() >= 0 and pixels.max() <= 1))

    def clipped(self) -> "Picture":
        return Picture(np.clip(self.with_light_in_alpha().pixels, 0, 1), profile=self.profile)

    def zeroed(self, where: NDArray[np.bool_]) -> "Picture":
        """With 0 in all the channels of the pixels that `(H, W)` marks."""
        pixels, zero = where[..., None], np.float32(0)
        original = None if self.original is None else np.where(pixels, zero, self.original)
        return replace(self, pixels=np.where(pixels, zero, self.pixels), original=original)

    def with_light_in_alpha(self) -> "Picture":
        """An `emissive` picture with its alpha raised to its colour, so that straight alpha can hold it.

        Over black it looks the same. Any other picture is returned as it is.
        """
        if not (self.emissive and self.has_alpha):
            return self
        stored = Picture(self.premultiplied())
        raised = np.concatenate([stored.color, np.fmax(stored.alpha, stored.brightest())], 2)
        return Picture(Picture.from_premultiplied(raised).pixels, self.floating, profile=self.profile)

    def brightest(self) -> Floats:
        """`(H, W, 1)`: each pixel's largest colour value, within 0 to 1."""
        largest: Floats = functools.reduce(np.fmax, np.moveaxis(self.color, 2, 0))
        return np.fmax(largest, 0).clip(max=1)[..., None]

    def premultiplied(self) -> Floats:
        if self.original is not None:
            return self.original
        return np.concatenate([self.color * self.alpha, self.alpha], 2) if self.has_alpha else self.pixels

    @classmethod
    def from_premultiplied(cls, pixels: Floats, floating: bool = False) -> "Picture":
        picture = cls(pixels, floating)
        if not picture.has_alpha:
            return picture
        visible = picture.alpha > 0
        color = np.divide(picture.color, picture.alpha, out=np.zeros_like(picture.color), where=visible)
        return cls(np.concatenate([color, picture.alpha], 2), floating, pixels)

    def over(self, background: Floats) -> "Picture":
        pixels = Picture(self.premultiplied()).color + background * (1 - self.alpha)
        return Picture(pixels, self.floating, profile=self.profile)

    def on_checks(self) -> "Picture":
        """In RGB, with grey checks where it is transparent."""
        picture = self
        if self.has_alpha:
            rows, columns = np.ogrid[: self.size[1], : self.size[0]]
            light = (rows // CHECK_SIDE + columns // CHECK_SIDE) % 2
            picture = self.over((0.6 + 0.2 * light[..., None]).astype(np.float32))
        return picture.widened(rgb=True, alpha=False)

    def widened(self, *, rgb: bool, alpha: bool) -> "Picture":
        """The same picture with three colour channels, an alpha channel or both, where asked and lacking."""
        planes = [np.broadcast_to(self.color, (*self.pixels.shape[:2], 3)) if rgb else self.color]
        if alpha or self.has_alpha:
            planes.append(self.alpha)
        if sum(plane.shape[2] for plane in planes) == self.pixels.shape[2]:
            return self
        original = self.original
        if original is not None:
            original = Picture(original).widened(rgb=rgb, alpha=alpha).pixels
        return replace(self, pixels=np.concatenate(planes, 2), original=original)

    def levels(self, top: int = 255) -> NDArray[np.unsignedinteger]:
        """Clipped to 0 to 1 and rounded to whole numbers up to `top`. NaN and hidden colours give 0."""
        pixels = self.with_light_in_alpha().pixels
        rounded = np.empty(pixels.shape, np.min_scalar_type(top))

        def round_band(rows: slice) -> None:
            scaled, band = np.clip(pixels[rows], 0, 1), rounded[rows]
            scaled[np.isnan(scaled)] = 0
            scaled *= top
            band[:] = np.rint(scaled, out=scaled)
            if self.has_alpha:
                band[..., :-1] *= band[..., -1:] > 0  # under no alpha, a rendered colour is noise

        in_bands(round_band, rounded.shape)
        return rounded

    def as_8_bit(self) -> "Picture":
        """What a PNG of it holds."""
        levels, pixels = self.levels(), np.empty(self.pixels.shape, np.float32)
        in_bands(lambda rows: np.divide(levels[rows], 255, out=pixels[rows], dtype=np.float32), pixels.shape)
        return Picture(pixels, profile=self.profile)
