"""A run's curves.png: a chart of the PSNR, the loss and the count against the step.

Pillow draws it, as imageio has no lines or text, and matplotlib would add 0.65 s to a command.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from renderkit.fitting.checkpoint import Record
from renderkit.io.images.writer import write_uint8_png

_CHART_WIDTH, _HEIGHT = 366, 300
# The plot's edges within a chart, in pixels.
_LEFT, _TOP, _RIGHT, _BOTTOM = 80, 34, 348, 248
_INK, _FRAME, _GRID, _CURVE = "#222222", "#888888", "#e6e6e6", "#2a6fdb"
# The curve is drawn this many times as large and then shrunk, as Pillow's lines have hard edges.
_OVERSAMPLING = 3
_MOST_DOTS = 50
# The share of the values' range that is left free on each side.
_PADDING = 0.05
# The least pixels between ticks, across and up.
_SPACING_ACROSS, _SPACING_UP = 56, 26

Point = tuple[float, float]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    length: int
    """In pixels."""
    ticks: dict[float, str]

    @classmethod
    def around(cls, values: Sequence[float], length: int, spacing: int, *, whole: bool) -> "_Axis":
        finite = [value for value in values if math.isfinite(value)] or [0]
        low, high = min(finite), max(finite)
        padding = _PADDING * (high - low) if high - low > 1e-4 else max(_PADDING * abs(high), 1)
        low, high = low - padding, high + padding
        least = max((high - low) * spacing / length, whole)
        power = 10.0 ** math.floor(math.log10(least))
        gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
        decimals = max(-math.floor(math.log10(gap) + 0.01), 0)
        ticks = [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
        return cls(low, high, length, {tick: f"{tick:,.{decimals}f}" for tick in ticks})

    def place(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) * self.length


def write_curves(path: Path, log: Sequence[Record]) -> None:
    steps, psnrs, losses, counts = ([line[key] for line in log] for key in ("step", "psnr", "loss", "count"))
    charts = [
        _chart("PSNR (dB)", steps, psnrs),
        _chart("log10 of the loss", steps, [math.log10(loss) if loss > 0 else math.nan for loss in losses]),
        _chart("Count", steps, counts, whole=True),
    ]
    write_uint8_png(path, np.concatenate([np.asarray(chart) for chart in charts], 1))


def _chart(title: str, steps: Sequence[float], values: Sequence[float], whole: bool = False) -> Image.Image:
    across = _Axis.around(steps, _RIGHT - _LEFT, _SPACING_ACROSS, whole=True)
    up = _Axis.around(values, _BOTTOM - _TOP, _SPACING_UP, whole=whole)
    chart = Image.new("RGB", (_CHART_WIDTH, _HEIGHT), "white")
    draw, font, middle = ImageDraw.Draw(chart), ImageFont.load_default(13), (_LEFT + _RIGHT) // 2
    for tick, label in across.ticks.items():
        x = _LEFT + int(across.place(tick))
        draw.line([(x, _TOP), (x, _BOTTOM)], _GRID)
        draw.text((x, _BOTTOM + 18), label, _INK, font, "ms")
    for tick, label in up.ticks.items():
        y = int(_BOTTOM - up.place(tick))
        draw.line([(_LEFT, y), (_RIGHT, y)], _GRID)
        draw.text((_LEFT - 7, y), label, _INK, font, "rm")
    draw.rectangle((_LEFT, _TOP, _RIGHT, _BOTTOM), outline=_FRAME)
    draw.text((middle, _BOTTOM + 39), "Step", _INK, font, "ms")
    draw.text((middle, _TOP - 11), title, _INK, ImageFont.load_default(16), "ms")
    points = [(across.place(x), up.length - up.place(y)) for x, y in zip(steps, values, strict=True)]
    chart.paste(_CURVE, (_LEFT, _TOP), _coverage(points, (across.length, up.length)))
    return chart


def _coverage(points: Sequence[Point], size: tuple[int, int]) -> Image.Image:
    """Of a line through the points, which has a gap where one is not finite."""
    mask = Image.new("L", (size[0] * _OVERSAMPLING, size[1] * _OVERSAMPLING))
    draw, radius = ImageDraw.Draw(mask), (3 if len(points) < _MOST_DOTS else 1) * _OVERSAMPLING - 1
    for finite, run in groupby(points, lambda point: math.isfinite(point[1])):
        if finite:
            line = [(x * _OVERSAMPLING, y * _OVERSAMPLING) for x, y in run]
            draw.line(line, 255, 2 * _OVERSAMPLING)
            for x, y in line:
                draw.ellipse((x - radius, y - radius, x + radius, y + radius), 255)
    return mask.reduce(_OVERSAMPLING)
