"""The stepper that serves every type and every loss: autograd, and Adam in each parameter's own space."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.fitting.losses import loss
from renderkit.primitives.base import Primitive, Space
from renderkit.primitives.goal import Goal
from renderkit.primitives.growth import BaseRecipe
from renderkit.primitives.stepper import Gains, Measurement, Stages, Stepper
from renderkit.scene.module import Scene, channels_of, count_of
from renderkit.scene.schema import LossSpec

# torch.optim is not used: its first call imports dynamo, which takes seconds.
_BETA1, _BETA2 = 0.9, 0.95
_EPSILON = 1e-18


@dataclass
class _Slot:
    """One optimised array."""

    owner: str
    key: str
    space: Space
    state: Tensor
    """The raw values, then Adam's means and squares."""

    def step(self, model: Primitive, goal: Goal, gradient: Tensor, rate: float | Tensor) -> None:
        raw, mean, square = self.state
        plain = model.get_parameter(self.key).detach()
        gradient = self.space.raw_gradient(gradient, plain).nan_to_num(0, 0, 0)
        mean.lerp_(gradient, 1 - _BETA1)
        square.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
        raw.addcdiv_(mean * rate, square.sqrt().add_(_EPSILON), value=-1)
        moved = self.space.plain(raw)
        if limits := model.limits(self.key, goal):
            # A value that begins outside them only gets no further out.
            moved = moved.clamp(plain.clamp(max=limits[0]), plain.clamp(min=limits[1]))
            raw.copy_(self.space.raw(moved))
        plain.copy_(moved)


class AutogradStepper(Stepper):
    def __init__(
        self, scene: Scene, goal: Goal, weights: LossSpec, names: Collection[str], recipe: BaseRecipe | None
    ) -> None:
        """Optimises the named parameters. With a recipe, the scene's one object grows by it."""
        super().__init__(recipe.stages if recipe else Stages())
        self.scene, self.goal, self.weights, self.names, self.recipe = scene, goal, weights, names, recipe
        self._start_adam()

    def _start_adam(self) -> None:
        self.slots: dict[str, _Slot] = {}
        for name, value in self.scene.named_parameters():
            value.requires_grad_(name in self.names)
            if value.requires_grad:
                _, owner, key = name.split(".")
                space = self.scene.objects[owner].PARAMETERS[key].space
                rest = torch.zeros_like(value)
                self.slots[name] = _Slot(
                    owner, key, space, torch.stack([space.raw(value.detach()), rest, rest])
                )

    def _draw(self) -> Tensor:
        """As `(C, H, W)`, with the goal's channels even if the scene is grey."""
        drawn = channels_of(self.scene, self.scene.render()).permute(2, 0, 1)
        if len(drawn) == len(self.goal.values):
            return drawn
        return torch.cat([drawn[:1].expand(3, -1, -1), drawn[1:]])

    def _balanced_loss(self) -> Tensor:
        """With alpha in the colours' range, so that neither drowns the other in a dark or bright picture."""
        if not self.goal.has_alpha:
            return loss(self._draw(), self.goal, self.weights)
        return loss(self._draw() * (self.goal.peak / self.goal.units), self._balanced_goal, self.weights)

    @cached_property
    def _balanced_goal(self) -> Goal:
        return Goal(self.goal.scaled * self.goal.peak, self.goal.weights)

    def grow(self) -> None:
        assert self.recipe
        ((_, model),) = self.scene.objects.items()
        with torch.no_grad():
            self.recipe.grow(model, self._draw() - self.goal.values, self.stage).apply(model)
        self._start_adam()

    def descend(self, gains: Gains) -> None:
        owners = {slot.owner: self.scene.objects[slot.owner] for slot in self.slots.values()}
        parameters = [owners[slot.owner].get_parameter(slot.key) for slot in self.slots.values()]
        # Keeps the gradients' squares within float32 for a huge picture, and for a very dark or bright one.
        scale = self.goal.area / self.goal.peak
        for step, gain in enumerate(gains.tolist(), start=self.stage_step + 1):
            with torch.enable_grad():
                total = self._balanced_loss() * scale
                if not total.requires_grad:
                    raise InputError(f"fit.optimize: the picture does not depend on {', '.join(self.slots)}")
                gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
            corrected = gain * math.sqrt(1 - _BETA2**step) / (1 - _BETA1**step)
            rates = {name: model.rates(self.goal) for name, model in owners.items()}
            for slot, gradient in zip(self.slots.values(), gradients, strict=True):
                slot.step(owners[slot.owner], self.goal, gradient, rates[slot.owner][slot.key] * corrected)

    def measure(self) -> Measurement:
        with torch.no_grad():
            drawn = self._draw()
            values = loss(drawn, self.goal, self.weights), self.goal.mean((drawn - self.goal.values).square())
        return Measurement(torch.stack(values), count_of(self.scene))

    def publish(self) -> None:
        """The scene's parameters are always current."""

    def tensors(self) -> dict[str, Tensor]:
        state = {f"adam.{name}": slot.state for name, slot in self.slots.items()}
        return {**state, **{name: value.detach() for name, value in self.scene.named_parameters()}}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, model in self.scene.objects.items():
            model.set_arrays({key: tensors[f"objects.{name}.{key}"] for key in model.arrays()})
        self._start_adam()
        for name, slot in self.slots.items():
            slot.state = tensors[f"adam.{name}"]
