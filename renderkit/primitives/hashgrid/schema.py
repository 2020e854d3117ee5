"""The YAML schema of a hash grid."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from renderkit.primitives.fields import Keyframes, Number, validate_rectangular
from renderkit.primitives.schema2d import Object2DKeyframe, Object2DSpec

MAX_LEVELS = 64

_Matrix = Annotated[list[list[Number]], AfterValidator(validate_rectangular)]
_Row = Annotated[int, Field(strict=True, ge=0)]


class HashGridKeyframe(Object2DKeyframe):
    """A hash grid at one time."""

    hidden_biases: list[Number] | None = None
    output_weights: _Matrix | None = None
    output_biases: list[Number] | None = None


class HashGridSpec(Object2DSpec):
    """A 2D image as a multiresolution hash grid. Each position looks up features, and an MLP decodes them."""

    ARRAYS: ClassVar[tuple[str, ...]] = (
        "table",
        "hidden_weights",
        "hidden_biases",
        "output_weights",
        "output_biases",
    )
    ROWS_ARE_PRIMITIVES: ClassVar[bool] = False

    type: Literal["hashgrid"]
    levels: Annotated[int, Field(strict=True, ge=1, le=MAX_LEVELS)] = 12
    """The number of levels, each a grid of its own resolution."""
    base_resolution: Annotated[float, Field(strict=True, ge=2, le=65536)] = 8.0
    """The resolution of the coarsest level, in vertices along the canvas's longer side."""
    growth: Annotated[float, Field(strict=True, ge=1, le=65536)] | None = None
    """The factor from each level's resolution to the next.
    Default: the finest has a vertex for each pixel."""
    offsets: Annotated[list[_Row], Field(min_length=2, max_length=MAX_LEVELS + 1)] | None = None
    """The table's rows at which the levels begin, and its end.
    Default: an even split, but for coarse levels that need fewer."""
    table: _Matrix = Field(default_factory=list)
    """The hash table: a feature vector in each row. The rows are the object's count."""
    hidden_weights: _Matrix | None = None
    """The MLP's first layer: a row for each hidden unit, with a weight for each feature of each level."""
    hidden_biases: list[Number] | None = None
    """A bias for each hidden unit."""
    output_weights: _Matrix | None = None
    """The MLP's output layer: a row for each channel, with a weight for each hidden unit. The channels are
    grey or RGB, premultiplied, and then any alpha."""
    output_biases: list[Number] | None = None
    """A bias for each channel."""
    keyframes: Keyframes[HashGridKeyframe] | None = None
    """They take `transform`, `hidden_biases`, `output_weights` and `output_biases`."""
