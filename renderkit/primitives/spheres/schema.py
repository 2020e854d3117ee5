"""The YAML schema of spheres."""

from typing import Annotated, Literal

from pydantic import Field

from renderkit.primitives.cloud.schema import CloudKeyframe, CloudSpec, Shading
from renderkit.primitives.fields import Keyframes

_Gamma = Annotated[float, Field(strict=True, ge=1e-5, le=1)]


class SpheresKeyframe(CloudKeyframe):
    """Spheres at one time."""

    gamma: _Gamma | None = None


class SpheresSpec(CloudSpec):
    """Spheres. An array of one row applies to all of them."""

    type: Literal["spheres"]
    shading: Shading = "lambert"
    """The shading model: `lambert` lights each pixel of a sphere, and `flat` shows its colour as it is."""
    gamma: _Gamma = 1e-4
    """The softness of the depth blend (Pulsar's gamma). Spheres blend where their depths differ by about this
    fraction of the camera's `far` or `blend_range`."""
    keyframes: Keyframes[SpheresKeyframe] | None = None  # type: ignore[assignment]
    """They take `gamma` too."""
