"""Quantising splats into the images of a SOG of version 2. No other module of `io` imports torch."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from renderkit.device_names import parse_device
from renderkit.errors import MachineError
from renderkit.geometry.kmeans import kmeans, scalar_codebook
from renderkit.io.splats.data import MIN_SCALE, SH_C0, Splats
from renderkit.io.splats.quantization import Uint8Array
from renderkit.io.splats.sog_decode import (
    FIRST_QUAT_TAG,
    MAX_PALETTE_ENTRIES,
    MAX_POSITION_CODE,
    PALETTE_COLUMNS,
)

Images = Iterator[tuple[str, Uint8Array]]
"""File names with their `(H, W, 3 | 4)` pixels."""

_CODEBOOK_SIZE = 256
# The codebooks' steps: 8% of a scale, and 3 of 255 in a colour. Renders of a scan stay above 50 dB.
_LOG_SCALE_STEP, _DC_STEP = 0.08, 3 / 255 / SH_C0
_MIN_LEVELS = 120  # so a narrow range gets finer steps, and twice as many still fit a codebook
_MIN_STEP = 1e-30
# An entry takes about 25 bytes, so at this rate the palette is a sixth of the file.
_SPLATS_PER_ENTRY, _MIN_PALETTE_ENTRIES = 8, 1024
_KMEANS_ITERATIONS = 6
_SAMPLES = 2**16  # for a median or a mean
# Shifts and masks that put two zeros after each of 16 bits.
_MORTON_STEPS = ((16, 0xFF0000FF), (8, 0xF00F00F00F), (4, 0xC30C30C30C3), (2, 0x249249249249))


def resolve_device(name: str | torch.device) -> torch.device:
    """The device that `auto`, `cpu`, `cuda` or `cuda:N` names. Only torch's own kernels will run on it."""
    kind, index = parse_device(name)
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (index or 0) >= torch.cuda.device_count():
        raise MachineError(f"there is no {name}; torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda" if index is None else f"cuda:{index}")


def quantize(splats: Splats, device: torch.device, meta: dict[str, Any]) -> Images:
    """Yields each image of one or more splats as soon as it is ready, and adds its section to `meta`."""
    with torch.autocast(device.type, enabled=False):
        means = torch.tensor(splats.means, dtype=torch.float64, device=device)
        logs = means.sign() * means.abs().log1p()
        low, high = logs.aminmax(dim=0)
        codes = ((logs - low) / (high - low).clamp_min(_MIN_STEP) * MAX_POSITION_CODE).round().long()
        order = _morton_codes(codes).argsort(stable=True)
        codes, means = codes[order], means[order]
        meta["means"] = {"mins": low.tolist(), "maxs": high.tolist()}
        yield from _name_images(meta["means"], means_l=_image(codes & 255), means_u=_image(codes >> 8))

        quats, scales, opacities, colors = (
            torch.tensor(array, dtype=torch.float64, device=device)[order]
            for array in (splats.quats, splats.scales, splats.opacities, splats.colors)
        )
        meta["quats"] = {}
        yield from _name_images(meta["quats"], quats=_image(_smallest_three(quats)))

        weights = _importance(means, scales, opacities)
        log_scales, dc = scales.clamp_min(float(MIN_SCALE)).log(), (colors - 0.5) / SH_C0
        meta["scales"], codes = _codebook(log_scales, weights, _step_for(log_scales, _LOG_SCALE_STEP))
        yield from _name_images(meta["scales"], scales=_image(codes))

        meta["sh0"], codes = _codebook(dc, weights, _step_for(dc, _DC_STEP))
        alpha = (255 * opacities).round().long()
        yield from _name_images(meta["sh0"], sh0=_image(torch.column_stack([codes, alpha])))

        if splats.degree:
            harmonics = torch.tensor(splats.harmonics, dtype=torch.float32, device=device)[order]
            meta["shN"], palette, labels = _palette(harmonics, weights)
            meta["shN"] |= {"count": len(palette), "bands": splats.degree}
            yield from _name_images(
                meta["shN"],
                shN_centroids=_image(palette.view(-1, 3), PALETTE_COLUMNS * harmonics.shape[1]),
                shN_labels=_image(torch.stack([labels & 255, labels >> 8, torch.zeros_like(labels)], 1)),
            )


def _name_images(section: dict[str, Any], **images: Uint8Array) -> Images:
    section["files"] = [f"{stem}.webp" for stem in images]
    return zip(section["files"], images.values(), strict=True)


def _image(rows: Tensor, width: int | None = None) -> Uint8Array:
    """Rows of bytes as pixels in reading order. By default the sides are multiples of 4, near a square."""
    count, channels = rows.shape
    multiple = 1 if width else 4
    width = width or multiple * math.ceil(math.sqrt(count) / multiple)
    height = multiple * math.ceil(count / width / multiple)
    pixels = rows.new_zeros((height * width, channels), dtype=torch.uint8)
    pixels[:count] = rows.clamp(0, 255)
    return pixels.view(height, width, channels).cpu().numpy()


def _morton_codes(codes: Tensor) -> Tensor:
    for shift, mask in _MORTON_STEPS:
        codes = (codes | codes << shift) & mask
    return codes[:, 0] | codes[:, 1] << 1 | codes[:, 2] << 2


def _smallest_three(quats: Tensor) -> Tensor:
    """The bytes of the three smallest components, and the tag of the largest. Zeros become the identity."""
    quats[:, 0] += (quats == 0).all(1)
    quats /= quats.norm(dim=1, keepdim=True)
    largest, columns = quats.abs().argmax(1, keepdim=True), torch.arange(3, device=quats.device)
    others = quats.gather(1, columns + (columns >= largest)) * quats.gather(1, largest).sign()
    return torch.hstack([((others * math.sqrt(2) + 1) * 127.5).round().long(), largest + FIRST_QUAT_TAG])


def _importance(means: Tensor, scales: Tensor, opacities: Tensor) -> Tensor:
    """A weight for each splat's errors: its opacity times its angular size, from amid the splats.

    The solid angle does worse, as large splats are more often hidden or out of view.
    """
    stride = len(means) // _SAMPLES + 1
    # `median` along an axis is refused on a GPU in deterministic mode.
    sample = means[::stride].sort(0).values
    distances = (means - sample[len(sample) // 2]).norm(dim=1)
    distances = distances.hypot(distances[::stride].median())
    sizes = (scales * scales.roll(1, 1)).norm(dim=1).sqrt()
    return opacities * torch.clamp_max(sizes / distances.clamp_min(_MIN_STEP), 1)


def _step_for(values: Tensor, usual: float) -> float:
    """The usual step, or a finer one if the values span few of those."""
    return min(usual, (float(values.max()) - float(values.min())) / _MIN_LEVELS)


def _codebook(values: Tensor, weights: Tensor, step: float) -> tuple[dict[str, Any], Tensor]:
    """A section with its `codebook`, and the values' indices."""
    levels, codes = scalar_codebook(values, weights, _CODEBOOK_SIZE, max(float(f"{step:.2g}"), _MIN_STEP))
    codebook = [float(f"{level:.7g}") for level in levels.tolist()]
    return {"codebook": codebook + codebook[-1:] * (_CODEBOOK_SIZE - len(codebook))}, codes


def _palette(harmonics: Tensor, weights: Tensor) -> tuple[dict[str, Any], Tensor, Tensor]:
    """Clusters the SH: a section with its `codebook`, the entries as indices into that, and the labels."""
    rows = harmonics.flatten(1)
    k = min(max(len(rows) // _SPLATS_PER_ENTRY, _MIN_PALETTE_ENTRIES), MAX_PALETTE_ENTRIES)
    entries, labels = kmeans(rows, weights, k, _KMEANS_ITERATIONS)
    # Rounding in steps of the clustering's RMS error adds only a twelfth to its square.
    sample = slice(None, None, len(rows) // _SAMPLES + 1)
    errors = (entries[labels[sample]].double() - rows[sample]).square().mean(1)
    rms = math.sqrt((errors * weights[sample]).sum() / weights[sample].sum().clamp_min(_MIN_STEP))
    step = max(rms, _step_for(entries, _DC_STEP) / 2)
    section, codes = _codebook(entries, entries.new_ones(len(entries)), step)
    return section, codes, labels
