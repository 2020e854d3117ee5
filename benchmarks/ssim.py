"""`ops.ssim`, beside the same maths as convolutions in plain float32 torch, in the same run."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.floors import Cost, both_works, words_in
from benchmarks.meter import both_passes
from benchmarks.workload import Case, Rival, Workloads
from renderkit import ops

# From csrc/ssim/math.h, with 16 for a symmetric filter of 11 taps. Forward: the moments 5, four of them along
# two axes 128, the score 20. Backward: the slopes 15, three of them along two axes 96, the gradient 6.
WINDOW = Cost(153, 117)


def windows(height: int, width: int) -> int:
    """Of an RGB picture."""
    return 3 * (height - 10) * (width - 10)


def _plain(a: Tensor, b: Tensor) -> Tensor:
    taps = torch.softmax(-0.5 * ((torch.arange(11, device=a.device) - 5) / 1.5) ** 2, 0)
    planes = torch.cat([a, b, a * a + b * b, a * b], 2).permute(2, 0, 1)[None]
    for window in (taps.view(-1, 1), taps.view(1, -1)):
        planes = functional.conv2d(planes, window.expand(planes.shape[1], 1, -1, -1), groups=planes.shape[1])
    m, n, squares, products = planes.chunk(4, 1)
    light = (2 * m * n + 0.01**2) / (m * m + n * n + 0.01**2)
    return (light * (2 * (products - m * n) + 0.03**2) / (squares - m * m - n * n + 0.03**2)).mean()


def build(height: int, width: int, device: torch.device) -> Case:
    """The floor reads both pictures, and writes the gradient of one."""
    a, b = torch.rand(2, height, width, 3, generator=torch.Generator().manual_seed(0)).to(device)
    a = a.clone()
    ours, plain = (both_passes([a], partial(score, a, b)) for score in (ops.ssim, _plain))
    works = both_works(words_in(a, b), words_in(a), windows(height, width), WINDOW)
    return Case(f"{width}x{height}, RGB", ours, works, rival=Rival("plain torch", torch.__version__, plain))


WORKLOADS: Workloads = {"ssim_800": partial(build, 800, 800), "ssim_1080p": partial(build, 1080, 1920)}
