"""Scoring a finished fit, and the picture that shows it beside its target."""

import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from renderkit import ops
from renderkit.compare import difference, match_channels, psnr
from renderkit.fitting.setup import Setup
from renderkit.io.images.buffer import CHECKER_SIZE, ImageBuffer
from renderkit.io.images.writer import write_uint8_png
from renderkit.io.threads import map_row_chunks

# A panel of compare.png is at most this many pixels a side.
_PANEL_SIDE = 2048


def fit_psnr(setup: Setup, drawn: ImageBuffer) -> float:
    """Of the saved picture, over what the fit was asked to match: premultiplied, and weighted by the mask."""
    saved, target = match_channels(drawn if setup.picture.is_float else drawn.round_to_8_bit(), setup.picture)
    return psnr(saved.premultiply(), target.premultiply(), setup.job.weights, setup.goal.data_range)


def scores(setup: Setup, drawn: ImageBuffer) -> dict[str, float]:
    """`psnr` and `ssim` are what any library finds between render.png and the target, as they are stored."""
    saved, target = match_channels(
        drawn.round_to_8_bit(), setup.picture.clip() if setup.picture.is_float else setup.picture
    )
    ssim = ops.ssim(*(torch.from_numpy(one.pixels).to(setup.goal.values.device) for one in (saved, target)))
    stored = psnr(saved.pixels, target.pixels)
    plain = not (target.has_alpha or setup.picture.is_float or setup.job.weights is not None)
    return {"psnr": stored, "ssim": ssim.item(), "fit_psnr": stored if plain else fit_psnr(setup, drawn)}


def write_comparison(path: Path, target: ImageBuffer, drawn: ImageBuffer) -> None:
    """Target, result and error, side by side; one above another if the picture is a wide strip."""
    factor = math.ceil(max(target.size) / _PANEL_SIDE)
    target, drawn = target.fold_emission_into_alpha(), drawn.fold_emission_into_alpha()

    def panels(rows: slice) -> list[NDArray[np.uint8]]:
        wanted, found = (ImageBuffer(one.pixels[rows]).clip() for one in (target, drawn))
        pictures = wanted, found, difference(found, wanted).heatmap()
        # Pillow's box filter: imageio does not resize.
        return [
            np.asarray(Image.fromarray(one.over_checkerboard().to_uint8()).reduce(factor)) for one in pictures
        ]

    bands = map_row_chunks(panels, target.pixels.shape, math.lcm(factor, 2 * CHECKER_SIZE))
    axis = 0 if target.size[0] > 2 * target.size[1] else 1
    levels = np.concatenate([np.concatenate(panel) for panel in zip(*bands, strict=True)], axis)
    write_uint8_png(path, levels, drawn.profile)
