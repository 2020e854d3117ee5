"""A line chart as SVG, with a logarithmic x axis."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from xml.etree.ElementTree import Element, SubElement, indent, tostring

_WIDTH, _HEIGHT = 640, 420
_LEFT, _TOP, _RIGHT, _BOTTOM = 60, 16, 616, 368
_COLORS = ("#d9480f", "#1c4fb0", "#5aa0e6", "#2b8a3e", "#777777")
_MAX_TICKS = 10


def line_chart(xs: Sequence[float], curves: Mapping[str, Sequence[float]], x_label: str, y_label: str) -> str:
    """The chart of each curve's values at `xs`, which ascend. A value that is not finite is left out."""
    values = [y for curve in curves.values() for y in curve if math.isfinite(y)] or [0]
    gap = max(math.ceil((max(values) - min(values)) / _MAX_TICKS), 1)
    low, high = math.floor(min(values) / gap) * gap, (math.floor(max(values) / gap) + 1) * gap
    root = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}")
    root.attrib |= {"width": str(_WIDTH), "font-family": "sans-serif", "font-size": "13"}

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        SubElement(
            root, tag, {key.replace("_", "-"): str(one) for key, one in attributes.items()}
        ).text = text

    def across(x: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(x / xs[0]) / (math.log(xs[-1] / xs[0]) or 1))

    def up(y: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - low) / (high - low))

    add("rect", width=_WIDTH, height=_HEIGHT, fill="white")
    for x in xs:
        add("path", d=f"M{across(x)} {_TOP}V{_BOTTOM}", stroke="#ddd")
        add("text", f"{x:g}", x=across(x), y=_BOTTOM + 18, text_anchor="middle")
    for tick in range(low, high + 1, gap):
        add("path", d=f"M{_LEFT} {up(tick)}H{_RIGHT}", stroke="#ddd")
        add("text", str(tick), x=_LEFT - 8, y=up(tick) + 4, text_anchor="end")
    add("text", x_label, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 10, text_anchor="middle")
    add("text", y_label, transform=f"translate(18 {(_TOP + _BOTTOM) // 2}) rotate(-90)", text_anchor="middle")
    for row, ((name, curve), color) in enumerate(zip(curves.items(), cycle(_COLORS))):
        points = [(across(x), up(y)) for x, y in zip(xs, curve, strict=True) if math.isfinite(y)]
        add(
            "polyline",
            points=" ".join(f"{x},{y}" for x, y in points),
            stroke=color,
            stroke_width=2,
            fill="none",
        )
        for center_x, center_y in points:
            add("circle", cx=center_x, cy=center_y, r=3, fill=color)
        add("text", name, x=_LEFT + 14, y=_TOP + 22 + 19 * row, fill=color, font_weight="bold")
    indent(root)
    return tostring(root, encoding="unicode") + "\n"
