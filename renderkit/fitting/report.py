"""Scoring a finished fit, and the pictures that show how it went."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from renderkit import ops
from renderkit.compare import alike, difference, psnr
from renderkit.fitting.run_folder import Record
from renderkit.fitting.setup import Setup
from renderkit.io.files import replacing
from renderkit.io.images import write_picture
from renderkit.io.picture import Floats, Picture

# A panel of compare.png is at most this many pixels a side.
_PANEL_SIDE = 2048


def fit_psnr(setup: Setup, drawn: Picture) -> float:
    """Of the saved picture, over what the fit was asked to match: premultiplied, and weighted by the mask."""
    saved, target = alike(drawn if setup.picture.floating else drawn.as_8_bit(), setup.picture)
    return psnr(saved.premultiplied(), target.premultiplied(), setup.job.weights, setup.goal.data_range)


def scores(setup: Setup, drawn: Picture) -> dict[str, float]:
    """`psnr` and `ssim` are what any library finds between render.png and the target, as they are stored."""
    saved, target = alike(
        drawn.as_8_bit(), setup.picture.clipped() if setup.picture.floating else setup.picture
    )
    ssim = ops.ssim(*(torch.from_numpy(one.pixels).to(setup.goal.values.device) for one in (saved, target)))
    stored = psnr(saved.pixels, target.pixels)
    plain = not (target.has_alpha or setup.picture.floating or setup.job.weights is not None)
    return {"psnr": stored, "ssim": ssim.item(), "fit_psnr": stored if plain else fit_psnr(setup, drawn)}


def write_comparison(path: Path, target: Picture, drawn: Picture) -> None:
    """Target, result and error, side by side; one above another if the picture is a wide strip."""
    target, drawn = target.clipped(), drawn.clipped()
    factor = math.ceil(max(target.size) / _PANEL_SIDE)
    panels = [one.on_checks().pixels for one in (target, drawn, difference(drawn, target).heatmap())]
    axis = 0 if target.size[0] > 2 * target.size[1] else 1
    write_picture(path, Picture(np.concatenate([_shrunk(panel, factor) for panel in panels], axis)))


def _shrunk(pixels: Floats, factor: int) -> Floats:
    if factor == 1:
        return pixels
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    return torch.nn.functional.avg_pool2d(planes, factor, ceil_mode=True)[0].permute(1, 2, 0).numpy()


def write_curves(path: Path, log: Sequence[Record]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3), dpi=100)
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.17, top=0.89, wspace=0.27)
    steps = [record["step"] for record in log]
    titles = {"psnr": "PSNR (dB)", "loss": "log10 of the loss", "count": "Count"}
    for axes, (key, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        values = np.array([record[key] for record in log], float)
        if key == "loss":
            values = np.log10(values, out=np.full_like(values, np.nan), where=values > 0)
        axes.plot(steps, values, marker="." if len(log) < 50 else "", color="#2a6fdb")
        axes.set(title=title, xlabel="Step")
        axes.grid(alpha=0.3)
    with replacing(path) as temporary:
        figure.savefig(temporary)
