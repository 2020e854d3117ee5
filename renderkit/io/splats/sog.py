"""PlayCanvas's SOG: a meta.json and lossless WebP images, in a ZIP or loose in a folder."""

import io
import json
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array
from renderkit.io import DEFAULT_BLUR
from renderkit.io.splats.blocks import BLOCK_ROWS
from renderkit.io.splats.data import Splats
from renderkit.io.splats.formats import SOG_META_NAME, ClipRange, Options
from renderkit.io.splats.manifest import find_beside
from renderkit.io.splats.quantization import Uint8Array
from renderkit.io.splats.sog_decode import MAX_POSITION_CODE, decode, read_meta
from renderkit.io.splats.sog_files import is_loose, open_sog
from renderkit.io.threads import parallel_map
from renderkit.io.writing import OutputPolicy, atomic_write
from renderkit.limits import MAX_SOG_META_BYTES, check_splats_per_byte

if TYPE_CHECKING:
    import torch

CLIP_RANGES: dict[str, ClipRange] = {}

# A position's step is visible above both of these fractions: of the splats' median sigma, and of the width of
# their middle half.
_STEP_PER_SIGMA, _STEP_PER_WIDTH = 2**-1, 2**-10


def read(path: Path, options: Options) -> Splats:
    """Reads a .sog, or a loose meta.json."""
    with open_sog(path) as (read_file, meta_name):
        return decode(read_file, path, meta_name)


def referenced_files(path: Path) -> list[Path]:
    if not is_loose(path):
        return []
    with open_sog(path) as (read_file, meta_name):
        meta = read_meta(read_file(meta_name, MAX_SOG_META_BYTES), path)
    return [find_beside(path, name) for name in meta.file_names()]


def encode_sog(
    splats: Splats, device: "str | torch.device" = "auto", source: object = "SOG"
) -> dict[str, bytes]:
    """The files of a SOG of version 2 by name, with the splats in another order.

    They must be finite, and are quantised on `device`. Messages call the result `source`.
    """
    if not splats.count:
        raise InputError(f"{source}: there are no splats to write, and a SOG needs at least one")
    from renderkit.io.splats.sog_encode import quantize, resolve_device

    meta: dict[str, Any] = {"version": 2, "asset": {"generator": "renderkit"}, "count": splats.count}
    if splats.antialiased:
        meta["model"] = "antialiased"
    if splats.blur != DEFAULT_BLUR:
        meta["extras"] = {"blur": splats.blur}
    # Threads compress each image while the next is quantised.
    images = quantize(splats, resolve_device(device), meta)
    files = dict(parallel_map(lambda image: (image[0], encode_webp(image[1])), images))
    stored = sum(len(data) for name, data in files.items() if "centroids" not in name)
    check_splats_per_byte(splats.count, stored, source)  # or it could not be read back
    _warn_of_coarse_positions(splats, np.subtract(meta["means"]["maxs"], meta["means"]["mins"]), source)
    return {SOG_META_NAME: json.dumps(meta, separators=(",", ":")).encode(), **files}


def encode_webp(pixels: Uint8Array) -> bytes:
    """Lossless WebP. A higher effort takes five times as long, and these noisy images get no smaller."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "WEBP", lossless=True, exact=True, method=1, quality=30)
    return buffer.getvalue()


def _warn_of_coarse_positions(splats: Splats, log_ranges: Float64Array, source: object) -> None:
    """Warns if 16 bits visibly move the median splat, as when a scene lies far from its origin."""
    sample = splats.select(slice(None, None, splats.count // BLOCK_ROWS + 1))
    means = sample.means.astype(np.float64)
    step = np.median(((1 + np.abs(means)) * log_ranges / MAX_POSITION_CODE).max(1))
    width = np.ptp(np.quantile(means, [0.25, 0.75], axis=0), axis=0).max()
    if step > max(_STEP_PER_SIGMA * np.median(sample.scales.max(1)), _STEP_PER_WIDTH * width):
        warnings.warn(
            f"{source}: SOG keeps these positions in steps of about {step:.2g}, which blurs the splats; "
            "move the scene to the origin, or crop the far splats",
            stacklevel=3,
        )


def write(path: Path, splats: Splats, policy: OutputPolicy, options: Options) -> None:
    files = encode_sog(splats, options.device, path)
    with atomic_write(path, policy) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        # The mark's checksum leaves out the four bytes after it, so they must not be past the end.
        archive.comment = f"{policy.mark}    ".encode() if policy.mark else b""
        for name, data in files.items():
            member = zipfile.ZipInfo(name)  # with a fixed date, so that a file repeats bit for bit
            member.external_attr = 0o644 << 16
            archive.writestr(member, data)
