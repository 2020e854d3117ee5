import numpy as np
import pytest
import torch

from renderkit.compat.stylenerf import hash_sample
from tests.agreement import assert_near
from tests.reference.hashgrid import level_scale


@pytest.mark.parametrize("name", ["2d", "3d", "tiled", "wide"])
def test_conformance(shared, device, name):
    vector = dict(np.load(shared / "conformance" / f"hashgrid_{name}.npz"))
    x, table = (torch.tensor(vector[key], device=device, requires_grad=True) for key in ("x", "table"))
    offsets, beta, base = torch.tensor(vector["offsets"], device=device), vector["beta"], vector["base_res"]
    features = hash_sample(x, table, offsets, beta, base, mode=str(vector["mode"]))
    features.backward(torch.tensor(vector["grad_out"], device=device))
    tolerance = 4e-6 * level_scale(len(offsets) - 2, beta, base)
    found = {"out": features, "grad_table": table.grad, "grad_x_last": x.grad[..., -1], "ref_grad_x": x.grad}
    for key, value in found.items():
        assert_near(value, vector[key], tolerance)


def test_points_get_a_gradient_only_with_calc_grad():
    x, table = torch.rand(1, 5, 2, requires_grad=True), torch.rand(1, 30, 2, requires_grad=True)
    hash_sample(x, table, torch.tensor([0, 10, 30]), calc_grad=False).sum().backward()
    assert x.grad is None and table.grad.sum().item() == pytest.approx(5 * 2 * 2)


def test_the_points_gradient_is_differentiable(device):
    """One level of scale 3, whose table is u * v at the vertex (u, v): the mixed partial is 9 everywhere."""
    table = torch.cartesian_prod(*[torch.arange(5.0)] * 2).prod(1).view(1, 25, 1).to(device, torch.float16)
    x = torch.tensor([[[0.3, 0.6], [0.9, 0.1]]], device=device, requires_grad=True)
    (grad_x,) = torch.autograd.grad(hash_sample(x, table, [0, 25], base_res=4).sum(), x, create_graph=True)
    grad_x[..., 0].sum().backward()
    assert_near(x.grad, [[[0, 9], [0, 9]]], 1e-6)


def test_errors_use_its_own_names():
    with pytest.raises(ValueError, match="offsets: end at 20, but h has 30 rows"):
        hash_sample(torch.rand(1, 5, 2), torch.rand(1, 30, 2), [0, 10, 20])
