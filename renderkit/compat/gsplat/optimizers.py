"""Adam for the visible Gaussians alone (Taming 3DGS, Mallick et al., 2024), in one kernel an array."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from renderkit.ops.checks import TensorChecker
from renderkit.ops.native import kernels, launch_context, to_dlpack


class SelectiveAdam(torch.optim.Adam):
    """Adam without bias correction, in which a row that is not visible keeps its values and its moments.

    The learning rate is the `lr` of a parameter's group.
    """

    def __init__(self, params: ParamsT, eps: float, betas: tuple[float, float]) -> None:
        super().__init__(params, eps=eps, betas=betas)

    @torch.no_grad()
    def step(self, visibility: Tensor) -> None:  # type: ignore[override]
        """Steps the rows in which `visibility`, `(N,)`, is not zero."""
        visible = visibility.bool().flatten()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                if not (state := self.state[param]):
                    state["step"] = torch.tensor(0.0)  # never counted, but torch's Adam loads it
                    state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
                moments = state["exp_avg"], state["exp_avg_sq"]
                beta1, beta2 = group["betas"]
                adam(param, param.grad, *moments, visible, group["lr"], beta1, beta2, group["eps"])


@torch.no_grad()
def adam(
    param: Tensor,
    param_grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    valid: Tensor,
    lr: float,
    b1: float,
    b2: float,
    eps: float,
) -> None:
    """One step of `SelectiveAdam` on one array, in place. A gradient that is not finite counts as zero."""
    checker, shape = TensorChecker(batch=False), tuple(param.shape)
    given = {"param": param, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    arrays = [checker.check(name, array.detach(), shape) for name, array in given.items()]
    grad = checker.check("param_grad", param_grad.detach().to_dense(), shape)
    if valid.shape != shape[:1]:
        raise ValueError(f"visibility: expected shape {shape[:1]}, a flag a row, got {tuple(valid.shape)}")
    visible = valid.to(param.device, torch.bool).contiguous().view(torch.uint8)
    values, first, second = map(to_dlpack, arrays)
    kernels.adam.selective_step(
        launch_context(param.device), values, to_dlpack(grad), first, second, to_dlpack(visible),
        float(lr), b1, b2, eps,
    )  # fmt: skip
    for original, array in zip(given.values(), arrays, strict=True):
        if array.data_ptr() != original.data_ptr():  # it was not contiguous float32
            original.copy_(array)
    torch.autograd.graph.increment_version(param)
