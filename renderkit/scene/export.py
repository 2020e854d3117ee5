"""A scene as the contents of a splat file."""

import warnings

import torch

from renderkit.io.splats import Splats
from renderkit.primitives.gaussians3d.export import as_splats
from renderkit.primitives.gaussians3d.model import Model
from renderkit.primitives.gaussians3d.schema import FILE_UP, Spec
from renderkit.scene.build import build_scene
from renderkit.scene.source import Source


@torch.no_grad()
def splats_of(source: Source) -> Splats:
    """All its objects in one, with their transforms applied, the way up that splat files are."""
    for name, spec in source.spec.objects.items():
        if not isinstance(spec, Spec):
            raise source.error(
                ("objects", name), f"has the type {spec.type}, and a splat file holds only gaussians3d"
            )
    scene = build_scene(source, torch.device("cpu"))
    models = [model for _, model in scene.objects.items() if isinstance(model, Model)]
    if not models:
        return Splats.empty(0, 0)
    antialiased = all(model.spec.antialiased for model in models)
    if not antialiased and any(model.spec.antialiased for model in models):
        warnings.warn("only some of the objects are `antialiased`, which one file cannot say", stacklevel=2)
    return as_splats([model.baked_arrays(FILE_UP) for model in models], antialiased)
