"""ICC profiles for the colour spaces that a file names by a code: CICP (HEIC's nclx, PNG's cICP) and EXIF."""

import warnings

import numpy as np
from PIL import ExifTags, Image

from renderkit.io.images import icc
from renderkit.io.images.hdr import HLG_GAMMA, HLG_PEAK_NITS, REFERENCE_WHITE_NITS, hlg_inverse_oetf, pq_eotf
from renderkit.io.images.profiles import SRGB_CURVE, SRGB_PRIMARIES

_P3_PRIMARIES = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_SMPTE_C_PRIMARIES = ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070))
_ADOBE_PRIMARIES, _ADOBE_GAMMA = ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06)), 563 / 256

# The code points of ITU-T H.273; 2 is "unspecified".
PRIMARIES = {
    1: (SRGB_PRIMARIES, icc.D65),
    2: (SRGB_PRIMARIES, icc.D65),
    5: (((0.64, 0.33), (0.29, 0.60), (0.15, 0.06)), icc.D65),
    6: (_SMPTE_C_PRIMARIES, icc.D65),
    7: (_SMPTE_C_PRIMARIES, icc.D65),
    9: (((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)), icc.D65),
    11: (_P3_PRIMARIES, (0.314, 0.351)),
    12: (_P3_PRIMARIES, icc.D65),
}
# Screenshots and video frames are tagged with the camera curves of BT.601, 709 and 2020, but made for sRGB's.
_SRGB_TRANSFERS = (1, 2, 6, 13, 14, 15)
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_HDR_SAMPLES = 1024


def cicp_profile(primaries: int, transfer: int, name: object) -> bytes | None:
    """The profile for H.273's codes; None for sRGB, and with a warning for unknown codes."""
    if primaries in (1, 2) and transfer in _SRGB_TRANSFERS:
        return None
    if primaries not in PRIMARIES or transfer not in (*_SRGB_TRANSFERS, *_GAMMAS, *HDR_TRANSFERS):
        warnings.warn(
            f"{name}: ignored its unknown colour space (primaries {primaries}, transfer {transfer})",
            stacklevel=2,
        )
        return None
    curve: icc.Curve = icc.ParametricCurve(_GAMMAS[transfer]) if transfer in _GAMMAS else SRGB_CURVE
    if transfer in HDR_TRANSFERS:
        curve = _hdr_curve(HDR_TRANSFERS[transfer])
        warnings.warn(
            f"{name}: is HDR ({HDR_TRANSFERS[transfer]}); highlights above reference white show as white",
            stacklevel=2,
        )
    to_xyz = icc.rgb_to_xyz(*PRIMARIES[primaries])
    return icc.write_matrix_profile(f"CICP {primaries}-{transfer}", to_xyz, curve)


def exif_profile(exif: Image.Exif) -> bytes | None:
    """An Adobe RGB profile if EXIF marks a DCF option file, as a camera in that mode does. It embeds none."""
    tags = exif.get_ifd(ExifTags.IFD.Exif)
    if tags.get(ExifTags.Base.ColorSpace) == 1 or ExifTags.IFD.Interop not in tags:
        return None
    if exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) != "R03":
        return None
    to_xyz = icc.rgb_to_xyz(_ADOBE_PRIMARIES, icc.D65)
    return icc.write_matrix_profile("Compatible with Adobe RGB", to_xyz, icc.ParametricCurve(_ADOBE_GAMMA))


def _hdr_curve(kind: str) -> icc.SampledCurve:
    """The PQ or HLG curve of BT.2100, with 1, where an ICC curve ends, at BT.2408's reference white."""
    signal = np.linspace(0, 1, _HDR_SAMPLES)
    nits = pq_eotf(signal) if kind == "PQ" else HLG_PEAK_NITS * hlg_inverse_oetf(signal) ** HLG_GAMMA
    return icc.SampledCurve(np.minimum(nits / REFERENCE_WHITE_NITS, 1))
