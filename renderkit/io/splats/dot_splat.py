"""The .splat format of web viewers: 32 bytes a splat, with no header and no SH beyond the base colour."""

import re
from pathlib import Path

import numpy as np

from renderkit.errors import InputError
from renderkit.geometry.quaternions import normalize_quats
from renderkit.io.splats.blocks import for_each_block
from renderkit.io.splats.data import MIN_SCALE, Splats
from renderkit.io.splats.formats import ClipRange, Options
from renderkit.io.splats.quantization import round_to_uint8
from renderkit.io.writing import OutputPolicy, write_bytes
from renderkit.limits import check_count

_ROW = np.dtype(
    [("mean", "<f4", 3), ("scale", "<f4", 3), ("color", "u1", 3), ("alpha", "u1"), ("quat", "u1", 4)]
)
_TEXT = re.compile(rb"[\t\r\n -~]+")  # what a failed download or a Git LFS pointer begins with

CLIP_RANGES = {"colors": ClipRange(0, 1, tolerance=0.002)}


def read(path: Path, options: Options) -> Splats:
    with path.open("rb") as file:
        head = file.read(_ROW.itemsize)
    if _TEXT.fullmatch(head):
        raise InputError(f"{path}: is text, not a .splat file; it begins with {head.decode()!r}")
    size = path.stat().st_size
    if not size or size % _ROW.itemsize:
        raise InputError(
            f"{path}: is truncated or not a .splat file, which has {_ROW.itemsize} bytes a splat; "
            f"it has {size:,} bytes"
        )
    check_count(size // _ROW.itemsize, path)
    rows = np.asarray(np.memmap(path, _ROW, "r"))
    splats = Splats.empty(len(rows), 0)

    def decode(block: slice) -> None:
        part, stored = splats.select(block), rows[block]
        part.means[:] = stored["mean"]
        part.scales[:] = np.maximum(np.abs(stored["scale"]), MIN_SCALE)
        part.colors[:] = stored["color"] / np.float32(255)
        part.opacities[:] = stored["alpha"] / np.float32(255)
        part.quats[:] = stored["quat"] / np.float32(128) - 1

    for_each_block(splats.count, decode)
    return splats


def write(path: Path, splats: Splats, policy: OutputPolicy, options: Options) -> None:
    write_bytes(path, encode_rows(splats), policy)


def encode_rows(splats: Splats) -> memoryview:
    """The bytes of the file."""
    rows = np.empty(splats.count, _ROW)

    def encode(block: slice) -> None:
        part, stored = splats.select(block), rows[block]
        stored["mean"], stored["scale"] = part.means, part.scales
        stored["color"], stored["alpha"] = (
            round_to_uint8(255 * part.colors),
            round_to_uint8(255 * part.opacities),
        )
        stored["quat"] = round_to_uint8(128 * normalize_quats(part.quats) + 128)

    for_each_block(splats.count, encode)
    return rows.data
