"""`Scene.save`: writes a live scene in the format that a path's suffix names."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Similarity
from renderkit.io import tensors
from renderkit.io.clouds.formats import CLOUD_OUTPUT_SUFFIXES, write_cloud
from renderkit.io.g2d import is_g2d
from renderkit.io.page import PAGE_SUFFIX, write_page
from renderkit.io.splats.formats import SPLAT_OUTPUT_SUFFIXES, write_splats
from renderkit.io.writing import OutputPolicy, atomic_write
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.scene.color import convert_models_to_srgb
from renderkit.scene.export import capture_frame, merge_clouds, merge_splats
from renderkit.scene.module import Scene, get_color_space, get_device
from renderkit.scene.page_view import page_view
from renderkit.scene.saved_yaml import dump_scene_yaml
from renderkit.scene.serialization import model_header
from renderkit.scene.source import YAML_SUFFIXES
from renderkit.scene.storable import storable_copy

_Model = TypeVar("_Model", bound=Primitive3D)

_SPLAT_SUFFIXES = (*SPLAT_OUTPUT_SUFFIXES, PAGE_SUFFIX)
_SUFFIXES = tuple(dict.fromkeys([tensors.SUFFIX, *YAML_SUFFIXES, *_SPLAT_SUFFIXES, *CLOUD_OUTPUT_SUFFIXES]))
# The formats with a place for the mark by which an earlier save is known.
_MARKED_SUFFIXES = (tensors.SUFFIX, *YAML_SUFFIXES, ".ply", ".spz", ".sog", ".glb", PAGE_SUFFIX)
_MARKED = OutputPolicy(kind="save", hint="pass overwrite=True to replace it")
_UNMARKED = OutputPolicy(hint="this format has no mark to know an earlier save by, so pass overwrite=True")


def save(scene: Scene, path: Path, *, frame: str, overwrite: bool) -> None:
    """Writes the scene as a model, a scene file with its model, splats, a web page or a point cloud."""
    if is_g2d(path):
        raise InputError(f"{path}: takes a fit; save the scene as a model, and use `renderkit.convert`")
    if not (suffix := next(filter(path.name.lower().endswith, _SUFFIXES), None)) or not path.suffix:
        raise InputError(f"{path}: the suffix picks the format; use one of {', '.join(_SUFFIXES)}")
    policy = replace(_MARKED if suffix.endswith(_MARKED_SUFFIXES) else _UNMARKED, overwrite=overwrite)
    has_clouds = any(isinstance(model, CloudPrimitive) for _, model in scene.objects.items())
    is_cloud = suffix in CLOUD_OUTPUT_SUFFIXES and (has_clouds or suffix not in SPLAT_OUTPUT_SUFFIXES)
    to_file = _to_file(scene, frame, path, holds_splats=suffix in _SPLAT_SUFFIXES and not is_cloud)
    if suffix == tensors.SUFFIX:
        _save_model(scene, path, policy)
    elif suffix in YAML_SUFFIXES:
        _save_yaml(scene, path, policy)
    elif is_cloud:
        rule = "a point cloud holds only points and spheres"
        clouds = _exported(scene, CloudPrimitive, rule, path, policy)  # type: ignore[type-abstract]
        write_cloud(path, merge_clouds(clouds), policy)
    else:
        rule = f"a {'page' if suffix == PAGE_SUFFIX else 'splat file'} holds only gaussians3d"
        splats = merge_splats(_exported(scene, Gaussians3D, rule, path, policy), to_file)
        device = get_device(scene)
        if suffix == PAGE_SUFFIX:
            write_page(path, splats, page_view(scene, to_file), policy, title=path.stem, device=device)
        else:
            write_splats(path, splats, policy, device=device)


def _to_file(scene: Scene, frame: str, path: Path, *, holds_splats: bool) -> Similarity | None:
    """The transform to the coordinates that `frame` names. None leaves them to the format."""
    if frame == "scene":
        return None
    if frame != "capture":
        raise InputError(f"frame: expected 'scene' or 'capture', got {frame!r}")
    if not holds_splats:
        raise InputError(
            f"{path}: frame='capture' is for splats; a {tensors.SUFFIX} keeps `scene_to_capture`"
        )
    return capture_frame(scene, path, "frame='capture'")


def _storable(scene: Scene) -> tuple[dict[str, Any], tensors.Arrays]:
    """The header and the arrays of a model file, with only valid values."""
    header, arrays = model_header(scene), tensors.Arrays()
    for name, model in scene.objects.items():
        stored = storable_copy(name, model)
        header["scene"]["objects"][name] = stored.spec.settings()  # its keyframes lose the rows that it loses
        arrays |= {f"objects.{name}.{key}": array.detach().numpy() for key, array in stored.arrays().items()}
    return header, arrays


def _save_model(scene: Scene, path: Path, policy: OutputPolicy) -> None:
    policy.check(path)
    header, arrays = _storable(scene)
    tensors.write_tensors(path, arrays, "model", {"mark": policy.mark, **header}, policy)


def _save_yaml(scene: Scene, path: Path, policy: OutputPolicy) -> None:
    """Writes the YAML and its model. Neither replaces an old file until both are written."""
    policy.check(path)
    policy.check(model_path := path.with_suffix(tensors.SUFFIX))
    header, arrays = _storable(scene)
    text = dump_scene_yaml(header["scene"], model_path.name)
    with atomic_write(path, policy) as temporary:
        temporary.write_text(f"# {policy.mark}\n{text}", encoding="utf-8")
        tensors.write_tensors(model_path, arrays, "model", {"mark": policy.mark, **header}, policy)


def _exported(
    scene: Scene, kind: type[_Model], rule: str, path: Path, policy: OutputPolicy
) -> dict[str, _Model]:
    """Valid sRGB copies of the objects, for a format that holds only this `kind`, as `rule` says."""
    models = {}
    for name, model in scene.objects.items():
        if not isinstance(model, kind):
            raise InputError(
                f"{path}: objects.{name} has the type {model.spec.type}, and {rule}; "
                f"a {tensors.SUFFIX} holds any scene"
            )
        models[name] = model
    policy.check(path)
    models = {name: storable_copy(name, model) for name, model in models.items()}
    if not any(model.count for model in models.values()):
        raise InputError(f"{path}: the scene has no primitives to write")
    convert_models_to_srgb(models, get_color_space(scene).profile)
    return models
