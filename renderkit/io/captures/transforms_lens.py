"""The intrinsics in a transforms.json, where a frame's own keys go before the file's."""

import math
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.io.captures.camera_models import lens_of, parameters_of
from renderkit.io.captures.lens import Lens
from renderkit.io.images import stored_size
from renderkit.limits import check_size

_TERMS = ("k1", "k2", "k3", "k4", "p1", "p2", "k5", "k6")
"""The first six are in the order of nerfstudio's `distortion_params`."""
_FLAGS = {"latlong": "EQUIRECTANGULAR", "equirectangular": "EQUIRECTANGULAR", "ftheta_p0": "FTHETA"}


def frame_lens(frame: dict[str, Any], top: dict[str, Any], where: str, photo: Path) -> Lens:
    """The photo's header is read only if the file states no size."""
    scopes = [{key: value for key, value in scope.items() if value is not None} for scope in (frame, top)]
    keys = ChainMap(*scopes)
    model = _model(keys, where)
    size = _size(keys, where, photo)
    fx, fy = _focals(scopes, size, model.endswith("FISHEYE"), where)
    listed = keys.get("distortion_params", [])
    if not isinstance(listed, list) or len(listed) not in (0, 6):
        raise InputError(f"{where}: distortion_params must list {', '.join(_TERMS[:6])}")
    keys.maps.append({"cx": size[0] / 2, "cy": size[1] / 2} | dict(zip(_TERMS, listed, strict=False)))
    terms = {key: _number(keys, key, where) for key in ("cx", "cy", *_TERMS) if key in keys}
    if terms.get("k5") or terms.get("k6"):
        if model.endswith("FISHEYE"):
            raise InputError(f"{where}: a fisheye has the terms k1 to k4, but k5 or k6 is set")
        model = "FULL_OPENCV"
    return lens_of(model, size, {**terms, "fx": fx, "fy": fy}, where)


def _number(keys: Mapping[str, Any], key: str, where: str) -> float:
    try:
        return float(keys[key])
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{where}: {key} must be a number, found {keys[key]!r:.40}") from None


def _model(keys: Mapping[str, Any], where: str) -> str:
    flagged = [model for flag, model in _FLAGS.items() if keys.get(flag, False) is not False]
    model = flagged[0] if flagged else str(keys.get("camera_model", "OPENCV")).strip().upper()
    parameters_of(model, where)
    return "OPENCV_FISHEYE" if keys.get("is_fisheye") in (True, "true") else model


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
    if f"fl_{axis}" in keys:
        return _number(keys, f"fl_{axis}", where)
    for key, unit, turn in ((f"camera_angle_{axis}", "radians", math.tau), (f"{axis}_fov", "degrees", 360)):
        if key in keys:
            angle, widest = _number(keys, key, where), turn if fisheye else turn / 2
            if not 1e-9 < angle < widest:
                raise InputError(f"{where}: {key} is in {unit}, between 0 and {widest:.3g}; found {angle:g}")
            half = math.pi * angle / turn
            return side / 2 / (half if fisheye else math.tan(half))
    return None
