"""SSIM as Wang et al. (2004) write it, window by window."""

import torch


def _taps(length):
    half = min(5, (length - 1) // 2)
    heights = torch.exp(-(torch.arange(-half, half + 1, dtype=torch.float64) ** 2) / (2 * 1.5**2))
    return heights / heights.sum()


def ssim(a, b, data_range=1.0):
    window = torch.outer(_taps(a.shape[-3]), _taps(a.shape[-2]))
    a, b = (image.unfold(-3, len(window), 1).unfold(-3, window.shape[1], 1) for image in (a, b))

    def mean(values):
        return (values * window).sum((-2, -1), keepdim=True)

    m, n = mean(a), mean(b)
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    numerator = (2 * m * n + c1) * (2 * mean((a - m) * (b - n)) + c2)
    denominator = (m * m + n * n + c1) * (mean((a - m) ** 2) + mean((b - n) ** 2) + c2)
    return (numerator / denominator).mean((-5, -4, -3, -2, -1))
