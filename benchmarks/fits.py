"""Times whole fits of the images and captures that the caller supplies."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import renderkit
from benchmarks.measure import measure_peak_mib
from benchmarks.tables import Row, format_figures
from renderkit.io.images.buffer import Floats
from renderkit.io.images.reader import read_image
from renderkit.primitives import DEFAULT_CAPTURE_TYPE, DEFAULT_TYPE, TYPES, types_3d

# (count, steps)
_GPU_FITS = [(70_000, 200), (70_000, 1000), (30_000, 1000), (10_000, 1000), (1000, 1000)]
_CPU_FITS = [(70_000, 200), (70_000, 1000)]
_MOSAIC_FIT = {"count": 1_400_000, "steps": 1000}
_AUTOGRAD_FITS = [{"loss": "l1"}, *({"type": kind} for kind in TYPES if kind != DEFAULT_TYPE)]
_CPU_AUTOGRAD_STEPS = 200
_STEP_DIVISORS = 3, 10
# (rows, columns)
_MOSAIC_TILES = (4, 5)


@dataclass(frozen=True)
class Result:
    """One fit of the image or capture `name`."""

    name: str
    variant: str
    """The length or the type of a capture's fit, or the option that an image's fit changes, if any."""
    count: int
    steps: int
    fit_seconds: float
    psnr: float
    ssim: float | None = None
    mib: float | None = None


def run_fused(paths: Sequence[Path], device: torch.device) -> Iterator[Result]:
    """Fits every image with 2D Gaussians and the default loss, at several counts and lengths."""
    images = {path.stem: read_image(path).pixels for path in paths}
    for count, steps in _GPU_FITS if device.type == "cuda" else _CPU_FITS:
        for name, pixels in images.items():
            yield _fit_image(name, "", pixels, device, count=count, steps=steps)


def run_others(paths: Sequence[Path], device: torch.device) -> Iterator[Result]:
    """Fits a mosaic of the images on a GPU, and the first image with each other loss and type."""
    images = {path.stem: read_image(path).pixels for path in paths}
    if device.type == "cuda" and (mosaic := _mosaic(list(images.values()))) is not None:
        yield _fit_image(f"{mosaic.shape[1]}x{mosaic.shape[0]} mosaic", "", mosaic, device, **_MOSAIC_FIT)
    first, steps = paths[0].stem, None if device.type == "cuda" else _CPU_AUTOGRAD_STEPS
    for choice in _AUTOGRAD_FITS:
        [(option, value)] = choice.items()
        yield _fit_image(first, f"--{option} {value}", images[first], device, steps=steps, **choice)


def run_gaussians(paths: Sequence[Path], device: torch.device) -> Iterator[Result]:
    """Fits every capture with the defaults, and then in fractions of their steps."""
    for path in paths:
        yield (default := _fit_capture(path, "Default", device))
        for divisor in _STEP_DIVISORS:
            yield _fit_capture(path, f"1/{divisor} of the steps", device, steps=default.steps // divisor)


def run_captures(paths: Sequence[Path], device: torch.device) -> Iterator[Result]:
    """Fits every capture with each other 3D type's defaults."""
    for kind in types_3d():
        if kind != DEFAULT_CAPTURE_TYPE:
            yield from (_fit_capture(path, kind, device, type=kind) for path in paths)


def _fit_capture(path: Path, variant: str, device: torch.device, **options: Any) -> Result:
    summary = renderkit.fit(path, device=device, **options).summary
    return Result(
        path.name, variant, *(summary[key] for key in ("count", "steps", "fit_seconds", "psnr", "ssim"))
    )


def _fit_image(name: str, variant: str, pixels: Floats, device: torch.device, **options: Any) -> Result:
    """Fits once on a CPU, and takes the median time of three fits on a GPU.

    The peak memory includes the target and the evaluation.
    """
    summaries = []

    def fit() -> None:
        summaries.append(renderkit.fit(pixels, device=device, **options).summary)

    if device.type == "cuda":
        mib = [measure_peak_mib(fit, device) for _ in range(3)][-1]
    else:
        fit()
        mib = None
    seconds = statistics.median(summary["fit_seconds"] for summary in summaries)
    count, steps, psnr = (summaries[0][key] for key in ("count", "steps", "psnr"))
    return Result(name, variant, count, steps, seconds, psnr, mib=mib)


def _mosaic(images: list[Floats]) -> Floats | None:
    """The images, rotated to landscape and repeated over a grid; None if their shapes differ."""
    tiles = [tile if tile.shape[1] >= tile.shape[0] else np.rot90(tile) for tile in images]
    if len({tile.shape for tile in tiles}) > 1:
        return None
    rows, columns = _MOSAIC_TILES
    return np.vstack(
        [np.hstack([tiles[(y * columns + x) % len(tiles)] for x in range(columns)]) for y in range(rows)]
    )


def _format_distinct(texts: Iterable[str], separator: str) -> str:
    return separator.join(dict.fromkeys(texts))


def fused_table(results: Sequence[Result], device_name: str) -> list[Row]:
    """A row for each count and length, with the range of times and each image's PSNR."""
    rows = []
    for count, steps in dict.fromkeys((result.count, result.steps) for result in results):
        group = [result for result in results if (result.count, result.steps) == (count, steps)]
        seconds = [result.fit_seconds for result in group]
        span = _format_distinct((f"{limit(seconds):.3g}" for limit in (min, max)), " to ")
        row = {"Gaussians": f"{count:,}", "Steps": f"{steps:,}", f"{device_name}, s": span}
        rows.append(row | {result.name: f"{result.psnr:.2f}" for result in group})
    return rows


def others_table(results: Iterable[Result], device_name: str) -> list[Row]:
    return [
        {
            "Fit": f"{result.name}, `{result.variant}`" if result.variant else result.name,
            "Primitives": f"{result.count:,}",
            "Steps": f"{result.steps:,}",
            f"{device_name}, s": f"{result.fit_seconds:.3g}",
            "PSNR": f"{result.psnr:.2f}",
            "MiB": format_figures([result.mib]),
        }
        for result in results
    ]


def curve_table(results: Sequence[Result]) -> list[Row]:
    """A row for each capture, with the PSNR and the time of each length of fit."""
    rows: dict[str, dict[str, str]] = {}
    for result in results:
        first = {"Capture": result.name, "Gaussians": f"{result.count:,}", "Steps": f"{result.steps:,}"}
        rows.setdefault(result.name, first)[result.variant] = (
            f"{result.psnr:.2f} dB, {result.fit_seconds:.3g} s"
        )
    return [*rows.values()]


def capture_table(results: Sequence[Result], device_name: str) -> list[Row]:
    """A row for each type, with each capture's PSNR and time."""
    rows = []
    for kind in dict.fromkeys(result.variant for result in results):
        group = [result for result in results if result.variant == kind]
        row = {
            "Type": f"`{kind}`",
            "Device": device_name,
            "Primitives": _format_distinct((f"{result.count:,}" for result in group), " and "),
            "Steps": _format_distinct((f"{result.steps:,}" for result in group), " and "),
        }
        for result in group:
            row[f"{result.name}, dB"] = f"{result.psnr:.2f}"
            row[f"{result.name}, s"] = f"{result.fit_seconds:.3g}"
        rows.append(row)
    return rows
