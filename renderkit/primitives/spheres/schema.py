"""The YAML schema of spheres."""

from typing import Annotated, Literal

from pydantic import Field

from renderkit.primitives.cloud.schema import CloudSpec, Shading


class SpheresSpec(CloudSpec):
    """Spheres. An array of one row applies to all of them."""

    type: Literal["spheres"]
    shading: Shading = "lambert"
    """The shading model: `lambert` lights each pixel of a sphere, and `flat` shows its colour as it is."""
    gamma: Annotated[float, Field(strict=True, ge=1e-5, le=1)] = 1e-4
    """The softness of the depth blend (Pulsar's gamma). Spheres blend where their depths differ by about this
    fraction of the camera's `far` or `blend_range`."""
