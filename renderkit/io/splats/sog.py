"""PlayCanvas's SOG: a meta.json and lossless WebP images, in a ZIP or loose in a folder."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from renderkit.errors import InputError, quote_excerpt
from renderkit.io import DEFAULT_BLUR
from renderkit.io.splats.data import Splats
from renderkit.io.splats.formats import SOG_META_NAME, ClipRange, Options
from renderkit.io.splats.manifest import find_beside
from renderkit.io.splats.quantization import Uint8Array
from renderkit.io.splats.sog_decode import decode, read_meta
from renderkit.io.splats.sog_files import open_sog
from renderkit.io.threads import parallel_map
from renderkit.io.writing import OutputPolicy, atomic_write
from renderkit.limits import MAX_SOG_META_BYTES

if TYPE_CHECKING:
    import torch

CLIP_RANGES: dict[str, ClipRange] = {}


def read(path: Path, options: Options) -> Splats:
    """Reads a .sog, or a loose meta.json."""
    with open_sog(path) as (read_file, meta_name):
        return decode(read_file, path, meta_name)


def referenced_files(path: Path) -> list[Path]:
    if path.suffix.lower() != ".json":
        return []
    with open_sog(path) as (read_file, meta_name):
        meta = read_meta(read_file(meta_name, MAX_SOG_META_BYTES), path)
    return [find_beside(path, name) for name in meta.file_names()]


def decode_sog(files: Mapping[str, bytes], source: object = "SOG") -> Splats:
    """Decodes a SOG of any version from its files by name. Messages call it `source`."""

    def read_file(name: str, _: int) -> bytes:
        if name not in files:
            raise InputError(f"{source}: lacks {quote_excerpt(name)}")
        return files[name]

    return decode(read_file, source, SOG_META_NAME)


def encode_sog(splats: Splats, device: "str | torch.device" = "auto") -> dict[str, bytes]:
    """The files of a SOG of version 2 by name, for finite splats. Their order changes."""
    from renderkit.io.splats.sog_encode import quantize, resolve_device

    meta: dict[str, Any] = {"version": 2, "asset": {"generator": "renderkit"}, "count": splats.count}
    if splats.antialiased:
        meta["model"] = "antialiased"
    if splats.blur != DEFAULT_BLUR:
        meta["extras"] = {"blur": splats.blur}
    images = quantize(splats, resolve_device(device), meta)
    files = dict(parallel_map(lambda image: (image[0], encode_webp(image[1])), images))
    return {SOG_META_NAME: json.dumps(meta, separators=(",", ":")).encode(), **files}


def encode_webp(pixels: Uint8Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "WEBP", lossless=True, exact=True, method=1, quality=0)
    return buffer.getvalue()


def write(path: Path, splats: Splats, policy: OutputPolicy, options: Options) -> None:
    files = encode_sog(splats, options.device)
    with atomic_write(path, policy) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.comment = (policy.mark or "").encode()
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)
