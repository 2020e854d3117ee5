"""Markdown tables, in the form that docs/performance.md and docs/scaling.md have."""

from collections.abc import Iterable, Sequence

# Cells by their column's heading.
Row = dict[str, str]


def format_figures(values: Iterable[float | None]) -> str:
    """Formats forward / forward + backward, to three digits each. None is left out."""
    return " / ".join(
        f"{value:.0f}" if value >= 99.95 else f"{value:.3g}" for value in values if value is not None
    )


def format_count(count: int) -> str:
    """Formats a count as 70k or 1M."""
    return f"{count / 1e6:.2g}M" if count >= 1e6 else f"{count / 1e3:.0f}k"


def format_table(rows: Sequence[Row]) -> str:
    """Formats the rows as a table, without the columns that are empty in all of them."""
    headings = [
        key for key in {key: None for row in rows for key in row} if any(row.get(key) for row in rows)
    ]
    lines = [headings, ["---"] * len(headings), *([row.get(key, "") for key in headings] for row in rows)]
    return "\n".join("|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines)


def print_section(title: str, *tables: Sequence[Row]) -> None:
    """Prints the tables that have rows under one heading."""
    if texts := [format_table(rows) for rows in tables if rows]:
        print(f"\n### {title}", *texts, sep="\n\n", flush=True)
