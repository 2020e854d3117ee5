"""Draws the rate-distortion plot of .g2d files beside JPEG, WebP and AVIF, all encoded in this run.

    python -m benchmarks.rate_distortion FOLDER [--plot FILE.svg] [--bpp 0.5 --bpp 1] [--device cuda]

Images are taken as 8-bit RGB, over white. PSNR is over all three channels, and sizes are whole files.
"""

import argparse
import io
import math
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, features

import renderkit
from benchmarks.plots import line_chart
from benchmarks.tables import Row, format_table
from renderkit.compare import psnr
from renderkit.errors import InputError
from renderkit.io.images.formats import IMAGE_SUFFIXES
from renderkit.io.images.reader import read_image
from renderkit.io.writing import OutputPolicy, write_text

OURS = "renderkit"
DEFAULT_RATES = (0.125, 0.25, 0.5, 1.0, 2.0)
_AVIF = {"format": "AVIF", "subsampling": "4:4:4", "speed": 6}
# Pillow's options for each. AVIF's default tuning is for the eye, and gives up some PSNR.
PEERS: dict[str, dict[str, Any]] = {
    "AVIF, tuned for PSNR": _AVIF | {"advanced": {"tune": "psnr"}},
    "AVIF": _AVIF,
    "WebP": {"format": "WEBP", "method": 6},
    "JPEG": {"format": "JPEG", "optimize": True},
}
_QUALITIES = (0, 3, 6, 10, 15, 20, 30, 40, 50, 60, 70, 78, 85, 90, 95, 98)
_DECODES = 5

Pixels = NDArray[np.unsignedinteger]


@dataclass(frozen=True)
class Point:
    """One encoding of one image."""

    bpp: float
    psnr: float
    encode_seconds: float = math.nan
    decode_seconds: float = math.nan


def measure_ours(pixels: Pixels, bpp: float, device: str, steps: int | None) -> Point:
    """Fits the image, and scores what the file decodes to on the CPU. Decoding includes reading it."""
    result, seconds = renderkit.fit(pixels, bpp=bpp, device=device, steps=steps), []
    assert result.g2d
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        (path := Path(folder, "image.g2d")).write_bytes(result.g2d)
        for _ in range(_DECODES):
            began = time.perf_counter()
            color = renderkit.load(path, device="cpu").render().color
            seconds.append(time.perf_counter() - began)
    decoded = (color.clamp(0, 1) * 255).round().numpy()
    return Point(*_score(pixels, decoded, len(result.g2d)), result.summary["fit_seconds"], median(seconds))


def measure_peer(pixels: Pixels, options: Mapping[str, Any]) -> list[Point]:
    points = []
    for quality in _QUALITIES:
        Image.fromarray(pixels).save(file := io.BytesIO(), quality=quality, **options)
        points.append(Point(*_score(pixels, Image.open(file).convert("RGB"), len(file.getvalue()))))
    return points


def _score(pixels: Pixels, decoded: Any, size: int) -> tuple[float, float]:
    images = (np.asarray(image, np.float32) / np.float32(255) for image in (decoded, pixels))
    return 8 * size / math.prod(pixels.shape[:2]), psnr(next(images), next(images))


def interpolate(points: Sequence[Point], bpp: float) -> float:
    """The PSNR at a rate, linear in its log. It is NaN outside the points: nothing is extrapolated."""
    rates, scores = zip(*sorted((math.log(point.bpp), point.psnr) for point in points), strict=True)
    return float(np.interp(math.log(bpp), rates, scores, math.nan, math.nan))


def run(
    paths: Sequence[Path], rates: Sequence[float], device: str, steps: int | None = None
) -> tuple[dict[str, list[float]], list[list[Point]]]:
    """Each codec's mean PSNR at each rate, and our points for each rate and image."""
    peers = {name: one for name, one in PEERS.items() if one["format"] != "AVIF" or features.check("avif")}
    scores: dict[str, list[list[float]]] = {name: [] for name in (OURS, *peers)}
    ours = []
    for path in paths:
        try:
            pixels = read_image(path).over(np.ones(3, np.float32)).clip().to_uint8()
            ours.append([measure_ours(pixels, bpp, device, steps) for bpp in rates])
        except InputError as error:
            print(f"{path.name} is left out: {error}", file=sys.stderr)
            continue
        scores[OURS].append([point.psnr for point in ours[-1]])
        for name, options in peers.items():
            points = measure_peer(pixels, options)
            scores[name].append([interpolate(points, bpp) for bpp in rates])
        for name, rows in scores.items():
            print(f"{path.name}, {name}: {' '.join(f'{score:.2f}' for score in rows[-1])}", file=sys.stderr)
    if not ours:
        raise InputError("no image could be encoded")
    return {name: np.mean(rows, 0).tolist() for name, rows in scores.items()}, [
        *map(list, zip(*ours, strict=True))
    ]


def table(
    rates: Sequence[float], curves: Mapping[str, Sequence[float]], ours: list[list[Point]]
) -> list[Row]:
    cells = {name: ["" if math.isnan(one) else f"{one:.2f}" for one in curves[name]] for name in curves}
    cells["Our encoding, s"] = [f"{fmean(one.encode_seconds for one in points):.3g}" for points in ours]
    cells["Our decoding, ms"] = [
        f"{1000 * fmean(one.decode_seconds for one in points):.3g}" for points in ours
    ]
    headings = ["Mean PSNR, dB", *(f"{bpp:g} bpp" for bpp in rates)]
    return [dict(zip(headings, [name, *row], strict=True)) for name, row in cells.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of images, or one image")
    parser.add_argument("--plot", type=Path, default=Path("out/rate_distortion.svg"), help="%(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace the plot")
    parser.add_argument("--bpp", type=float, action="append", help=f"by default {DEFAULT_RATES}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    found = sorted(options.folder.iterdir()) if options.folder.is_dir() else [options.folder]
    paths = [
        path for path in found if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
    ]
    rates, policy = sorted({*(options.bpp or DEFAULT_RATES)}), OutputPolicy(overwrite=options.overwrite)
    try:
        if not paths:
            raise InputError(f"{options.folder}: has no images")
        if options.plot.suffix.lower() != ".svg":
            raise InputError(f"{options.plot}: the plot is an .svg file")
        policy.check(options.plot)
        curves, ours = run(paths, rates, options.device, options.steps)
    except InputError as error:
        parser.error(str(error))
    print(format_table(table(rates, curves, ours)))
    labels = "Bits a pixel", f"Mean PSNR of {len(ours[0])} image(s), dB"
    write_text(options.plot, line_chart(rates, curves, *labels), policy)
    print(f"\nThe plot is {options.plot}.")


if __name__ == "__main__":
    main()
