"""A run's curves.png: charts of the PSNR, the loss and the count against the step.

Pillow draws it, as imageio has no lines or text, and matplotlib would add 0.65 s to a command.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from renderkit.io.images.writer import write_uint8_png
from renderkit.train.callbacks import Record

_CHART_WIDTH, _HEIGHT = 366, 300
# The plot's edges within a chart, in pixels.
_LEFT, _TOP, _RIGHT, _BOTTOM = 80, 34, 348, 248
_INK, _FRAME, _GRID = "#222222", "#888888", "#e6e6e6"
_CURVE_COLORS = {"train": "#2a6fdb", "held out": "#d9480f"}
# The curve is drawn this many times as large and then shrunk, as Pillow's lines have hard edges.
_OVERSAMPLING = 3
_MAX_DOTS = 50
# The fraction of the values' range that is left free on each side.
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

    def to_pixels(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) * self.length


def write_curves(path: Path, log: Sequence[Record]) -> None:
    def curve(key: str) -> list[Point]:
        return [(line["step"], line[key]) for line in log if key in line]

    log_losses = [(step, math.log10(loss) if loss > 0 else math.nan) for step, loss in curve("loss")]
    charts = [
        _chart("PSNR (dB)", *filter(None, [curve("psnr"), curve("held_out_psnr")])),
        _chart("log10 of the loss", log_losses),
        _chart("Count", curve("count"), whole=True),
    ]
    write_uint8_png(path, np.concatenate([np.asarray(chart) for chart in charts], 1))


def _chart(title: str, *curves: Sequence[Point], whole: bool = False) -> Image.Image:
    """A chart of the training curve, and perhaps the held-out one."""
    steps, values = ([point[axis] for curve in curves for point in curve] for axis in (0, 1))
    across = _Axis.around(steps, _RIGHT - _LEFT, _SPACING_ACROSS, whole=True)
    up = _Axis.around(values, _BOTTOM - _TOP, _SPACING_UP, whole=whole)
    chart = Image.new("RGB", (_CHART_WIDTH, _HEIGHT), "white")
    draw, font, middle = ImageDraw.Draw(chart), ImageFont.load_default(13), (_LEFT + _RIGHT) // 2
    for tick, label in across.ticks.items():
        x = _LEFT + int(across.to_pixels(tick))
        draw.line([(x, _TOP), (x, _BOTTOM)], _GRID)
        draw.text((x, _BOTTOM + 18), label, _INK, font, "ms")
    for tick, label in up.ticks.items():
        y = int(_BOTTOM - up.to_pixels(tick))
        draw.line([(_LEFT, y), (_RIGHT, y)], _GRID)
        draw.text((_LEFT - 7, y), label, _INK, font, "rm")
    draw.rectangle((_LEFT, _TOP, _RIGHT, _BOTTOM), outline=_FRAME)
    draw.text((middle, _BOTTOM + 39), "Step", _INK, font, "ms")
    draw.text((middle, _TOP - 11), title, _INK, ImageFont.load_default(16), "ms")
    for row, (curve, (label, color)) in enumerate(zip(curves, _CURVE_COLORS.items(), strict=False)):
        points = [(across.to_pixels(x), up.length - up.to_pixels(y)) for x, y in curve]
        chart.paste(color, (_LEFT, _TOP), _coverage(points, (across.length, up.length)))
        if len(curves) > 1:
            draw.text((_RIGHT - 8, _BOTTOM - 26 + 17 * row), label, color, font, "rs")
    return chart


def _coverage(points: Sequence[Point], size: tuple[int, int]) -> Image.Image:
    """The coverage of a line through the points, which has a gap where one is not finite."""
    mask = Image.new("L", (size[0] * _OVERSAMPLING, size[1] * _OVERSAMPLING))
    draw, radius = ImageDraw.Draw(mask), (3 if len(points) < _MAX_DOTS else 1) * _OVERSAMPLING - 1
    for finite, run in groupby(points, lambda point: math.isfinite(point[1])):
        if finite:
            line = [(x * _OVERSAMPLING, y * _OVERSAMPLING) for x, y in run]
            draw.line(line, 255, 2 * _OVERSAMPLING)
            for x, y in line:
                draw.ellipse((x - radius, y - radius, x + radius, y + radius), 255)
    return mask.reduce(_OVERSAMPLING)
