"""Writes the tables of hyperparameters.md from the strategies. `make docs` runs it, and a test checks that.

A table follows a line `<!-- NAME -->`, where NAME is a key of `TABLES`.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from renderkit.train import Dataset, MCMCStrategy, ParamGroup, SplitStrategy, Strategy, initialize
from renderkit.train.codec.strategy import CodecStrategy
from renderkit.train.param_groups import GROUPS_ON_IMAGE, GROUPS_ON_VIEWS
from renderkit.train.strategies import (
    CAPTURE_PRESETS,
    IMAGE_PRESETS,
    finetuning_strategy,
    preset_strategy,
    strategy_values,
)

PAGE = Path(__file__).with_name("hyperparameters.md")

Rows = Iterator[list[str]]


def _format(value: object) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value).lower()


def _learning_rates() -> Rows:
    yield ["Type", "Key", "Capture", "Final factor", "Image, with a count", "Image, with none"]
    data = Dataset.from_image(np.zeros((16, 16, 3), np.float32), device="cpu")
    for kind in IMAGE_PRESETS:
        ((_, model),) = initialize(data, kind, count=16).objects.items()
        on_image = GROUPS_ON_IMAGE[kind](model, data.require_target())
        on_views = GROUPS_ON_VIEWS[kind](model, 1) if kind in GROUPS_ON_VIEWS else dict[str, ParamGroup]()
        of_preset = preset_strategy(kind, on_image=True).param_groups(model, data, 16)
        for row, key in enumerate(key for key in on_image if key in model.PARAMETERS):
            view_group, preset_group = on_views.get(key), of_preset.get(key)
            split_lr = SplitStrategy.LEARNING_RATES.get(key) if kind == "gaussians3d" else None
            values = (
                f"{split_lr:g} ({view_group.lr:g})"
                if split_lr and view_group
                else view_group and view_group.lr,
                view_group and view_group.lr_final_factor,
                preset_group and preset_group.lr,
                on_image[key].lr,
            )
            yield ["" if row else f"`{kind}`", f"`{key}`", *map(_format, values)]


def _field_docstrings(strategy: Strategy) -> dict[str, str]:
    """The string under each field, which Python does not keep."""
    bodies = (
        node.body
        for base in type(strategy).__mro__[::-1]
        if issubclass(base, Strategy)
        for node in ast.parse(inspect.getsource(base)).body
        if isinstance(node, ast.ClassDef)
    )
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for body in bodies
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _strategies(*, on_image: bool) -> Rows:
    kinds = IMAGE_PRESETS if on_image else CAPTURE_PRESETS
    presets = {f"`{kind}`": preset_strategy(kind, on_image=on_image) for kind in kinds}
    if not on_image:
        presets["`gaussians3d`, MCMC"] = MCMCStrategy()
    strategies = [*presets.values(), finetuning_strategy(on_image=on_image)]
    yield ["Key", *presets, "No count", "Meaning"]
    columns = [*map(strategy_values, strategies)]
    meanings = {key: text for one in strategies[::-1] for key, text in _field_docstrings(one).items()}
    meanings["name"] = "Chooses between the strategies for 3D Gaussians."
    for key in dict.fromkeys(key for column in columns for key in column):
        yield [f"`{key}`", *(_format(column.get(key)) for column in columns), meanings[key]]


def _codec_strategy() -> Rows:
    yield ["Key", "Default", "Meaning"]
    strategy, plain = CodecStrategy(), strategy_values(preset_strategy("gaussians2d", on_image=True))
    meanings = _field_docstrings(strategy)
    for key, value in strategy_values(strategy).items():
        if value != plain.get(key):
            yield [f"`{key}`", _format(value), meanings[key]]


TABLES: dict[str, Callable[[], Rows]] = {
    "learning rates": _learning_rates,
    "strategies on a capture": partial(_strategies, on_image=False),
    "strategies on an image": partial(_strategies, on_image=True),
    "strategy with bpp": _codec_strategy,
}


def regenerate_tables(page: str) -> str:
    """The page with every table regenerated."""

    def table(match: re.Match[str]) -> str:
        header, *rows = TABLES[match[1]]()
        lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        return f"<!-- {match[1]} -->\n{''.join(lines)}"

    return re.sub(r"<!-- (.+) -->\n(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    PAGE.write_text(regenerate_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
