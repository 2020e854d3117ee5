"""The sizes past which input is refused. docs/formats.md states them."""

import math
from numbers import Real

from renderkit.errors import InputError

MAX_SIDE = 65_535
MAX_PIXELS = 2**28
MAX_IMAGE_VALUES = 2**31
MAX_PROFILE_BYTES = 1_000_000  # Pillow refuses a PNG whose profile is over 1 MiB
MAX_COUNT = 100_000_000
MAX_MODEL_ROWS = MAX_PIXELS  # a hash grid may have a row for each pixel
MAX_BOXES = 4_000_000
MAX_VOXELS = 2**29
MAX_STEPS = 1_000_000_000
DEFAULT_FOV, MIN_FOV, MAX_FOV = 45.0, 0.001, 180  # in degrees
MAX_SCENE_BYTES = 16 * 2**20
MAX_SCENE_VALUES = 2_000_000
MAX_SCENE_DEPTH = 32
MAX_PLY_HEADER_BYTES = 2**20
MAX_PCD_HEADER_BYTES = 2**16
MAX_PCD_POINT_BYTES = 2**16
MAX_LINE_CHARACTERS = 2**16
MAX_RECORD_CHARACTERS = 2**26
MAX_SPZ_BYTES = 2**31
MAX_G2D_BYTES, MAX_BPP = 2**30, 24
MAX_SOG_META_BYTES = 2**26
MAX_GLTF_JSON_BYTES = 2**30
MAX_GLTF_NODES = 100_000
MAX_GLTF_PRIMITIVES = 10_000
MAX_GLB_BYTES = 2**32 - 2**16  # its length has 32 bits, and counts the JSON too
MAX_SPLATS_PER_BYTE, SPLATS_PER_BYTE_FROM = 4, 2**20  # a scan takes over 10 bytes a splat
MAX_MANIFEST_VALUES = 4_000_000
MAX_SCENE_NUMBER = 1e18  # whose square is finite in float32
MAX_VIEWS = 100_000
MAX_TRANSFORMS_BYTES = 2**28
MAX_TRANSFORMS_VALUES = 10_000_000


def check_image_size(width: float, height: float, source: object) -> None:
    """Refuses an image that is empty or too large, before any memory is taken for it."""
    if not (1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE and width * height <= MAX_PIXELS):
        raise InputError(
            f"{source}: {width}x{height} is out of range; an image has 1 to {MAX_SIDE:,} pixels a side "
            f"and at most {MAX_PIXELS:,} in all"
        )


def check_time(seconds: object, source: object = "at") -> float:
    """Refuses a time that is negative or not a finite number."""
    if not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
        raise InputError(f"{source}: expected a number of seconds, 0 or more, got {seconds!r}")
    return float(seconds)


def check_count(count: int, source: object, limit: int = MAX_COUNT, noun: str = "primitives") -> None:
    """Refuses a file of too many primitives or rows, before any memory is taken for them."""
    if count > limit:
        raise InputError(f"{source}: has {count:,} {noun}, and the limit is {limit:,}")


def max_sog_pixels(needed: int) -> int:
    """The most pixels in a SOG's image that needs this many. Sides that are powers of 2 pass."""
    return min(4 * needed + 2**16, MAX_PIXELS)


def check_splats_per_byte(count: int, size: int, source: object) -> None:
    """Refuses a decompression bomb: a plain WebP, or instancing, makes any count from a few bytes."""
    if count > max(SPLATS_PER_BYTE_FROM, MAX_SPLATS_PER_BYTE * size):
        raise InputError(
            f"{source}: has {count:,} splats in {size:,} bytes, and the limit is {MAX_SPLATS_PER_BYTE} a byte"
        )


def check_bytes(size: int, limit: int, source: object) -> None:
    """Refuses a file, or a part of one, that is too large to read whole."""
    if size > limit:
        raise InputError(f"{source}: is {size:,} bytes, and the limit is {limit:,}")


def check_voxels(count: int, source: object) -> None:
    """Refuses too many voxels in a volume or an object's grids, before any memory is taken for them."""
    if count > MAX_VOXELS:
        raise InputError(f"{source}: comes to {count:,} voxels, and the limit is {MAX_VOXELS:,}")


def check_json_values(text: bytes, limit: int, source: object) -> None:
    """Refuses JSON of too many values before it is parsed: one can take 25 times the bytes of its text."""
    if sum(map(text.count, b",[{")) > limit:
        raise InputError(f"{source}: holds over {limit:,} values")


def check_views(count: int, source: object) -> None:
    """Refuses a capture of too many views or cameras."""
    if count > MAX_VIEWS:
        raise InputError(f"{source}: lists too many views or cameras; the limit is {MAX_VIEWS:,}")
