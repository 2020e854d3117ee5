"""The one screen-space filter that a file of merged splats states. Nothing here imports torch."""

import warnings
from collections import Counter
from collections.abc import Mapping

ScreenFilter = tuple[bool, float]
"""`antialiased` and `blur`."""


def majority_filter(parts: Mapping[str, tuple[ScreenFilter, int]], noun: str) -> ScreenFilter:
    """The filter that most splats have, of each named part's filter and count. A warning names the others."""
    counts = Counter[ScreenFilter]()
    for screen_filter, count in parts.values():
        counts[screen_filter] += count
    (((antialiased, blur), most),) = counts.most_common(1)
    if others := [name for name, (own, count) in parts.items() if own != (antialiased, blur) and count]:
        warnings.warn(
            f"only some of the {noun} have `antialiased: {str(antialiased).lower()}` and `blur: {blur:g}`, "
            f"which one file states for all; the {counts.total() - most:,} splat(s) of "
            f"{', '.join(others)} will look different, unless they get a file of their own",
            stacklevel=2,
        )
    return antialiased, blur
