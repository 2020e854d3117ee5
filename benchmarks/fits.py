"""Whole fits of the pictures and captures that the caller supplies."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import renderkit
from benchmarks.meter import peak_mib
from renderkit.io.images import read_picture
from renderkit.io.picture import Floats
from renderkit.primitives import DEFAULT_TYPE, TYPES, types_in_space

HEADER = ["picture", "fit", "count", "steps", "fit_seconds", "PSNR", "MiB"]
CAPTURE_HEADER = ["capture", "type", "count", "steps", "fit_seconds", "PSNR", "SSIM"]

# (count, steps)
_GPU_FITS = [(70_000, 200), (70_000, 1000), (30_000, 1000), (10_000, 1000), (1000, 1000)]
_CPU_FITS = [(70_000, 200), (70_000, 1000)]
_MOSAIC_FIT = {"count": 1_400_000, "steps": 1000}
_AUTOGRAD_FITS = [{"loss": "l1"}, *({"type": kind} for kind in TYPES if kind != DEFAULT_TYPE)]
_CPU_AUTOGRAD_STEPS = 200
_MOSAIC_TILES = (4, 5)


def rows(paths: Sequence[Path], device: torch.device) -> Iterator[list[str]]:
    """The fused fit of every picture, and the other fits of the first."""
    pictures = {path.stem: read_picture(path).pixels for path in paths}
    for count, steps in _GPU_FITS if device.type == "cuda" else _CPU_FITS:
        for name, pixels in pictures.items():
            yield _row(name, pixels, device, count=count, steps=steps)
    if device.type == "cuda" and (mosaic := _mosaic(list(pictures.values()))) is not None:
        yield _row(f"mosaic {mosaic.shape[1]}x{mosaic.shape[0]}", mosaic, device, **_MOSAIC_FIT)
    first, short = paths[0].stem, None if device.type == "cuda" else _CPU_AUTOGRAD_STEPS
    for choice in _AUTOGRAD_FITS:
        yield _row(first, pictures[first], device, steps=short, **choice)


def _row(name: str, pixels: Floats, device: torch.device, **options: Any) -> list[str]:
    """The median time of three fits on a GPU; a CPU does one. Memory includes the target and the scoring."""
    summaries = []

    def fit() -> None:
        summaries.append(renderkit.fit(pixels, device=device, **options).summary)

    if device.type == "cuda":
        memory = [f"{peak_mib(fit, device):.0f}" for _ in range(3)][-1]
    else:
        fit()
        memory = "-"
    seconds = statistics.median(summary["fit_seconds"] for summary in summaries)
    kind = options.get("type") or options.get("loss", "l2")
    count, steps, psnr = (summaries[0][key] for key in ("count", "steps", "psnr"))
    return [name, kind, f"{count:,}", f"{steps:,}", f"{seconds:.3g}", f"{psnr:.2f}", memory]


def _mosaic(pictures: list[Floats]) -> Floats | None:
    """The pictures, turned to landscape, repeated over a grid; None if their shapes differ."""
    tiles = [tile if tile.shape[1] >= tile.shape[0] else np.rot90(tile) for tile in pictures]
    if len({tile.shape for tile in tiles}) > 1:
        return None
    down, across = _MOSAIC_TILES
    return np.vstack(
        [np.hstack([tiles[(y * across + x) % len(tiles)] for x in range(across)]) for y in range(down)]
    )


def capture_rows(paths: Sequence[Path], device: torch.device) -> Iterator[list[str]]:
    for kind in types_in_space():
        for path in paths:
            summary = renderkit.fit(path, type=kind, device=device).summary
            figures = "{count:,} {steps:,} {fit_seconds:.3g} {psnr:.2f} {ssim:.3f}".format(**summary)
            yield [path.name, kind, *figures.split()]
