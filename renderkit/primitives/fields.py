"""Pydantic field types for scene files, and `ObjectSpec`, the base of every object's schema."""

import itertools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from renderkit.errors import join_truncated
from renderkit.limits import MAX_BPP, MAX_COUNT, MAX_SCENE_NUMBER, check_image_size

if TYPE_CHECKING:
    from renderkit.io.tensors import Arrays

Number = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-MAX_SCENE_NUMBER, le=MAX_SCENE_NUMBER)]
Bpp = Annotated[float, Field(strict=True, gt=0, le=MAX_BPP)]
Positive = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=0, le=MAX_SCENE_NUMBER)]
NonNegative = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0, le=MAX_SCENE_NUMBER)]
Fraction = Annotated[float, Field(strict=True, ge=0, le=1)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
Vec2 = Annotated[list[Number], Field(min_length=2, max_length=2)]
Vec3 = Annotated[list[Number], Field(min_length=3, max_length=3)]
Vec4 = Annotated[list[Number], Field(min_length=4, max_length=4)]


class ConfigModel(BaseModel):
    """The base of every YAML block: a mapping with fixed keys, which attribute docstrings describe."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)


def _parse_int(value: Any) -> Any:
    """Parses `70000`, `70,000`, `7e4`, `70k` and `1.4M`."""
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


WholeNumber = BeforeValidator(_parse_int, json_schema_input_type=int | str)
Count = Annotated[int, Field(strict=True, ge=1, le=MAX_COUNT), WholeNumber]


def parse_size(value: Any) -> Any:
    """Parses a size such as `1280x720`. A pair passes through."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"\s*(\d{1,18})\s*[x\u00d7,]\s*(\d{1,18})\s*", value.lower()):
        return int(match[1]), int(match[2])
    raise ValueError(f"expected a size such as 1280x720, got {value!r}")


def _validate_size(size: tuple[int, int]) -> tuple[int, int]:
    check_image_size(*size, "the size")
    return size


_Side = Annotated[int, Field(strict=True), WholeNumber]
Size = Annotated[
    tuple[_Side, _Side],
    AfterValidator(_validate_size),
    BeforeValidator(parse_size, json_schema_input_type=tuple[int, int] | str),
]


def parse_color(value: Any) -> Any:
    """Parses a CSS name, a hex code or a grey level into a list of channels."""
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
Color = Annotated[list[Number], BeforeValidator(parse_color, json_schema_input_type=ColorInput)]


def ensure_list(value: Any) -> Any:
    """Wraps a single value in a list. For fields whose row can be one number, so any list is the rows."""
    return value if isinstance(value, list) else [value]


def ensure_vector_list(value: Any) -> Any:
    """Wraps a single row in a list. For fields whose row is a vector, so a flat list is one row."""
    flat = isinstance(value, list) and value and all(isinstance(item, int | float) for item in value)
    return value if isinstance(value, list) and not flat else [value]


Numbers = Annotated[list[Number], BeforeValidator(ensure_list, json_schema_input_type=float | list[float])]
Opacities = Annotated[
    list[Fraction], BeforeValidator(ensure_list, json_schema_input_type=Fraction | list[Fraction])
]
Vec2List = Annotated[
    list[Vec2], BeforeValidator(ensure_vector_list, json_schema_input_type=Vec2 | list[Vec2])
]
Vec3List = Annotated[
    list[Vec3], BeforeValidator(ensure_vector_list, json_schema_input_type=Vec3 | list[Vec3])
]
Colors = Annotated[
    list[Color],
    BeforeValidator(ensure_vector_list, json_schema_input_type=ColorInput | list[ColorInput]),
    AfterValidator(
        lambda rows: [row * 3 if len(row) == 1 else row for row in rows] if _is_ragged(rows) else rows
    ),
]


def _is_ragged(rows: list[list[float]]) -> bool:
    return len({len(row) for row in rows}) > 1


def _broadcast_axes(value: Any) -> Any:
    return value if isinstance(value, list) else [value] * 3


def _validate_quat(quat: list[float]) -> list[float]:
    if not any(quat):
        raise ValueError("a quaternion of zeros is no rotation; [1, 0, 0, 0] is the identity")
    return quat


_Axes = Annotated[list[Positive], Field(min_length=3, max_length=3)]
Scales = Annotated[
    list[Annotated[_Axes, BeforeValidator(_broadcast_axes)]],
    BeforeValidator(ensure_list, json_schema_input_type=Positive | list[Positive | _Axes]),
]
Quats = Annotated[
    list[Annotated[Vec4, AfterValidator(_validate_quat)]],
    BeforeValidator(ensure_vector_list, json_schema_input_type=Vec4 | list[Vec4]),
]


def validate_rectangular(value: list[Any]) -> list[Any]:
    """Checks that nested lists are not ragged, so that they convert to an array."""
    level = value
    while level and isinstance(level[0], list):
        if len(lengths := {len(inner) for inner in level}) > 1:
            raise ValueError(f"expected lists of one length, got {' and '.join(map(str, sorted(lengths)))}")
        level = [item for inner in level for item in inner]
    return value


class Random(ConfigModel):
    """Randomly generated primitives."""

    count: Count
    """The number of primitives, such as 5000 or 5k."""
    seed: Seed = 0
    """The random seed. The same seed gives the same primitives."""


class BaseKeyframe(ConfigModel):
    """Values at one time. A key left out stays as in the keyframe before, or as in the block around them."""

    time: NonNegative
    """Seconds from the start."""


_Keyframe = TypeVar("_Keyframe", bound=BaseKeyframe)


def _validate_keyframes(keyframes: list[_Keyframe]) -> list[_Keyframe]:
    for before, after in itertools.pairwise(keyframes):
        if after.time <= before.time:
            raise ValueError(f"the times must rise, but {after.time:g} follows {before.time:g}")
    if len(keyframes) < 2:
        raise ValueError("expected two keyframes or more; {time: 0} starts from the block's own values")
    return keyframes


Keyframes = Annotated[list[_Keyframe], AfterValidator(_validate_keyframes)]


class ObjectKeyframe(BaseKeyframe):
    """An object at one time. Each type adds those of its own keys that can be animated."""

    ALIASES: ClassVar[Mapping[str, str]] = {}
    """For an array, another key that gives it."""

    def changes(self) -> dict[str, Any]:
        """The values that it gives, by dotted name, such as `colors` or `transform.rotate`."""
        changes: dict[str, Any] = {}
        for key, value in self.model_dump(exclude={"time"}, exclude_unset=True, exclude_none=True).items():
            is_block = isinstance(value, dict)
            changes |= {f"{key}.{inner}": value[inner] for inner in value} if is_block else {key: value}
        return changes


class FileColor(NamedTuple):
    """What a file says of its colours. By default they are sRGB, and it asks for no transparency."""

    profile: bytes | None = None
    emissive: bool | None = None
    transparent: bool = False


class ObjectSpec(ConfigModel):
    """The keys that the YAML blocks of all types share."""

    ARRAYS: ClassVar[tuple[str, ...]]
    """The keys that hold a row for each primitive. The first one sets the count."""
    ROWS_ARE_PRIMITIVES: ClassVar[bool] = True
    """Whether a row is a primitive. If not, each array has its own length, and no row can be dropped."""
    SOURCE_KEYS: ClassVar[tuple[str, ...]] = ("file", "random")
    """The keys that only say where the arrays come from."""
    SUFFIXES: ClassVar[tuple[str, ...]] = ()
    """The file suffixes that `read_file` takes. Every type also reads model files."""

    type: str
    file: str | None = None
    """A model file with the arrays, relative to the scene. Keys given here override the file's."""
    random: Random | None = None
    """Generates random arrays. Keys given here override the generated ones."""
    keyframes: Sequence[ObjectKeyframe] | None = None
    """The object's [transform and values over time](#keyframes). A still image shows the first."""

    @classmethod
    def can_open(cls, path: Path) -> bool:
        """Whether `read_file` takes this file, which exists."""
        return path.suffix.lower() in cls.SUFFIXES

    def read_file(self, path: Path) -> tuple[dict[str, Any], "Arrays"]:
        """Reads a file: the settings that it states or that its format usually has, and its arrays."""
        raise NotImplementedError

    @classmethod
    def read_color(cls, path: Path) -> FileColor:
        """What a file that `read_file` takes says of its colours."""
        return FileColor()

    @property
    def has_values(self) -> bool:
        """Whether the arrays have a source: a file, `random`, the block itself or its first keyframe."""
        given = {*self.model_fields_set, *self.first_keyframe_keys}
        return self.file is not None or self.random is not None or self.ARRAYS[0] in given

    @property
    def first_keyframe_keys(self) -> set[str]:
        """The dotted names of the values that the first keyframe gives, in place of the block's own."""
        return set(self.keyframes[0].changes()) if self.keyframes else set()

    def animated_values(self, key: str) -> list[Any]:
        """The values that the keyframes give a key, which may be a dotted name."""
        changes = (keyframe.changes() for keyframe in self.keyframes or ())
        return [change[key] for change in changes if key in change]

    def key_animated_by_row(self) -> str | None:
        """An array for which some keyframe gives each primitive a value of its own, if there is one."""
        return next(
            (key for key in self.ARRAYS if any(len(rows) > 1 for rows in self.animated_values(key))), None
        )

    def value_of(self, name: str) -> Any:
        """The value at a dotted name."""
        return attrgetter(name)(self)

    def with_keyframe_arrays(self, change: Callable[[str, list[Any]], list[Any]]) -> Self:
        """A copy in which each array of each keyframe is `change(key, rows)`."""
        keyframes = [
            keyframe.model_copy(
                update={
                    key: change(key, rows) for key, rows in keyframe.changes().items() if key in self.ARRAYS
                }
                | dict.fromkeys(keyframe.ALIASES.values())
            )
            for keyframe in self.keyframes or ()
        ]
        return self.model_copy(update={"keyframes": keyframes}) if keyframes else self

    def inline_arrays(self) -> dict[str, list[Any] | None]:
        """The arrays given in the block itself. None drops an optional array."""
        return {name: getattr(self, name) for name in self.ARRAYS if name in self.model_fields_set}

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy with these values for the keys that the user left out."""
        return self.model_copy(update={key: defaults[key] for key in defaults.keys() - self.model_fields_set})

    def settings(self) -> dict[str, Any]:
        """Every key but the arrays and their source, as JSON values. Keyframes have what they give."""
        settings = self.model_dump(mode="json", exclude={*self.SOURCE_KEYS, *self.ARRAYS, "keyframes"})
        if self.keyframes:
            settings |= self.model_dump(
                mode="json", include={"keyframes"}, exclude_unset=True, exclude_none=True
            )
        return settings

    @model_validator(mode="after")
    def _validate_rows(self) -> "ObjectSpec":
        if self.file is not None and self.random is not None:
            raise ValueError("`file` and `random` exclude each other")
        if not self.ROWS_ARE_PRIMITIVES:
            return self
        rows = {name: len(values) for name, values in self.inline_arrays().items() if values is not None}
        if self.random is not None:
            check_rows(rows, self.random.count, "random.count")
        elif self.file is None and self.ARRAYS[0] in rows:
            check_rows(rows, rows[self.ARRAYS[0]], self.ARRAYS[0])
        return self


def check_rows(rows: dict[str, int], count: int, source: str) -> None:
    """Raises `ValueError` unless each array has 1 or `count` rows. `source` names what set the count."""
    if wrong := {name: number for name, number in rows.items() if number not in (1, count)}:
        found = " and ".join(f"{name} has {number}" for name, number in wrong.items())
        expected = "1 row" if count == 1 else f"{count} rows"
        row = {2: "a, b", 3: "a, b, c"}.get(wrong.get("scales", 0))  # no other flat list has two readings
        hint = f"; one row of several numbers is written [[{row}]]" if row else ""
        broadcast = "" if count == 1 else ", or 1 for all"
        raise ValueError(f"expected {expected} to match {source}{broadcast}, but {found}{hint}")


def warn_of_keyframes(specs: Mapping[str, ObjectSpec], output: str) -> None:
    """Warns that an output, such as `a mesh`, leaves out the motion of those objects that have any."""
    if moving := [name for name, spec in specs.items() if spec.keyframes]:
        warnings.warn(
            f"{output} holds no motion, so {len(moving):,} object(s) are written as at their first keyframe: "
            f"{join_truncated(moving)}",
            stacklevel=3,
        )
