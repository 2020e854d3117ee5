"""The JSON at the head of a SOG or a glTF: parsing it within limits, and finding the files that it names."""

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from renderkit.errors import InputError, describe_first_bytes, quote_excerpt
from renderkit.io import DEFAULT_BLUR
from renderkit.limits import MAX_MANIFEST_VALUES, MAX_SCENE_NUMBER, check_json_values

_Model = TypeVar("_Model", bound=BaseModel)


class Section(BaseModel):
    """A JSON object. Keys that renderkit does not use are passed over, as both formats allow."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


def parse_json(text: bytes, source: object) -> dict[str, Any]:
    """Parses a JSON object."""
    check_json_values(text, MAX_MANIFEST_VALUES, source)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: is not valid JSON ({error}); it {describe_first_bytes(text)}") from None
    if not isinstance(data, dict):
        raise InputError(f"{source}: is not a JSON object; it {describe_first_bytes(text)}")
    return data


def validate(model: type[_Model], data: object, source: object, *keys: object) -> _Model:
    """Validates the part of a JSON object at `keys`. An error names the first key that is wrong."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        where = ".".join(map(str, (*keys, *first["loc"])))
        problem = "expected an object" if first["type"] == "model_type" else first["msg"]
        raise InputError(f"{source}: {quote_excerpt(where)} is wrong: {problem}") from None


def relative_name(name: str, source: object) -> str:
    """A file's name with forward slashes. An absolute path, a URL or a `..` is refused."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or PureWindowsPath(name).drive or ".." in path.parts or "://" in name:
        raise InputError(
            f"{source}: names {quote_excerpt(name)}, which is outside its folder; "
            "only files in that folder are read"
        )
    return str(path)


def find_beside(manifest: Path, name: str) -> Path:
    """The regular file that a manifest names, in its folder or below.

    A symbolic link may lead only there, or to where the manifest's own link leads, as in a download cache.
    """
    path = manifest.parent / relative_name(name, manifest)
    try:
        exists = path.is_file()
    except OSError:  # the name is too long
        exists = False
    if not exists:
        raise InputError(f"{manifest}: names {quote_excerpt(name)}, which is not a file in its folder")
    folders = (manifest.parent.resolve(), manifest.resolve().parent)
    if not any(map(path.resolve().is_relative_to, folders)):
        raise InputError(f"{manifest}: names {quote_excerpt(name)}, which is a link to outside its folder")
    return path


def stored_blur(extras: object) -> float:
    """The `blur` that renderkit keeps in `extras`, where other programs may keep anything."""
    blur = extras.get("blur") if isinstance(extras, dict) else None
    is_valid = isinstance(blur, int | float) and not isinstance(blur, bool) and 0 <= blur <= MAX_SCENE_NUMBER
    return float(blur) if is_valid and blur is not None else DEFAULT_BLUR
