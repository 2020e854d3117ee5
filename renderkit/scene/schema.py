"""The schema of a scene file, apart from the camera and the objects. Nothing here imports torch."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator

from renderkit.errors import suggestion
from renderkit.limits import MAX_SIDE, MAX_STEPS
from renderkit.primitives import TYPES, spec_class
from renderkit.primitives.fields import (
    BaseKeyframe,
    Bpp,
    Color,
    ColorInput,
    ConfigModel,
    Count,
    Fraction,
    Keyframes,
    NonNegative,
    Number,
    ObjectSpec,
    Positive,
    Seed,
    Size,
    WholeNumber,
    ensure_list,
    parse_color,
)
from renderkit.primitives.schema3d import Object3DSpec
from renderkit.scene.camera_schema import CameraSpec

FORMAT_VERSION = 1
DEFAULT_SIZE = (512, 512)


def _parse_background(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() == "transparent" else parse_color(value)


_Background = Annotated[
    list[Number] | None, BeforeValidator(_parse_background, json_schema_input_type=ColorInput)
]


class ImageKeyframe(BaseKeyframe):
    """The image at one time."""

    background: Color | None = None


class ImageSpec(ConfigModel):
    """The output image."""

    size: Size | None = None
    """`[width, height]` or `WxH`, in pixels. Default: the first object's `size`, or else 512x512."""
    background: _Background = [0.0]
    """A colour, or `transparent` for an image with an alpha channel. Default: black."""
    keyframes: Keyframes[ImageKeyframe] | None = None
    """The [`background` over time](#keyframes). A still image shows the first."""

    @model_validator(mode="after")
    def _take_first_keyframe(self) -> "ImageSpec":
        """Moves the first keyframe's colour to `background`, which is RGB if any keyframe's is."""
        if not self.keyframes:
            return self
        if self.background is None:
            raise ValueError("a transparent background has no `keyframes`; set them to null")
        first, *rest = self.keyframes
        color = first.background or self.background
        is_rgb = any(len(keyframe.background or ()) == 3 for keyframe in rest)
        self.background = color * 3 if is_rgb and len(color) == 1 else color
        self.keyframes = [ImageKeyframe(time=first.time), *rest]
        return self


class LossSpec(ConfigModel):
    """Weights of the terms of the loss."""

    l2: NonNegative = 0
    """Mean squared error."""
    l1: NonNegative = 0
    """Mean absolute error."""
    ssim: NonNegative = 0
    """1 - SSIM."""

    @model_validator(mode="after")
    def _check_has_term(self) -> "LossSpec":
        if not (self.l2 or self.l1 or self.ssim):
            raise ValueError("at least one of l2, l1 and ssim needs a weight above 0")
        return self


def _parse_loss(value: Any) -> Any:
    """Parses a loss given as text, such as `l1` or `l1=0.8,ssim=0.2`."""
    if not isinstance(value, str):
        return value
    terms = {}
    for term in value.lower().split(","):
        name, equals, weight = (part.strip() for part in term.partition("="))
        try:
            terms[name] = float(weight) if equals else 1.0
        except ValueError:
            raise ValueError(f"expected a loss such as l1 or l1=0.8,ssim=0.2, got {value!r}") from None
    return terms


_Loss = Annotated[LossSpec, BeforeValidator(_parse_loss, json_schema_input_type=LossSpec | str)]
_Patterns = Annotated[list[str], BeforeValidator(ensure_list, json_schema_input_type=str | list[str])]


def _parse_names(value: Any) -> Any:
    """Parses `poses,exposure`, or a list, into sorted lower-case names."""
    words = value.replace(",", " ").split() if isinstance(value, str) else value
    return sorted({str(word).lower() for word in words}) if isinstance(words, list) else words


_Refinement = Literal["poses", "exposure"]
_Refinements = Annotated[
    list[_Refinement], BeforeValidator(_parse_names, json_schema_input_type=str | list[_Refinement])
]


def _check_holdout(holdout: int) -> int:
    if holdout == 1:
        raise ValueError("1 would hold out every photo; give 0 to train on all")
    return holdout


class GeometrySpec(ConfigModel):
    """Weights of the terms that `--geometry` adds to the loss."""

    flatness: NonNegative = 10
    """The mean of the Gaussians' smallest scales, in distances to the subject."""
    normal_consistency: NonNegative = 0.015
    """The distance between the rendered normals and those of the rendered depth."""
    patch_consistency: NonNegative = 0.25
    """1 - NCC between a photo's patches and their warps into neighbouring photos."""
    start: Fraction = 0.2
    """The progress from which the two consistency terms count."""


def _parse_geometry(value: Any) -> Any:
    return {} if value is True else None if value is False else value


_Geometry = Annotated[
    GeometrySpec | None, BeforeValidator(_parse_geometry, json_schema_input_type=GeometrySpec | bool | None)
]
DepthKind = Literal["metric", "relative", "inverse"]


class FitSpec(ConfigModel):
    """Settings of `renderkit fit`. Its options override these."""

    target: str | None = None
    """The image or capture to match, relative to the scene."""
    mask: str | None = None
    """An image of the target's size that weights each pixel: white counts fully, black not at all."""
    optimize: _Patterns = ["*"]
    """The parameters to fit: objects' arrays, with `*` for any text, or others such as `camera.pose`."""
    loss: _Loss = LossSpec(l2=1)
    """One of l2, l1 and ssim, or their weights. Default: `l2`, or for a capture `l1=0.8,ssim=0.2`."""
    count: Count | None = None
    """The number of primitives that densification reaches. Default: suits the target, or an object with
    values keeps its own.
    """
    steps: Annotated[int, Field(strict=True, ge=1, le=MAX_STEPS), WholeNumber] | None = None
    """Optimiser steps. Default: suits the target and the device; with `time`, as many as fit in it."""
    time: Positive | None = None
    """A time budget in seconds, which the schedule is fitted into."""
    psnr: Positive | None = None
    """Stops early, once the saved image reaches this PSNR in dB."""
    bpp: Bpp | None = None
    """Fits an image for a [.g2d file](compression.md) of this many bits a pixel, which sets the count."""
    seed: Seed = 0
    """The random seed, which varies where primitives are placed."""
    deterministic: Annotated[bool, Field(strict=True)] = False
    """Makes a fit on a GPU reproducible bit for bit, at some cost in speed. One on a CPU always is."""
    holdout: Annotated[int, Field(strict=True, ge=0), WholeNumber, AfterValidator(_check_holdout)] | None = (
        None
    )
    """Holds out every Nth photo of a capture for evaluation; 0 for none. Default: its own split, or 8."""
    max_side: Annotated[int, Field(strict=True, ge=1, le=MAX_SIDE), WholeNumber] | None = None
    """Downscales a capture's photos to this many pixels a side. Default: 2048 on a GPU, and 640 on a CPU."""
    sh_degree: Annotated[int, Field(strict=True, ge=0, le=3)] | None = None
    """The degree of the spherical harmonics (SH) that 3D Gaussians get from a capture. Default: 3."""
    refine: _Refinements | None = None
    """What to refine for each photo of a capture: `poses`, `exposure` or both."""
    geometry: _Geometry = None
    """`true`, or the keys below: [trains](meshes.md#training-for-geometry) for true surfaces."""
    depth_kind: DepthKind | None = None
    """What a capture's [depth maps](capture-files.md#depth-and-normal-maps) hold. Default: detected."""
    depth_weight: NonNegative | None = None
    """Their weight in the loss; 0 leaves them unread. Default: 1 if they are `metric`, and else 0.3."""
    normal_weight: NonNegative | None = None
    """The same for its normal maps. Default: 0.05."""
    lr: dict[str, NonNegative] | None = None
    """[Learning rates](hyperparameters.md#learning-rates) by an array's key, such as `{means: 2e-4}`."""
    lr_final_factor: dict[str, NonNegative] | None = None
    """The fraction of each learning rate that an exponential decay leaves at the end, by the same keys."""
    strategy: dict[str, Any] | None = None
    """[Hyperparameters](hyperparameters.md#strategies) of the schedule, initialisation and densification."""


class TestSpec(ConfigModel):
    """How far `renderkit test` lets a render differ from its golden image."""

    max_error: Annotated[float, Field(strict=True, ge=0, le=255)] = 2
    """8-bit levels by which any pixel may differ."""
    max_changed: Annotated[float, Field(strict=True, ge=0, le=1)] = 0.001
    """The fraction of the pixels that may differ at all."""


def _check_version(value: Any) -> Any:
    if type(value) is int and value > FORMAT_VERSION:
        raise ValueError(f"this renderkit reads version {FORMAT_VERSION}, not {value}; upgrade renderkit")
    return value


class SceneSpec(ConfigModel):
    """A renderkit scene."""

    version: Annotated[Literal[1], BeforeValidator(_check_version)] = 1
    """The version of the scene format."""
    image: ImageSpec = ImageSpec()
    """The image's size and background."""
    camera: CameraSpec | None = None
    """The camera, for 3D objects. Default: framed for you."""
    objects: dict[str, ObjectSpec]
    """The objects by name: any word without a dot. 2D objects are layered, the first at the bottom."""
    fit: FitSpec = FitSpec()
    """Read by `renderkit fit` alone."""
    test: TestSpec = TestSpec()
    """Read by `renderkit test` alone."""

    @property
    def is_3d(self) -> bool:
        """Whether the scene is 3D, and so is seen through a camera."""
        return self.camera is not None or any(
            isinstance(spec, Object3DSpec) for spec in self.objects.values()
        )

    @property
    def keyframe_times(self) -> list[float]:
        """The times of all its keyframes, in order; none if nothing moves."""
        blocks = (self.image, self.camera, *self.objects.values())
        return keyframe_times(block.keyframes for block in blocks if block)


def keyframe_times(lists: Iterable[Sequence[BaseKeyframe] | None]) -> list[float]:
    """The times at which any of the lists has a keyframe, in order."""
    return sorted({keyframe.time for keyframes in lists for keyframe in keyframes or ()})


def object_spec_class(block: Any) -> type[ObjectSpec]:
    """The schema that an object's `type` names."""
    if not isinstance(block, dict):
        raise ValueError("expected a mapping with a `type`")
    if "type" not in block:
        raise ValueError(f"missing key 'type', which is one of {', '.join(TYPES)}")
    if not isinstance(block["type"], str) or block["type"] not in TYPES:
        raise ValueError(f"unknown type {block['type']!r}{suggestion(str(block['type']), TYPES)}")
    return spec_class(block["type"])


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a scene file, for editors. Each type's block is defined under the type's name."""
    blocks = [
        create_model(name, __base__=spec_class(name), __doc__=spec_class(name).__doc__) for name in TYPES
    ]
    any_block: Any = functools.reduce(operator.or_, blocks)
    objects = (dict[str, any_block], Field(description=SceneSpec.model_fields["objects"].description))
    model = create_model("Scene", __base__=SceneSpec, __doc__=SceneSpec.__doc__, objects=objects)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **model.model_json_schema()}
