"""The hash-grid call of StyleNeRF (Gu et al., 2022)."""

from collections.abc import Sequence

from torch import Tensor

from renderkit.ops.hashgrid import encode

__all__ = ["hash_sample"]


def hash_sample(
    x: Tensor,
    h: Tensor,
    offsets: Tensor | Sequence[int],
    beta: float = 2,
    base_res: int = 16,
    calc_grad: bool = True,
    mode: str = "fast_hash",
) -> Tensor:
    """Encodes `x`, `(B, N, D)`, with the tables `h`, `(B, offsets[-1], C)`, as `(B, N, L * C)`.

    `beta` and `base_res` are the `growth` and `base_resolution` of `ops.hashgrid`. The points get a gradient
    only with `calc_grad`.
    """
    if not calc_grad and isinstance(x, Tensor):
        x = x.detach()
    return encode(x, h, offsets, beta, base_res, mode, ("h", "beta", "base_res"))
