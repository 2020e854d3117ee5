"""The intrinsics in a transforms.json, where a frame's own keys override the top-level ones."""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.io.captures.camera_models import PARAMETERS, full_panorama, is_fisheye, lens_of
from renderkit.io.captures.lens import EQUAL_AREA, Lens
from renderkit.io.images import stored_size
from renderkit.limits import check_size

_TERMS = ("k1", "k2", "k3", "k4", "p1", "p2", "k5", "k6")
"""The distortion coefficients. The first six are in the order of nerfstudio's `distortion_params`."""
_FISHEYE624 = "RAD_TAN_THIN_PRISM_FISHEYE"
_PANORAMAS = ("EQUIRECTANGULAR", EQUAL_AREA)
# The names of `camera_model`. COLMAP's other models have parameters for which a transforms.json has no keys.
_MODELS = {
    **{
        name: name
        for name, terms in PARAMETERS.items()
        if {*terms.split()} <= {"f", "fx", "fy", "cx", "cy", *_TERMS}
    },
    "FISHEYE624": _FISHEYE624,
}
# instant-ngp's lens modes. The rows of its `equirectangular` are evenly spaced in the sine of the latitude.
_FLAGS = {
    "latlong": "EQUIRECTANGULAR",
    "equirectangular": EQUAL_AREA,
    "orthographic": "ORTHOGRAPHIC",
    "ftheta_p0": "FTHETA",
}


def frame_lens(frame: dict[str, Any], top: dict[str, Any], where: str, photo: Path) -> Lens:
    """A frame's intrinsics. The photo's header is read only if the file gives no size."""
    scopes = _scopes(frame, top)
    keys = ChainMap(*scopes)
    model = _model(keys, where)
    size = _size(keys, where, photo)
    if model in _PANORAMAS:
        return _panorama(model, keys, size, where)
    fx, fy = _focals(scopes, size, is_fisheye(model), where)
    names = PARAMETERS[model].split()[4:] if model == _FISHEYE624 else _TERMS[:6]
    listed = keys.get("distortion_params", [])
    if not isinstance(listed, list) or len(listed) not in (0, len(names)):
        raise InputError(f"{where}: distortion_params must list {', '.join(names)}")
    keys.maps.append({"cx": size[0] / 2, "cy": size[1] / 2} | dict(zip(names, listed, strict=False)))
    terms = {key: _number(keys, key, where) for key in ("cx", "cy", *_TERMS, *names) if key in keys}
    if (terms.get("k5") or terms.get("k6")) and model != _FISHEYE624:
        if is_fisheye(model):
            raise InputError(f"{where}: a fisheye has the terms k1 to k4, but k5 or k6 is set")
        model = "FULL_OPENCV"
    return lens_of(model, size, {**terms, "fx": fx, "fy": fy})


def frame_crop_radius(frame: dict[str, Any], top: dict[str, Any], where: str) -> float | None:
    """nerfstudio's `fisheye_crop_radius`, outside which a photo's pixels are ignored."""
    keys = ChainMap(*_scopes(frame, top))
    if keys.get("fisheye_crop_radius", 0) == 0:
        return None
    if not (radius := _number(keys, "fisheye_crop_radius", where)) > 0:
        raise InputError(f"{where}: fisheye_crop_radius is a positive number of pixels; found {radius:g}")
    return radius


def _scopes(frame: dict[str, Any], top: dict[str, Any]) -> list[dict[str, Any]]:
    """The frame's keys and the top-level ones, in order of precedence, without nulls."""
    return [{key: value for key, value in scope.items() if value is not None} for scope in (frame, top)]


def _panorama(model: str, keys: Mapping[str, Any], size: tuple[int, int], where: str) -> Lens:
    """A panorama's intrinsics: the full sphere, unless it is cropped from 2:1.

    nerfstudio's focal lengths are then in pixels per 180°.
    """
    if model == EQUAL_AREA:
        return full_panorama(size, EQUAL_AREA)
    lens = full_panorama(size)
    if abs(size[0] - 2 * size[1]) <= 2 or keys.get("latlong") or not {"fl_x", "fl_y"} <= keys.keys():
        return lens
    fx, fy = (_number(keys, key, where) / math.pi for key in ("fl_x", "fl_y"))
    cx, cy = (_number({"cx": lens.cx, "cy": lens.cy, **keys}, key, where) for key in ("cx", "cy"))
    return replace(lens, fx=fx, fy=fy, cx=cx, cy=cy)


def _number(keys: Mapping[str, Any], key: str, where: str) -> float:
    try:
        return float(keys[key])
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{where}: {key} must be a number, found {keys[key]!r:.40}") from None


def _model(keys: Mapping[str, Any], where: str) -> str:
    """The camera model, from instant-ngp's flags, `camera_model` or `model`.

    Spectacular AI writes `model`, which other files may use for something else.
    """
    flagged = [model for flag, model in _FLAGS.items() if _is_set(flag, keys.get(flag))]
    default = name if (name := str(keys.get("model"))) in _MODELS else "OPENCV"
    name = flagged[0] if flagged else str(keys.get("camera_model", default)).strip().upper()
    if name in _PANORAMAS:
        return name
    if name not in _MODELS:
        raise InputError(
            f"{where}: the camera model {name[:40]} is not supported in a transforms.json; export or render "
            "the photos for a perspective, fisheye or equirectangular camera"
            + ", or name the COLMAP model that they came from"
            * (name in PARAMETERS)
        )
    return "OPENCV_FISHEYE" if _is_set("is_fisheye", keys.get("is_fisheye")) else _MODELS[name]


def _is_set(flag: str, value: Any) -> bool:
    """Whether a lens mode's flag is set. f-theta's flag is its first coefficient, which may be 0."""
    return value is not None if flag == "ftheta_p0" else value in (True, "true")


def _size(keys: Mapping[str, Any], where: str, photo: Path) -> tuple[int, int]:
    stated = [_number(keys, key, where) for key in "wh" if key in keys]
    if not stated:
        return stored_size(photo)
    if len(stated) == 1:
        raise InputError(f"{where}: has only one of w and h; state both, or neither to take the photo's")
    check_size(stated[0], stated[1], where)
    return round(stated[0]), round(stated[1])


def _focals(
    scopes: list[dict[str, Any]], size: tuple[int, int], fisheye: bool, where: str
) -> tuple[float, float]:
    for keys in scopes:
        fx, fy = (_focal(keys, axis, side, fisheye, where) for axis, side in zip("xy", size, strict=True))
        if stated := [focal for focal in (fx, fy) if focal is not None]:
            return stated[0], stated[-1]
    raise InputError(
        f"{where}: has no focal length; sought fl_x, camera_angle_x and x_fov, and found only "
        f"{', '.join(ChainMap(*scopes)):.200}"
    )


def _focal(keys: Mapping[str, Any], axis: str, side: int, fisheye: bool, where: str) -> float | None:
    """One axis's focal length in pixels, given directly or as a field of view; `None` if it has neither."""
    if f"fl_{axis}" in keys:
        return _number(keys, f"fl_{axis}", where)
    for key, unit, turn in ((f"camera_angle_{axis}", "radians", math.tau), (f"{axis}_fov", "degrees", 360)):
        if key in keys:
            angle, widest = _number(keys, key, where), turn if fisheye else turn / 2
            if angle <= 1e-9 or angle >= widest:  # a NaN passes, and only its view is skipped
                raise InputError(f"{where}: {key} is in {unit}, between 0 and {widest:.3g}; found {angle:g}")
            half = math.pi * angle / turn
            return side / 2 / (half if fisheye else math.tan(half))
    return None
