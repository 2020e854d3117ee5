"""Validates a document against the schema, and reports every error with its location. Imports no torch."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from renderkit.errors import InputError, suggestion
from renderkit.io.document import Document, Keys
from renderkit.primitives.schema3d import Object3DSpec, Transform
from renderkit.scene.schema import SceneSpec, object_spec_class

_MAX_SHOWN, _MAX_LINE_LENGTH = 20, 2000
# Formatting an error takes far longer than finding it, and a few YAML aliases can expand to millions.
_MAX_COLLECTED = 1000
_QUOTED_NUMBER = re.compile(r"[-+]?\d{1,20}([.,]\d{1,20})?")

Model = TypeVar("Model", bound=BaseModel)


def validate(document: Document) -> SceneSpec:
    """The document as a scene spec. Raises one `InputError` that lists all its errors."""
    validator = _Validator(document)
    data = document.root.to_data()
    if not isinstance(data, dict):
        raise InputError(
            f"{document.root.location}: expected a scene, which is a mapping with the key `objects`"
        )
    data = {key: value for key, value in data.items() if value is not None}  # a heading with nothing under it
    if isinstance(data.get("objects"), dict):
        objects = {
            name: validator.validate_object(name, block)
            for name, block in data["objects"].items()
            if validator.capacity
        }
        data["objects"] = {name: spec for name, spec in objects.items() if spec is not None}
    scene = validator.validate_block(SceneSpec, data, ())
    if scene is not None:
        validator.errors += [
            with_location(document, keys, message) for keys, message in _cross_block_errors(scene)
        ]
    if scene is None or validator.errors:
        raise InputError(validator.report())
    return scene


def _cross_block_errors(scene: SceneSpec) -> Iterator[tuple[Keys, str]]:
    """The errors that involve several blocks, each with the keys that it is reported at."""
    names_3d = [name for name, spec in scene.objects.items() if isinstance(spec, Object3DSpec)]
    names_2d = [name for name in scene.objects if name not in names_3d]
    if names_2d and names_3d:
        kinds = f"is 2D, and {names_3d[0]!r} is 3D"
        yield ("objects", names_2d[0]), f"{kinds}; a scene holds one kind or the other"
    elif names_2d and scene.camera:
        yield ("camera",), f"is for 3D objects, and {names_2d[0]!r} is 2D"
    if scene.camera and scene.camera.K and not scene.image.size:
        yield ("camera", "K"), "is in pixels, so it needs `image.size`"


def with_location(document: Document, keys: Keys, message: str) -> str:
    """The message, prefixed with the file position and the dotted name of the value at `keys`."""
    where, found = document.root.locate(keys)
    return ": ".join(filter(None, [where, ".".join(map(str, found)), message]))


class _Validator:
    """Validates blocks one by one, and collects their error messages."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.errors = list(document.problems)

    @property
    def capacity(self) -> int:
        """How many more errors will be collected."""
        return max(_MAX_COLLECTED - len(self.errors), 0)

    def report(self) -> str:
        errors = list(dict.fromkeys(self.errors))
        lines = [
            line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}..."
            for line in errors[:_MAX_SHOWN]
        ]
        if len(errors) > _MAX_SHOWN:
            lines.append(f"... and {len(errors) - _MAX_SHOWN if self.capacity else 'many'} more")
        return "\n".join(lines)

    def validate_object(self, name: str, block: Any) -> BaseModel | None:
        keys = ("objects", name)
        if not name or "." in name or not name.isprintable():
            self.errors.append(with_location(self.document, keys, "an object's name is a word without a dot"))
        try:
            schema = object_spec_class(block)
        except ValueError as error:
            self.errors.append(with_location(self.document, keys, str(error)))
            return None
        return self.validate_block(schema, block, keys)

    def validate_block(self, schema: type[Model], data: Any, keys: Keys) -> Model | None:
        try:
            return schema.model_validate(data)
        except ValidationError as failure:
            errors = failure.errors(include_url=False)[: self.capacity]
            self.errors += [self.format_error(schema, keys, dict(error)) for error in errors]
            return None

    def format_error(self, schema: type[BaseModel], keys: Keys, error: dict[str, Any]) -> str:
        full = (*keys, *error["loc"])
        if error["type"] == "extra_forbidden":
            where, name = self.document.root.locate(full)[0], ".".join(map(str, full[:-1]))
            advice = _advise_on_key(schema, error["loc"])
            return ": ".join(filter(None, [where, name, f"unknown key {full[-1]!r}{advice}"]))
        if error["type"] == "missing":
            message = f"missing key {full[-1]!r}" if isinstance(full[-1], str) else "has too few items"
            return with_location(self.document, full[:-1], message)
        return with_location(self.document, full, error_message(error))


def error_message(error: dict[str, Any]) -> str:
    """Rewords a pydantic error as what was expected and what was given."""
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] in ("too_short", "too_long"):
        expected = f"expected {error['ctx'].get('min_length') or error['ctx']['max_length']} items"
    elif error["type"] in ("model_type", "dict_type"):
        expected = "expected a mapping of keys"
    elif error["type"] in ("list_type", "tuple_type"):
        expected = "expected a list"
    else:
        expected = (
            error["msg"].replace("Input should be a valid", "expected a").replace("a integer", "an integer")
        )
        expected = expected.replace("Input should be", "must be").replace(str(10**18), "1e18")
    if isinstance(error["input"], str) and _QUOTED_NUMBER.fullmatch(error["input"]):
        return (
            f"{expected}, got the text {error['input']!r}; a number has no quotes, and a point for decimals"
        )
    return f"{expected}, got {'nothing' if error['input'] is None else reprlib.repr(error['input'])}"


def _advise_on_key(schema: type[BaseModel], keys: Keys) -> str:
    """The end of the message about an unknown key."""
    key, known = str(keys[-1]), _valid_keys(schema, keys[:-1])
    if keys[-3:-2] == ("keyframes",):
        if key in Transform.model_fields and "transform" in known:
            return "; it goes under `transform`"
        if key in _valid_keys(schema, keys[:-3]):
            return f"; it cannot be animated, and a keyframe takes {', '.join(known)}"
    if keys[-2:] == ("transform", "keyframes"):
        return "; they go beside `transform`, and each has a `transform` of its own"
    return suggestion(key, known)


def _valid_keys(schema: type[BaseModel], keys: Keys) -> list[str]:
    """The valid keys of the nested block at `keys`."""
    for key in keys:
        if isinstance(key, str):  # not an index into a list of blocks
            schema = next(_nested_schemas(schema.model_fields[key].annotation))
    return list(schema.model_fields)


def _nested_schemas(annotation: Any) -> Iterator[type[BaseModel]]:
    """The block classes that a type annotation mentions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _nested_schemas(argument)
