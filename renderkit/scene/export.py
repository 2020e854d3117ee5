"""Exports a scene of 3D Gaussians as the contents of a splat file."""

import warnings
from collections import Counter
from collections.abc import Mapping

import torch

from renderkit.io.images.buffer import Floats
from renderkit.io.splats import Splats
from renderkit.primitives.gaussians3d.export import as_splats
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.primitives.gaussians3d.schema import FILE_UP, Gaussians3DSpec
from renderkit.scene.build import build_scene
from renderkit.scene.color import convert_to_srgb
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
    splats = as_splats([model.baked_arrays(FILE_UP) for model in models.values()], _majority_spec(models))
    return splats, torch.cat([model.means for model in models.values()]).numpy()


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
