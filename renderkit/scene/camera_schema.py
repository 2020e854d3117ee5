"""The `camera` block of a scene file. Nothing here imports torch."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from renderkit.limits import MAX_FOV as MAX_FOV
from renderkit.limits import MIN_FOV as MIN_FOV
from renderkit.primitives.fields import BaseKeyframe, ConfigModel, Keyframes, Positive, Vec3, Vec4
from renderkit.primitives.schema3d import Direction

_EXCLUSIVE = (
    ("viewmat", "position"),
    ("viewmat", "look_at"),
    ("viewmat", "keyframes"),
    ("K", "fov"),
    ("K", "height"),
)


def _check_viewmat(rows: list[list[float]]) -> list[list[float]]:
    if [round(value, 4) for value in rows[3]] != [0, 0, 0, 1]:
        raise ValueError("expected the last row to be [0, 0, 0, 1]; is the matrix transposed?")
    (a, b, c, _), (d, e, f, _), (g, h, i, _) = rows[:3]
    if a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g) == 0:
        raise ValueError("expected a rotation in the first three rows and columns, but they are singular")
    return rows


def _check_intrinsics(rows: list[list[float]]) -> list[list[float]]:
    if rows[0][1] or rows[1][0] or rows[2] != [0, 0, 1] or min(rows[0][0], rows[1][1]) <= 0:
        raise ValueError("expected [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], with fx and fy above 0")
    return rows


_Viewmat = Annotated[list[Vec4], Field(min_length=4, max_length=4), AfterValidator(_check_viewmat)]
_Intrinsics = Annotated[list[Vec3], Field(min_length=3, max_length=3), AfterValidator(_check_intrinsics)]
_Fov = Annotated[float, Field(strict=True, ge=MIN_FOV, le=MAX_FOV)]
_Elevation = Annotated[float, Field(strict=True, ge=-90, le=90)]
_Swing = Annotated[float, Field(strict=True, gt=0, le=360)]


class LookAtSpec(ConfigModel):
    """The camera's keys that keyframes can animate."""

    position: Vec3 | None = None
    """The camera's position. Default: framed for you."""
    look_at: Vec3 | None = None
    """The point that it looks at. Default: framed for you."""
    fov: _Fov | None = None
    """The vertical field of view, in degrees; only a fisheye reaches 180. Default: 45."""

    @model_validator(mode="after")
    def _check_direction(self) -> "LookAtSpec":
        if self.position is not None and self.position == self.look_at:
            raise ValueError("`position` and `look_at` are the same point, so the camera faces nowhere")
        return self

    def animated_values(self) -> dict[str, Any]:
        """The values of those animatable keys that are set."""
        return {key: value for key in LookAtSpec.model_fields if (value := getattr(self, key)) is not None}


class Keyframe(BaseKeyframe, LookAtSpec):
    """The camera at one time. A key left out stays as in the keyframe before, or as in `camera`."""


class CameraSpec(LookAtSpec):
    """The camera of a 3D scene. By default `position` and `look_at` are framed for you, and `fov` is 45."""

    model: Literal["pinhole", "ortho", "fisheye"] = "pinhole"
    """The projection. The fisheye is equidistant."""
    up: Direction = [0.0, 1.0, 0.0]  # noqa: RUF012
    """The up vector, and the axis of an orbit: `[x, y, z]`, or an axis such as `-z`. Default: `y`."""
    elevation: _Elevation | None = None
    """Moves the camera about its pivot, to this many degrees above the horizontal. Default: as placed."""
    swing: _Swing | None = None
    """An orbit goes to and fro over this many degrees, up to 360: half each way. Default: a full turn."""
    height: Positive | None = None
    """Replaces `fov` for `ortho`: the image's height in world units. Default: framed for you."""
    viewmat: _Viewmat | None = None
    """Replaces `position` and `look_at`: the 4 x 4 world-to-camera matrix (x right, y down, z forward)."""
    K: _Intrinsics | None = None
    """Replaces `fov` or `height`: the intrinsics `[[fx, 0, cx], [0, fy, cy], [0, 0, 1]]`, in the pixels of
    `image.size`, which it needs.
    """
    near: Positive | None = None
    """Nothing nearer is rendered. Default: 1% of the subject's radius, or of its distance if less."""
    far: Positive | None = None
    """Nothing further is rendered. Default: no limit."""
    blend_range: Positive | None = None
    """Scales the `gamma` of spheres if there is no `far`, and culls nothing: it rises for a camera that needs
    more. Default: twice the distance to their far side."""
    keyframes: Keyframes[Keyframe] | None = None
    """A smooth [camera path](#keyframes), for a video. A still image shows the first keyframe."""

    @model_validator(mode="after")
    def _check_compatible_keys(self) -> "CameraSpec":
        fovs = [spec.fov for spec in (self, *(self.keyframes or ())) if spec.fov]
        given = {key for key, value in self if value is not None} | ({"fov"} if fovs else set())
        for first, second in _EXCLUSIVE:
            if {first, second} <= given:
                raise ValueError(f"`{first}` and `{second}` exclude each other")
        if self.model == "ortho" and fovs:
            raise ValueError("an ortho camera has a `height` in world units, and no `fov`")
        if self.model != "ortho" and self.height:
            raise ValueError("`height` is for `model: ortho`; the image's size is `image.size`")
        if self.model == "pinhole" and 180 in fovs:
            raise ValueError("a pinhole's `fov` is under 180; `model: fisheye` reaches it")
        if self.near and self.far and self.near >= self.far:
            raise ValueError("`near` must be less than `far`")
        return self
