"""Adam's kernel, against torch's Adam on float64 values before their activation."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit.ops.native import choose_device, launch_context
from renderkit.primitives.parameter import Activation, ExpActivation, SigmoidActivation
from renderkit.train.optim import Adam, ParamGroup
from tests.agreement import assert_near

# Each activation, with its function and its inverse.
ACTIVATIONS = [
    (Activation(), torch.clone, torch.clone),
    (ExpActivation(), torch.exp, torch.log),
    (SigmoidActivation(), torch.sigmoid, torch.logit),
]


def check_against_torch(device, shapes, seed):
    """Every third group has each activation. They take turns at a decay, a penalty and an `lr_scale`."""
    device, generator = choose_device(device), torch.Generator().manual_seed(seed)
    shapes, groups, scales, raws = {str(index): shape for index, shape in enumerate(shapes)}, {}, {}, {}
    for index, (name, shape) in enumerate(shapes.items()):
        scales[name] = scale = torch.rand(shape[-1:] if index % 4 == 1 else shape, generator=generator).to(
            device
        )
        lr_scale = [0.5, scale, lambda scale=scale: scale, 1][index % 4]
        scales[name] = scale if index % 4 in (1, 2) else torch.tensor(lr_scale)
        groups[name] = ParamGroup(
            0.05, 0.1 if index % 2 else 1, lr_scale, l1_weight=index % 5, activation=ACTIVATIONS[index % 3][0]
        )
    optimizer = Adam(groups, shapes, device)
    for index, (name, shape) in enumerate(shapes.items()):
        optimizer.states[name][0] = values = 0.1 + 0.8 * torch.rand(shape, generator=generator)
        raws[name] = ACTIVATIONS[index % 3][2](values.double()).requires_grad_()
    reference = torch.optim.Adam(raws.values(), lr=1, eps=1e-15)

    for number, progress in enumerate(np.linspace(0, 1, 8), 1):
        reference.zero_grad()
        for index, (name, group) in enumerate(groups.items()):
            optimizer.grads[name].copy_(grad := torch.randn(shapes[name], generator=generator))
            values = ACTIVATIONS[index % 3][1](raws[name])
            ((values * grad).sum() + group.l1_weight * values.sum() / max(values.numel(), 1)).backward()
        before = {name: raw.detach().clone() for name, raw in raws.items()}
        reference.step()
        for name, group in groups.items():
            lr = 0.7 * group.lr * group.lr_final_factor**progress * scales[name].cpu().double()
            raws[name].data = before[name] + lr * (raws[name].detach() - before[name])
        optimizer.update_lr_scales()
        optimizer.prepare_step(number, 0.7, progress).apply(launch_context(device))

    assert optimizer.steps_taken() == 8
    for index, name in enumerate(groups):
        wanted = ACTIVATIONS[index % 3][1](raws[name]).detach()
        torch.testing.assert_close(optimizer.states[name][0].cpu().double(), wanted, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("rows", [1, 255, 9001])
def test_it_is_torchs_adam_on_the_raw_values(device, rows):
    check_against_torch(device, [(rows, 4), (rows, 3), (rows,), (rows, 2, 2)], 0)


@pytest.mark.parametrize("groups", [16, 17, 50])
def test_it_takes_any_number_of_arrays(device, groups):
    check_against_torch(device, [(index + 1, 3) for index in range(groups)], 1)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 5)), min_size=1, max_size=6), st.integers(0, 99))
def test_arrays_of_any_size_keep_to_their_own_groups(device, shapes, seed):
    check_against_torch(device, shapes, seed)


def stepped(device, group, values, grads, steps=1):
    device = choose_device(device)
    optimizer = Adam({"x": group}, {"x": (len(values),)}, device)
    optimizer.states["x"][0] = torch.tensor(values)
    optimizer.grads["x"].copy_(torch.tensor(grads))
    for number in range(steps):
        optimizer.prepare_step(number + 1, 1, 0).apply(launch_context(device))
    return optimizer.states["x"][0].cpu()


def test_it_clamps_and_passes_over_what_is_not_finite(device):
    values = stepped(device, ParamGroup(0.3, clamp=(0, 1)), [0.5] * 4, [1, -1, math.nan, math.inf], 2)
    assert values.tolist() == [0, 1, 0.5, 0.5]


def test_a_value_outside_the_clamp_only_gets_no_further_out(device):
    values = stepped(device, ParamGroup(0.25, clamp=(0, 1)), [3, 3, -2, -2], [1, -1, 1, -1])
    assert_near(values, torch.tensor([2.75, 3, -2, -1.75]), 1e-6)


def test_an_opacity_of_0_or_1_moves_inwards_and_no_other_way(device):
    group = ParamGroup(0.1, activation=SigmoidActivation())
    values = stepped(device, group, [1, 1, 1, 0, 0, 0], [1, -1, 0, -1, 1, 0], 150).tolist()
    assert values[0] < 0.1 and values[3] > 0.5 and values[1:3] == [1, 1] and values[4:] == [0, 0]


def test_a_sparse_group_leaves_alone_what_has_no_gradient(device):
    device = choose_device(device)
    optimizer = Adam({"x": ParamGroup(0.1, sparse=True)}, {"x": (11,)}, device)
    optimizer.grads["x"].fill_(1)
    optimizer.prepare_step(1, 1, 0).apply(launch_context(device))
    before, idle = optimizer.states["x"].clone(), [0, 1, 2, 3, 5, 10]
    optimizer.grads["x"][idle] = 0
    optimizer.prepare_step(2, 1, 0).apply(launch_context(device))
    assert torch.equal(optimizer.states["x"][:, idle], before[:, idle])
    assert optimizer.states["x"][0, [4, 6, 9]].tolist() == pytest.approx([-0.2] * 3, rel=1e-4)


def test_the_penalty_is_torchs_smooth_l1_loss(device):
    values, device = torch.tensor([-0.5, -0.004, 0, 0.007, 0.02], dtype=torch.float64), choose_device(device)
    optimizer = Adam({"x": ParamGroup(0.1, smooth_l1_weight=3)}, {"x": (5,)}, device)
    optimizer.states["x"][0] = values
    optimizer.prepare_step(1, 1, 0).apply(launch_context(device))
    (
        3 * torch.nn.functional.smooth_l1_loss(values.requires_grad_(), torch.zeros_like(values), beta=0.01)
    ).backward()
    assert_near(optimizer.states["x"][1], 0.1 * values.grad, 1e-5)


def test_each_row_may_have_its_own_lower_bound(device):
    device = choose_device(device)
    bounds = torch.tensor([[0.1], [0.8], [-5]], device=device)
    optimizer = Adam({"x": ParamGroup(1, clamp=(0.05, 9), min_values=lambda: bounds)}, {"x": (3, 2)}, device)
    optimizer.update_min_values()
    optimizer.states["x"][0], optimizer.grads["x"][:] = 1, 1
    optimizer.prepare_step(1, 1, 0).apply(launch_context(device))
    assert_near(optimizer.states["x"][0], torch.tensor([[0.1] * 2, [0.8] * 2, [0.05] * 2]), 1e-6)


def test_a_step_can_be_skipped(device):
    device = choose_device(device)
    optimizer = Adam({"x": ParamGroup(0.5)}, {"x": (1,)}, device)
    optimizer.grads["x"].fill_(1)
    optimizer.skip.fill_(1)
    for wanted in (0, 1):
        optimizer.prepare_step(1, 1, 0).apply(launch_context(device))
        assert optimizer.steps_taken() == wanted
        assert optimizer.states["x"][0].item() == pytest.approx(-0.5 * wanted)
