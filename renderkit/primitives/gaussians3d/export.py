"""3D Gaussians as the contents of a splat file."""

from collections.abc import Sequence

from renderkit.io.splats import Splats
from renderkit.primitives.base import Tensors
from renderkit.primitives.gaussians3d.model import op_arrays


def as_splats(objects: Sequence[Tensors], antialiased: bool) -> Splats:
    means, quats, scales, opacities, colors, harmonics = (
        array.detach().contiguous().cpu().numpy() for array in op_arrays(objects)
    )
    return Splats(means, quats, scales, opacities, colors, harmonics, antialiased)
