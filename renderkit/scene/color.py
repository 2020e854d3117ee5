"""A scene's colour space: the ICC profile that its objects share, or else sRGB, to which each is converted.

A 3D object's colour arrays are converted. A 2D object is a sum or a network, whose parameters are not
colours, so it keeps its profile and its rendered layer is converted.
"""

import base64
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from renderkit.errors import InputError
from renderkit.io.images.profiles import convert_colors, count_out_of_gamut, same_color_space
from renderkit.io.tensors import read_tensors
from renderkit.primitives.base import Primitive
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.fields import FileColor
from renderkit.scene.module import Scene, get_background, get_color_space, set_background
from renderkit.scene.source import SceneSource
from renderkit.scene.srgb_transform import SrgbTransform

_COLOR_CHANNELS = {"colors": slice(None), "template": slice(-1)}


@dataclass(frozen=True)
class _StoredColor:
    """The colour metadata of one object in a model file."""

    profile: bytes | None = None
    emissive: bool = False
    background: list[float] | None = None
    """The background of the file's scene, if it is in the same colour space."""
    in_srgb_scene: bool = False
    """Whether the profile is the object's own, and its scene was sRGB."""


def load_color_space(scene: Scene, source: SceneSource) -> None:
    """Sets a new scene's colour space from its objects' files. Colours from anywhere else are sRGB."""
    stored = {name: _stored_color(source, name, model) for name, model in scene.objects.items()}
    color, background = get_color_space(scene), get_background(scene)
    color.emissive = any(entry.emissive for entry in stored.values())
    profiles = [entry.profile for entry in stored.values()]
    background_profile = next(
        (entry.profile for entry in stored.values() if entry.background == background), None
    )
    if background is not None and set(background) not in ({0}, {1}):  # black and white suit any profile
        profiles.append(background_profile)
    shared = all(same_color_space(profiles[0], profile) for profile in profiles)
    if shared and not any(entry.in_srgb_scene for entry in stored.values()):
        color.profile = next(filter(None, profiles), None)
    else:
        _convert_objects(scene, {name: entry.profile for name, entry in stored.items()}, background_profile)


def convert_to_srgb(scene: Scene) -> None:
    """Converts a scene from its profile to sRGB, in place. It then has no profile."""
    color = get_color_space(scene)
    _convert_objects(scene, dict.fromkeys(scene.objects, color.profile), color.profile)
    color.profile = None


def convert_models_to_srgb(models: Mapping[str, Primitive3D], profile: bytes | None) -> None:
    """Converts 3D objects' colours from their scene's profile to sRGB, in place."""
    if profile and not same_color_space(profile, None):
        for name, model in models.items():
            _convert_arrays(model, profile, f"objects.{name}")


def color_header(scene: Scene) -> dict[str, Any]:
    """The keys of a model file's header that describe the scene's colours."""
    color = get_color_space(scene)
    header = {
        "profile": color.profile and base64.b64encode(color.profile).decode(),
        "object_profiles": {
            name: base64.b64encode(transform.profile).decode() for name, transform in color.transforms.items()
        },
        "emissive": color.emissive,
    }
    return {key: value for key, value in header.items() if value}


def _stored_color(source: SceneSource, name: str, model: Primitive) -> _StoredColor:
    spec = source.spec.objects[name]
    path = source.path(spec.file) if spec.file else None
    if path and not spec.can_open(path):
        return _read_color(path, name, spec.type)
    color = spec.read_color(path) if path else FileColor()
    return _StoredColor(color.profile, _is_emissive(model) if color.emissive is None else color.emissive)


def _read_color(path: Path, name: str, type: str) -> _StoredColor:
    """Reads an object's colour metadata from a model file's header."""
    header = read_tensors(path, "model", header_only=True)[1]
    if not header:
        return _StoredColor()
    try:
        names = [key for key, block in header["scene"]["objects"].items() if block["type"] == type]
        object_profile = header.get("object_profiles", {}).get(name if name in names else names[0])
        profile = base64.b64decode(object_profile or header.get("profile", "")) or None
        background = None if object_profile else header["scene"].get("image", {}).get("background")
    except (ValueError, TypeError, LookupError, AttributeError):
        raise InputError(f"{path}: its header is damaged") from None
    return _StoredColor(profile, header.get("emissive") is True, background, bool(object_profile))


def _is_emissive(model: Primitive) -> bool:
    """Whether any primitive has zero alpha, and so adds light without coverage."""
    alphas = model.arrays().get("alphas")
    return alphas is not None and bool((alphas == 0).any())


def _convert_objects(
    scene: Scene, profiles: Mapping[str, bytes | None], background_profile: bytes | None
) -> None:
    """Converts the objects and the background from these profiles to sRGB. None stands for sRGB."""
    for name, profile in profiles.items():
        if profile is None or same_color_space(profile, None):
            continue
        if isinstance(model := scene.objects[name], Primitive3D):
            _convert_arrays(model, profile, f"objects.{name}")
        else:
            get_color_space(scene).transforms[name] = SrgbTransform(profile)
    background = get_background(scene)
    if background and set(background) not in ({0}, {1}) and background_profile:
        converted = convert_colors(np.array(background, np.float32), background_profile)
        set_background(scene, converted.clip(min=0).tolist())


@torch.no_grad()
def _convert_arrays(model: Primitive, profile: bytes, name: str) -> None:
    """Converts the primitives' colours, and those of a volume's voxels, to sRGB in place."""
    clipped = 0
    for key, array in model.arrays().items():
        if key in _COLOR_CHANNELS:
            colors = array[..., _COLOR_CHANNELS[key]]
            converted = convert_colors(colors.cpu().numpy(), profile)
            clipped += count_out_of_gamut(np.minimum(converted, 1))
            colors.copy_(torch.from_numpy(converted.clip(min=0)))
    if clipped:
        warnings.warn(f"{name}: clipped {clipped:,} colour(s) to the gamut of sRGB", stacklevel=2)
