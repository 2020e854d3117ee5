"""The YAML block of a hash grid."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from renderkit.primitives.fields import Number, one_shape
from renderkit.primitives.plane_schema import PlaneSpec

MAX_LEVELS = 64

_Matrix = Annotated[list[list[Number]], AfterValidator(one_shape)]
_Row = Annotated[int, Field(strict=True, ge=0)]


class Spec(PlaneSpec):
    """A picture in the plane. Each place looks up features on several grids, and a network decodes them."""

    ARRAYS: ClassVar[tuple[str, ...]] = (
        "table",
        "hidden_weights",
        "hidden_biases",
        "output_weights",
        "output_biases",
    )
    HAS_ITEMS: ClassVar[bool] = False

    type: Literal["hashgrid"]
    levels: Annotated[int, Field(strict=True, ge=1, le=MAX_LEVELS)] = 12
    """How many grids."""
    base_resolution: Annotated[float, Field(strict=True, ge=2, le=65536)] = 8.0
    """The vertices of the coarsest grid, along the canvas's longer side."""
    growth: Annotated[float, Field(strict=True, ge=1, le=65536)] | None = None
    """The factor from each grid's resolution to the next. Default: the finest has a vertex for each pixel."""
    offsets: Annotated[list[_Row], Field(min_length=2, max_length=MAX_LEVELS + 1)] | None = None
    """The table's rows at which the grids begin, and its end. Default: even shares, but for coarse grids."""
    table: _Matrix = Field(default_factory=list)
    """The features of each row. The rows are the object's count."""
    hidden_weights: _Matrix | None = None
    """A row for each hidden unit, with a weight for each feature of each grid."""
    hidden_biases: list[Number] | None = None
    """One for each hidden unit."""
    output_weights: _Matrix | None = None
    """A row for each channel, with a weight for each hidden unit: grey or RGB, premultiplied, and then
    any alpha."""
    output_biases: list[Number] | None = None
    """One for each channel."""
