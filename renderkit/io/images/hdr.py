"""The HDR transfer functions of ITU-R BT.2100, PQ and HLG, and tone mapping them to sRGB."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from renderkit.io.images.icc import Matrix
from renderkit.io.images.profiles import SRGB_CURVE, XYZ_TO_SRGB
from renderkit.io.threads import map_row_chunks

REFERENCE_WHITE_NITS = 203
"""Diffuse white, from ITU-R BT.2408."""
HLG_PEAK_NITS, HLG_GAMMA = 1000, 1.2
"""HLG's reference display, and its system gamma."""

# The fraction of reference white up to which tone mapping changes nothing.
_KNEE = 0.6
_LEVELS = 2**16


def pq_eotf(signal: Matrix) -> Matrix:
    """Display light in nits, for a PQ signal from 0 to 1."""
    root = signal ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    return np.asarray(10_000 * ratio ** (8192 / 1305))


def hlg_inverse_oetf(signal: Matrix) -> Matrix:
    """Scene light from 0 to 1, for an HLG signal from 0 to 1."""
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, upper)


def tone_map(pixels: NDArray[np.uint16], transfer: str, to_xyz: Matrix) -> NDArray[np.uint8]:
    """Converts `(H, W, 3)` of `PQ` or `HLG` to sRGB, with one curve for every image.

    Past the knee, a pixel's largest channel approaches 1 along Reinhard's curve. The others keep their ratios
    to it, and so the hue. Colours outside the gamut of sRGB are clipped.
    """
    to_linear, to_encoded = _decoding_table(transfer), _encoding_table()
    to_srgb, luminance = (XYZ_TO_SRGB @ to_xyz).T.astype(np.float32), to_xyz[1].astype(np.float32)
    result = np.empty(pixels.shape, np.uint8)

    def convert(rows: slice) -> None:
        light = to_linear[pixels[rows]]
        if transfer == "HLG":  # the OOTF, from scene light to display light
            light *= HLG_PEAK_NITS * (light @ luminance)[..., None] ** (HLG_GAMMA - 1)
        light = np.maximum(light @ to_srgb, 0) / REFERENCE_WHITE_NITS
        peak = np.maximum(np.maximum(light[..., :1], light[..., 1:2]), np.maximum(light[..., 2:], _KNEE))
        light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
        result[rows] = to_encoded[(light * (_LEVELS - 1) + 0.5).astype(np.uint16)]

    map_row_chunks(convert, pixels.shape)
    return result


@cache
def _decoding_table(transfer: str) -> NDArray[np.float32]:
    return (pq_eotf if transfer == "PQ" else hlg_inverse_oetf)(np.linspace(0, 1, _LEVELS)).astype(np.float32)


@cache
def _encoding_table() -> NDArray[np.uint8]:
    return np.rint(255 * SRGB_CURVE.inverse(np.linspace(0, 1, _LEVELS, dtype=np.float32))).astype(np.uint8)
