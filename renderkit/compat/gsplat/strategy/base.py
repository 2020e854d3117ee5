"""The interface of a densification strategy."""

from dataclasses import dataclass
from typing import Any

import torch

Params = dict[str, torch.nn.Parameter] | torch.nn.ParameterDict
"""Arrays with a row for each Gaussian. `scales` are logarithms, and `opacities` logits."""
Optimizers = dict[str, torch.optim.Optimizer]
"""An optimiser for each parameter that is trained, under that parameter's key."""
State = dict[str, Any]
"""What a strategy gathers between steps."""


@dataclass
class Strategy:
    """The base class, whose hooks do nothing."""

    def check_sanity(self, params: Params, optimizers: Optimizers) -> None:
        """Raises `AssertionError` unless just the trained parameters have optimisers, of one group each."""
        trained = {name for name, param in params.items() if param.requires_grad}
        if trained != set(optimizers):
            raise AssertionError(
                f"optimizers: expected the keys of the trained params, {sorted(trained)}, "
                f"got {sorted(optimizers)}"
            )
        for name, optimizer in optimizers.items():
            if (groups := len(optimizer.param_groups)) != 1:
                raise AssertionError(f"optimizers[{name!r}]: expected one param_group, got {groups}")

    def step_pre_backward(self, *args: Any, **kwargs: Any) -> None:
        """Runs before `loss.backward()`."""

    def step_post_backward(self, *args: Any, **kwargs: Any) -> None:
        """Runs after `loss.backward()`."""


def check_geometry_keys(params: Params) -> None:
    for key in ("means", "scales", "quats", "opacities"):
        if key not in params:
            raise AssertionError(f"params: lacks {key!r}")
