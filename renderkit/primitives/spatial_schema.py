"""What the blocks of all types in space share. Nothing here imports torch."""

from functools import cache
from typing import Annotated, Any, ClassVar, get_args

from pydantic import AfterValidator, BeforeValidator, PlainValidator, TypeAdapter

from renderkit.geometry.axes import Axis, nearest_axis
from renderkit.primitives.fields import Block, ObjectSpec, Positive, Triple


def axis_name(value: Any) -> Any:
    """Reads `Z` and `+z` as `z`."""
    return value.strip().lower().removeprefix("+") if isinstance(value, str) else value


def _axis_vector(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (name := axis_name(value)) not in get_args(Axis):
        raise ValueError(f"expected [x, y, z] or one of {', '.join(get_args(Axis))}, got {value!r}")
    return [(-1.0 if name[0] == "-" else 1.0) if letter == name[-1] else 0.0 for letter in "xyz"]


def _a_direction(vector: list[float]) -> list[float]:
    if not any(vector):
        raise ValueError("[0, 0, 0] is no direction")
    return vector


Direction = Annotated[
    Triple, AfterValidator(_a_direction), BeforeValidator(_axis_vector, json_schema_input_type=Triple | Axis)
]


@cache
def _adapter(is_vector: bool) -> TypeAdapter[Any]:
    return TypeAdapter(Direction if is_vector else Axis)


def _axis_or_direction(value: Any) -> Any:
    """Validates one of the two, where a union would report the faults of both. An axis is kept by name."""
    up = _adapter(isinstance(value, list | tuple)).validate_python(axis_name(value))
    return nearest_axis(up) if isinstance(up, list) and up.count(0) == 2 else up


Up = Annotated[Axis | list[float], PlainValidator(_axis_or_direction, json_schema_input_type=Axis | Triple)]


class Transform(Block):
    """Scales, then rotates, then translates."""

    scale: Positive = 1.0
    """One factor for all three axes."""
    rotate: Triple = [0.0, 0.0, 0.0]  # noqa: RUF012
    """Degrees about the fixed x, y and z axes in turn, anticlockwise as seen from the axis's tip."""
    translate: Triple = [0.0, 0.0, 0.0]  # noqa: RUF012
    """A shift."""


class SpatialSpec(ObjectSpec):
    """An object that is seen through the camera. Its arrays stay in its own coordinates."""

    PLACING_KEYS: ClassVar[tuple[str, ...]] = ("up", "transform")
    """The settings that only say where it stands."""

    up: Up = "y"
    """The object's own axis, or direction as [x, y, z], that is turned to the scene's +y.
    Default: what a splat file says, or `-y`; `z` for LAS, LAZ and surveyors' columns; else `y`."""
    transform: Transform = Transform()
    """Applied after `up`."""

    def draw_settings(self) -> dict[str, Any]:
        """Objects that agree in these are drawn in one call."""
        return {key: value for key, value in self.settings().items() if key not in self.PLACING_KEYS}
