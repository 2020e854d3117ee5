"""Scoring a trained object on photos."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from renderkit import ops
from renderkit.compare import mse_to_psnr
from renderkit.fitting.capture import refinement
from renderkit.fitting.capture.album import Page
from renderkit.fitting.capture.lesson import Lesson, backpropagate
from renderkit.fitting.capture.refinement import Correction
from renderkit.fitting.capture.table import LAST_GAIN, Table
from renderkit.io.images.buffer import ImageBuffer
from renderkit.ops.native import launch_context
from renderkit.primitives.training import BaseTraining

# A held-out photo's correction takes this many steps, with this factor on the rates.
_ALIGNING_STEPS, _ALIGNING_HASTE = 40, 3.0


class Comparison(NamedTuple):
    """A photo and its render over the scene's background, both rounded to 8 bits."""

    photo: Tensor
    drawn: Tensor
    weights: Tensor | None

    @classmethod
    @torch.no_grad()
    def of(cls, training: BaseTraining, lesson: Lesson, page: Page, correction: Correction) -> "Comparison":
        pictures = page.over(lesson.backdrop), _drawn(training, lesson, page, correction)
        photo, drawn = ((picture.clamp(0, 1) * 255).round() / 255 for picture in pictures)
        return cls(photo, drawn, None if page.mask is None else page.mask[..., None] / 255)

    def psnr(self) -> float:
        squares = (self.drawn - self.photo).square()
        if self.weights is None:
            return mse_to_psnr(squares.mean().item())
        return mse_to_psnr(((squares * self.weights).mean() / self.weights.mean()).item())

    def ssim(self) -> float:
        """Where a mask hides the photo, the render is taken to equal it."""
        seen = self.drawn if self.weights is None else self.photo.lerp(self.drawn, self.weights)
        return ops.ssim(seen, self.photo).item()

    def pictures(self) -> tuple[ImageBuffer, ImageBuffer]:
        return ImageBuffer(self.photo.cpu().numpy()), ImageBuffer(self.drawn.cpu().numpy())

    def side_by_side(self) -> ImageBuffer:
        return ImageBuffer(torch.cat([self.photo, self.drawn], 1).cpu().numpy())


@torch.enable_grad()
def aligned(training: BaseTraining, lesson: Lesson, page: Page) -> Correction:
    """Of the kinds that the training photos got, for a photo that was held out. The object stays as it is."""
    if not (columns := refinement.columns(lesson.refine, 1, training.budget.pixel)):
        return Correction()
    device = lesson.album.device
    table = Table(columns, dict.fromkeys(columns, refinement.SHAPE), device, haste=_ALIGNING_HASTE)
    leaves = {kind: torch.nn.Parameter(state[0]) for kind, state in table.states.items()}
    place, errors = launch_context(device), torch.zeros(2, dtype=torch.int64, device=device)
    photo = lesson.photo(place, page, lesson.backdrop, errors)
    for number, gain in enumerate(np.geomspace(1, LAST_GAIN, _ALIGNING_STEPS).tolist(), 1):
        drawn = _drawn(training, lesson, page, Correction(**leaves))
        backpropagate(photo, drawn, [*leaves.values()], table.gradients.values())
        table.plan(number, gain).apply(place)
    return Correction(**{kind: leaf.detach() for kind, leaf in leaves.items()})


def _drawn(training: BaseTraining, lesson: Lesson, page: Page, correction: Correction) -> Tensor:
    camera = page.camera._replace(viewmat=correction.posed(page.camera.viewmat))
    return correction.exposed(training.draw(camera), lesson.backdrop)
