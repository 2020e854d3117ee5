"""Quantising splats into the images of a SOG of version 2. No other module of `io` imports torch."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from renderkit.device_names import parse_device
from renderkit.errors import MachineError
from renderkit.geometry.kmeans import kmeans
from renderkit.io.splats.data import SH_C0, Splats
from renderkit.io.splats.quantization import Uint8Array
from renderkit.io.splats.sog_decode import FIRST_QUAT_TAG, MAX_PALETTE_ENTRIES, PALETTE_COLUMNS

_ITERATIONS = 5


def resolve_device(name: str | torch.device) -> torch.device:
    kind, index = parse_device(name)
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (index or 0) >= torch.cuda.device_count():
        raise MachineError(f"there is no {name}; torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", index)


def quantize(splats: Splats, device: torch.device, meta: dict[str, Any]) -> Iterator[tuple[str, Uint8Array]]:
    """Yields each image with its name as soon as it is ready, and adds its section to `meta`."""
    arrays = {key: torch.tensor(array, device=device) for key, array in splats.arrays().items()}
    logs = arrays["means"].double()
    logs = logs.sign() * logs.abs().log1p()
    low, high = logs.aminmax(dim=0)
    codes = ((logs - low) / (high - low).clamp_min(1e-30) * 65535).round().long()
    order = _morton(codes).argsort(stable=True)
    codes, arrays = codes[order], {key: array[order] for key, array in arrays.items()}
    meta["means"] = {"mins": low.tolist(), "maxs": high.tolist(), "files": ["means_l.webp", "means_u.webp"]}
    yield "means_l.webp", _image(codes & 255)
    yield "means_u.webp", _image(codes >> 8)
    quats = arrays["quats"].double()
    quats[:, 0] += ~quats.any(1)
    quats /= quats.norm(dim=1, keepdim=True)
    largest = quats.abs().argmax(1, keepdim=True)
    columns = torch.arange(3, device=device)
    others = quats.gather(1, columns + (columns >= largest)) * quats.gather(1, largest).sign()
    meta["quats"] = {"files": ["quats.webp"]}
    yield (
        "quats.webp",
        _image(torch.hstack([((others * math.sqrt(2) + 1) * 127.5).round(), largest + FIRST_QUAT_TAG])),
    )
    codebook, codes = _codebook(arrays["scales"].log().clamp_min(-20))
    meta["scales"] = {"codebook": codebook, "files": ["scales.webp"]}
    yield "scales.webp", _image(codes)
    codebook, codes = _codebook((arrays["colors"] - 0.5) / SH_C0)
    meta["sh0"] = {"codebook": codebook, "files": ["sh0.webp"]}
    yield "sh0.webp", _image(torch.hstack([codes, (arrays["opacities"][:, None] * 255).round()]))
    if splats.degree:
        k = min(max(splats.count // 16, 1024), MAX_PALETTE_ENTRIES)
        palette, labels = kmeans(arrays["harmonics"].flatten(1), arrays["opacities"], k, _ITERATIONS)
        codebook, codes = _codebook(palette)
        files = ["shN_centroids.webp", "shN_labels.webp"]
        meta["shN"] = {"count": len(palette), "bands": splats.degree, "codebook": codebook, "files": files}
        yield files[0], _image(codes.view(-1, 3), PALETTE_COLUMNS * splats.harmonics.shape[1])
        yield files[1], _image(torch.stack([labels & 255, labels >> 8, 0 * labels], 1))


def _morton(codes: Tensor) -> Tensor:
    for shift, mask in ((16, 0xFF0000FF), (8, 0xF00F00F00F), (4, 0xC30C30C30C3), (2, 0x249249249249)):
        codes = (codes | codes << shift) & mask
    return codes[:, 0] | codes[:, 1] << 1 | codes[:, 2] << 2


def _codebook(values: Tensor) -> tuple[list[float], Tensor]:
    codebook = torch.linspace(float(values.min()), float(values.max()), 256, device=values.device)
    return codebook.tolist(), torch.bucketize(values, (codebook[1:] + codebook[:-1]) / 2)


def _image(rows: Tensor, width: int | None = None) -> Uint8Array:
    count = len(rows)
    width = width or 4 * math.ceil(math.sqrt(count) / 4)
    pixels = rows.new_zeros((math.ceil(count / width) * width, rows.shape[1]), dtype=torch.uint8)
    pixels[:count] = rows.clamp(0, 255)
    return pixels.view(-1, width, rows.shape[1]).cpu().numpy()
