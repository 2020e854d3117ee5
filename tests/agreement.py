"""Comparing an op, with its gradients, against a reference."""

import torch

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 2e-5, 2e-4
ROW_FACTOR, ROW_FLOOR, MAX_ROW_TOLERANCE = 50, 1 / 40, 3e-4


def assert_near(got, want, tolerance):
    """Asserts that the largest error is within `tolerance` times the largest value."""
    got, want = torch.as_tensor(got).detach().cpu().double(), torch.as_tensor(want).detach().double()
    assert got.shape == want.shape
    if want.numel():
        error, largest = (got - want).abs().max().item(), want.abs().max().item()
        assert error <= tolerance * largest, f"off by {error:.3g}, with values up to {largest:.3g}"


def assert_rows_near(got, want, tolerance=GRADIENT_TOLERANCE):
    """Asserts that each row, along the last axis, is near the reference relative to its own magnitude.

    `assert_near` passes any value at all in a row under `tolerance` times the array's largest, such as a
    faint primitive's gradient. Here a row may be off by `tolerance` times the sum of two terms:

    - `ROW_FACTOR` times its own largest value, which is 1% by default. A row sums pixels' terms of either
      sign, and its rounding error follows the terms, which can be tens of times their sum.
    - `ROW_FLOOR` times the array's largest value, which is 5e-6 by default, or about 40 float32 epsilons.
      A row can cancel to nothing, by chance or because its terms are differences from a pixel's total, and
      it then keeps the rounding error of values as large as those of the largest rows.

    Both scale with `tolerance`, which states how well conditioned the op is.
    """
    got, want = torch.as_tensor(got).detach().cpu().double(), torch.as_tensor(want).detach().double()
    assert got.shape == want.shape
    if want.numel():
        errors, magnitudes = (got - want).abs().amax(-1).flatten(), want.abs().amax(-1).flatten()
        bounds = tolerance * (ROW_FACTOR * magnitudes + ROW_FLOOR * magnitudes.max())
        row = (errors / bounds).where(errors != 0, 0).argmax()
        assert (errors <= bounds).all(), (
            f"row {row} is off by {errors[row]:.3g}, {errors[row] / bounds[row]:.3g} times its bound, with "
            f"values up to {magnitudes[row]:.3g} in it and {magnitudes.max():.3g} in the array"
        )


def assert_thread_count_invariant(compute, thread_counts=(1, 3)):
    """Asserts that the tensors that `compute()` returns are bitwise equal on each number of CPU threads."""
    original, runs = torch.get_num_threads(), []
    try:
        for count in thread_counts:
            torch.set_num_threads(count)
            runs.append(list(compute()))
    finally:
        torch.set_num_threads(original)
    for other in runs[1:]:
        torch.testing.assert_close(other, runs[0], rtol=0, atol=0)


def forward_backward(render, inputs, grad_output=None):
    """Returns the output, and then the gradient of each input. `grad_output` is seeded noise by default."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    output = render(*leaves)
    if grad_output is None:
        grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(output))]


def assert_results_near(got, want):
    assert_near(got[0], want[0], OUTPUT_TOLERANCE)
    for gradient, expected in zip(got[1:], want[1:], strict=True):
        assert_near(gradient, expected, GRADIENT_TOLERANCE)


def assert_agrees(render, reference, inputs, device):
    """Compares an op's output and gradients with those of its reference in float64."""
    got = forward_backward(render, [tensor.to(device) for tensor in inputs])
    want = forward_backward(reference, [tensor.double() for tensor in inputs])
    assert_results_near(got, want)
    for gradient, expected in zip(got[1:], want[1:], strict=True):
        assert_rows_near(gradient, expected)
