"""The view with which `convert` opens a page: a scene's own camera, or else one that frames the splats."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from renderkit.geometry.sim3 import Similarity
from renderkit.io.page import PageView
from renderkit.io.splats import Splats
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.primitives.gaussians3d.schema import Gaussians3DSpec
from renderkit.reconstruct.inputs import SplatInput
from renderkit.scene.module import Scene, get_background, get_camera
from renderkit.scene.page_view import page_view, transform_view
from renderkit.scene.schema import DEFAULT_SIZE, ImageSpec


def opening_view(
    inputs: Sequence[SplatInput],
    transforms: Sequence[Similarity],
    levels: Sequence[Similarity],
    merged: Splats,
) -> PageView:
    """The first camera that a scene places, under its input's transform; or else one that frames `merged`.

    `levels` are the transforms without `--rotate`. They give the camera's up, so that the rotation shows.
    """
    for item, transform, level in zip(inputs, transforms, levels, strict=True):
        camera = get_camera(item.scene) if item.scene else None
        if item.scene and camera and (camera.spec.position or camera.spec.viewmat or camera.spec.keyframes):
            view = page_view(item.scene)
            return replace(transform_view(view, transform), up=transform_view(view, level).up)
    spec = Gaussians3DSpec(type="gaussians3d", up=list(merged.up))
    model = Gaussians3D(spec, {key: torch.from_numpy(array) for key, array in merged.arrays().items()})
    first = next((item.scene for item in inputs if item.scene), None)
    size, background = (
        (first.size, get_background(first)) if first else (DEFAULT_SIZE, ImageSpec().background)
    )
    return page_view(Scene({"splats": model}, size, background), model.to_world.inverse())
