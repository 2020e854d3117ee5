"""The row-by-row check of gradients catches what the check against the largest value misses."""

import math

import pytest
import torch

from renderkit import ops
from tests import frames
from tests.agreement import GRADIENT_TOLERANCE, assert_agrees, assert_near, assert_rows_near, forward_backward
from tests.ops import test_gaussians3d
from tests.random_gaussians import random_gaussians
from tests.reference.gaussians2d import render_cholesky


def with_row_gradient_scaled(tensor, row, factor):
    """The same values, with a wrong gradient in one row."""
    factors = torch.ones_like(tensor)
    factors[row] = factor
    return tensor.detach() + factors * (tensor - tensor.detach())


@pytest.mark.parametrize("factor", [0, -1, 1.2])
def test_a_wrong_gradient_of_a_faint_2d_gaussian_is_caught(device, factor):
    means, colors = torch.tensor([[5.2, 6.1], [9.7, 4.4]]), torch.tensor([[1.0], [2e-5]])
    inputs = [means, torch.tensor([[2.0, 0.3, 1.5]] * 2), colors]

    def faulty(means, *others):
        return ops.gaussians2d(with_row_gradient_scaled(means, 1, factor), *others, 16, 12)

    def reference(*arrays):
        return render_cholesky(*arrays, 16, 12)

    assert_agrees(lambda *arrays: ops.gaussians2d(*arrays, 16, 12), reference, inputs, device)
    got = forward_backward(faulty, [tensor.to(device) for tensor in inputs])
    want = forward_backward(reference, [tensor.double() for tensor in inputs])
    assert_near(got[1], want[1], GRADIENT_TOLERANCE)
    with pytest.raises(AssertionError, match="row 1 is off"):
        assert_agrees(faulty, reference, inputs, device)


def test_a_missing_gradient_of_a_hidden_3d_gaussian_is_caught(device):
    """The row is chosen so small that `assert_near`, which runs first, passes it."""
    tensors = random_gaussians(600, 24, 20, sigmas=(2, 8), spread=1)
    grads = frames.outputs_and_grads(test_gaussians3d.render, tensors, 24, 20)["means"].abs().amax(1)
    row = grads.where(grads < GRADIENT_TOLERANCE / 2 * grads.max(), 0).argmax().item()

    def faulty(leaves, *size):
        means = with_row_gradient_scaled(leaves["means"], row, 0)
        return test_gaussians3d.render(leaves | {"means": means}, *size)

    with pytest.raises(AssertionError, match=f"row {row} is off"):
        frames.assert_agrees(faulty, test_gaussians3d.render_reference, tensors, 24, 20, device)


def test_a_row_that_cancels_may_keep_rounding_error_but_no_nan():
    want = torch.tensor([[1.0], [0.0]])
    assert_rows_near([[1.0], [1e-6]], want)
    for wrong in (1e-5, math.nan):
        with pytest.raises(AssertionError, match="row 1 is off"):
            assert_rows_near([[1.0], [wrong]], want)
