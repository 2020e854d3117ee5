import pytest
import torch

from renderkit.primitives.parameter import LogitSpace, LogSpace, UnitSpace


@pytest.mark.parametrize("space", [LogSpace(), LogSpace(takes_zero=True), LogitSpace(), UnitSpace()])
def test_a_raw_gradient_follows_the_chain_rule(space):
    plain = torch.tensor([[0.1, 0.7, 0.5, 0.5], [0.8, 0.4, 0.4, 0.2]], dtype=torch.float64)
    raw, gradient = space.raw(plain).requires_grad_(), torch.linspace(-1, 2, 8).double().view(2, 4)
    back = space.plain(raw)
    back.backward(gradient)
    assert torch.allclose(back, plain)
    assert torch.allclose(space.raw_gradient(gradient, plain), raw.grad)


@pytest.mark.parametrize("space", [LogSpace(takes_zero=True), LogitSpace(), UnitSpace()])
def test_the_ends_of_a_range_stay_finite(space):
    plain = torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]])
    assert space.raw(plain).isfinite().all()
    assert torch.allclose(space.plain(space.raw(plain)), plain, atol=1e-5)


def test_an_opacity_of_1_can_still_fall():
    assert LogitSpace().raw_gradient(torch.ones(1), torch.ones(1)) > 0
