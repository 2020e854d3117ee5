"""What the blocks of all types in space share. Nothing here imports torch."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from renderkit.primitives.fields import Block, ObjectSpec, Positive, Triple


def axis_name(value: Any) -> Any:
    """Reads `Z` and `+z` as `z`."""
    return value.strip().lower().removeprefix("+") if isinstance(value, str) else value


Axis = Literal["x", "y", "z", "-x", "-y", "-z"]


class Transform(Block):
    """Scales, then rotates, then translates."""

    scale: Positive = 1.0
    """One factor for all three axes."""
    rotate: Triple = [0.0, 0.0, 0.0]  # noqa: RUF012
    """Degrees about the fixed x, y and z axes in turn, anticlockwise as seen from the axis's tip."""
    translate: Triple = [0.0, 0.0, 0.0]  # noqa: RUF012


class SpatialSpec(ObjectSpec):
    """An object that is seen through the camera. Its arrays stay in its own coordinates."""

    up: Annotated[Axis, BeforeValidator(axis_name)] = "y"
    """The object's own axis that is turned to the scene's +y. Default: what its file usually has, or y."""
    transform: Transform = Transform()
    """Applied after `up`."""

    def draw_settings(self) -> dict[str, Any]:
        """Objects that agree in these are drawn in one call."""
        return {key: value for key, value in self.settings().items() if key not in ("up", "transform")}
