"""The backward passes that add from many threads, under `torch.use_deterministic_algorithms(True)`."""

import math
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from renderkit import ops
from renderkit.compat.gsplat import rasterization
from tests import frames
from tests.agreement import assert_near, forward_backward
from tests.boxes import random_boxes, with_rays
from tests.ops import test_gaussians3d as gaussians3d
from tests.ops import test_grouping as grouping
from tests.ops import test_hashgrid as hashgrid
from tests.ops import test_mvp as mvp
from tests.random_gaussians import random_gaussians, to_device

pytestmark = pytest.mark.usefixtures("deterministic_mode")


def assert_deterministic(compute):
    first = list(compute())
    assert all(result.any() for result in first)
    for _ in range(2):
        assert all(map(torch.equal, first, compute()))


@pytest.mark.parametrize("row", [(3,), (40,), (16, 3)])
def test_gaussians(device, row):
    options = {"sh_degree": 3} if len(row) == 2 else {}
    gaussians3d.assert_agrees(random_gaussians(80, 45, 37, row=row), 45, 37, device, **options)
    tensors = to_device(random_gaussians(2000, 200, 150, row=row, sigmas=(2, 30)), device)
    assert_deterministic(
        lambda: frames.outputs_and_grads(gaussians3d.render, tensors, 200, 150, **options).values()
    )


def test_gaussians_in_several_views_with_absgrad(device):
    *arrays, viewmat, intrinsics = to_device(random_gaussians(500, 96, 64, sigmas=(2, 30)), device).values()

    def compute():
        leaves = [array.clone().requires_grad_() for array in arrays]
        cameras = viewmat.expand(2, 4, 4), torch.stack([intrinsics, 0.9 * intrinsics])
        color, _, meta = rasterization(*leaves, *cameras, 96, 64, packed=False, absgrad=True)
        color.square().sum().backward()
        return [meta["means2d"].absgrad, *(leaf.grad for leaf in leaves)]

    assert_deterministic(compute)


@pytest.mark.parametrize("rays", [False, True])
@pytest.mark.parametrize("warp", [None, (2, 3, 4)])
def test_mvp(device, warp, rays):
    def scene(*size):
        tensors = random_boxes(20, *size, warp=warp)
        return with_rays(tensors, *size) if rays else tensors

    mvp.agrees(scene(16, 12), device)
    tensors = to_device(scene(64, 48), device)
    assert_deterministic(lambda: mvp.outputs_and_grads(tensors, 64, 48).values())


@pytest.mark.parametrize("name", ["template", "warp", "positions", "viewmat"])
def test_mvp_with_one_gradient_alone(device, name):
    tensors = to_device(random_boxes(20, warp=(2, 3, 4)), device)
    leaf = {name: tensors[name].clone().requires_grad_()}
    alone = frames.gradients(mvp.render(tensors | leaf, 16, 12), leaf)[name]
    assert_near(alone, mvp.outputs_and_grads(tensors)[name].cpu(), 1e-6)


@pytest.mark.parametrize(("channels", "levels"), [(1, 4), (2, 4), (4, 4), (2, 36)])
def test_hashgrid(device, channels, levels):
    sizes, options = hashgrid.SIZES * (levels // 4), {"growth": 1.1}
    hashgrid.agrees(*hashgrid.random_inputs(70, 3, channels, sizes), device, sizes, **options)
    tensors = [tensor.to(device) for tensor in hashgrid.random_inputs(5000, 3, channels, sizes)]
    assert_deterministic(lambda: forward_backward(partial(hashgrid.encode, sizes=sizes, **options), tensors))


@pytest.mark.parametrize("channels", [3, 8])
def test_grouping(device, channels):
    grouping.check(*grouping.random_inputs(40, channels, (33, 5), batch=(2,)), device)
    arrays = [array.to(device) for array in grouping.random_inputs(9, channels, (5000, 4))]
    assert_deterministic(lambda: grouping.grouped_with_gradient(*arrays))


def column_sums(terms, device):
    """The sum of each column, as the gradient of one row that is grouped many times."""
    row, index = torch.zeros(1, terms.shape[1], device=device), torch.zeros(len(terms), dtype=torch.int32)
    return forward_backward(partial(ops.group, index=index.to(device)), [row], terms)[1][0].cpu()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(count=st.integers(1, 300), columns=st.integers(1, 8), seed=st.integers(0, 2**16))
def test_a_small_sum_is_as_precise_as_a_large_one_beside_it(device, count, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    terms = torch.randn(count, columns, generator=generator)
    terms *= 10.0 ** torch.randint(-30, 35, (columns,), generator=generator)
    errors = column_sums(terms, device) - terms.double().sum(0)
    assert (errors.abs() <= 3e-7 * terms.double().abs().sum(0)).all()


@pytest.mark.cuda
def test_cuda_sums_are_the_same_in_any_order():
    generator = torch.Generator().manual_seed(0)
    terms = torch.randn(3000, 4, generator=generator) * torch.randn(3000, 4, generator=generator).mul(4).exp()
    assert torch.equal(column_sums(terms, "cuda"), column_sums(terms.flip(0), "cuda"))


def test_terms_that_are_not_finite_or_cancel(device):
    inf, nan = math.inf, math.nan
    terms = torch.tensor([[inf, -inf, inf, nan, 3e38, 2.5, 0], [1, -inf, -inf, 1, 3e38, -2.5, 0]])
    want = torch.tensor([inf, -inf, nan, nan, inf, 0, 0])
    torch.testing.assert_close(column_sums(terms, device), want, rtol=0, atol=0, equal_nan=True)
