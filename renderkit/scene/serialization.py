"""Saves a scene as YAML with a model file, and reads an object back from such a file.

A model file holds the arrays under their dotted names, and the rest of the scene in its header.
"""

from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.io.files import require_file
from renderkit.io.tensors import Arrays, read_tensors, write_tensors
from renderkit.io.threads import Submit
from renderkit.io.writing import write_text
from renderkit.primitives import infer_file_type
from renderkit.primitives.fields import ObjectSpec
from renderkit.scene.capture_transform import to_capture_header
from renderkit.scene.color import color_header
from renderkit.scene.module import Scene, get_background, get_camera, get_image_keyframes, object_settings
from renderkit.scene.saved_yaml import dump_scene_yaml
from renderkit.scene.schema import FORMAT_VERSION
from renderkit.scene.source import MODEL_FILE, SCENE_FILE


def model_header(scene: Scene) -> dict[str, Any]:
    """The header of the scene's model file. Its `scene` is the scene file's content, without the arrays."""
    image: dict[str, Any] = {"size": list(scene.size), "background": get_background(scene) or "transparent"}
    if keyframes := get_image_keyframes(scene):
        image["keyframes"] = [keyframe.model_dump(exclude_none=True) for keyframe in keyframes]
    document = {"version": FORMAT_VERSION, "image": image}
    if scene_camera := get_camera(scene):
        document["camera"] = scene_camera.resolve(scene.size).model_dump(mode="json", exclude_none=True)
    document["objects"] = object_settings(scene)
    return {"scene": document, **color_header(scene), **to_capture_header(scene)}


def save_scene(scene: Scene, folder: Path, submit: Submit = lambda job: job()) -> None:
    """Writes the scene's model file and its YAML into `folder`.

    `submit` may leave the writing to another thread. Until it is done, the arrays must keep their values.
    """
    header = model_header(scene)
    arrays = {name: value.detach().cpu().numpy() for name, value in scene.named_parameters()}
    text = dump_scene_yaml(header["scene"])

    def write() -> None:
        write_tensors(folder / MODEL_FILE, arrays, "model", header)
        write_text(folder / SCENE_FILE, text)

    submit(write)


def read_object(path: Path, name: str, spec: ObjectSpec) -> tuple[dict[str, Any], Arrays]:
    """The settings and arrays of the object with this name in the file, or else of its only one of the type.

    A model file from another program has no settings, and its arrays are named by their keys alone.
    """
    if (path / MODEL_FILE).is_file():
        raise InputError(f"{path}: is a run's folder; name its {MODEL_FILE}")
    require_file(path)
    if spec.can_open(path):
        return spec.read_file(path)
    if other := infer_file_type(path):
        raise InputError(f"{path}: holds {other}, not {spec.type}; write `type: {other}`")
    arrays, header = read_tensors(path, "model")
    if not header:
        return {}, arrays
    try:
        objects = {
            key: block for key, block in header["scene"]["objects"].items() if block["type"] == spec.type
        }
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{path}: its header is damaged") from None
    if name not in objects:
        if len(objects) != 1:
            raise InputError(
                f"{path}: has no {spec.type} named {name!r}; it has {', '.join(objects) or 'none'}"
            )
        (name,) = objects
    prefix = f"objects.{name}."
    return objects[name], {
        key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)
    }
