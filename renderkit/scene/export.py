"""Exports a scene's objects as the contents of a splat file or a point cloud."""

import warnings
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch

from renderkit.geometry.axes import Axis
from renderkit.geometry.sim3 import Similarity
from renderkit.io.clouds import Cloud
from renderkit.io.images.buffer import Floats
from renderkit.io.splats import Splats
from renderkit.primitives.base3d import concat_arrays
from renderkit.primitives.cloud.model import CloudPrimitive
from renderkit.primitives.gaussians3d.export import as_splats
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.primitives.gaussians3d.schema import FILE_UP, Gaussians3DSpec
from renderkit.scene.build import build_scene
from renderkit.scene.color import convert_to_srgb
from renderkit.scene.module import Scene
from renderkit.scene.source import SceneSource


@torch.no_grad()
def export_splats(source: SceneSource) -> tuple[Splats, Floats]:
    """Merges the objects, with transforms baked in and -y up. Also returns the untransformed means."""
    for name, spec in source.spec.objects.items():
        if not isinstance(spec, Gaussians3DSpec):
            raise source.error(
                ("objects", name), f"has the type {spec.type}, and a splat file holds only gaussians3d"
            )
    scene = build_scene(source, torch.device("cpu"))
    convert_to_srgb(scene)
    models = {name: model for name, model in scene.objects.items() if isinstance(model, Gaussians3D)}
    if not models:
        return (empty := Splats.empty(0, 0)), empty.means
    return merge_splats(models), torch.cat([model.means for model in models.values()]).numpy()


@torch.no_grad()
def merge_splats(models: Mapping[str, Gaussians3D], to_file: Similarity | None = None) -> Splats:
    """The objects as one set of splats, with transforms baked in: and then `to_file`, or else with -y up."""
    arrays = [
        model.transformed_arrays(to_file.compose(model.to_world)) if to_file else model.baked_arrays(FILE_UP)
        for model in models.values()
    ]
    return as_splats(arrays, _majority_spec(models))


@torch.no_grad()
def scene_splats(scene: Scene, to_file: Similarity) -> Splats | None:
    """The scene under a transform, as one set of splats. None unless all its objects are 3D Gaussians."""
    models = {name: model for name, model in scene.objects.items() if isinstance(model, Gaussians3D)}
    return merge_splats(models, to_file) if len(models) == len(scene.objects) else None


@torch.no_grad()
def merge_clouds(models: Mapping[str, CloudPrimitive]) -> Cloud:
    """CPU objects as one cloud, with transforms baked in. Its up is z if theirs is, as in a survey, or y."""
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


def _majority_spec(models: Mapping[str, Gaussians3D]) -> Gaussians3DSpec:
    """A spec with the `antialiased` and `blur` that most splats have. A warning names the other objects."""
    filters = {name: (model.spec.antialiased, model.spec.blur) for name, model in models.items()}
    counts = Counter[tuple[bool, float]]()
    for name, model in models.items():
        counts[filters[name]] += model.count
    (((antialiased, blur), count),) = counts.most_common(1)
    if others := [name for name in models if filters[name] != (antialiased, blur) and models[name].count]:
        warnings.warn(
            f"only some of the objects have `antialiased: {str(antialiased).lower()}` and `blur: {blur:g}`, "
            f"which one file states for all; the {counts.total() - count:,} splat(s) of "
            f"{', '.join(others)} will look different, unless they get a file of their own",
            stacklevel=2,
        )
    return Gaussians3DSpec(type="gaussians3d", antialiased=antialiased, blur=blur)
