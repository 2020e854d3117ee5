"""COLMAP's camera models, whose names transforms.json uses too."""

from collections.abc import Sequence

from renderkit.errors import InputError
from renderkit.io.captures.lens import Lens

# In the order of their numbers in cameras.bin. Those without parameters here are not read.
_PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "",
    "RAD_TAN_THIN_PRISM_FISHEYE": "",
    "SIMPLE_DIVISION": "",
    "DIVISION": "",
    "SIMPLE_FISHEYE": "",
    "FISHEYE": "",
    "EUCM": "",
    "EQUIRECTANGULAR": "",
}


def model_numbered(number: int) -> str:
    return list(_PARAMETERS)[number] if 0 <= number < len(_PARAMETERS) else f"number {number}"


def parameters_of(model: str, where: object) -> list[str]:
    if not _PARAMETERS.get(model):
        raise InputError(
            f"{where}: the camera model {model[:40]} is not supported; make pinhole photos with `colmap "
            f"image_undistorter`, or use one of {', '.join(filter(_PARAMETERS.get, _PARAMETERS))}"
        )
    return _PARAMETERS[model].split()


def colmap_lens(model: str, size: tuple[int, int], values: Sequence[float], where: object) -> Lens:
    names = parameters_of(model, where)
    if len(values) != len(names):
        raise InputError(
            f"{where}: {model} takes {len(names)} parameters ({' '.join(names)}), found {len(values)}"
        )
    return lens_of(model, size, dict(zip(names, values, strict=True)), where)


def lens_of(model: str, size: tuple[int, int], terms: dict[str, float], where: object) -> Lens:
    """k4 divides in FULL_OPENCV, and elsewhere is the term of r⁸."""
    k = [terms.get(f"k{index}", 0.0) for index in range(1, 7)]
    radial, rational = (k[:3], k[3:]) if model == "FULL_OPENCV" else (k[:4], [])
    fx, fy = (terms["f"], terms["f"]) if "f" in terms else (terms["fx"], terms["fy"])
    kind = "fisheye" if model.endswith("FISHEYE") else "pinhole"
    tangential = (terms.get("p1", 0.0), terms.get("p2", 0.0))
    lens = Lens(size, fx, fy, terms["cx"], terms["cy"], kind, _trim(radial), _trim(rational), tangential)
    return lens.checked(where)


def _trim(terms: list[float]) -> tuple[float, ...]:
    return _trim(terms[:-1]) if terms and terms[-1] == 0 else tuple(terms)
