"""The YAML schema of 2D Gaussians."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from renderkit.io import g2d
from renderkit.primitives.fields import (
    Colors,
    FileColor,
    Keyframes,
    Numbers,
    Positive,
    Size,
    Vec2List,
    ensure_list,
)
from renderkit.primitives.schema2d import Object2DKeyframe, Object2DSpec

if TYPE_CHECKING:
    from renderkit.io.tensors import Arrays


def _broadcast_axes(value: Any) -> Any:
    return value if isinstance(value, list) else [value, value]


_Axes = Annotated[list[Positive], Field(min_length=2, max_length=2)]
_Scales = Annotated[
    list[Annotated[_Axes, BeforeValidator(_broadcast_axes)]],
    BeforeValidator(ensure_list, json_schema_input_type=Positive | list[Positive | _Axes]),
]


class Gaussians2DKeyframe(Object2DKeyframe):
    """2D Gaussians at one time."""

    means: Vec2List | None = None
    scales: _Scales | None = None
    angles: Numbers | None = None
    colors: Colors | None = None
    alphas: Numbers | None = None


class Gaussians2DSpec(Object2DSpec):
    """A sum of 2D Gaussians in the image plane. An array of one row applies to all the Gaussians."""

    ARRAYS: ClassVar[tuple[str, ...]] = ("means", "scales", "angles", "colors", "alphas")
    SUFFIXES: ClassVar[tuple[str, ...]] = (g2d.SUFFIX,)

    type: Literal["gaussians2d"]
    file: str | None = None
    """A .g2d image or a model file, relative to the scene. Keys given here override the file's."""
    size: Size | None = None
    """The canvas that the pixel units refer to; it is stretched over the image. Default: `image.size`."""
    means: Vec2List = Field(default_factory=list)
    """Centres as [x, y], in pixels from the top-left corner. They set the count."""
    scales: _Scales = [[8.0, 8.0]]
    """Standard deviations in pixels. A row is one number, or a pair for the two axes."""
    angles: Numbers = [0.0]
    """Rotations of the first axis in degrees, from +x towards +y, which is clockwise on screen."""
    colors: Colors = [[1.0, 1.0, 1.0]]
    """The colour that each adds at its centre, premultiplied by alpha: a name, a hex code, [r, g, b] or
    [grey]. Values may be negative or above 1. Default: white."""
    alphas: Numbers = [1.0]
    """The alpha that each adds at its centre. The sum is clamped to 0 to 1. 0 only adds light."""
    opaque: bool = False
    """Whether the object covers the whole image. It is then black where it has no Gaussians, and has no
    `alphas`. A fit of an image without alpha is opaque."""
    cutoff: Annotated[float, Field(strict=True, ge=1, le=13)] = math.sqrt(2 * math.log(255))
    """The truncation radius in sigmas, past which a Gaussian adds nothing. By default its weight there is
    1/255. Fits and .g2d files rely on it."""
    min_sigma: Annotated[float, Field(strict=True, ge=0.1, le=1000)] = 0.42
    """The minimum standard deviation that a fit gives, in the target's pixels."""
    keyframes: Keyframes[Gaussians2DKeyframe] | None = None
    """They take `transform`, `means`, `scales`, `angles`, `colors` and `alphas`."""

    def read_file(self, path: Path) -> tuple[dict[str, Any], "Arrays"]:
        from renderkit.primitives.gaussians2d.codec import decode

        file = g2d.read_g2d(path)
        return {"size": list(file.header.size), "opaque": not file.header.has_alpha}, decode(file, path)

    @classmethod
    def read_color(cls, path: Path) -> FileColor:
        header = g2d.read_g2d(path).header
        return FileColor(header.profile, header.emissive, header.has_alpha)

    def inline_arrays(self) -> dict[str, list[Any] | None]:
        return super().inline_arrays() | ({"alphas": None} if self.opaque else {})

    @model_validator(mode="after")
    def _validate_opaque(self) -> "Gaussians2DSpec":
        if self.opaque and ("alphas" in self.model_fields_set or self.animated_values("alphas")):
            raise ValueError("an opaque object has no `alphas`")
        return self
