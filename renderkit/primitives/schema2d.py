"""The YAML keys that all 2D types share. Nothing here imports torch."""

from renderkit.primitives.fields import ObjectSpec, Size


class Object2DSpec(ObjectSpec):
    """A 2D object, which is rendered with no camera."""

    size: Size | None = None
    """The size of the canvas, which is stretched over the image. Default: `image.size`."""
