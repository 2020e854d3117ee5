"""`ops.ssim`, beside the same maths as convolutions in plain float32 torch, in the same run."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import milliseconds, peak_mib
from renderkit import ops

HEADER = ["workload", "ms", "MiB", "plain torch, ms", "plain torch / ours"]
SIZES = {"ssim_800": (800, 800), "ssim_1080p": (1080, 1920)}


def _plain(a: Tensor, b: Tensor) -> Tensor:
    taps = torch.softmax(-0.5 * ((torch.arange(11, device=a.device) - 5) / 1.5) ** 2, 0)
    planes = torch.cat([a, b, a * a + b * b, a * b], 2).permute(2, 0, 1)[None]
    for window in (taps.view(-1, 1), taps.view(1, -1)):
        planes = functional.conv2d(planes, window.expand(planes.shape[1], 1, -1, -1), groups=planes.shape[1])
    m, n, squares, products = planes.chunk(4, 1)
    light = (2 * m * n + 0.01**2) / (m * m + n * n + 0.01**2)
    return (light * (2 * (products - m * n) + 0.03**2) / (squares - m * m - n * n + 0.03**2)).mean()


def row(name: str, device: torch.device) -> list[str]:
    a, b = torch.rand(2, *SIZES[name], 3, generator=torch.Generator().manual_seed(0)).to(device)
    leaf = a.clone().requires_grad_()

    def times(score: Callable[[Tensor, Tensor], Tensor]) -> list[float]:
        calls = (lambda: score(a, b)), (lambda: torch.autograd.grad(score(leaf, b), leaf))
        return [milliseconds(call, device) for call in calls]

    ours, plain = times(ops.ssim), times(_plain)
    ratios = [their / our for their, our in zip(plain, ours, strict=True)]
    cells = [" / ".join(f"{value:.3g}" for value in pair) for pair in (ours, plain, ratios)]
    memory = peak_mib(lambda: torch.autograd.grad(ops.ssim(leaf, b), leaf), device)
    return [name, cells[0], f"{memory:.1f}", *cells[1:]]
