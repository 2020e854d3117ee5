"""The YAML keys that spheres and points share. Nothing here imports torch."""

import itertools
import math
import operator
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Self, cast, get_args

from pydantic import ConfigDict, Field, PlainValidator, TypeAdapter, model_validator

from renderkit.geometry.axes import Axis, nearest_axis
from renderkit.io.clouds import CLOUD_SUFFIXES
from renderkit.io.tensors import Arrays
from renderkit.primitives.fields import (
    ColorInput,
    Colors,
    ConfigModel,
    Count,
    Fraction,
    Keyframes,
    Opacities,
    Positive,
    Vec3,
    Vec3List,
    ensure_list,
)
from renderkit.primitives.schema3d import Direction, Object3DKeyframe, Object3DSpec, normalize_axis_name

AUTO: Final = "auto"
HEIGHT: Final = "height"

Shading = Literal["lambert", "flat"]

_BOTH_RADII = "`radius` and `radii` exclude each other; keep either for one value for all"
_PIXEL_RADIUS = re.compile(r"(\d{1,9}(?:\.\d{1,20})?|\.\d{1,20}) ?px")
_NUMBER: TypeAdapter[float] = TypeAdapter(Positive, config=ConfigDict(defer_build=True))
_NUMBERS: TypeAdapter[list[float]] = TypeAdapter(list[Positive], config=ConfigDict(defer_build=True))
_COLORS: TypeAdapter[list[list[float]]] = TypeAdapter(Colors, config=ConfigDict(defer_build=True))


def _validate_radius_string(text: str) -> str:
    word = text.strip().lower()
    if word != AUTO and not ((match := _PIXEL_RADIUS.fullmatch(word)) and float(match[1])):
        raise ValueError(f"expected a number above 0, pixels such as 3px, or auto, got {text!r}")
    return word


def _validate_radius(value: Any) -> float | str:
    if isinstance(value, list):
        raise ValueError("is one value for all; a list goes under `radii`")
    return _validate_radius_string(value) if isinstance(value, str) else _NUMBER.validate_python(value)


def _validate_radii(value: Any) -> list[float] | str:
    if isinstance(value, list) and any(isinstance(item, str) and "px" in item.lower() for item in value):
        raise ValueError("a list holds plain numbers; for pixels, add `radius_units: pixels`")
    return (
        _validate_radius_string(value)
        if isinstance(value, str)
        else _NUMBERS.validate_python(ensure_list(value))
    )


def _validate_colors(value: Any) -> list[list[float]] | str:
    word = normalize_axis_name(value)
    return str(word) if word in (HEIGHT, *get_args(Axis)) else _COLORS.validate_python(value)


_Colors = Annotated[
    list[list[float]] | str | None,
    PlainValidator(_validate_colors, json_schema_input_type=ColorInput | list[ColorInput]),
]
_Radius = Annotated[float | str, PlainValidator(_validate_radius, json_schema_input_type=Positive | str)]
_Radii = Annotated[
    list[float] | str, PlainValidator(_validate_radii, json_schema_input_type=Positive | list[Positive] | str)
]


class Light(ConfigModel):
    """A white directional light, for `shading: lambert`."""

    direction: Direction | None = None
    """The direction towards the light, in the scene's axes: `[x, y, z]` or an axis.
    Default: it moves with the camera, above it and to its left."""
    ambient: Fraction = 0.3
    """The ambient term: the fraction of its colour that a surface keeps where the light does not reach."""


def _radius_rows(radii: list[float] | float | str) -> list[float]:
    """The rows of radii that are numbers, or pixels such as `3px`."""
    return radii if isinstance(radii, list) else [float(str(radii).removesuffix("px"))]


class CloudKeyframe(Object3DKeyframe):
    """A point cloud at one time."""

    ALIASES: ClassVar[Mapping[str, str]] = {"radii": "radius"}

    positions: Vec3List | None = None
    radii: _Radii | None = None
    radius: _Radius | None = None
    colors: Colors | None = None
    opacities: Opacities | None = None
    light: Light | None = None

    def changes(self) -> dict[str, Any]:
        changes = super().changes()
        if (radii := changes.pop("radius", changes.get("radii"))) is not None:
            changes["radii"] = _radius_rows(radii)
        return changes

    @model_validator(mode="after")
    def _validate_radius_keys(self) -> Self:
        if self.radius is not None and self.radii is not None:
            raise ValueError(_BOTH_RADII)
        if AUTO in (self.radius, self.radii):
            raise ValueError("a keyframe's radius is a number or pixels; `auto` goes in the object")
        return self


class CloudSpec(Object3DSpec):
    """A point cloud with radii, colours and opacities."""

    ARRAYS: ClassVar[tuple[str, ...]] = ("positions", "radii", "colors", "opacities")
    SOURCE_KEYS: ClassVar[tuple[str, ...]] = (*Object3DSpec.SOURCE_KEYS, "radius", "max_count")
    TRANSFORM_KEYS: ClassVar[tuple[str, ...]] = (*Object3DSpec.TRANSFORM_KEYS, "origin")
    SUFFIXES: ClassVar[tuple[str, ...]] = CLOUD_SUFFIXES

    file: str | None = None
    """A point cloud or a model file, relative to the scene. Keys given here override the file's."""
    positions: Vec3List = Field(default_factory=list)
    """Centres as [x, y, z], relative to `origin` if that is given. They set the count."""
    origin: Vec3 | None = None
    """The point that the positions are stored relative to.
    Default: [0, 0, 0], or the middle of map coordinates."""
    radii: _Radii | None = None
    """A radius for each primitive, or anything that `radius` takes. Default: the file's, or else `auto`."""
    radius: _Radius | None = None
    """One radius for all, instead of `radii`: a number, pixels such as 3px, or `auto`, which closes a
    surface."""
    radius_units: Literal["world", "pixels"] = "world"
    """The unit of radii that are plain numbers. Pixels are those of `image.size`, at any distance, and scale
    with the image's height under `--size` and `--scale`."""
    colors: _Colors = None
    """Colours: a name, a hex code, [r, g, b] or [grey]; or a colour ramp along `height` or along an axis such
    as `z`. Default: white, but for a file its own colours, or else `height`."""
    opacities: Opacities = [1.0]
    """A point's opacity at its centre, or a sphere's blending weight."""
    max_count: Count | None = None
    """Downsamples a larger cloud to this many points by farthest point sampling, which keeps outliers.
    Default: no limit."""
    shading: Shading
    """The shading model. Default: see the type."""
    light: Light = Light()
    """The light for `lambert` shading."""
    keyframes: Keyframes[CloudKeyframe] | None = None
    """They take `transform`, `positions`, `radii`, `radius`, `colors`, `opacities` and `light`."""

    @property
    def _given_radii(self) -> list[float] | str | None:
        if self.radius is None:
            return self.radii
        return self.radius if isinstance(self.radius, str) else [self.radius]

    @property
    def ramp_axis(self) -> Axis | None:
        """The object axis along which the colour ramp runs, if the cloud has no colours."""
        if isinstance(self.colors, str):
            return nearest_axis(self.up) if self.colors == HEIGHT else cast(Axis, self.colors)
        return nearest_axis(self.up) if self.file else None

    def inline_arrays(self) -> dict[str, list[Any] | None]:
        """The arrays given in the block itself. None also marks one to derive from the positions."""
        arrays, radii = super().inline_arrays(), self._given_radii
        if isinstance(self.colors, str):
            arrays["colors"] = None
        if isinstance(radii, str):
            arrays["radii"] = None if radii == AUTO else _radius_rows(radii)
        elif radii is not None:
            arrays["radii"] = radii
        return arrays

    @model_validator(mode="after")
    def _validate_radius_keys(self) -> Self:
        if self.radius is not None and self.radii is not None:
            raise ValueError(_BOTH_RADII)
        if isinstance(word := self._given_radii, str):
            if word == AUTO and self.radius_units == "pixels":
                raise ValueError("a radius of `auto` is in world units, and needs `radius_units: world`")
            self.radius_units = "world" if word == AUTO else "pixels"
        return self

    @model_validator(mode="after")
    def _validate_keyframes(self) -> Self:
        for index, keyframe in enumerate(self.keyframes or ()):
            if isinstance(keyframe.radius or keyframe.radii, str) and self.radius_units == "world":
                if index or self._given_radii is not None:
                    raise ValueError(f"keyframes.{index} has a radius in pixels, so the object needs one too")
                self.radius_units = "pixels"
        own = [] if "light.direction" in self.first_keyframe_keys else [self.light.direction]
        for before, after in itertools.pairwise(filter(None, own + self.animated_values("light.direction"))):
            if math.isclose(sum(map(operator.mul, before, after)), -math.hypot(*before) * math.hypot(*after)):
                raise ValueError(
                    f"the light turns from {before} to its opposite; add a keyframe on its way round"
                )
        return self

    @classmethod
    def can_open(cls, path: Path) -> bool:
        if not super().can_open(path):
            return False
        from renderkit.io.clouds import is_cloud

        return is_cloud(path)

    def read_file(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        from renderkit.io.clouds import read_cloud, warn_not_rendered

        cloud = read_cloud(path)
        warn_not_rendered(path, cloud)
        arrays = {name: array for name, array in cloud.arrays().items() if name in self.ARRAYS}
        settings: dict[str, Any] = {"up": cloud.up}
        if self.origin:
            arrays["positions"] = cloud.positions - self.origin
        if cloud.colors is None or not cloud.colors.any():  # zeros are columns that were never filled
            arrays.pop("colors", None)
            if self.up == "y":  # an unrotated object still colours by its file's up axis
                settings["colors"] = cloud.up
        if cloud.up == "y" and "up" not in self.model_fields_set and cloud.looks_georeferenced():
            warnings.warn(
                f"{path}: looks like a survey, but is rendered with y up; give the object `up: z` "
                "(for a file by itself, --set objects.model.up=z), or `up: y` to leave it so",
                stacklevel=2,
            )
        return settings, arrays
