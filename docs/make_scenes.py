"""Writes the tables of keys in scenes.md from the schema. `make docs` runs it; a test sees that it was run.

A table follows a line `<!-- keys of CLASS ... -->`, and has the keys that those classes declare themselves.
`KEY:CLASS` is the block under that key.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from renderkit.primitives.fields import ConfigModel

PAGE = Path(__file__).with_name("scenes.md")
TABLE = re.compile(r"<!-- keys of (.+) -->\n(?:\|.*\n)*")

# A bound past this is only there to keep a number representable.
_MAX_DOCUMENTED_BOUND = 1e9


def _format_default(value: Any) -> str:
    """A default value as it would be typed in YAML."""
    if isinstance(value, list):
        return _format_default(value[0]) if len(value) == 1 else f"[{', '.join(map(_format_default, value))}]"
    return f"{value:.3g}" if isinstance(value, float) else str(value).lower()


def _format_constraints(schema: dict[str, Any], meaning: str) -> str:
    """A sentence on a key's choices or range, or nothing if its description has them or there are none."""
    schema = schema.get("anyOf", [schema])[0]
    if any(f"`{choice}`" not in meaning for choice in schema.get("enum", [])):
        return f" One of {', '.join(f'`{choice}`' for choice in schema['enum'])}."
    if "minimum" in schema and schema.get("maximum", _MAX_DOCUMENTED_BOUND) < _MAX_DOCUMENTED_BOUND:
        return f" From {schema['minimum']:,g} to {schema['maximum']:,g}."
    return ""


def _rows(name: str) -> Iterator[str]:
    """The table rows for one `CLASS` or `KEY:CLASS`."""
    parent, _, path = name.rpartition(":")
    block: type[ConfigModel] = pkgutil.resolve_name(f"renderkit.{path}")
    schemas = block.model_json_schema()["properties"]
    for key in inspect.get_annotations(block):
        if key == "type" or not (field := block.model_fields.get(key)):
            continue
        meaning, _, default = " ".join((field.description or "").split()).partition(" Default: ")
        if not (default or field.is_required() or field.default_factory or field.default is None):
            default = "" if isinstance(field.default, ConfigModel) else f"`{_format_default(field.default)}`"
        dotted, meaning = f"{parent}.{key}".lstrip("."), meaning + _format_constraints(schemas[key], meaning)
        yield f"| `{dotted}` | {default.removesuffix('.')} | {meaning} |\n"


def regenerate_tables(page: str) -> str:
    """The page with every table of keys regenerated."""

    def table(match: re.Match[str]) -> str:
        rows = "".join(row for name in match[1].split() for row in _rows(name))
        return f"<!-- keys of {match[1]} -->\n| Key | Default | Meaning |\n| --- | --- | --- |\n{rows}"

    return TABLE.sub(table, page)


if __name__ == "__main__":
    PAGE.write_text(regenerate_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
