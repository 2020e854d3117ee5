"""Conversion of 3D Gaussians to the contents of a splat file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from renderkit.geometry.sim3 import Similarity
from renderkit.io.splats import DEFAULT_UP, Splats
from renderkit.primitives.base import Tensors
from renderkit.primitives.gaussians3d.model import Model, op_arrays
from renderkit.primitives.gaussians3d.schema import Spec


def as_splats(objects: Sequence[Tensors], spec: Spec) -> Splats:
    """Concatenates the objects' arrays into `Splats`, with the screen-space filter of `spec`."""
    means, quats, scales, opacities, colors, harmonics = (
        array.detach().contiguous().cpu().numpy() for array in op_arrays(objects)
    )
    return Splats(means, quats, scales, opacities, colors, harmonics, spec.antialiased, spec.blur)


def with_default_up(splats: Splats) -> Splats:
    """Rotates the splats so that -y is up, for a format that cannot store an up axis."""
    rotation = Similarity.upright(DEFAULT_UP).inverse().compose(Similarity.upright(splats.up))
    arrays: dict[str, Any] = {
        key: moved(torch.from_numpy(array), rotation).contiguous().numpy()
        for key, array in splats.arrays().items()
        if (moved := Model.PARAMETERS[key].moved)
    }
    return replace(splats, **arrays, up=DEFAULT_UP)
