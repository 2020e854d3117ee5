"""The loss of a picture, on `(C, H, W)` tensors."""

import torch
from torch import Tensor

from renderkit import ops
from renderkit.primitives.goal import Goal
from renderkit.scene.schema import LossSpec


def loss(drawn: Tensor, goal: Goal, weights: LossSpec) -> Tensor:
    residual = drawn - goal.values
    total = residual.new_zeros(())
    if weights.l2:
        total = total + weights.l2 * goal.mean(residual.square())
    if weights.l1:
        total = total + weights.l1 * goal.mean(residual.abs())
    if weights.ssim:
        # Where the mask hides the target, the render is taken to equal it.
        seen = drawn if goal.weights is None else goal.values + residual * goal.weights
        pictures = (planes.permute(1, 2, 0) for planes in torch.broadcast_tensors(seen, goal.values))
        total = total + weights.ssim * (1 - ops.ssim(*pictures, data_range=goal.data_range))
    return total
