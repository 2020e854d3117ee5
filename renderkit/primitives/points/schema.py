"""The YAML block of points."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from renderkit.primitives.cloud.schema import CloudSpec, Shading
from renderkit.primitives.fields import Triples


class Spec(CloudSpec):
    """A point cloud, as discs that fade towards their rims. One row of an array serves all the points."""

    ARRAYS: ClassVar[tuple[str, ...]] = (*CloudSpec.ARRAYS, "normals")

    type: Literal["points"]
    normals: Triples | None = None
    """For `lambert`, of any length and either sign. Default: the file's, or else from the neighbours."""
    shading: Shading = "flat"
    """Default: `flat`, but `lambert` for a cloud that is coloured by height or whose file has one colour."""
    points_per_pixel: Annotated[int, Field(strict=True, ge=1, le=150)] = 8
    """A pixel blends this many of its nearest discs."""
