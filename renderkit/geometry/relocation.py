"""The relocation of 3DGS-MCMC (Kheradmand et al., 2024): which Gaussians are copied, and how they shrink."""

import functools
import math

import torch
from torch import Tensor

MAX_COPIES = 51
"""More copies of a Gaussian than this take the size that this many would."""


def sample_rows(
    weights: Tensor, alive: Tensor, count: int, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Samples `count` live rows with replacement, in proportion to their weights. One row must be alive.

    Returns the samples, and how often each row is among them. The weights become integers, so that every
    rank samples the same; and unlike `torch.multinomial`, this takes over 2²⁴ rows.
    """
    weights = weights.nan_to_num(0, 0, 0)
    pdf = ((weights / weights.max().clamp(min=1e-30) * 2**24).long() + 1) * alive
    cdf = pdf.cumsum(0)
    uniforms = torch.rand(count, generator=generator, device=weights.device, dtype=torch.float64)
    samples = torch.searchsorted(cdf, (uniforms * cdf[-1]).long(), right=True)
    return samples, torch.zeros_like(pdf).index_add_(0, samples, torch.ones_like(samples))


def relocated_opacity_and_scale(opacities: Tensor, n_copies: Tensor) -> tuple[Tensor, Tensor]:
    """The opacity, and the factor on the scales, with which that many copies render what one Gaussian did.

    The copies' alpha, 1 - (1 - o g)ⁿ for the falloff g, is to be the same at the centre, and to have the same
    integral along a line through it. In the binomial series, gᵏ has 1 / √k of the integral of g.
    """
    n_copies, original = n_copies.clamp(max=MAX_COPIES), opacities.double().clamp(min=1e-9)
    each = 1 - (1 - original) ** (1 / n_copies.double())
    powers = torch.arange(1, MAX_COPIES + 1, device=n_copies.device)
    integral = (_binomial_series(n_copies.device)[n_copies] * each[:, None] ** powers).sum(1)
    return each.float(), (original / integral).float()


@functools.cache
def _binomial_series(device: torch.device) -> Tensor:
    terms = [
        [math.comb(n, k) * (-1) ** (k + 1) / math.sqrt(k) for k in range(1, MAX_COPIES + 1)]
        for n in range(MAX_COPIES + 1)
    ]
    return torch.tensor(terms, dtype=torch.float64, device=device)
