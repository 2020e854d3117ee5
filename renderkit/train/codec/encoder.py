"""Makes a .g2d file: of a finished fit, of an image at a rate, or as small as a PSNR allows."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from renderkit.io.g2d import parse_g2d
from renderkit.limits import MAX_BPP
from renderkit.primitives.gaussians2d.codec import decode
from renderkit.primitives.gaussians2d.schema import Gaussians2DSpec
from renderkit.scene.module import Scene, render_image
from renderkit.train.codec.backend import CodecBackend, least_bytes
from renderkit.train.codec.strategy import CodecStrategy
from renderkit.train.config import IMAGE_OBJECT, OptionError, validate_options
from renderkit.train.data import Dataset
from renderkit.train.evaluate import image_fit_psnr
from renderkit.train.init import initialize_scene
from renderkit.train.trainer import Trainer

ProgressReport = Callable[[float, str], None]

# The search for a PSNR begins with short fits, which score about this much less than a whole one.
_PILOTS, _PILOT_STEPS, _PILOT_LOSS = 3, 200, 0.45
_FIRST_BPP, _MAX_FITS = 0.5, 10
# The dB that twice the bits give on a photo, and the range that a measured slope is trusted in.
_SLOPE, _SLOPE_RANGE = 3.5, (1.0, 20.0)
# A slope is measured over at least this many octaves of size, and a size grows by at most so many.
_MIN_OCTAVES, _MAX_OCTAVES = 0.2, 3
# An exact fit counts as this many dB over the PSNR.
_MAX_EXCESS = 20
# A whole fit aims this far over the PSNR. If it is within twice that, pruning takes off the excess.
_MARGIN = 0.06
# Pruning bisects over at most this fraction of the bytes, this many times.
_MAX_PRUNED, _BISECTIONS = 0.04, 5


@dataclass(frozen=True)
class Encoding:
    """A file's bytes, and the scene that they decode to."""

    data: bytes
    scene: Scene


def encode_fit(trainer: Trainer, budget: int | None = None) -> Encoding:
    """The file of a fit with `bpp`, or a smaller one. The trainer's scene becomes what that decodes to."""
    began = time.perf_counter()
    data = cast(CodecBackend, trainer.backend).encode(budget)
    trainer.seconds += time.perf_counter() - began
    return _decoded(trainer, data)


def _decoded(trainer: Trainer, data: bytes) -> Encoding:
    ((_, model),), arrays = trainer.scene.objects.items(), decode(parse_g2d(data, "bpp"), "bpp")
    model.set_arrays({key: torch.from_numpy(array).to(trainer.data.device) for key, array in arrays.items()})
    return Encoding(data, trainer.scene)


def encode_to_bpp(data: Dataset, bpp: float, progress: ProgressReport) -> Encoding:
    return encode_fit(_fit(data, bpp, None, progress))


def encode_to_psnr(data: Dataset, psnr: float, progress: ProgressReport) -> Encoding:
    """The smallest file whose `fit_psnr` reaches `psnr`: a fit just over it, less its weakest Gaussians."""
    trainer, file = _search_size(data, psnr, progress)
    low = len(file) * (1 - _MAX_PRUNED)
    for _ in range(_BISECTIONS):
        budget = round((low + len(file)) / 2)
        if _score(pruned := encode_fit(trainer, budget), data) >= psnr:
            file = pruned.data
        else:
            low = budget
    return _decoded(trainer, file)


def _search_size(data: Dataset, psnr: float, progress: ProgressReport) -> tuple[Trainer, bytes]:
    """Fits at one budget after another, by secants within a bracket. Returns the smallest that reaches it."""
    target = data.require_target()
    bpp_per_byte, least = 8 / math.prod(target.size), least_bytes(target)
    most = max(MAX_BPP / bpp_per_byte, least)
    size, slope = max(_FIRST_BPP / bpp_per_byte, 2 * least), _SLOPE
    too_few, enough = least - 1.0, most + 1.0
    tries: list[tuple[float, float]] = []  # log2 of the budget, and the PSNR
    best: tuple[Trainer, bytes] | None = None
    for number in range(_PILOTS + _MAX_FITS):
        is_pilot, size = number < _PILOTS, round(min(max(size, too_few + 1), enough - 1))
        trainer = _fit(data, (size + 0.5) * bpp_per_byte, _PILOT_STEPS if is_pilot else None, progress)
        reached, file = _score(encoding := encode_fit(trainer), data), encoding.data
        if reached >= psnr and not (best and len(best[1]) <= len(file)):
            best = trainer, file
        if not is_pilot:
            too_few, enough = (too_few, size) if reached >= psnr else (size, enough)
            if psnr <= reached <= psnr + 2 * _MARGIN or enough <= max(too_few * 1.01, too_few + 1):
                break
        tries.append((math.log2(size), min(reached, psnr + _MAX_EXCESS) + _PILOT_LOSS * is_pilot))
        if len(tries) > 1 and abs(octaves := tries[-1][0] - tries[-2][0]) > _MIN_OCTAVES:
            slope = min(max((tries[-1][1] - tries[-2][1]) / octaves, _SLOPE_RANGE[0]), _SLOPE_RANGE[1])
        size *= 2 ** min((psnr + _MARGIN - tries[-1][1]) / slope, _MAX_OCTAVES)
        if too_few >= least and enough <= most and not too_few < size < enough:
            size = math.sqrt(too_few * enough)
    if not best:
        problem = f"{psnr:g} dB is out of reach; {len(file):,} bytes give {reached:.2f} dB"
        raise OptionError(("psnr",), problem)
    return best


def _score(encoding: Encoding, data: Dataset) -> float:
    return image_fit_psnr(data.require_target(), render_image(encoding.scene))


def _fit(data: Dataset, bpp: float, steps: int | None, progress: ProgressReport) -> Trainer:
    config, strategy = validate_options(steps=steps).model_copy(update={"bpp": bpp}), CodecStrategy()
    spec, stage = Gaussians2DSpec(type="gaussians2d"), f"{bpp:.3g} bpp"
    scene = initialize_scene(IMAGE_OBJECT, spec, data, config, strategy, steps, None)
    callbacks = [lambda trainer, state: progress(state.fraction, stage)]
    trainer = Trainer(scene, data, strategy=strategy, callbacks=callbacks, config=config)
    trainer.run()
    return trainer
