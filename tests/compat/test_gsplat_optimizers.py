import copy

import pytest
import torch
from torch.testing import assert_close

from renderkit.compat.gsplat import SelectiveAdam
from renderkit.compat.gsplat.strategy.ops import duplicate


@pytest.mark.parametrize(
    "shape", [(0, 3), (5, 0, 3), (1,), (257,), (300, 3), (4100, 4), (67, 15, 3)], ids=str
)
@pytest.mark.parametrize("fraction", [0.0, 0.7, 1.0])
def test_visible_rows_step_without_bias_correction(device, shape, fraction):
    generator = torch.Generator().manual_seed(0)
    want = torch.randn(shape, generator=generator).double()
    first, second = torch.zeros_like(want), torch.zeros_like(want)
    param = want.float().to(device).requires_grad_()
    optimizer = SelectiveAdam([{"params": param, "lr": 0.01}], eps=1e-3, betas=(0.8, 0.95))
    for step in range(4):
        grad = torch.randn(shape, generator=generator) * (step != 2)  # a visible row coasts on its moments
        visible = torch.rand(shape[0], generator=generator) < fraction
        param.grad = grad.to(device)
        optimizer.step(visible.to(device))
        first[visible] = (0.8 * first + 0.2 * grad.double())[visible]
        second[visible] = (0.95 * second + 0.05 * grad.double() ** 2)[visible]
        want[visible] -= (0.01 * first / (second.sqrt() + 1e-3))[visible]
    got = param.detach(), optimizer.state[param]["exp_avg"], optimizer.state[param]["exp_avg_sq"]
    assert_close([array.cpu() for array in got], [array.float() for array in (want, first, second)])


@pytest.mark.parametrize(
    "convert", [torch.Tensor.double, lambda x: x.T.contiguous().T, lambda x: torch.cat([x[:1], x])[1:]],
    ids=["float64", "transposed", "unaligned"],
)  # fmt: skip
def test_other_layouts_a_float_mask_and_a_sparse_gradient(device, convert):
    values = torch.arange(12.0, device=device).view(4, 3)
    plain, other = values.clone().requires_grad_(), convert(values).requires_grad_()
    plain.grad, other.grad = values - 5, convert(values - 5).to_sparse(1)
    SelectiveAdam([plain, other], 1e-8, (0.9, 0.999)).step(torch.tensor([1.0, 0, 1, 1]))
    assert torch.equal(plain, other.float()) and (plain != values).any(1).tolist() == [
        True,
        False,
        True,
        True,
    ]


def test_its_state_is_saved_and_densified(device):
    params = {"means": torch.nn.Parameter(torch.ones(2, 3, device=device))}
    optimizer, restored = (SelectiveAdam([params["means"]], 1e-8, (0.5, 0.75)) for _ in range(2))
    everyone = torch.ones(4, dtype=torch.bool, device=device)
    params["means"].sum().backward()
    optimizer.step(everyone[:2])
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    duplicate(params, {"means": restored}, {}, everyone[:2])
    restored.step(everyone)  # which has no gradient yet
    params["means"].sum().backward()
    with pytest.raises(ValueError, match=r"visibility: expected shape \(4,\)"):
        restored.step(everyone[:2])
    restored.step(everyone)
    assert restored.state[params["means"]]["exp_avg"][:, 0].tolist() == [0.75, 0.75, 0.5, 0.5]
