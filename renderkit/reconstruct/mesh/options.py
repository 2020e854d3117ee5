"""The options of `mesh`, validated alike for the command line and for Python. Imports no torch."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from renderkit.primitives.fields import Count, Positive
from renderkit.reconstruct.options import Box, Options

MAX_TEXTURE_SIZE = 8192

# Takes the fraction of a stage that is done, and the stage's name.
Progress = Callable[[float, str], None]


class MeshOptions(Options):
    """How to mesh a scene. None stands for the default. docs/meshes.md has each."""

    faces: Count | None = None
    frame: Literal["scene", "capture"] = "scene"
    crop: Box | None = None
    keep_backdrop: bool = False
    voxel_size: Positive | None = None
    texture_size: Annotated[int, Field(strict=True, ge=0, le=MAX_TEXTURE_SIZE)] | None = None
