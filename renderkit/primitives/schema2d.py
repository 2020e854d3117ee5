"""The YAML keys that all 2D types share. Nothing here imports torch."""

from typing import Any

from renderkit.primitives.fields import ConfigModel, Number, ObjectKeyframe, ObjectSpec, Positive, Size, Vec2


class Transform2D(ConfigModel):
    """A 2D object's transform, which scales and rotates about the canvas's centre, and then translates."""

    scale: Positive = 1.0
    """A uniform scale factor."""
    rotate: Number = 0.0
    """An angle in degrees, from +x towards +y, which is clockwise on screen."""
    translate: Vec2 = [0.0, 0.0]  # noqa: RUF012
    """The translation, as [x, y] in the canvas's pixels."""

    @property
    def is_identity(self) -> bool:
        return self.scale == 1 and not self.rotate and not any(self.translate)


class Object2DKeyframe(ObjectKeyframe):
    """A 2D object at one time."""

    transform: Transform2D | None = None


class Object2DSpec(ObjectSpec):
    """A 2D object, which is rendered with no camera."""

    size: Size | None = None
    """The size of the canvas, which is stretched over the image. Default: `image.size`."""
    transform: Transform2D = Transform2D()
    """The object's scale and rotation about the canvas's centre, and then its translation."""

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.transform.is_identity:
            del settings["transform"]
        return settings
