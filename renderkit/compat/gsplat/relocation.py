"""The opacity and scales of a relocated Gaussian: equation 9 of 3DGS-MCMC (Kheradmand et al., 2024)."""

import torch
from torch import Tensor

from renderkit.geometry.relocation import relocated_opacity_and_scale
from renderkit.ops.checks import TensorChecker


@torch.no_grad()
def compute_relocation(
    opacities: Tensor, scales: Tensor, ratios: Tensor, binoms: Tensor
) -> tuple[Tensor, Tensor]:
    """The opacities `(N,)` and scales `(N, 3)` with which `ratios` copies render what each Gaussian did.

    All are activated values. A ratio counts as at least 1, and at most 51 or the side of `binoms`. That
    table's values are not read: the alternating sum is taken in float64, from exact coefficients.
    """
    checker = TensorChecker(batch=False)
    checker.check("opacities", opacities, ("N",))
    checker.check("scales", scales, ("N", 3))
    copies = checker.check("ratios", ratios, ("N",)).clamp(1, len(binoms)).long()
    shared, factors = relocated_opacity_and_scale(opacities, copies)
    return shared.to(opacities.dtype), scales * factors[:, None].to(scales.dtype)
