"""The intrinsics in a transforms.json, where a frame's own keys override the top-level ones."""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.io.captures.camera_models import (
    MODEL_PARAMS,
    intrinsics_from_params,
    is_fisheye,
    panorama_intrinsics,
)
from renderkit.io.captures.intrinsics import EQUAL_AREA, Intrinsics
from renderkit.io.images.reader import read_image_size
from renderkit.limits import check_image_size

ORTHOPHOTO = "ORTHOPHOTO"
"""nerfstudio's orthographic camera, whose focal lengths are in pixels to a unit of length."""

_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2", "k5", "k6")
"""The distortion coefficients. The first six are in the order of nerfstudio's `distortion_params`."""
_FISHEYE624 = "RAD_TAN_THIN_PRISM_FISHEYE"
_PANORAMAS = ("EQUIRECTANGULAR", EQUAL_AREA)
# The names of `camera_model`. COLMAP's other models have parameters for which a transforms.json has no keys.
_MODELS = {
    **{
        name: name
        for name, params in MODEL_PARAMS.items()
        if {*params.split()} <= {"f", "fx", "fy", "cx", "cy", *_DISTORTION_KEYS}
    },
    "FISHEYE624": _FISHEYE624,
    ORTHOPHOTO: ORTHOPHOTO,
}
# instant-ngp's lens modes. The rows of its `equirectangular` are evenly spaced in the sine of the latitude.
_LENS_MODE_FLAGS = {
    "latlong": "EQUIRECTANGULAR",
    "equirectangular": EQUAL_AREA,
    "orthographic": "ORTHOGRAPHIC",
    "ftheta_p0": "FTHETA",
}


def parse_intrinsics(
    frame: dict[str, Any], meta: dict[str, Any], where: str, photo: Path | None
) -> Intrinsics:
    """A frame's intrinsics. The photo's header is read only if the file gives no size."""
    scopes = _scopes(frame, meta)
    keys = ChainMap(*scopes)
    model = _parse_model(keys, where)
    size = _parse_size(keys, where, photo)
    if model in _PANORAMAS:
        return _parse_panorama(model, keys, size, where)
    fx, fy = _parse_focal_lengths(scopes, size, is_fisheye(model), where)
    names = MODEL_PARAMS[model].split()[4:] if model == _FISHEYE624 else _DISTORTION_KEYS[:6]
    listed = keys.get("distortion_params", [])
    if not isinstance(listed, list) or len(listed) not in (0, len(names)):
        raise InputError(f"{where}: distortion_params must list {', '.join(names)}")
    keys.maps.append({"cx": size[0] / 2, "cy": size[1] / 2} | dict(zip(names, listed, strict=False)))
    params = {
        key: _parse_number(keys, key, where) for key in ("cx", "cy", *_DISTORTION_KEYS, *names) if key in keys
    }
    if model == ORTHOPHOTO:
        return Intrinsics(size, fx, fy, params["cx"], params["cy"], "ortho")
    if (params.get("k5") or params.get("k6")) and model != _FISHEYE624:
        if is_fisheye(model):
            raise InputError(f"{where}: a fisheye has the terms k1 to k4, but k5 or k6 is set")
        model = "FULL_OPENCV"
    return intrinsics_from_params(model, size, {**params, "fx": fx, "fy": fy})


def parse_crop_radius(frame: dict[str, Any], meta: dict[str, Any], where: str) -> float | None:
    """nerfstudio's `fisheye_crop_radius`, outside which a photo's pixels are ignored."""
    keys = ChainMap(*_scopes(frame, meta))
    if keys.get("fisheye_crop_radius", 0) == 0:
        return None
    if not (radius := _parse_number(keys, "fisheye_crop_radius", where)) > 0:
        raise InputError(f"{where}: fisheye_crop_radius is a positive number of pixels; found {radius:g}")
    return radius


def _scopes(frame: dict[str, Any], meta: dict[str, Any]) -> list[dict[str, Any]]:
    """The frame's keys and the top-level ones, in order of precedence, without nulls."""
    return [{key: value for key, value in scope.items() if value is not None} for scope in (frame, meta)]


def _parse_panorama(model: str, keys: Mapping[str, Any], size: tuple[int, int], where: str) -> Intrinsics:
    """A panorama's intrinsics: the full sphere, unless it is cropped from 2:1.

    nerfstudio's focal lengths are then in pixels per 180°.
    """
    if model == EQUAL_AREA:
        return panorama_intrinsics(size, EQUAL_AREA)
    intrinsics = panorama_intrinsics(size)
    if abs(size[0] - 2 * size[1]) <= 2 or keys.get("latlong") or not {"fl_x", "fl_y"} <= keys.keys():
        return intrinsics
    fx, fy = (_parse_number(keys, key, where) / math.pi for key in ("fl_x", "fl_y"))
    cx, cy = (
        _parse_number({"cx": intrinsics.cx, "cy": intrinsics.cy, **keys}, key, where) for key in ("cx", "cy")
    )
    return replace(intrinsics, fx=fx, fy=fy, cx=cx, cy=cy)


def _parse_number(keys: Mapping[str, Any], key: str, where: str) -> float:
    try:
        return float(keys[key])
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{where}: {key} must be a number, found {keys[key]!r:.40}") from None


def _parse_model(keys: Mapping[str, Any], where: str) -> str:
    """The camera model, from instant-ngp's flags, `camera_model` or `model`.

    Spectacular AI writes `model`, which other files may use for something else.
    """
    flagged = [model for flag, model in _LENS_MODE_FLAGS.items() if _is_set(flag, keys.get(flag))]
    default = name if (name := str(keys.get("model"))) in _MODELS else "OPENCV"
    name = flagged[0] if flagged else str(keys.get("camera_model", default)).strip().upper()
    if name in _PANORAMAS:
        return name
    if name not in _MODELS:
        raise InputError(
            f"{where}: the camera model {name[:40]} is not supported in a transforms.json; export or render "
            "the photos for a perspective, fisheye or equirectangular camera"
            + ", or name the COLMAP model that they came from"
            * (name in MODEL_PARAMS)
        )
    return "OPENCV_FISHEYE" if _is_set("is_fisheye", keys.get("is_fisheye")) else _MODELS[name]


def _is_set(flag: str, value: Any) -> bool:
    """Whether a lens mode's flag is set. f-theta's flag is its first coefficient, which may be 0."""
    return value is not None if flag == "ftheta_p0" else value in (True, "true")


def _parse_size(keys: Mapping[str, Any], where: str, photo: Path | None) -> tuple[int, int]:
    given = [_parse_number(keys, key, where) for key in "wh" if key in keys]
    if not given:
        if photo is None:
            raise InputError(f"{where}: has no w and h, and no photo to take its size from")
        return read_image_size(photo)
    if len(given) == 1:
        raise InputError(f"{where}: has only one of w and h; state both, or neither to take the photo's")
    check_image_size(given[0], given[1], where)
    return round(given[0]), round(given[1])


def _parse_focal_lengths(
    scopes: list[dict[str, Any]], size: tuple[int, int], fisheye: bool, where: str
) -> tuple[float, float]:
    for keys in scopes:
        fx, fy = (
            _parse_focal_length(keys, axis, side, fisheye, where)
            for axis, side in zip("xy", size, strict=True)
        )
        if given := [focal for focal in (fx, fy) if focal is not None]:
            return given[0], given[-1]
    raise InputError(
        f"{where}: has no focal length; sought fl_x, camera_angle_x and x_fov, and found only "
        f"{', '.join(ChainMap(*scopes)):.200}"
    )


def _parse_focal_length(
    keys: Mapping[str, Any], axis: str, side: int, fisheye: bool, where: str
) -> float | None:
    """One axis's focal length in pixels, given directly or as a field of view; `None` if it has neither."""
    if f"fl_{axis}" in keys:
        return _parse_number(keys, f"fl_{axis}", where)
    for key, unit, full_circle in (
        (f"camera_angle_{axis}", "radians", math.tau),
        (f"{axis}_fov", "degrees", 360),
    ):
        if key in keys:
            angle, max_angle = _parse_number(keys, key, where), full_circle if fisheye else full_circle / 2
            if angle <= 1e-9 or angle >= max_angle:  # a NaN passes, and only its view is skipped
                raise InputError(
                    f"{where}: {key} is in {unit}, between 0 and {max_angle:.3g}; found {angle:g}"
                )
            half = math.pi * angle / full_circle
            return side / 2 / (half if fisheye else math.tan(half))
    return None
