"""The activations through which parameters are optimised."""

import pytest
import torch

from renderkit.primitives.parameter import ExpActivation, NormalizeActivation, SigmoidActivation


@pytest.mark.parametrize(
    "activation",
    [ExpActivation(), ExpActivation(allow_zero=True), SigmoidActivation(), NormalizeActivation()],
)
def test_backward_matches_autograd(activation):
    value = torch.tensor([[0.1, 0.7, 0.5, 0.5], [0.8, 0.4, 0.4, 0.2]], dtype=torch.float64)
    raw, grad = activation.inverse(value).requires_grad_(), torch.linspace(-1, 2, 8).double().view(2, 4)
    round_trip = activation.forward(raw)
    round_trip.backward(grad)
    assert torch.allclose(round_trip, value)
    assert torch.allclose(activation.backward(grad, value), raw.grad)


@pytest.mark.parametrize(
    "activation", [ExpActivation(allow_zero=True), SigmoidActivation(), NormalizeActivation()]
)
def test_the_ends_of_a_range_stay_finite(activation):
    value = torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]])
    assert activation.inverse(value).isfinite().all()
    assert torch.allclose(activation.forward(activation.inverse(value)), value, atol=1e-5)


def test_an_opacity_of_1_still_has_a_gradient():
    assert SigmoidActivation().backward(torch.ones(1), torch.ones(1)) > 0
