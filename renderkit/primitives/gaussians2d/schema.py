"""The YAML block of 2D Gaussians."""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from renderkit.primitives.fields import Colors, Numbers, Pairs, Positive, Size, one_or_many
from renderkit.primitives.plane_schema import PlaneSpec


def _both_axes(value: Any) -> Any:
    return value if isinstance(value, list) else [value, value]


_Axes = Annotated[list[Positive], Field(min_length=2, max_length=2)]
_Scales = Annotated[
    list[Annotated[_Axes, BeforeValidator(_both_axes)]],
    BeforeValidator(one_or_many, json_schema_input_type=Positive | list[Positive | _Axes]),
]


class Spec(PlaneSpec):
    """A sum of Gaussians in the picture's plane. One row of an array serves all the Gaussians."""

    ARRAYS: ClassVar[tuple[str, ...]] = ("means", "scales", "angles", "colors", "alphas")

    type: Literal["gaussians2d"]
    size: Size | None = None
    """The canvas that the pixel units refer to; it is stretched over the picture. Default: `image.size`."""
    means: Pairs = Field(default_factory=list)
    """Centres as [x, y], in pixels from the top-left corner. They set the count."""
    scales: _Scales = [[8.0, 8.0]]
    """Standard deviations in pixels. A row is one number, or a pair for the two axes."""
    angles: Numbers = [0.0]
    """Degrees by which the first axis is turned from +x towards +y, which is clockwise on screen."""
    colors: Colors = [[1.0, 1.0, 1.0]]
    """What each adds at its centre, premultiplied by alpha: a name, a hex code, [r, g, b] or [grey].
    Values may be negative or above 1. Default: white."""
    alphas: Numbers = [1.0]
    """What each adds to the coverage at its centre. The sum is clipped to 0 to 1. 0 only adds light."""
    opaque: bool = False
    """Covers the whole picture, being black where it has no Gaussians, and has no `alphas`.
    A fit of a picture without alpha is opaque."""
    cutoff: Annotated[float, Field(strict=True, ge=1, le=13)] = math.sqrt(2 * math.log(255))
    """Sigmas past which a Gaussian adds nothing. By default its weight there is 1/255. Fits rely on it."""
    min_sigma: Annotated[float, Field(strict=True, ge=0.1, le=1000)] = 0.42
    """The least standard deviation that a fit gives, in the target's pixels. 0.6 enlarges more smoothly."""

    def inline_arrays(self) -> dict[str, list[Any] | None]:
        return super().inline_arrays() | ({"alphas": None} if self.opaque else {})

    @model_validator(mode="after")
    def _opaque_has_no_alphas(self) -> "Spec":
        if self.opaque and "alphas" in self.model_fields_set:
            raise ValueError("an opaque object has no `alphas`")
        return self
