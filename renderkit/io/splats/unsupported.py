"""The splat formats that renderkit knows of and does not read, so that an error can name them."""

from pathlib import Path

from renderkit.errors import InputError

_CONVERT = "convert it to a .ply, as PlayCanvas's splat-transform does"
_EXPORT = "export a .ply from the program that wrote it"
_SOG, _STREAMED_SOG = ("a SOG file", _CONVERT), ("a streamed SOG file", _CONVERT)
_BY_SUFFIX = {
    ".sog": _SOG,
    ".ssog": ("a streamed SOG file", _EXPORT),
    ".ksplat": ("a KSPLAT file", _CONVERT),
    ".glb": ("a glTF (GLB) file", _EXPORT),
    ".gltf": ("a glTF file", _EXPORT),
    ".psht": ("a Postshot project", _EXPORT),
    ".licht": ("a LichtFeld Studio project", _EXPORT),
    **dict.fromkeys((".lcc", ".lcc2"), ("an XGRIDS LCC file", _CONVERT)),
    **dict.fromkeys((".usd", ".usda", ".usdc", ".usdz"), ("a USD file", _EXPORT)),
    **dict.fromkeys((".pt", ".pth", ".ckpt"), ("a PyTorch checkpoint", _EXPORT)),
}
# A loose SOG is a folder of images and one of these, known by its keys: other programs use the name too.
_BY_INDEX = {
    "lod-meta.json": ((b'"filenames"',), _STREAMED_SOG),
    "meta.json": ((b'"means"', b'"files"'), _SOG),
}
_HEAD_BYTES = 2**16


def unsupported_format(path: Path) -> str | None:
    """What the suffix stands for, such as `a SOG file`, if that is one of these formats."""
    return _BY_SUFFIX.get(path.suffix.lower(), (None,))[0]


def refuse_unsupported(path: Path) -> None:
    """Raises an `InputError` that names the format, if this file or folder is in one of them."""
    found = _BY_SUFFIX.get(path.suffix.lower()) if path.is_file() else None
    for name, (keys, about) in _BY_INDEX.items():
        index = path if path.name == name else path / name
        if not found and index.is_file():
            with index.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            found = about if all(key in head for key in keys) else None
    if found:
        raise InputError(f"{path}: is {found[0]}, which renderkit does not read; {found[1]}")
