"""Conversion of 3D Gaussians to the contents of a splat file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from renderkit.geometry.sim3 import Similarity
from renderkit.io.splats import DEFAULT_UP, Splats
from renderkit.primitives.base import Tensors
from renderkit.primitives.gaussians3d.model import Gaussians3D, concat_gaussians
from renderkit.primitives.gaussians3d.schema import Gaussians3DSpec


def as_splats(objects: Sequence[Tensors], spec: Gaussians3DSpec) -> Splats:
    """Concatenates the objects' arrays into `Splats`, with the screen-space filter of `spec`."""
    means, quats, scales, opacities, colors, sh_rest = (
        array.detach().contiguous().cpu().numpy() for array in concat_gaussians(objects)
    )
    return Splats(means, quats, scales, opacities, colors, sh_rest, spec.antialiased, spec.blur)


def with_default_up(splats: Splats) -> Splats:
    """Rotates the splats so that -y is up, for a format that cannot store an up axis."""
    rotation = Similarity.upright(DEFAULT_UP).inverse().compose(Similarity.upright(splats.up))
    arrays: dict[str, Any] = {
        key: apply(torch.from_numpy(array), rotation).contiguous().numpy()
        for key, array in splats.arrays().items()
        if (apply := Gaussians3D.PARAMETERS[key].transform)
    }
    return replace(splats, **arrays, up=DEFAULT_UP)
