"""The YAML schema of a mixture of volumetric primitives."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from renderkit.errors import suggestion
from renderkit.io import VOLUME_SUFFIXES
from renderkit.io.tensors import Arrays
from renderkit.limits import MAX_BOXES
from renderkit.primitives.fields import (
    Colors,
    Fraction,
    Keyframes,
    NonNegative,
    Number,
    Positive,
    Quats,
    Scales,
    Seed,
    Vec2,
    Vec3List,
    check_rows,
    ensure_list,
    validate_rectangular,
)
from renderkit.primitives.schema3d import Object3DKeyframe, Object3DSpec

TemplateName = Literal["ball", "box", "noise"]

_Grid = list[list[list[list[Number]]]]


def _ensure_grid_list(value: Any) -> Any:
    """Wraps a single grid, which has four levels of lists, in a list."""
    depth, inner = 0, value
    while isinstance(inner, list) and inner:
        depth, inner = depth + 1, inner[0]
    if depth not in (4, 5) and value != []:
        raise ValueError("expected a grid as lists [z][y][x][channel], or a list of such grids")
    return [value] if depth == 4 else value


def _validate_template(value: Any) -> Any:
    rows = ensure_list(value)
    if not any(isinstance(row, str) for row in rows):
        return TypeAdapter(_Grids).validate_python(value)
    names = [str(row).strip().lower() for row in rows]
    for name in names:
        if name not in get_args(TemplateName):
            hint = (
                "; a volume goes in `file`"
                if name.endswith(VOLUME_SUFFIXES)
                else suggestion(name, get_args(TemplateName))
            )
            raise ValueError(f"unknown template {name!r}{hint}")
    return names


def _validate_window(ends: list[float]) -> list[float]:
    if ends[0] == ends[1]:
        raise ValueError("expected two different values")
    return ends


_Grids = Annotated[
    list[_Grid],
    BeforeValidator(_ensure_grid_list, json_schema_input_type=_Grid | list[_Grid]),
    AfterValidator(validate_rectangular),
]
_Templates = Annotated[
    list[Any],
    BeforeValidator(
        _validate_template, json_schema_input_type=TemplateName | list[TemplateName] | _Grid | list[_Grid]
    ),
]
_Factors = Annotated[
    list[NonNegative], BeforeValidator(ensure_list, json_schema_input_type=float | list[float])
]

_FadeExponent = Annotated[float, Field(strict=True, ge=1, le=1000)]


class VolumetricPrimitivesKeyframe(Object3DKeyframe):
    """Boxes at one time."""

    positions: Vec3List | None = None
    quats: Quats | None = None
    scales: Scales | None = None
    colors: Colors | None = None
    densities: _Factors | None = None
    fade_scale: NonNegative | None = None
    fade_exponent: _FadeExponent | None = None


class VolumetricPrimitivesSpec(Object3DSpec):
    """Boxes that each hold a voxel grid of colour and density. An array of one row applies to all boxes."""

    ARRAYS: ClassVar[tuple[str, ...]] = (
        "positions",
        "quats",
        "scales",
        "colors",
        "densities",
        "template",
        "warp",
    )
    SOURCE_KEYS: ClassVar[tuple[str, ...]] = (
        *Object3DSpec.SOURCE_KEYS, "resolution", "seed", "shadow", "spacing", "window",
    )  # fmt: skip
    SUFFIXES: ClassVar[tuple[str, ...]] = VOLUME_SUFFIXES

    type: Literal["mvp"]
    file: str | None = None
    """A .npy volume or a model file, relative to the scene. Keys given here override the file's."""
    positions: Vec3List = Field(default_factory=list)
    """Centres as [x, y, z]. They set the count."""
    quats: Quats = [[1.0, 0.0, 0.0, 0.0]]
    """Rotations as quaternions [w, x, y, z], of any length but 0."""
    scales: Scales = [[0.5, 0.5, 0.5]]
    """Half-sizes. A row is one number, or three for the box's own axes."""
    colors: Colors | None = None
    """A factor on the template's colours: a name, a hex code, [r, g, b] or [grey]."""
    densities: _Factors | None = None
    """A factor on the template's densities."""
    template: _Templates | None = None
    """Each box's voxel grid: `ball`, `box` or `noise`; or voxels `[z][y][x]` of [r, g, b, density] or [grey,
    density]. The first and the last voxel of an axis lie on the box's faces. Default: `ball`."""
    warp: _Grids | None = None
    """A warp field: voxels `[z][y][x]` of where to sample the template, as [x, y, z] from -1 to 1; null drops
    a file's."""
    step: Positive | None = None
    """The ray-marching step, in the object's own units. Default: half of the smallest voxel."""
    fade_scale: NonNegative = 8.0
    """How much a box's density fades towards its faces.
    Default: 8, but 0 for a named template and for a volume."""
    fade_exponent: _FadeExponent = 8.0
    """The fade's exponent. The higher it is, the nearer to the faces the fade is."""
    resolution: Annotated[int, Field(strict=True, ge=4, le=512)] | None = None
    """Voxels along each side of a named template. Default: 48, or fewer past 150 such boxes in a scene."""
    seed: Seed = 0
    """The random seed of the `noise` template."""
    shadow: Fraction = 0.6
    """The strength of the self-shadowing that is baked into `box`, `noise` or a scalar volume."""
    spacing: Annotated[list[Positive], Field(min_length=3, max_length=3)] = [1.0, 1.0, 1.0]
    """A volume's relative voxel spacing, as [x, y, z]."""
    window: Annotated[Vec2, AfterValidator(_validate_window)] | None = None
    """The values of a scalar volume that map to empty and to densest. Reverse it for a signed distance, as in
    `[0.01, -0.01]`. Default: from 0, or its minimum if that is lower, to its maximum."""
    keyframes: Keyframes[VolumetricPrimitivesKeyframe] | None = None
    """They take `transform`, `positions`, `quats`, `scales`, `colors`, `densities`, `fade_scale` and
    `fade_exponent`."""

    @property
    def template_names(self) -> list[TemplateName] | None:
        """The templates' names, if they are given by name."""
        return self.template if self.template and isinstance(self.template[0], str) else None

    def inline_arrays(self) -> dict[str, list[Any] | None]:
        return super().inline_arrays() | ({"template": None} if self.template_names else {})

    def read_file(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        from renderkit.primitives.mvp.bricks import read_bricks

        return {"fade_scale": 0.0}, read_bricks(path, self)

    @model_validator(mode="after")
    def _validate_keys(self) -> "VolumetricPrimitivesSpec":
        if self.random and self.random.count > MAX_BOXES:
            raise ValueError(f"`random.count` is at most {MAX_BOXES:,} for boxes")
        is_volume = Path(self.file or "").suffix.lower() in VOLUME_SUFFIXES
        if not is_volume and (given := self.model_fields_set & {"spacing", "window"}):
            raise ValueError(f"`{min(given)}` is for a volume, which `file` names")
        if is_volume and (given := self.model_fields_set & {"positions", "quats", "scales", "template"}):
            raise ValueError(
                f"a volume has its own `{min(given)}`; scale, rotate and translate it with `transform`"
            )
        if is_volume and (given := self.model_fields_set & {"resolution", "seed"}):
            raise ValueError(f"`{min(given)}` is for a named template, and not for a volume")
        if self.template_names and self.file is None and (self.random or self.positions):
            count = self.random.count if self.random else len(self.positions)
            check_rows(
                {"template": len(self.template_names)}, count, "random.count" if self.random else "positions"
            )
        return self
