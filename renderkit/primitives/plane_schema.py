"""What the blocks of all types in the picture's plane share. Nothing here imports torch."""

from renderkit.primitives.fields import ObjectSpec, Size


class PlaneSpec(ObjectSpec):
    """An object that is drawn with no camera."""

    size: Size | None = None
    """The canvas, which is stretched over the picture. Default: `image.size`."""
