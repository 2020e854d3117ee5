"""The YAML block of spheres."""

from typing import Annotated, Literal

from pydantic import Field

from renderkit.primitives.cloud.schema import CloudSpec, Shading


class Spec(CloudSpec):
    """Balls. One row of an array serves all of them."""

    type: Literal["spheres"]
    shading: Shading = "lambert"
    """`lambert` lights each pixel of a ball; `flat` shows its colour as it is."""
    gamma: Annotated[float, Field(strict=True, ge=1e-5, le=1)] = 1e-4
    """Balls blend where their depths differ by about this share of the camera's `far` or `blend_range`."""
