"""Adam over any number of arrays, which lie in one buffer so that one kernel steps them (csrc/adam).

torch.optim is not used: its first call imports dynamo, which takes seconds, and it has no activations.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from renderkit.errors import InputError
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack
from renderkit.primitives.parameter import Activation, ExpActivation, NormalizeActivation, SigmoidActivation

_ALIGNMENT: int = kernels.adam.alignment
# `Activation` in csrc/adam/math.h. The ops normalise quaternions and normals, so those take plain steps.
_ACTIVATIONS = {Activation: 0, NormalizeActivation: 0, ExpActivation: 1, SigmoidActivation: 2}


@dataclass(frozen=True)
class ParamGroup:
    """Adam's hyperparameters for one array."""

    lr: float
    """The learning rate: of the logarithm for scales, radii and densities, and of the logit for opacities."""
    lr_final_factor: float = 1.0
    """The fraction of `lr` that is left at the end. It decays exponentially."""
    lr_scale: float | Tensor | Callable[[], Tensor] = 1.0
    """A factor on `lr` that broadcasts to the array. A function is called before each step."""
    clamp: tuple[float, float] = (-math.inf, math.inf)
    """The range of the values. One that starts outside it only gets no further out."""
    l1_weight: float = 0.0
    """The weight of the array's mean in the loss."""
    smooth_l1_weight: float = 0.0
    """The weight of the mean of its absolute values, which is smoothed within 0.01 of zero."""
    sparse: bool = False
    """Whether a value whose gradient is zero keeps its moments and takes no step, as in `SparseAdam`."""
    min_values: Callable[[], Tensor] | None = None
    """Gives lower bounds that broadcast to the array. It is called at the start of each stage."""
    activation: Activation = Activation()  # noqa: RUF009
    """The array's own, which the trainer fills in."""


class Adam:
    """The parameters, their gradients and Adam's moments, by name. All start as zeros."""

    def __init__(
        self,
        groups: Mapping[str, ParamGroup],
        shapes: Mapping[str, Sequence[int]],
        device: torch.device,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-15,
        batch_size: int = 1,
    ) -> None:
        """The gradient will be a sum over `batch_size` views.

        The learning rates then go with its root, and the moments decay as much for each view (Zhao et al.,
        2024), which takes about the path that a step for each view would.
        """
        sizes = [-(-math.prod(shapes[name]) // _ALIGNMENT) * _ALIGNMENT for name in groups]
        edges = [0, *itertools.accumulate(sizes)]
        self.state = torch.zeros(3, edges[-1], dtype=torch.float32, device=device)
        """The parameters, `exp_avg` and `exp_avg_sq`."""
        self.grad = self.state.new_zeros(edges[-1] + 1)
        """All gradients, and then `skip`, so that an all-reduce tells each rank of the others'."""
        self.skip = self.grad[-1:]
        """A flag on the device. While it is not zero, a step changes nothing."""
        self._steps_taken = torch.zeros(1, dtype=torch.int32, device=device)
        self._native = kernels.adam.Adam(
            launch_context(device), to_dlpack(self.state), to_dlpack(self.grad), to_dlpack(self._steps_taken),
            1 / batch_size, betas[0] ** batch_size, betas[1] ** batch_size, eps,
        )  # fmt: skip
        self.states: dict[str, Tensor] = {}
        self.grads: dict[str, Tensor] = {}
        self.min_values: dict[str, Tensor] = {}
        """The lower bounds of the groups that have a function for those."""
        self._groups = groups
        self._dynamic_scales: list[tuple[Tensor, Callable[[], Tensor]]] = []
        for (name, group), (begin, end) in zip(groups.items(), itertools.pairwise(edges), strict=True):
            shape, size = shapes[name], math.prod(shapes[name])
            self.states[name] = self.state[:, begin : begin + size].view(3, *shape)
            self.grads[name] = self.grad[begin : begin + size].view(shape)
            lr, lr_scales = group.lr * math.sqrt(batch_size), None
            if isinstance(group.lr_scale, int | float):
                lr *= group.lr_scale
            elif isinstance(group.lr_scale, Tensor):
                if group.lr_scale.ndim == len(shape) and len(group.lr_scale) not in (1, shape[0]):
                    raise InputError(
                        f"{name}: an `lr_scale` for each row must be a function, to follow the count"
                    )
                (lr_scales := self.grad.new_zeros(end - begin))[:size].view(shape).copy_(group.lr_scale)
            else:
                lr_scales = self.grad.new_zeros(end - begin)
                self._dynamic_scales.append((lr_scales[:size].view(shape), group.lr_scale))
            min_values = self.grad.new_zeros(end - begin) if group.min_values else None
            if min_values is not None:
                self.min_values[name] = min_values[:size].view(shape)
            self._native.add_param_group(
                end, _ACTIVATIONS[type(group.activation)], group.sparse, lr, group.lr_final_factor,
                maybe_to_dlpack(lr_scales), maybe_to_dlpack(min_values), *group.clamp,
                group.l1_weight / max(size, 1), group.smooth_l1_weight / max(size, 1),
            )  # fmt: skip

    def backward(self, outputs: Sequence[tuple[Tensor, Tensor | None]], leaves: Sequence[Tensor]) -> None:
        """Overwrites `grads` by autograd. Each output comes with its gradient, and each group has a leaf."""
        tensors, grad_outputs = zip(*outputs, strict=True)
        grads = torch.autograd.grad(tensors, leaves, grad_outputs, materialize_grads=True)
        for stored, grad in zip(self.grads.values(), grads, strict=True):
            stored.copy_(grad)

    def update_lr_scales(self) -> None:
        """Evaluates each `lr_scale` that is a function."""
        for lr_scales, function in self._dynamic_scales:
            lr_scales.copy_(function().detach())

    def update_min_values(self) -> None:
        for name, group in self._groups.items():
            if group.min_values:
                self.min_values[name].copy_(group.min_values().detach().clamp(min=group.clamp[0]))

    def prepare_step(self, number: int, lr_scale: float, progress: float) -> kernels.adam.Step:
        """A step, numbered from 1, to `apply` once the gradient is there."""
        return self._native.prepare_step(number, lr_scale, progress)

    def steps_taken(self) -> int:
        """Counts the steps since the last call that were not skipped, and clears `skip`. Synchronises."""
        taken = int(self._steps_taken)
        self._steps_taken.zero_()
        self.skip.zero_()
        return taken

    def grad_norms(self, name: str) -> Tensor:
        """The root mean square of each row's recent gradient norms."""
        squares = self.states[name][2]
        return (squares.flatten(1).sum(1) if squares.ndim > 1 else squares).sqrt()
