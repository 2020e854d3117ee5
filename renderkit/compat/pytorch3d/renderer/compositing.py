"""The three ways to composite fragments, with weights that the caller computes.

Each takes `pointsidx` `(N, K, H, W)`, nearest first and with -1 in any empty slot, `alphas` of that shape,
and the packed features `pt_clds` `(C, P)`. It returns `(N, C, H, W)`. Gradients reach the alphas and the
features.
"""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from renderkit.ops.checks import TensorChecker
from renderkit.ops.grouping import check_index

# As kMinAlphaSum in csrc/points/math.h.
_MIN_ALPHA_SUM = 1e-4


def alpha_composite(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    """Composites front to back: each feature is weighted by its alpha and the transmittance before it."""
    return _composite(pointsidx, alphas, pt_clds, _alpha_weights)


def norm_weighted_sum(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    """The mean of the features, weighted by the alphas."""
    return _composite(
        pointsidx, alphas, pt_clds, lambda a: a / a.sum(-1, keepdim=True).clamp(min=_MIN_ALPHA_SUM)
    )


def weighted_sum(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    """The sum of the features, weighted by the alphas."""
    return _composite(pointsidx, alphas, pt_clds, lambda a: a)


def _alpha_weights(alphas: Tensor) -> Tensor:
    return alphas * pad(1 - alphas[..., :-1], (1, 0), value=1.0).cumprod(-1)


def _composite(index: Tensor, alphas: Tensor, features: Tensor, weigh: Callable[[Tensor], Tensor]) -> Tensor:
    """Sums each pixel's features, times `weigh` of its alphas, and stores no feature for each fragment."""
    checker = TensorChecker(batch=False)
    alphas = checker.check(
        "alphas", alphas.permute(0, 2, 3, 1) if alphas.ndim == 4 else alphas, tuple("BHWK")
    )
    features = checker.check("pt_clds", features, ("C", "P"))
    channels, count = features.shape
    if index.ndim != 4 or index.permute(0, 2, 3, 1).shape != alphas.shape:
        raise ValueError(f"pointsidx: expected the shape of the alphas, got {tuple(index.shape)}")
    index = check_index("pointsidx", index.permute(0, 2, 3, 1), features.device)
    if index.numel() and (highest := int(index.max())) >= count:
        raise ValueError(f"pointsidx: {highest} is out of range for {count} points")
    empty = index < 0
    sums = embedding_bag(
        index.long().masked_fill(empty, count).flatten(0, 2),
        pad(features.T, (0, 0, 0, 1)),
        mode="sum",
        per_sample_weights=weigh(alphas.masked_fill(empty, 0)).flatten(0, 2).float(),
        padding_idx=count,
    )
    return sums.view(*alphas.shape[:3], channels).permute(0, 3, 1, 2)
