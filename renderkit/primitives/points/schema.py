"""The YAML block of points."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from renderkit.io.tensors import Arrays
from renderkit.primitives.cloud.schema import CloudSpec, Shading
from renderkit.primitives.fields import Triples

# Where a scan is denser than the pixels, a pixel's nearest discs reach it only with their faint rims.
_PER_PIXEL_OF_A_SCAN = 16


class Spec(CloudSpec):
    """A point cloud, as discs that fade towards their rims. One row of an array serves all the points."""

    ARRAYS: ClassVar[tuple[str, ...]] = (*CloudSpec.ARRAYS, "normals")

    type: Literal["points"]
    normals: Triples | None = None
    """For `lambert`, of any length and either sign. Default: the file's, or else of 12 neighbours."""
    shading: Shading = "flat"
    """For each point, alike on both sides.
    Default: `flat`, but `lambert` with a `light`, a ramp of colours, or a file in one colour."""
    points_per_pixel: Annotated[int, Field(strict=True, ge=1, le=150)] = 8
    """A pixel blends this many of its nearest discs.
    Default: 8, or 16 for a cloud's file."""

    def read_file(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        settings, arrays = super().read_file(path)
        return {**settings, "points_per_pixel": _PER_PIXEL_OF_A_SCAN}, arrays
