"""`renderkit.compat.gsplat` and its submodules, with the shapes of gsplat 1.4, which nerfstudio pins.

A Gaussian has one radius there, for which we take the larger of its two.
"""

from typing import Any

from torch import Tensor

from renderkit.compat import gsplat
from renderkit.compat.gsplat import namespace

__version__ = "1.4.0"

# `covars` is 1.4's last argument, and 1.5 put `segmented` in its place.
_COVARS_POSITION = 24


def rasterization(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """`renderkit.compat.gsplat.rasterization`, with `meta["radii"]` as `(C, N)`, or packed `(nnz,)`."""
    if len(args) > _COVARS_POSITION:
        args = (*args[:_COVARS_POSITION], False, *args[_COVARS_POSITION:])
    image, alpha, meta = gsplat.rasterization(*args, **kwargs)
    meta["radii"] = meta["radii"].amax(-1)
    return image, alpha, meta


def fully_fused_projection(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """`renderkit.compat.gsplat.fully_fused_projection`, with one radius a Gaussian and no `batch_ids`."""
    *ids, radii, means2d, depths, conics, compensations = gsplat.fully_fused_projection(*args, **kwargs)
    return *ids[1:], radii.amax(-1), means2d, depths, conics, compensations


namespace.populate(
    __name__,
    gsplat._PRESENT
    | {
        "rasterization": rasterization,
        "fully_fused_projection": fully_fused_projection,
        "__version__": __version__,
    },
)
