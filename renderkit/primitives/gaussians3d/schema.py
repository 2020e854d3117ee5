"""The YAML schema of 3D Gaussians."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal

from pydantic import AfterValidator, Field

from renderkit.io import DEFAULT_BLUR, DEFAULT_SPZ_AXES, SpzAxes
from renderkit.io.splats import SPLAT_SUFFIXES
from renderkit.io.tensors import Arrays
from renderkit.primitives.fields import (
    Colors,
    Keyframes,
    NonNegative,
    Opacities,
    Quats,
    Scales,
    Vec3,
    Vec3List,
)
from renderkit.primitives.schema3d import Object3DKeyframe, Object3DSpec

# The number of SH coefficients besides the DC term, for degrees 1, 2 and 3.
SH_REST_COUNTS = (3, 8, 15)

# The up axis that splat files usually have.
FILE_UP: Final = "-y"


def _validate_sh(rows: list[list[Vec3]]) -> list[list[Vec3]]:
    lengths = sorted({len(row) for row in rows})
    if len(lengths) > 1 or not set(lengths) <= set(SH_REST_COUNTS):
        found = " and ".join(map(str, lengths))
        raise ValueError(f"expected 3, 8 or 15 coefficients, the same number in every row, got {found}")
    return rows


_Harmonics = Annotated[list[list[Vec3]], AfterValidator(_validate_sh)]


class Gaussians3DKeyframe(Object3DKeyframe):
    """3D Gaussians at one time."""

    means: Vec3List | None = None
    quats: Quats | None = None
    scales: Scales | None = None
    opacities: Opacities | None = None
    colors: Colors | None = None
    blur: NonNegative | None = None


class Gaussians3DSpec(Object3DSpec):
    """3D Gaussian splats. An array of one row applies to all the Gaussians."""

    ARRAYS: ClassVar[tuple[str, ...]] = ("means", "quats", "scales", "opacities", "colors", "harmonics")
    SOURCE_KEYS: ClassVar[tuple[str, ...]] = (*Object3DSpec.SOURCE_KEYS, "spz_axes")
    SUFFIXES: ClassVar[tuple[str, ...]] = SPLAT_SUFFIXES

    type: Literal["gaussians3d"]
    file: str | None = None
    """A splat file or a model file, relative to the scene. Keys given here override the file's."""
    spz_axes: SpzAxes = DEFAULT_SPZ_AXES
    """The axis convention of an .spz file: `rub` (right, up, back) as its format says, or `rdf` as in a PLY.
    Try `rdf` if one is upside down. Default: what the file says, or `rub`."""
    means: Vec3List = Field(default_factory=list)
    """Centres as [x, y, z]. They set the count."""
    quats: Quats = [[1.0, 0.0, 0.0, 0.0]]
    """Rotations as quaternions [w, x, y, z], of any length but 0."""
    scales: Scales = [[0.1, 0.1, 0.1]]
    """Standard deviations. A row is one number, or three for the Gaussian's own axes."""
    opacities: Opacities = [1.0]
    """The opacity at each Gaussian's centre."""
    colors: Colors = [[1.0, 1.0, 1.0]]
    """The base colour (the SH DC term), a PLY's 0.5 + 0.282 `f_dc`: a name, a hex code, [r, g, b] or [grey].
    Default: white."""
    harmonics: _Harmonics | None = None
    """Spherical harmonics (SH) for view-dependent colour, a PLY's `f_rest`. A row is 3, 8 or 15 coefficients
    of [r, g, b], for degree 1, 2 or 3; null drops a file's."""
    antialiased: bool = False
    """Compensates opacity for `blur`, as in Mip-Splatting, which dims a Gaussian that is smaller than a
    pixel. For splats that were trained so. Default: false, or what the file says."""
    blur: NonNegative = DEFAULT_BLUR
    """The screen-space low-pass filter (gsplat's `eps2d`): a variance in square pixels that is added to each
    Gaussian's. Default: 0.3, or what the file says."""
    keyframes: Keyframes[Gaussians3DKeyframe] | None = None
    """They take `transform`, `means`, `quats`, `scales`, `opacities`, `colors` and `blur`."""

    @classmethod
    def can_open(cls, path: Path) -> bool:
        from renderkit.io.splats import is_splat_path, reject_unsupported
        from renderkit.io.splats.formats import holds_splats

        reject_unsupported(path)
        return is_splat_path(path) and holds_splats(path)

    def read_file(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        from renderkit.io.splats import read_splats

        splats = read_splats(path, spz_axes=self.spz_axes if "spz_axes" in self.model_fields_set else None)
        arrays: Arrays = splats.arrays()
        if not splats.degree:
            del arrays["harmonics"]
        settings: dict[str, Any] = {"up": list(splats.up), "antialiased": splats.antialiased}
        disabled = "antialiased" in self.model_fields_set and splats.antialiased and not self.antialiased
        if not disabled:  # the blur of an antialiased file belongs to that mode
            settings["blur"] = splats.blur
        return settings, arrays
