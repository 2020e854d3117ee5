"""A step on a capture: each rank takes the gradient of one photo, and all take the same step with the sum."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from renderkit.fitting.capture import refinement
from renderkit.fitting.capture.lesson import Lesson, backpropagate
from renderkit.fitting.capture.refinement import Correction
from renderkit.fitting.capture.rounds import Rounds
from renderkit.fitting.capture.table import Column, Table
from renderkit.ops import Camera
from renderkit.ops.native import kernels, launch_context
from renderkit.primitives.base3d import Primitive3D
from renderkit.primitives.stepper import Gains, Measurement, Stepper
from renderkit.primitives.training import BaseTraining

_ERROR_UNIT: float = kernels.ssim.loss_unit


class CaptureStepper(Stepper):
    def __init__(self, training: BaseTraining, model: Primitive3D, rounds: Rounds, lesson: Lesson) -> None:
        super().__init__(rounds)
        self.training, self.model, self.rounds, self.lesson = training, model, rounds, lesson
        self.device, self.first_count, self.step = lesson.album.device, model.count, 0
        photos = len(lesson.album)
        self.own = {
            name: Column(model.PARAMETERS[name].activation, pace) for name, pace in training.PACES.items()
        }
        self.columns = self.own | refinement.columns(lesson.refine, photos, training.budget.pixel)
        self.errors = torch.zeros(photos, 2, dtype=torch.int64, device=self.device)
        """Each photo's loss and mean squared error, when it was last seen."""
        self._errors_of = self.errors.unbind()

        for array in model.parameters():
            lesson.ranks.broadcast(array.detach())
        self._new_table(model.count)
        for name in self.own:
            self.table.states[name][0] = model.get_parameter(name).detach()
        self._attach()

    def _new_table(self, count: int) -> None:
        shapes = dict.fromkeys(self.columns, (len(self.errors), *refinement.SHAPE)) | {
            name: (count, *self.model.get_parameter(name).shape[1:]) for name in self.own
        }
        self.table = Table(self.columns, shapes, self.device, self.lesson.ranks.world_size, self.rounds.haste)

    def _attach(self) -> None:
        """Makes the table's values the model's."""
        values = {name: state[0] for name, state in self.table.states.items()}
        self.model.set_arrays({name: values[name] for name in self.own})
        self.corrections: dict[str, Tensor] = {
            name: torch.nn.Parameter(values[name]) for name in values if name not in self.own
        }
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
        place, left = launch_context(self.device), gains.tolist()
        while left:
            for step, gain in enumerate(left, self.step):
                self._take_step(place, step, gain)
            taken = self.table.steps_taken()
            self.training.make_room()
            self.step, left = self.step + taken, left[taken:]

    def _take_step(self, place: Any, step: int, gain: float) -> None:
        lesson, ranks = self.lesson, self.lesson.ranks
        index, background = lesson.pick(step)
        page = lesson.album.fetch(index)
        photo = lesson.photo(place, page, background, self._errors_of[index])
        descent = self.table.plan(step + 1, gain)
        if self.training.FUSED and not self.corrections:
            self.training.differentiate(photo, page.camera, descent if ranks.world_size == 1 else None)
        else:
            self._backpropagate(photo, page.camera, index, background)
        ranks.all_reduce(self.table.gradient)
        descent.apply(place)
        self.training.settle(place, _hashed(lesson.seed, step), gain * math.sqrt(ranks.world_size))

    @torch.enable_grad()
    def _backpropagate(self, photo: Any, camera: Camera, index: int, background: Tensor) -> None:
        correction, black = Correction.among(self.corrections, index), not any(self.lesson.background)
        frame = self.training.draw(camera._replace(viewmat=correction.posed(camera.viewmat)))
        drawn = correction.exposed(frame, None if black and not self.lesson.album.has_alpha else background)
        leaves = [*map(self.model.get_parameter, self.own), *self.corrections.values()]
        backpropagate(photo, drawn, leaves, self.table.gradients.values())

    def measure(self) -> Measurement:
        """Over the photos that this rank has seen, each as it was at the time."""
        seen = self.errors[:, 0].count_nonzero().clamp(min=1)
        return Measurement(self.errors.sum(0) * _ERROR_UNIT / seen, self.model.count)

    def publish(self) -> None:
        """The model's parameters are always current."""

    def tensors(self) -> dict[str, Tensor]:
        counts = torch.tensor([self.step, self.first_count, self.model.count, self.rounds.views])
        fixed = {name: array.detach() for name, array in self.model.arrays().items() if name not in self.own}
        return {"counts": counts, "table": self.table.state, "errors": self.errors, **fixed}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.step, self.first_count, count, views = tensors["counts"].tolist()
        self.stages = self.rounds = Rounds(views, self.rounds.grows)
        self._new_table(count)
        self.table.state.copy_(tensors["table"])
        self.errors.copy_(tensors["errors"])
        self.model.set_arrays(tensors)  # those that are not trained
        self._attach()


def _hashed(seed: int, step: int) -> int:
    """The kernel adds multiples of another odd number to it, so no two steps share their draws."""
    return (seed << 32 | step) * 0xD1342543DE82EF95 % 2**64
