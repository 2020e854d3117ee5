"""The stepper that serves every type and every loss: autograd, and Adam in each parameter's own space."""

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.fitting.knobs import Knobs
from renderkit.fitting.losses import loss
from renderkit.fitting.replay import Replay
from renderkit.primitives.base import Primitive
from renderkit.primitives.goal import Goal
from renderkit.primitives.recipe import BaseRecipe
from renderkit.primitives.stepper import Gains, Measurement, Stages, Stepper
from renderkit.scene.module import Scene, frame_pixels, primitive_count, render_request
from renderkit.scene.schema import LossSpec

# torch.optim is not used: its first call imports dynamo, which takes seconds.
_BETA1, _BETA2 = 0.9, 0.95
_EPSILON = 1e-18

# With more floats than this in the picture, the arrays and their moments, the kernels outlast their launches,
# and a graph would only hold memory.
_MOST_REPLAYED = 2**27

_UNSEEN = "what it changes is probably out of view, hidden, masked or transparent"


def _adam_step(state: Tensor, gradient: Tensor, rate: float | Tensor) -> None:
    """`state` is the raw values, then Adam's means and squares."""
    raw, mean, square = state
    gradient = gradient.nan_to_num(0, 0, 0)
    mean.lerp_(gradient, 1 - _BETA1)
    square.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
    raw.addcdiv_(mean * rate, square.sqrt().add_(_EPSILON), value=-1)


@dataclass
class _Slot:
    """One optimised array."""

    model: Primitive
    key: str
    limits: tuple[float, float] | None
    state: Tensor

    @property
    def value(self) -> Tensor:
        return self.model.get_parameter(self.key)

    def step(self, gradient: Tensor, rate: float | Tensor) -> None:
        raw, plain, space = self.state[0], self.value.detach(), self.model.PARAMETERS[self.key].activation
        _adam_step(self.state, space.backward(gradient, plain), rate)
        moved = space.forward(raw)
        if limits := self.limits:
            # A value that begins outside them only gets no further out.
            moved = moved.clamp(plain.clamp(max=limits[0]), plain.clamp(min=limits[1]))
            raw.copy_(space.inverse(moved))
        plain.copy_(moved)


class AutogradStepper(Stepper):
    def __init__(
        self,
        scene: Scene,
        goal: Goal,
        weights: LossSpec,
        names: Collection[str],
        recipe: BaseRecipe | None,
        *,
        warns: bool = False,
    ) -> None:
        """Optimises the named parameters, and with `warns` warns of those that got no gradient.

        With a recipe, the scene's one object grows by it.
        """
        super().__init__(recipe.stages if recipe else Stages())
        self.scene, self.goal, self.weights, self.names, self.recipe = scene, goal, weights, names, recipe
        self.warns = warns
        self.knobs = Knobs(scene, goal, names)
        self.knob_states = {name: goal.values.new_zeros(3, size) for name, size in self.knobs.sizes.items()}
        shot = render_request(scene)
        self._shot = replace(
            shot, settings=replace(shot.settings, silhouette_gradients=recipe is None, straight_through=True)
        )
        # Detecting anomalies reads every gradient back, which a graph cannot do.
        replays = goal.values.is_cuda and not torch.is_anomaly_enabled()
        self._replay = Replay(goal.values.device) if replays else None
        self._start_adam()

    def _start_adam(self) -> None:
        if self._replay:
            self._replay.forget()
        self.slots: dict[str, _Slot] = {}
        for owner, model in self.scene.objects.items():
            limits = model.clamp_ranges(self.goal) | (self.recipe.limits() if self.recipe else {})
            for key, value in model.arrays().items():
                name = f"objects.{owner}.{key}"
                value.requires_grad_(name in self.names)
                if value.requires_grad:
                    raw, rest = (
                        model.PARAMETERS[key].activation.inverse(value.detach()),
                        torch.zeros_like(value),
                    )
                    self.slots[name] = _Slot(model, key, limits.get(key), torch.stack([raw, rest, rest]))

    def _offsets(self) -> dict[str, Tensor]:
        return {name: state[0].detach() for name, state in self.knob_states.items()}

    def _draw(self, offsets: dict[str, Tensor]) -> Tensor:
        """As `(C, H, W)`, with the goal's channels even if the scene is grey."""
        drawn = frame_pixels(self.scene, self.knobs.applied(self._shot, offsets).render()).permute(2, 0, 1)
        if len(drawn) == len(self.goal.values):
            return drawn
        return torch.cat([drawn[:1].expand(3, -1, -1), drawn[1:]])

    def _balanced_loss(self, drawn: Tensor) -> Tensor:
        """With alpha in the colours' range, so that neither drowns the other in a dark or bright picture."""
        if not self.goal.has_alpha:
            return loss(drawn, self.goal, self.weights)
        return loss(drawn * (self.goal.peak / self.goal.units), self._balanced_goal, self.weights)

    @cached_property
    def _balanced_goal(self) -> Goal:
        return Goal(self.goal.scaled * self.goal.peak, self.goal.weights)

    def grow(self) -> None:
        assert self.recipe
        ((_, model),) = self.scene.objects.items()
        with torch.no_grad():
            residual = ((self._draw({}) - self.goal.values) / self.goal.units).contiguous()
            added = self.recipe.more(residual, self.stage, model.count)
            model.set_arrays({key: torch.cat([array, added[key]]) for key, array in model.arrays().items()})
        self._start_adam()

    def descend(self, gains: Gains) -> None:
        corrected = [
            gain * math.sqrt(1 - _BETA2**step) / (1 - _BETA1**step)
            for step, gain in enumerate(gains.tolist(), start=self.stage_step + 1)
        ]
        changed = [*self._states().values(), *(array.detach() for array in self._parameters())]
        if self._replay and sum(map(torch.numel, [*changed, self.goal.values])) <= _MOST_REPLAYED:
            self._replay.run(self._step, corrected, changed)
        else:
            for gain in corrected:
                self._step(gain)

    def _parameters(self) -> list[Tensor]:
        return [slot.value for slot in self.slots.values()]

    def _step(self, gain: float | Tensor) -> None:
        offsets = {name: offset.requires_grad_() for name, offset in self._offsets().items()}
        # Keeps the gradients' squares within float32 for a huge picture, and for a very dark or bright one.
        scale = self.goal.area / self.goal.peak
        with torch.enable_grad():
            total = self._balanced_loss(self._draw(offsets)) * scale
            if not total.requires_grad:
                raise InputError(f"fit.optimize: the image does not depend on {', '.join(self.names)}")
            gradients = torch.autograd.grad(
                total, [*self._parameters(), *offsets.values()], materialize_grads=True
            )
        models = dict.fromkeys(slot.model for slot in self.slots.values())
        rates = {
            model: self.recipe.rates(model) if self.recipe else model.learning_rates(self.goal)
            for model in models
        }
        for slot, gradient in zip(self.slots.values(), gradients[: len(self.slots)], strict=True):
            slot.step(gradient, rates[slot.model][slot.key] * gain)
        for state, gradient in zip(self.knob_states.values(), gradients[len(self.slots) :], strict=True):
            _adam_step(state, gradient, Knobs.RATE * gain)

    def measure(self) -> Measurement:
        with torch.no_grad():
            drawn = self._draw(self._offsets())
            values = loss(drawn, self.goal, self.weights), self.goal.mean((drawn - self.goal.values).square())
        return Measurement(torch.stack(values), primitive_count(self.scene))

    def publish(self) -> None:
        """The arrays are always current."""
        self.knobs.publish(self._offsets())

    def notes(self) -> dict[str, Any]:
        idle = self._idle()
        for name in idle if self.warns else ():
            slot = self.slots.get(name)
            cause = slot.model.explain_zero_grad(slot.key) if slot else None
            warnings.warn(f"{name} got no gradient, so it was not fitted: {cause or _UNSEEN}", stacklevel=2)
        notes = {"fitted": self.knobs.values(self._offsets()), "no_gradient": idle}
        return {key: value for key, value in notes.items() if value}

    def _idle(self) -> list[str]:
        """Adam's squares decay, but never to 0. A picture that matches exactly gives nothing a gradient."""
        ignored = {name for name, slot in self.slots.items() if slot.model.has_zero_grad(slot.key)}
        states = {name: state for name, state in self._states().items() if state.numel()}
        idle = [name for name, state in states.items() if name in ignored or not state[2].any()]
        return idle if idle and self.stage_step and self.measure().errors[1] > 0 else []

    def _states(self) -> dict[str, Tensor]:
        return {**{name: slot.state for name, slot in self.slots.items()}, **self.knob_states}

    def tensors(self) -> dict[str, Tensor]:
        state = {f"adam.{name}": state for name, state in self._states().items()}
        return {**state, **{name: value.detach() for name, value in self.scene.named_parameters()}}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, model in self.scene.objects.items():
            model.set_arrays({key: tensors[f"objects.{name}.{key}"] for key in model.arrays()})
        self._start_adam()
        for name, slot in self.slots.items():
            slot.state = tensors[f"adam.{name}"]
        self.knob_states = {name: tensors[f"adam.{name}"] for name in self.knob_states}
