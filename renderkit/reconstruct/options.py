"""The options of `convert`, validated alike for the command line and for Python. Imports no torch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Similarity
from renderkit.io import SpzAxes
from renderkit.primitives.fields import Bpp, Count, Fraction, Positive, Vec3

_NUMBER_WORDS = {3: "three", 4: "four", 6: "six"}


def parse_numbers(names: str, value: Any) -> list[float]:
    """Parses a sequence, or one word such as `1,2,3`, into a number for each of the comma-separated names."""
    is_text, count = isinstance(value, str), names.count(",") + 1
    try:
        numbers = [float(item) for item in (value.replace(",", " ").split() if is_text else value)]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or any(map(math.isnan, numbers)):
        form = " in one word" * is_text
        raise ValueError(f"expected {_NUMBER_WORDS[count]} numbers{form}, {names}, got {value!r}")
    return numbers


def _check_box(box: list[float]) -> list[float]:
    for axis, low, high in zip("xyz", box[:3], box[3:], strict=True):
        if low > high:
            raise ValueError(f"{axis} runs from {low:g} down to {high:g}; the order is X0,Y0,Z0,X1,Y1,Z1")
    return box


def _check_sphere(sphere: list[float]) -> list[float]:
    if not (all(map(math.isfinite, sphere)) and sphere[3] > 0):
        raise ValueError("expected a finite centre, and then a finite radius above 0")
    return sphere


def _numbers(names: str) -> BeforeValidator:
    return BeforeValidator(partial(parse_numbers, names))


def flag(name: str) -> str:
    """An option's name on the command line."""
    return f"--{name.replace('_', '-')}"


Box = Annotated[list[float], _numbers("X0,Y0,Z0,X1,Y1,Z1"), AfterValidator(_check_box)]


class Options(BaseModel):
    """The options of a command that writes files."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    label: Callable[[str], str] = str
    """Turns a field's name into the option's, as the caller spells it, for messages."""
    overwrite: bool = False

    @classmethod
    def parse(cls, label: Callable[[str], str] = str, **values: Any) -> Self:
        """Validates the options. Raises an `InputError` that names the first wrong one."""
        try:
            return cls(label=label, **values)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            if first["type"] != "value_error":
                problem = f"{problem.replace('Input should be', 'expected')}, got {first['input']!r}"
            raise InputError(f"{label(str(first['loc'][0]))}: {problem}") from None


class ConvertOptions(Options):
    """What to do to the inputs. None stands for an option that was not given. docs/convert.md has each."""

    crop: Box | None = None
    crop_sphere: Annotated[list[float], _numbers("X,Y,Z,R"), AfterValidator(_check_sphere)] | None = None
    min_opacity: Fraction | None = None
    clean: bool = False
    count: Count | None = None
    degree: Annotated[int, Field(ge=0, le=3)] | None = None
    frame: Literal["scene", "capture"] = "scene"
    scale: Positive | None = None
    rotate: Annotated[Vec3, _numbers("X,Y,Z")] | None = None
    translate: Annotated[Vec3, _numbers("X,Y,Z")] | None = None
    spz_axes_in: SpzAxes | None = None
    spz_axes_out: SpzAxes | None = None
    bpp: Bpp | None = None
    psnr: Positive | None = None

    @property
    def transform(self) -> Similarity:
        """Scales, then rotates, then translates, as a scene's `transform` does."""
        return Similarity.from_trs(self.translate or (0, 0, 0), self.rotate or (0, 0, 0), self.scale or 1.0)
