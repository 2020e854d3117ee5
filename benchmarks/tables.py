"""Markdown tables, printed a row at a time."""

from collections.abc import Iterable, Sequence


def figures(values: Iterable[float | None] | None) -> str:
    """Three digits each, as forward / forward + backward."""
    texts = [
        f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values or () if value is not None
    ]
    return " / ".join(texts) or "-"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(above, below, strict=True)]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for group in ([header, ["---"] * len(header)], rows):
        for row in group:
            print("| " + " | ".join(row) + " |", flush=True)
