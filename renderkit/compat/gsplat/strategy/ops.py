"""Edits of a set of Gaussians that keep its optimisers, and a strategy's state, in step with it.

Each but the noise puts new `Parameter`s, without gradients, into `params` and into the optimisers.
A tensor in `state` is a scalar, or has a row for each Gaussian.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from renderkit.compat.gsplat.relocation import compute_relocation
from renderkit.compat.gsplat.strategy.base import Optimizers, Params, State
from renderkit.geometry.relocation import sample_rows
from renderkit.geometry.rotations import quat_to_rotmat
from renderkit.geometry.tensor_math import dot
from renderkit.ops.checks import TensorChecker
from renderkit.ops.native import kernels, launch_context, to_dlpack

# A split divides the scales by this (Kerbl et al., 2023).
_SPLIT_SHRINK = 1.6
# Keeps a logit finite.
_MAX_OPACITY = 1 - torch.finfo(torch.float32).eps


@torch.no_grad()
def duplicate(params: Params, optimizers: Optimizers, state: State, mask: Tensor) -> None:
    """Appends a copy, with zero moments, of each Gaussian in the mask."""
    rows = _rows(params, mask)
    _update_param_with_optimizer(
        lambda _, param: torch.cat([param, param[rows]]),
        lambda _, moment: _append_zeros(moment, len(rows)),
        params,
        optimizers,
    )
    _update_state(state, lambda values: torch.cat([values, values[rows]]))


@torch.no_grad()
def split(
    params: Params, optimizers: Optimizers, state: State, mask: Tensor, revised_opacity: bool = False
) -> None:
    """Removes each Gaussian in the mask, and appends two smaller ones at samples of it, with zero moments.

    With `revised_opacity` the two together are as opaque as it was (Rota Bulò et al., 2024).
    """
    parents, kept = _rows(params, mask).repeat(2), _rows(params, mask.logical_not())
    means, log_scales = params["means"][parents], params["scales"][parents]
    offsets = log_scales.exp() * torch.randn_like(means)
    children = {
        "means": means + dot(quat_to_rotmat(params["quats"][parents]), offsets[:, None])[..., 0],
        "scales": log_scales - math.log(_SPLIT_SHRINK),
    }
    if revised_opacity:
        # The logit of 1 - √(1 - o), from the optical depth -log(1 - o), which is exact for any logit.
        depth = torch.nn.functional.softplus(params["opacities"][parents]) / 2
        children["opacities"] = depth + (-torch.expm1(-depth)).log()
    _update_param_with_optimizer(
        lambda name, param: torch.cat([param[kept], children[name] if name in children else param[parents]]),
        lambda _, moment: _append_zeros(moment[kept], len(parents)),
        params,
        optimizers,
    )
    _update_state(state, lambda values: torch.cat([values[kept], values[parents]]))


@torch.no_grad()
def remove(params: Params, optimizers: Optimizers, state: State, mask: Tensor) -> None:
    """Removes the Gaussians in the mask."""
    kept = _rows(params, mask.logical_not())
    _update_param_with_optimizer(
        lambda _, param: param[kept], lambda _, moment: moment[kept], params, optimizers
    )
    _update_state(state, lambda values: values[kept])


@torch.no_grad()
def reset_opa(params: Params, optimizers: Optimizers, state: State, value: float) -> None:
    """Caps the opacities at `value`, which is an opacity and not a logit, and zeroes their moments."""
    cap = torch.tensor(value, dtype=torch.float64, device="cpu").logit().item()
    _update_param_with_optimizer(
        lambda _, logits: logits.clamp(max=cap),
        lambda _, moment: torch.zeros_like(moment),
        params,
        optimizers,
        names=["opacities"],
    )


@torch.no_grad()
def relocate(
    params: Params,
    optimizers: Optimizers,
    state: State,
    mask: Tensor,
    binoms: Tensor,
    min_opacity: float = 0.005,
) -> None:
    """Makes each Gaussian in the mask a copy of one outside it, which is sampled by opacity.

    Those sampled get zero moments and state. If all are in the mask, nothing changes.
    """
    dead = _rows(params, mask)
    if len(dead) in (0, len(mask)):
        return
    sources = _sample_and_shrink(params, mask.logical_not(), len(dead), binoms, min_opacity)
    _update_param_with_optimizer(
        lambda _, param: param.index_put_((dead,), param[sources]).detach(),
        lambda _, moment: moment.index_fill_(0, sources, 0),
        params,
        optimizers,
    )
    _update_state(state, lambda values: values.index_fill_(0, sources, 0))


@torch.no_grad()
def sample_add(
    params: Params, optimizers: Optimizers, state: State, n: int, binoms: Tensor, min_opacity: float = 0.005
) -> None:
    """Appends `n` copies, with zero moments and state, of Gaussians that are sampled by opacity."""
    everyone = params["means"].new_ones(len(params["means"]), dtype=torch.bool)
    if not len(everyone):
        raise ValueError("params: has no Gaussians to sample")
    sources = _sample_and_shrink(params, everyone, n, binoms, min_opacity)
    _update_param_with_optimizer(
        lambda _, param: torch.cat([param, param[sources]]),
        lambda _, moment: _append_zeros(moment, n),
        params,
        optimizers,
    )
    _update_state(state, lambda values: _append_zeros(values, n))


@torch.no_grad()
def inject_noise_to_position(params: Params, optimizers: Optimizers, state: State, scaler: float) -> None:
    """Moves each mean by `scaler` x sigmoid(100 (0.005 - opacity)) x its covariance x unit noise, in place.

    The noise is seeded from torch's CPU generator, so that the GPU is not waited for.
    """
    checker, param = TensorChecker(batch=False), params["means"]
    arrays = (
        means := checker.check("means", param.detach(), ("N", 3)),
        checker.check("quats", params["quats"].detach(), ("N", 4)),
        checker.check("scales", params["scales"].exp(), ("N", 3)),
        checker.check("opacities", params["opacities"].sigmoid().flatten(), ("N",)),
    )
    context, seed = launch_context(means.device), int(torch.randint(2**62, (), device="cpu"))
    injector = kernels.gaussians3d.NoiseInjector(context, *map(to_dlpack, (*arrays, _zero(means.device))))
    injector.inject(context, seed, float(scaler))
    if means.data_ptr() != param.data_ptr():  # it was not contiguous float32
        param.copy_(means)
    torch.autograd.graph.increment_version(param)


@torch.no_grad()
def _update_param_with_optimizer(
    param_fn: Callable[[str, Tensor], Tensor],
    optimizer_fn: Callable[[str, Tensor], Tensor],
    params: Params,
    optimizers: Optimizers,
    names: list[str] | None = None,
) -> None:
    """Replaces each parameter by `param_fn(name, param)`, and its moments by `optimizer_fn(key, moment)`.

    It has gsplat's private name, by which other people's strategies import it.
    """
    names = list(params.keys()) if names is None else names
    for name in names:
        if name in optimizers:
            _attach(name, params[name], optimizers[name])
        elif params[name].requires_grad:
            raise AssertionError(f"optimizers: lacks {name!r}, which requires a gradient")
    for name in names:
        old = params[name]
        new = param_fn(name, old)
        params[name] = new = (
            new if isinstance(new, torch.nn.Parameter) else torch.nn.Parameter(new, old.requires_grad)
        )
        if (optimizer := optimizers.get(name)) is None:
            continue
        for group in optimizer.param_groups:
            group["params"] = [new if param is old else param for param in group["params"]]
        if moments := optimizer.state.pop(old, None):
            optimizer.state[new] = {
                key: optimizer_fn(key, value)
                if isinstance(value, Tensor) and key != "step" and value.ndim
                else value
                for key, value in moments.items()
            }


def _attach(name: str, param: Tensor, optimizer: torch.optim.Optimizer) -> None:
    """Gives an optimiser the parameter that has taken the place of its own, as on loading a checkpoint."""
    held = [each for group in optimizer.param_groups for each in group["params"]]
    if any(each is param for each in held):
        return
    if len(held) != 1:
        raise AssertionError(f"optimizers[{name!r}]: params[{name!r}] is none of its {len(held)} parameters")
    optimizer.param_groups[0]["params"] = [param]
    optimizer.state.clear()


def _update_state(state: State, edit: Callable[[Tensor], Tensor]) -> None:
    state.update({key: edit(rows) for key, rows in state.items() if isinstance(rows, Tensor) and rows.ndim})


def _rows(params: Params, mask: Tensor) -> Tensor:
    """The indices of the Gaussians in a mask."""
    if mask.shape != (count := len(params["means"]),):
        raise ValueError(f"mask: expected shape ({count},) to match means, got {tuple(mask.shape)}")
    return mask.nonzero()[:, 0]


def _append_zeros(values: Tensor, count: int) -> Tensor:
    return torch.cat([values, values.new_zeros(count, *values.shape[1:])])


def _sample_and_shrink(
    params: Params, alive: Tensor, count: int, binoms: Tensor, min_opacity: float
) -> Tensor:
    """Samples Gaussians to be copied, and gives them in place the copies' opacity and scales."""
    logits, log_scales = params["opacities"], params["scales"]
    opacities = logits.sigmoid().flatten()
    sources, hits = sample_rows(opacities, alive, count)
    shared, scales = compute_relocation(
        opacities[sources], log_scales[sources].exp(), hits[sources] + 1, binoms
    )
    shared = shared.clamp(min_opacity, _MAX_OPACITY).logit()
    logits[sources] = shared.view(count, *logits.shape[1:]).to(logits.dtype)
    log_scales[sources] = scales.log()
    return sources


@functools.cache
def _zero(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.float32, device=device)
