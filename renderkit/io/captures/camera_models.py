"""COLMAP's camera models, whose names transforms.json uses too."""

import math
from collections.abc import Sequence
from dataclasses import replace

from renderkit.errors import InputError
from renderkit.io.captures.intrinsics import EQUAL_AREA, EQUIRECTANGULAR, Intrinsics
from renderkit.limits import check_image_size

# In the order of their model ids in cameras.bin. The parameters have OpenCV's names and meanings.
MODEL_PARAMS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "fx fy cx cy omega",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 s1 s3",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 k3 k4 k5 k6 p2 p1 s1 s2 s3 s4",
    "SIMPLE_DIVISION": "f cx cy k",
    "DIVISION": "fx fy cx cy k",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "fx fy cx cy alpha beta",
    "EQUIRECTANGULAR": "w h",
}


def model_name_from_id(model_id: int) -> str:
    return list(MODEL_PARAMS)[model_id] if 0 <= model_id < len(MODEL_PARAMS) else f"number {model_id}"


def param_names(model: str, where: object) -> list[str]:
    """The names of a model's parameters, or an `InputError` if it is not supported."""
    if model not in MODEL_PARAMS:
        raise InputError(
            f"{where}: the camera model {model[:40]} is not supported; have the program that made it export "
            "undistorted photos, as `colmap image_undistorter` does"
        )
    return MODEL_PARAMS[model].split()


def intrinsics_from_colmap(
    model: str, size: tuple[int, int], params: Sequence[float], where: object
) -> Intrinsics:
    """The intrinsics of a COLMAP camera, from its model's name and its list of parameters."""
    names = param_names(model, where)
    if len(params) != len(names):
        raise InputError(
            f"{where}: {model} takes {len(names)} parameters ({' '.join(names)}), found {len(params)}"
        )
    check_image_size(*size, where)
    return intrinsics_from_params(model, size, dict(zip(names, params, strict=True)))


def intrinsics_from_params(model: str, size: tuple[int, int], params: dict[str, float]) -> Intrinsics:
    """The intrinsics with these named parameters, which may be invalid: see `Intrinsics.validation_error`.

    k4 to k6 are the denominator's coefficients in FULL_OPENCV, and elsewhere those of r⁸ to r¹².
    """
    if model == "EQUIRECTANGULAR":
        return panorama_intrinsics(size)
    fx, fy = (params["f"], params["f"]) if "f" in params else (params["fx"], params["fy"])
    intrinsics = Intrinsics(
        size, fx, fy, params["cx"], params["cy"], "fisheye" if is_fisheye(model) else "pinhole"
    )
    if model == "FOV":
        return replace(intrinsics, radial_model="fov", radial=(params["omega"],))
    if model.endswith("DIVISION"):
        return replace(intrinsics, radial_model="division", radial=(params["k"],))
    if model == "EUCM":
        return replace(intrinsics, radial_model="unified", radial=(params["alpha"], params["beta"]))
    k = [params.get(f"k{index}", 0.0) for index in range(1, 7)]
    radial, rational = (k[:3], k[3:]) if model == "FULL_OPENCV" else (k, [])
    p1, p2, s1, s2, s3, s4 = (params.get(name, 0.0) for name in ("p1", "p2", "s1", "s2", "s3", "s4"))
    return replace(
        intrinsics,
        radial=_trim_zeros(radial),
        rational=_trim_zeros(rational),
        tangential=(p1, p2),
        prism=(s1, s2, s3, s4),
        radial_first=model == "RAD_TAN_THIN_PRISM_FISHEYE",
    )


def is_fisheye(model: str) -> bool:
    return model.endswith("FISHEYE") or model == "EUCM"


def panorama_intrinsics(size: tuple[int, int], model: str = EQUIRECTANGULAR) -> Intrinsics:
    """The intrinsics of a full 360° by 180° panorama, with the optical axis at its centre."""
    width, height = size
    span = 2 if model == EQUAL_AREA else math.pi
    return Intrinsics(size, width / math.tau, height / span, width / 2, height / 2, model)


def _trim_zeros(coefficients: list[float]) -> tuple[float, ...]:
    return _trim_zeros(coefficients[:-1]) if coefficients and coefficients[-1] == 0 else tuple(coefficients)
