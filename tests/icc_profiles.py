"""Version 2 ICC profiles, built without renderkit's own writer, and LittleCMS's conversion through them."""

import io
import itertools
import struct

import numpy as np
from PIL import Image, ImageCms

D50 = (0.9642, 1.0, 0.8249)
# The primaries' XYZ under D50.
P3 = ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
ADOBE = ((0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446))
PROPHOTO = ((0.7977, 0.2880, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249))
SRGB = ((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141))
SRGB_PARAMETERS = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)


def fixed(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))


def gamma(value):
    return b"curv" + struct.pack(">4xIH", 1, round(value * 256))


def sampled(values):
    return b"curv" + struct.pack(">4xI", len(values)) + np.rint(values * 65535).astype(">u2").tobytes()


def parametric(kind, *values):
    return b"para" + struct.pack(">4xH2x", kind) + fixed(*values)


def profile(kinds, tags, padding=0):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50), **tags}
    start, table, data = 132 + 12 * len(tags), b"", b""
    for name, tag in tags.items():
        table += name + struct.pack(">II", start + len(data), len(tag))
        data += tag + bytes(-len(tag) % 4)
    header = struct.pack(">I4xI12s12x4s28x", start + len(data) + padding, 0x02100000, kinds, b"acsp")
    return (
        (header + fixed(*D50)).ljust(128, b"\0")
        + struct.pack(">I", len(tags))
        + table
        + data
        + bytes(padding)
    )


def rgb_profile(primaries, curve, padding=0):
    tags = {}
    for letter, xyz in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {letter + b"XYZ": b"XYZ \0\0\0\0" + fixed(*xyz), letter + b"TRC": curve}
    return profile(b"mntrRGB XYZ ", tags, padding)


def lut_profile(kinds, channels, to_lab):
    """A profile with a lookup table of two points an axis, from a function of each corner to Lab."""
    labs = [to_lab(*corner) for corner in itertools.product((0, 1), repeat=channels)]
    table = bytes(round(value) for lab in labs for value in (lab[0] * 2.55, lab[1] + 128, lab[2] + 128))
    head = b"mft1" + struct.pack(">4x3Bx", channels, 3, 2) + fixed(*np.eye(3).ravel())
    return profile(kinds, {b"A2B0": head + bytes(range(256)) * channels + table + bytes(range(256)) * 3})


DISPLAY_P3 = rgb_profile(P3, parametric(3, *SRGB_PARAMETERS))
ADOBE_RGB = rgb_profile(ADOBE, gamma(2.2))
PROPHOTO_RGB = rgb_profile(PROPHOTO, gamma(1.8))
OTHER_SRGB = rgb_profile(SRGB, parametric(3, *SRGB_PARAMETERS))
GRAY = profile(b"mntrGRAYXYZ ", {b"kTRC": gamma(1.5)})
SCANNER = lut_profile(
    b"scnrRGB Lab ", 3, lambda r, g, b: (30 * r + 55 * g + 15 * b, 30 * (r - g), 20 * (g - b))
)
PRESS = lut_profile(
    b"prtrCMYKLab ",
    4,
    lambda c, m, y, k: ((100 - 30 * c - 35 * m - 8 * y) * (1 - 0.9 * k), 35 * m - 25 * c, 45 * y - 25 * c),
)


def lcms_srgb(image, icc):
    """Converts a Pillow image, or 8-bit values, to float sRGB through LittleCMS."""
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    source, flags = ImageCms.ImageCmsProfile(io.BytesIO(icc)), ImageCms.Flags.NOOPTIMIZE
    converted = ImageCms.profileToProfile(
        image, source, ImageCms.createProfile("sRGB"), outputMode="RGB", flags=flags
    )
    return np.asarray(converted) / 255


def read_as_srgb(path):
    """The file's colours in sRGB, as a colour-managed viewer shows them."""
    with Image.open(path) as image:
        icc = image.info.get("icc_profile")
        return lcms_srgb(image, icc) if icc else np.asarray(image.convert("RGB")) / 255
