"""Workloads for SSIM, beside the same maths as float32 convolutions in plain torch, timed in the same run."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import make_passes
from benchmarks.roofline import Flops, count_words, minimum_work
from benchmarks.workload import Builders, LivePeer, Workload
from renderkit import ops

# Per window, counted in csrc/ssim/math.h, with 16 for a symmetric filter of 11 taps. Forward: the moments 5,
# filtering four of them along two axes 128, the score 20. Backward: the partial derivatives 15, filtering
# three of them along two axes 96, the gradient 6.
WINDOW_FLOPS = Flops(153, 117)


def count_windows(height: int, width: int) -> int:
    """Counts the 11x11 windows that fit in an RGB image, over all channels."""
    return 3 * (height - 10) * (width - 10)


def _torch_ssim(a: Tensor, b: Tensor) -> Tensor:
    taps = torch.softmax(-0.5 * ((torch.arange(11, device=a.device) - 5) / 1.5) ** 2, 0)
    planes = torch.cat([a, b, a * a + b * b, a * b], 2).permute(2, 0, 1)[None]
    for window in (taps.view(-1, 1), taps.view(1, -1)):
        planes = functional.conv2d(planes, window.expand(planes.shape[1], 1, -1, -1), groups=planes.shape[1])
    mu_a, mu_b, squares, products = planes.chunk(4, 1)
    luminance = (2 * mu_a * mu_b + 0.01**2) / (mu_a * mu_a + mu_b * mu_b + 0.01**2)
    return (
        luminance * (2 * (products - mu_a * mu_b) + 0.03**2) / (squares - mu_a * mu_a - mu_b * mu_b + 0.03**2)
    ).mean()


def build(height: int, width: int, device: torch.device) -> Workload:
    """An SSIM workload. Its floor reads both images and writes the gradient of one."""
    a, b = torch.rand(2, height, width, 3, generator=torch.Generator().manual_seed(0)).to(device)
    a = a.clone()
    ours, plain = (make_passes([a], partial(score, a, b)) for score in (ops.ssim, _torch_ssim))
    work = minimum_work(count_words(a, b), count_words(a), count_windows(height, width), WINDOW_FLOPS)
    return Workload(
        f"{width}x{height}, RGB", ours, work, live_peer=LivePeer("plain torch", torch.__version__, plain)
    )


WORKLOADS: Builders = {"ssim_800": partial(build, 800, 800), "ssim_1080p": partial(build, 1080, 1920)}
