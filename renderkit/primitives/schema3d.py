"""The YAML keys that all 3D types share. Nothing here imports torch."""

from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, PlainValidator, TypeAdapter

from renderkit.geometry.axes import Axis, axis_vector, nearest_axis
from renderkit.primitives.fields import ConfigModel, ObjectKeyframe, ObjectSpec, Positive, Vec3


def normalize_axis_name(value: Any) -> Any:
    """Normalises the name of an axis: `Z` and `+z` become `z`."""
    return value.strip().lower().removeprefix("+") if isinstance(value, str) else value


def _axis_to_vector(value: Any) -> Any:
    return axis_vector(value) if isinstance(value, str) else value


def _validate_direction(vector: list[float]) -> list[float]:
    if not any(vector):
        raise ValueError("[0, 0, 0] is no direction")
    return vector


Direction = Annotated[
    Vec3,
    AfterValidator(_validate_direction),
    BeforeValidator(_axis_to_vector, json_schema_input_type=Vec3 | Axis),
]


@cache
def _adapter(is_vector: bool) -> TypeAdapter[Any]:
    return TypeAdapter(Direction if is_vector else Axis)


def _validate_up(value: Any) -> Any:
    """Validates `up` as an axis or as a vector. A vector along an axis becomes that axis's name.

    A pydantic union would report the errors of both alternatives.
    """
    up = _adapter(isinstance(value, list | tuple)).validate_python(normalize_axis_name(value))
    return nearest_axis(up) if isinstance(up, list) and up.count(0) == 2 else up


Up = Annotated[Axis | list[float], PlainValidator(_validate_up, json_schema_input_type=Axis | Vec3)]


class Transform(ConfigModel):
    """An object's transform, which scales, then rotates, then translates."""

    scale: Positive = 1.0
    """A uniform scale factor."""
    rotate: Vec3 = [0.0, 0.0, 0.0]  # noqa: RUF012
    """Euler angles in degrees about the fixed x, y and z axes in that order, anticlockwise as seen from the
    axis's tip."""
    translate: Vec3 = [0.0, 0.0, 0.0]  # noqa: RUF012
    """The translation, as [x, y, z]."""


class Object3DKeyframe(ObjectKeyframe):
    """A 3D object at one time."""

    transform: Transform | None = None


class Object3DSpec(ObjectSpec):
    """A 3D object, which is seen through the camera. Its arrays stay in object coordinates."""

    TRANSFORM_KEYS: ClassVar[tuple[str, ...]] = ("up", "transform")
    """The settings that only determine the object-to-world transform."""

    up: Up = "y"
    """The object's up axis, or a direction as [x, y, z], which is rotated to the scene's +y.
    Default: what a splat file says, or `-y`; `z` for LAS, LAZ and surveyors' columns; else `y`."""
    transform: Transform = Transform()
    """The object's scale, rotation and translation, applied after `up`."""

    def batch_settings(self) -> dict[str, Any]:
        """The settings that objects must share to be rendered in one call."""
        settings = self.model_copy(update={"keyframes": None}).settings()
        return {key: value for key, value in settings.items() if key not in self.TRANSFORM_KEYS}
