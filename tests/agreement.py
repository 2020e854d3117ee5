"""Comparing an op, with its gradients, against a reference."""

import torch

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 2e-5, 2e-4


def assert_near(got, want, tolerance):
    """The largest error is within that share of the largest value."""
    got, want = torch.as_tensor(got).detach().cpu().double(), torch.as_tensor(want).detach().double()
    assert got.shape == want.shape
    if want.numel():
        error, largest = (got - want).abs().max().item(), want.abs().max().item()
        assert error <= tolerance * largest, f"off by {error:.3g}, with values up to {largest:.3g}"


def with_gradients(render, inputs, upstream=None):
    """The picture, and then the gradient of each input."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    picture = render(*leaves)
    if upstream is None:
        upstream = torch.randn(picture.shape, generator=torch.Generator().manual_seed(1))
    return [picture.detach(), *torch.autograd.grad(picture, leaves, upstream.to(picture))]


def assert_results_near(got, want):
    assert_near(got[0], want[0], OUTPUT_TOLERANCE)
    for gradient, wanted in zip(got[1:], want[1:], strict=True):
        assert_near(gradient, wanted, GRADIENT_TOLERANCE)


def assert_agrees(render, reference, inputs, device):
    got = with_gradients(render, [tensor.to(device) for tensor in inputs])
    assert_results_near(got, with_gradients(reference, [tensor.double() for tensor in inputs]))
