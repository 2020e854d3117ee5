"""A step on a capture: each rank takes the gradient of one photo, and all take the same step with the sum."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderkit.fitting.capture import refinement
from renderkit.fitting.capture.album import Album
from renderkit.fitting.capture.rounds import Rounds
from renderkit.fitting.capture.table import Column, Table
from renderkit.ops import Camera
from renderkit.ops.native import kernels, maybe_view, place_of, view
from renderkit.primitives.base import View
from renderkit.primitives.spatial import SpatialPrimitive
from renderkit.primitives.stepper import Gains, Measurement, Stepper
from renderkit.primitives.training import NEAR, BaseTraining
from renderkit.ranks import Ranks
from renderkit.scene.schema import LossSpec

# Photos with alpha are seen over one of this many colours, so that paint cannot stand in for coverage.
_BACKGROUNDS = 61
_ERROR_UNIT: float = kernels.ssim.error_unit


@dataclass(frozen=True)
class Lesson:
    """What a stepper is to learn from, and how."""

    album: Album
    loss: LossSpec
    background: list[float]
    refine: Collection[str]
    seed: int
    ranks: Ranks


class CaptureStepper(Stepper):
    def __init__(
        self,
        training: BaseTraining,
        model: SpatialPrimitive,
        rounds: Rounds,
        lesson: Lesson,
        corrections: dict[str, Tensor],
    ) -> None:
        """It keeps `corrections` up to date, as it does the model."""
        super().__init__(rounds)
        self.training, self.model, self.rounds, self.lesson = training, model, rounds, lesson
        self.device, self.first_count, self.step = lesson.album.device, model.count, 0
        self.corrections, photos = corrections, len(lesson.album)
        self.own = {
            name: Column(model.PARAMETERS[name].space, pace) for name, pace in training.paces().items()
        }
        self.columns = self.own | refinement.columns(lesson.refine, photos, training.budget.pixel)
        self.errors = torch.zeros(photos, 2, dtype=torch.int64, device=self.device)
        """Each photo's loss and mean squared error, when it was last seen."""
        colors = (
            np.random.RandomState(lesson.seed).random((_BACKGROUNDS, 3))
            if lesson.album.has_alpha
            else [lesson.background]
        )
        self._backgrounds = (
            torch.tensor(colors, dtype=torch.float32, device=self.device).expand(-1, 3).contiguous().unbind()
        )
        self._errors_of = self.errors.unbind()

        for array in model.parameters():
            lesson.ranks.copy_from_leader(array.detach())
        self._new_table(model.count)
        for name in self.own:
            self.table.states[name][0] = model.get_parameter(name).detach()
        self._attach()

    def _new_table(self, count: int) -> None:
        shapes = dict.fromkeys(self.columns, (len(self.errors), refinement.WIDTH)) | {
            name: (count, *self.model.get_parameter(name).shape[1:]) for name in self.own
        }
        self.table = Table(self.columns, shapes, self.device, self.lesson.ranks.size, self.rounds.haste)

    def _attach(self) -> None:
        """Makes the table's values the model's."""
        values = {name: state[0] for name, state in self.table.states.items()}
        self.model.set_arrays({name: values[name] for name in self.own})
        self.corrections.update(
            {name: torch.nn.Parameter(values[name]) for name in values if name not in self.own}
        )
        self.training.attach(
            self.model, self.table.gradients, self.table.skip, self.rounds.starts[self.stage]
        )

    @torch.no_grad()
    def grow(self) -> None:
        count = self.rounds.count_at(self.stage, self.first_count, self.training.budget.count)
        generator = torch.Generator(self.device).manual_seed(self.lesson.seed << 16 | self.stage)
        rows = self.training.grow(count, self.table.strains(self.model.spec.ARRAYS[0]), generator)
        old, kept = self.table.states, len(rows.kept)
        self._new_table(count)
        for name, state in self.table.states.items():
            if name in self.own:
                state[:, :kept] = old[name][:, rows.kept]
                state[0, kept:] = rows.added[name]
            else:
                state.copy_(old[name])
        self._attach()

    def descend(self, gains: Gains) -> None:
        """Waits for the device only at the end, to learn whether any steps have to be taken again."""
        place, left = place_of(self.device), gains.tolist()
        while left:
            for step, gain in enumerate(left, self.step):
                self._take_step(place, step, gain)
            taken = self.table.steps_taken()
            self.training.make_room()
            self.step, left = self.step + taken, left[taken:]

    def _take_step(self, place: Any, step: int, gain: float) -> None:
        lesson, ranks, loss = self.lesson, self.lesson.ranks, self.lesson.loss
        turn = step * ranks.size + ranks.rank
        epoch, within = divmod(turn, len(lesson.album))
        index, background = (
            _order(lesson.seed, epoch, len(lesson.album))[within],
            self._backgrounds[turn % len(self._backgrounds)],
        )
        page = lesson.album.fetch(index)
        photo = kernels.ssim.Photo(
            place, view(page.levels), maybe_view(page.mask), view(background), view(self._errors_of[index]),
            loss.l2, loss.l1, loss.ssim,
        )  # fmt: skip
        if self.training.FUSED and not self.corrections:
            self.training.differentiate(photo, page.camera)
        else:
            self._backpropagate(photo, page.camera, index, background)
        ranks.add_up(self.table.gradient)
        self.table.step(place, step + 1, gain)
        self.training.settle(place, _hashed(lesson.seed, step), gain * math.sqrt(ranks.size))

    @torch.enable_grad()
    def _backpropagate(self, photo: Any, camera: Camera, index: int, background: Tensor) -> None:
        camera = camera._replace(viewmat=refinement.posed(camera.viewmat, self.corrections, index))
        far = self.training.FAR
        frame = self.training.draw(
            View(camera.width, camera.height, camera, NEAR, far or math.inf, far or 0.0)
        )
        drawn, alpha = frame.color, frame.alpha[..., None]
        if refinement.EXPOSURE in self.corrections:
            gain, offset = refinement.exposure(self.corrections, index)
            drawn = drawn * gain + alpha * offset
        if self.lesson.album.has_alpha or any(self.lesson.background):
            drawn = drawn + (1 - alpha) * background
        upstream = torch.empty_like(drawn, memory_format=torch.contiguous_format)
        photo.compare(view(drawn.detach().contiguous()), view(upstream))
        leaves = [*map(self.model.get_parameter, self.own), *self.corrections.values()]
        gradients = torch.autograd.grad(drawn, leaves, upstream, materialize_grads=True)
        for stored, gradient in zip(self.table.gradients.values(), gradients, strict=True):
            stored.copy_(gradient)

    def measure(self) -> Measurement:
        """Over the photos that this rank has seen, each as it was at the time."""
        seen = self.errors[:, 0].count_nonzero().clamp(min=1)
        return Measurement(self.errors.sum(0) * _ERROR_UNIT / seen, self.model.count)

    def publish(self) -> None:
        """The model's parameters are always current."""

    def tensors(self) -> dict[str, Tensor]:
        counts = torch.tensor([self.step, self.first_count, self.model.count, self.rounds.views])
        fixed = {
            f"fixed.{name}": array.detach()
            for name, array in self.model.arrays().items()
            if name not in self.own
        }
        return {"counts": counts, "table": self.table.state, "errors": self.errors, **fixed}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.step, self.first_count, count, views = tensors["counts"].tolist()
        self.stages = self.rounds = Rounds(views, self.rounds.grows)
        self._new_table(count)
        self.table.state.copy_(tensors["table"])
        self.errors.copy_(tensors["errors"])
        self.model.set_arrays(
            {
                name.removeprefix("fixed."): array
                for name, array in tensors.items()
                if name.startswith("fixed.")
            }
        )
        self._attach()


@functools.lru_cache(2)
def _order(seed: int, epoch: int, photos: int) -> list[int]:
    order: list[int] = np.random.RandomState([seed, epoch]).permutation(photos).tolist()
    return order


def _hashed(seed: int, step: int) -> int:
    """The kernel adds multiples of another odd number to it, so no two steps share their draws."""
    return (seed << 32 | step) * 0xD1342543DE82EF95 % 2**64
