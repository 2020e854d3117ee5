"""The YAML schema of points."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from renderkit.io.tensors import Arrays
from renderkit.primitives.cloud.schema import CloudSpec, Shading
from renderkit.primitives.fields import Vec3List

# Where a scan is denser than the pixels, a pixel's nearest discs reach it only with their faint rims.
_SCAN_POINTS_PER_PIXEL = 16


class PointsSpec(CloudSpec):
    """A point cloud, as discs that fade towards their rims. An array of one row applies to all points."""

    ARRAYS: ClassVar[tuple[str, ...]] = (*CloudSpec.ARRAYS, "normals")

    type: Literal["points"]
    normals: Vec3List | None = None
    """Normals for `lambert`, of any length and either sign.
    Default: the file's, or else estimated from 12 neighbours."""
    shading: Shading = "flat"
    """The shading model, which is per point and two-sided.
    Default: `flat`, but `lambert` with a `light`, a colour ramp, or a file in one colour."""
    points_per_pixel: Annotated[int, Field(strict=True, ge=1, le=150)] = 8
    """How many of its nearest discs a pixel composites. Default: 8, or 16 for a cloud's file."""

    def read_file(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        settings, arrays = super().read_file(path)
        return {**settings, "points_per_pixel": _SCAN_POINTS_PER_PIXEL}, arrays
