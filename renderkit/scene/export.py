"""Exports a scene's objects as the contents of a splat file or a point cloud."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from renderkit.errors import InputError
from renderkit.geometry.axes import Axis
from renderkit.geometry.sim3 import Similarity
from renderkit.io.clouds import Cloud
from renderkit.io.splats import Splats
from renderkit.io.splats.data import MIN_SCALE
from renderkit.primitives.base3d import concat_arrays
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.fields import warn_of_keyframes
from renderkit.primitives.gaussians3d.export import as_splats
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.primitives.gaussians3d.schema import FILE_UP, Gaussians3DSpec
from renderkit.scene.module import Scene, get_to_capture
from renderkit.scene.screen_filter import majority_filter

TO_FILE_UP = Similarity.upright(FILE_UP).inverse()
"""The rotation from a scene's coordinates, with y up, to a splat file's, with -y up."""

# In distances from the cameras to the subject. Further out, float32 is coarser than about a pixel.
_MAX_OFFSET = 1e4


def gaussian_models(scene: Scene) -> dict[str, Gaussians3D]:
    """The scene's objects by name, if they are all 3D Gaussians, and else none."""
    models = {name: model for name, model in scene.objects.items() if isinstance(model, Gaussians3D)}
    return models if len(models) == len(scene.objects) else {}


def capture_frame(scene: Scene, path: Path, option: str, then: Similarity | None = None) -> Similarity:
    """The transform to the scene's capture, followed by `then`. Messages name `path` and the `option`."""
    if not (to_capture := get_to_capture(scene)):
        raise InputError(f"{path}: {option} needs a scene that has a `scene_to_capture`")
    to_file = then.compose(to_capture) if then else to_capture
    if max(map(abs, to_file.translation)) > _MAX_OFFSET * to_file.scale:
        warnings.warn(
            f"{path}: loses detail, as the capture lies too far from its origin for 32 bits", stacklevel=5
        )
    return to_file


@torch.no_grad()
def merge_splats(models: Mapping[str, Gaussians3D], to_file: Similarity | None = None) -> Splats:
    """The objects as one set of splats, with transforms baked in: and then `to_file`, or else with -y up."""
    warn_of_keyframes({name: model.spec for name, model in models.items()}, "a file of splats")
    arrays = [
        model.transformed_arrays(to_file.compose(model.to_world)) if to_file else model.baked_arrays(FILE_UP)
        for model in models.values()
    ]
    filters = {name: ((m.spec.antialiased, m.spec.blur), m.count) for name, m in models.items()}
    antialiased, blur = majority_filter(filters, "objects")
    return as_splats(arrays, Gaussians3DSpec(type="gaussians3d", antialiased=antialiased, blur=blur))


def transform_splats(splats: Splats, transform: Similarity) -> Splats:
    """The splats under a transform, with their SH rotated too. Their `up` is left as it is."""
    arrays: dict[str, Any] = {
        key: apply(torch.from_numpy(array), transform).contiguous().numpy()
        for key, array in splats.arrays().items()
        if (apply := Gaussians3D.PARAMETERS[key].transform)
    }
    return replace(splats, **arrays | {"scales": np.maximum(arrays["scales"], MIN_SCALE)})


@torch.no_grad()
def scene_splats(scene: Scene, to_file: Similarity) -> Splats | None:
    """The scene under a transform, as one set of splats. None unless all its objects are 3D Gaussians."""
    return merge_splats(models, to_file) if (models := gaussian_models(scene)) else None


@torch.no_grad()
def merge_clouds(models: Mapping[str, CloudPrimitive]) -> Cloud:
    """CPU objects as one cloud, with transforms baked in. Its up is z if theirs is, as in a survey, or y."""
    warn_of_keyframes({name: model.spec for name, model in models.items()}, "a point cloud")
    up: Axis = "z" if all(model.spec.up == "z" for model in models.values()) else "y"
    positions, objects = [], []
    for model in models.values():
        to_file = Similarity.upright(up).inverse().compose(model.to_world)
        positions.append(to_file.apply(model.positions.detach()))  # in float64, for map coordinates
        objects.append({"normals": torch.zeros_like(model.positions)} | model.transformed_arrays(to_file))
    colors, normals, radii, opacities = (
        array.detach().numpy()
        for array in concat_arrays(objects, ("colors", "normals", "radii", "opacities"))
    )
    in_pixels = any(model.in_pixels for model in models.values())
    losses = {
        "drops the opacities of {:,} point(s)": (opacities != 1).sum(),
        "drops the radii of {:,} point(s), as it cannot state pixels": len(radii) * in_pixels,
        "clips colours to [0, 1] in {:,} point(s)": ((colors < 0) | (colors > 1)).any(1).sum(),
    }
    if lost := [text.format(count) for text, count in losses.items() if count]:
        warnings.warn(f"a point cloud's file {'; '.join(lost)}. A .safetensors keeps all", stacklevel=2)
    return Cloud(
        np.concatenate(positions),
        np.broadcast_to(colors, (len(colors), 3)).clip(0, 1),
        normals if normals.any() else None,
        None if in_pixels else radii,
        up,
    )
