"""Markdown tables, printed a row at a time."""

from collections.abc import Iterable, Sequence


def figures(values: Iterable[float | None]) -> str:
    """Three digits each, as forward / forward + backward."""
    texts = [f"{value:.0f}" if value >= 99.95 else f"{value:.3g}" for value in values if value is not None]
    return " / ".join(texts) or "-"


def brief(count: int) -> str:
    """As 70k or 1M."""
    return f"{count / 1e6:.2g}M" if count >= 1e6 else f"{count / 1e3:.0f}k"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(above, below, strict=True)]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for group in ([header, ["---"] * len(header)], rows):
        for row in group:
            print("| " + " | ".join(row) + " |", flush=True)
