from typing import NamedTuple

from torch import Tensor


class Frame(NamedTuple):
    """What a scene or an object draws."""

    color: Tensor
    """`(H, W, C)`, over the background. With none, it is premultiplied by `alpha`."""
    alpha: Tensor
    """`(H, W)`: how much of each pixel the objects cover."""
    depth: Tensor
    """`(H, W)`: the expected camera z; 0 where empty, and for objects in the picture's plane."""
