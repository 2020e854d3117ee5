"""The kinds of value that scene blocks are made of, and what every object's block has."""

import re
import warnings
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from renderkit.limits import MAX_COUNT, check_size

if TYPE_CHECKING:
    from renderkit.io.tensors import Arrays

# Leaves room in float32 for the square of any value.
_LARGEST = 1e18

Number = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-_LARGEST, le=_LARGEST)]
Positive = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=0, le=_LARGEST)]
NotNegative = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0, le=_LARGEST)]
Share = Annotated[float, Field(strict=True, ge=0, le=1)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
Pair = Annotated[list[Number], Field(min_length=2, max_length=2)]
Triple = Annotated[list[Number], Field(min_length=3, max_length=3)]
Quadruple = Annotated[list[Number], Field(min_length=4, max_length=4)]


class Block(BaseModel):
    """A mapping with fixed keys."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)


def _whole_number(value: Any) -> Any:
    """Reads `70000`, `70,000`, `7e4`, `70k` and `1.4M`."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    match = re.fullmatch(
        r"(\d{1,3}(?:[,_]\d{3}){1,5}(?=$)|\d{1,18}(?:\.\d{1,9})?(?:e\d)?) ?([km]?)", value.strip().lower()
    )
    if match:
        number = Decimal(re.sub("[,_]", "", match[1])) * {"": 1, "k": 10**3, "m": 10**6}[match[2]]
        if number == int(number):
            return int(number)
    raise ValueError(f"expected a whole number such as 5000, 5k or 1.4M, got {value!r}")


WholeNumber = BeforeValidator(_whole_number, json_schema_input_type=int | str)
Count = Annotated[int, Field(strict=True, ge=1, le=MAX_COUNT), WholeNumber]


def split_size(value: Any) -> Any:
    """Reads `1280x720` as well as a pair."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"\s*(\d{1,18})\s*[x\u00d7,]\s*(\d{1,18})\s*", value.lower()):
        return int(match[1]), int(match[2])
    raise ValueError(f"expected a size such as 1280x720, got {value!r}")


def _within_limits(size: tuple[int, int]) -> tuple[int, int]:
    check_size(*size, "the size")
    return size


_Side = Annotated[int, Field(strict=True), WholeNumber]
Size = Annotated[
    tuple[_Side, _Side],
    AfterValidator(_within_limits),
    BeforeValidator(split_size, json_schema_input_type=tuple[int, int] | str),
]


def color_channels(value: Any) -> Any:
    """Turns a CSS name, a hex code or a grey level into a list of channels."""
    if value is None:
        raise ValueError('expected a colour; a hex code needs quotes, as in "#ff8000"')
    if isinstance(value, str):
        from PIL import ImageColor

        try:
            red, green, blue = ImageColor.getrgb(value.strip())  # type: ignore[misc]
        except ValueError:
            raise ValueError(
                f'expected a colour such as tomato, "#ff8000" or [1, 0.5, 0], got {value!r}'
            ) from None
        return [red / 255, green / 255, blue / 255]
    if isinstance(value, list) and len(value) not in (1, 3):
        raise ValueError(
            f"expected a colour of 3 channels, or 1 for grey, got {len(value)}; greys are [[0.2], [0.5]]"
        )
    if (
        isinstance(value, list)
        and all(type(part) is int and 0 <= part <= 255 for part in value)
        and max(value) > 16
    ):
        warnings.warn(
            f"the colour {value} is far brighter than white, which is 1; divide by 255?", stacklevel=2
        )
    return value if isinstance(value, list) else [value]


ColorInput = str | float | list[float]
Color = Annotated[list[Number], BeforeValidator(color_channels, json_schema_input_type=ColorInput)]


def one_or_many(value: Any) -> Any:
    """For a field whose row can be one number: any list is the list of rows."""
    return value if isinstance(value, list) else [value]


def one_or_many_vectors(value: Any) -> Any:
    """For a field whose row is a list: a flat list of numbers is a single row."""
    flat = isinstance(value, list) and value and all(isinstance(item, int | float) for item in value)
    return value if isinstance(value, list) and not flat else [value]


Numbers = Annotated[list[Number], BeforeValidator(one_or_many, json_schema_input_type=float | list[float])]
Opacities = Annotated[list[Share], BeforeValidator(one_or_many, json_schema_input_type=Share | list[Share])]
Pairs = Annotated[list[Pair], BeforeValidator(one_or_many_vectors, json_schema_input_type=Pair | list[Pair])]
Triples = Annotated[
    list[Triple], BeforeValidator(one_or_many_vectors, json_schema_input_type=Triple | list[Triple])
]
Colors = Annotated[
    list[Color],
    BeforeValidator(one_or_many_vectors, json_schema_input_type=ColorInput | list[ColorInput]),
    AfterValidator(
        lambda rows: [row * 3 if len(row) == 1 else row for row in rows] if _mixed(rows) else rows
    ),
]


def _mixed(rows: list[list[float]]) -> bool:
    return len({len(row) for row in rows}) > 1


def _all_axes(value: Any) -> Any:
    return value if isinstance(value, list) else [value] * 3


def _a_rotation(quat: list[float]) -> list[float]:
    if not any(quat):
        raise ValueError("a quaternion of zeros is no rotation; [1, 0, 0, 0] is no turn")
    return quat


_Axes = Annotated[list[Positive], Field(min_length=3, max_length=3)]
Scales = Annotated[
    list[Annotated[_Axes, BeforeValidator(_all_axes)]],
    BeforeValidator(one_or_many, json_schema_input_type=Positive | list[Positive | _Axes]),
]
Quats = Annotated[
    list[Annotated[Quadruple, AfterValidator(_a_rotation)]],
    BeforeValidator(one_or_many_vectors, json_schema_input_type=Quadruple | list[Quadruple]),
]


def one_shape(value: list[Any]) -> list[Any]:
    """For nested lists that are to be an array."""
    level = value
    while level and isinstance(level[0], list):
        if len(lengths := {len(inner) for inner in level}) > 1:
            raise ValueError(f"expected lists of one length, got {' and '.join(map(str, sorted(lengths)))}")
        level = [item for inner in level for item in inner]
    return value


class Random(Block):
    """Items strewn at random."""

    count: Count
    """How many, such as 5000 or 5k."""
    seed: Seed = 0
    """The same seed gives the same items."""


class ObjectSpec(Block):
    """What the blocks of all types share."""

    ARRAYS: ClassVar[tuple[str, ...]]
    """The keys that hold a row for each item. The first one sets the count."""
    HAS_ITEMS: ClassVar[bool] = True
    """If not, the arrays each have rows of their own, and none can be left out."""
    SOURCE_KEYS: ClassVar[tuple[str, ...]] = ("file", "random")
    """The keys that only say where the arrays come from."""
    SUFFIXES: ClassVar[tuple[str, ...]] = ()
    """Of the files that `read_file` takes. Every type reads model files besides."""

    type: str
    file: str | None = None
    """A model file with the arrays, relative to the scene. Keys given here override the file's."""
    random: Random | None = None
    """Generates the arrays. Keys given here override the generated ones."""

    @classmethod
    def claims(cls, path: Path) -> bool:
        """Whether `read_file` takes this file, which exists."""
        return path.suffix.lower() in cls.SUFFIXES

    def read_file(self, path: Path) -> tuple[dict[str, Any], "Arrays"]:
        """The settings that the file states or that its format usually has, and its arrays."""
        raise NotImplementedError

    @property
    def has_values(self) -> bool:
        return self.file is not None or self.random is not None or self.ARRAYS[0] in self.model_fields_set

    def inline_arrays(self) -> dict[str, list[Any] | None]:
        """None stands for an optional array that the object is to do without."""
        return {name: getattr(self, name) for name in self.ARRAYS if name in self.model_fields_set}

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """The same block with these values, for the keys that the user left out."""
        return self.model_copy(update={key: defaults[key] for key in defaults.keys() - self.model_fields_set})

    def settings(self) -> dict[str, Any]:
        """All but the arrays and their source."""
        return self.model_dump(mode="json", exclude={*self.SOURCE_KEYS, *self.ARRAYS})

    @model_validator(mode="after")
    def _rows_agree(self) -> "ObjectSpec":
        if self.file is not None and self.random is not None:
            raise ValueError("`file` and `random` exclude each other")
        if not self.HAS_ITEMS:
            return self
        rows = {name: len(values) for name, values in self.inline_arrays().items() if values is not None}
        if self.random is not None:
            check_rows(rows, self.random.count, "random.count")
        elif self.file is None and self.ARRAYS[0] in rows:
            check_rows(rows, rows[self.ARRAYS[0]], self.ARRAYS[0])
        return self


def check_rows(rows: dict[str, int], count: int, source: str) -> None:
    if wrong := {name: number for name, number in rows.items() if number not in (1, count)}:
        found = " and ".join(f"{name} has {number}" for name, number in wrong.items())
        wanted = "1 row" if count == 1 else f"{count} rows"
        row = {2: "a, b", 3: "a, b, c"}.get(wrong.get("scales", 0))  # no other flat list has two readings
        hint = f"; one row of several numbers is written [[{row}]]" if row else ""
        raise ValueError(
            f"expected {wanted} to match {source}{'' if count == 1 else ', or 1 for all'}, but {found}{hint}"
        )
