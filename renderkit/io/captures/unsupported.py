"""The capture formats that are recognised but not read, so that an error can say how to convert them."""

import itertools
import shlex
from pathlib import Path
from typing import NamedTuple

from renderkit.io.captures.discovery import is_video_file
from renderkit.io.images.formats import IMAGE_SUFFIXES

_SNIFFED_BYTES, _SNIFFED_FILES = 4096, 8
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".7z", ".rar")


class _Format(NamedTuple):
    """An unsupported format, and how to convert it."""

    name: str
    advice: str
    patterns: tuple[str, ...]
    """Glob patterns of the files that identify it, relative to the capture's folder."""
    signature: bytes = b""
    """Bytes that the start of such a file contains, in lower case."""


def _nerfstudio(arguments: str) -> str:
    return f"convert it with nerfstudio's `ns-process-data {arguments} --output-dir scan`"


_EXPORT = "export the cameras in COLMAP's format"
_METASHAPE = f"{_EXPORT} (Metashape 2.2 or later), or {_nerfstudio('metashape --data PHOTOS --xml FILE')}"
_REALITYSCAN = f"{_EXPORT}, or {_nerfstudio('realitycapture --data PHOTOS --csv FILE')}"
_POSE_AGAIN = "pose its photos again with `renderkit poses PHOTOS -o scan`"
_FORMATS = (
    _Format("Metashape's camera XML", _METASHAPE, ("*.xml",), b"<chunk"),
    _Format("a Metashape project", _METASHAPE, ("*.psx", "*.psz")),
    _Format("RealityScan's camera CSV", _REALITYSCAN, ("*.csv",), b",pitch,roll,f"),
    _Format("RealityScan's XMP cameras", _REALITYSCAN, ("*.xmp", "images/*.xmp"), b"xcr:"),
    _Format("a RealityScan project", _REALITYSCAN, ("*.rcproj", "*.rsproj")),
    _Format("Polycam's raw data", _nerfstudio("polycam --data FILE.zip"), ("keyframes/*cameras",)),
    _Format(
        "a Record3D recording",
        f"export it as EXR + JPG, and {_nerfstudio('record3d --data FOLDER')}",
        ("*.r3d", "rgbd/*.depth"),
    ),
    _Format("a Record3D export", _nerfstudio("record3d --data FOLDER"), ("metadata.json",), b'"poses"'),
    _Format("an ODM project", _nerfstudio("odm --data FOLDER"), ("opensfm/reconstruction.json",)),
    _Format(
        "a Project Aria recording", _nerfstudio("aria --vrs-file FILE --mps-data-dir FOLDER"), ("*.vrs",)
    ),
    _Format(
        "a Spectacular AI recording",
        "convert it with `sai-cli process FOLDER scan`",
        ("vio_config.yaml",),
    ),
    _Format("LLFF's poses", _POSE_AGAIN, ("poses_bounds.npy",)),
    _Format("a Postshot project", _POSE_AGAIN, ("*.psht",)),
    _Format("a Bundler model", _POSE_AGAIN, ("*.out",), b"# bundle file"),
    _Format("a VisualSfM model", _POSE_AGAIN, ("*.nvm",)),
    _Format("a Meshroom model", _POSE_AGAIN, ("*.sfm",)),
    _Format("an OpenMVG model", _POSE_AGAIN, ("sfm_data.json", "sfm_data.bin")),
)


def describe_unsupported(path: Path) -> str | None:
    """The unsupported format of a file or folder, and how to convert it; `None` if it is not recognised."""
    if path.is_dir():
        for format in _FORMATS:
            found = (itertools.islice(path.glob(pattern), _SNIFFED_FILES) for pattern in format.patterns)
            if file := next(
                (
                    candidate
                    for candidate in itertools.chain(*found)
                    if _has_signature(candidate, format.signature)
                ),
                None,
            ):
                return f"holds {format.name} ({file.relative_to(path)}), which is not read; {format.advice}"
        return None
    name = path.name.lower()
    if not path.is_file() or name.endswith(IMAGE_SUFFIXES):
        return None
    if name.endswith(ARCHIVES):
        return "is an archive; unpack it, and name the folder"
    if is_video_file(path):
        command = f"renderkit poses {shlex.quote(str(path))} -o scan"
        return f"is a video, which has no camera poses; make them with `{command}`"
    for format in _FORMATS:
        if any(map(path.with_name(name).match, format.patterns)) and _has_signature(path, format.signature):
            return f"is {format.name}, which is not read; {format.advice}"
    return None


def _has_signature(path: Path, signature: bytes) -> bool:
    if not signature:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature in file.read(_SNIFFED_BYTES).lower()
