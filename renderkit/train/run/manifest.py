"""A run's manifest: the results that it wrote, each with its CRC-32. Nothing here imports torch."""

import json
import zlib
from functools import partial
from pathlib import Path, PurePosixPath

from renderkit.io.files import to_json
from renderkit.io.tensors import read_tensors
from renderkit.io.writing import OutputPolicy, write_text
from renderkit.scene.saved_yaml import dump_scene_yaml
from renderkit.scene.source import MODEL_FILE

MANIFEST = ".manifest.json"

# By their paths within the run. None stands for a file that a run with no manifest wrote.
Checksums = dict[str, int | None]

_KEY = "renderkit_results"
_CHUNK_BYTES = 1 << 20


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def is_unchanged(path: Path, checksum: int | None) -> bool:
    return path.is_file() and (checksum is None or checksum == file_checksum(path))


def saved_scene_checksum(folder: Path) -> int | None:
    """The CRC-32 of scene.yaml as it was saved with the folder's model, for a run that has no manifest."""
    try:
        document = read_tensors(folder / MODEL_FILE, "model", header_only=True)[1]["scene"]
        return zlib.crc32(dump_scene_yaml(document).encode())
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def write_manifest(folder: Path, checksums: Checksums, policy: OutputPolicy) -> None:
    write_text(folder / MANIFEST, to_json({_KEY: checksums}, indent=2) + "\n", policy)


def read_manifest(folder: Path) -> Checksums | None:
    """None if the folder has none, or one that is damaged or that names a file outside the folder."""
    if not (folder / MANIFEST).is_file():
        return None
    try:
        checksums: Checksums = dict(json.loads((folder / MANIFEST).read_bytes())[_KEY].items())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    paths = map(PurePosixPath, checksums)
    return None if any(path.is_absolute() or ".." in path.parts for path in paths) else checksums
