"""The hash grid's second derivatives."""

import itertools
import math
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from renderkit.ops import hashgrid_autograd
from tests.agreement import GRADIENT_TOLERANCE, assert_near, assert_rows_near, assert_thread_count_invariant
from tests.ops.test_hashgrid import (
    HALF_DTYPES,
    MODES,
    SETTINGS,
    SIZES,
    encode,
    level_offsets,
    off_cell_boundaries,
    random_inputs,
)
from tests.reference import hashgrid as reference


def encode_reference(x, table, sizes=SIZES, **options):
    return reference.hashgrid(x, table, level_offsets(sizes), **SETTINGS | options)


def smooth_inputs(count, dimensions=3, channels=2, sizes=SIZES, seed=0, **options):
    """The points, the table and the features' gradient."""
    x, table = random_inputs(count, dimensions, channels, sizes, seed=seed)
    grad = torch.randn(2, count, len(sizes) * channels, generator=torch.Generator().manual_seed(seed + 1))
    return [off_cell_boundaries(x, len(sizes), **SETTINGS | options), table, grad]


def noise(like):
    """Multiples of 1/64, which every float type holds. A CUDA graph can capture them."""
    indices = torch.arange(1, like.numel() + 1, device=like.device)
    return ((indices.square() * 37 % 127 - 63) / 64).view(like.shape).to(like.dtype)


def double_backward(function, inputs, through=(0, 1)):
    """Differentiates the gradients of x (0) and of the table (1), with respect to all of `inputs`."""
    x, table, grad = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    first = torch.autograd.grad(function(x, table), [leaves[k] for k in through], grad, create_graph=True)
    return torch.autograd.grad(first, leaves, [*map(noise, first)], materialize_grads=True)


def assert_all_near(got, want, tolerance=GRADIENT_TOLERANCE):
    for value, expected in zip(got, want, strict=True):
        assert_near(value, expected.cpu(), tolerance)


def agrees(inputs, device, **options):
    for through in [0], [1]:
        got = double_backward(partial(encode, **options), [tensor.to(device) for tensor in inputs], through)
        want = double_backward(partial(encode_reference, **options), [t.double() for t in inputs], through)
        assert_all_near(got, want)
        for value, expected in zip(got, want, strict=True):
            assert_rows_near(value, expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 12])
def test_against_the_reference(device, mode, dimensions, channels):
    agrees(smooth_inputs(130, dimensions, channels), device, mode=mode)


def test_more_levels_than_one_launch_takes(device):
    options = {"sizes": range(50, 85), "growth": 1.03}
    agrees(smooth_inputs(20, **options), device, **options)


def test_points_beyond_the_bounds_and_more_than_one_task_takes(device):
    x, table, grad = smooth_inputs(2100)
    agrees([off_cell_boundaries(3 * x - 0.5, len(SIZES), **SETTINGS), table, grad], device)


@given(
    seed=st.integers(0, 2**16),
    count=st.integers(1, 200),
    dimensions=st.sampled_from([2, 3]),
    channels=st.integers(1, 9),
    sizes=st.lists(st.integers(1, 3000), max_size=2).map(lambda sizes: [*sizes, 50]),
    growth=st.floats(1, 1.8),
    mode=st.sampled_from(MODES),
)
def test_random_grids(device, seed, count, dimensions, channels, sizes, growth, mode):
    options = {"sizes": sizes, "growth": growth, "mode": mode}
    agrees(smooth_inputs(count, dimensions, channels, seed=seed, **options), device, **options)


def test_one_table_for_points_of_any_shape_and_layout(device):
    x, table, grad = smooth_inputs(12)
    strided = [x.view(2, 3, 4, 3).transpose(0, 2), table[0], grad.view(2, 3, 4, 8).transpose(0, 2)]
    got = double_backward(encode, [tensor.to(device) for tensor in strided])
    want = double_backward(
        lambda x, table: encode_reference(x.reshape(1, -1, 3), table[None]).view(4, 3, 2, 8),
        [tensor.double() for tensor in strided],
    )
    assert_all_near(got, want)


@pytest.mark.parametrize("trained", [(0,), (1,), (0, 1), (0, 2), (1, 2)])
def test_only_some_inputs_require_a_gradient(device, trained):
    def gradients(function, tensors):
        x, table, grad = tensors = [t.detach().requires_grad_(k in trained) for k, t in enumerate(tensors)]
        leaves = [tensors[k] for k in trained]
        (first,) = torch.autograd.grad(function(x, table).square(), leaves[0], grad, create_graph=True)
        return torch.autograd.grad(first, leaves, noise(first))

    inputs = smooth_inputs(20)
    got = gradients(encode, [tensor.to(device) for tensor in inputs])
    assert_all_near(got, gradients(encode_reference, [tensor.double() for tensor in inputs]))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("channels", [1, 2, 4])
def test_a_half_table_gives_the_result_of_its_float32_copy(device, deterministic_mode, dtype, channels):
    x, table, grad = (tensor.to(device) for tensor in smooth_inputs(70, channels=channels))
    got = double_backward(encode, [x, table.to(dtype), grad])
    want = double_backward(lambda x, table: encode(x, table.float()), [x, table.to(dtype), grad])
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e20])
def test_a_non_finite_point_gets_zeros_and_affects_no_other(device, value):
    x, table, grad = (tensor.to(device) for tensor in smooth_inputs(9))
    want = double_backward(encode, [x, table, grad * (torch.arange(9, device=device) > 0)[:, None]])
    x[:, 0, 1] = value
    want[2][:, 0] = 0
    assert_all_near(double_backward(encode, [x, table, grad]), want)


def test_no_points(device):
    inputs = [tensor.to(device) for tensor in smooth_inputs(0)]
    for value, tensor in zip(double_backward(encode, inputs), inputs, strict=True):
        assert value.shape == tensor.shape and not value.any()


def test_deterministic_on_any_thread_count(device, deterministic_mode):
    agrees(smooth_inputs(70), device)
    inputs = [tensor.to(device) for tensor in smooth_inputs(5000)]
    assert_thread_count_invariant(lambda: double_backward(encode, inputs))


def test_only_the_gradients_that_are_asked_for_are_computed(device):
    x, table, grad = (tensor.to(device).requires_grad_() for tensor in smooth_inputs(9))
    features = encode(x, table)
    with mock.patch.object(hashgrid_autograd, "_run_kernel", wraps=hashgrid_autograd._run_kernel) as run:
        (grad_x,) = torch.autograd.grad(features, x, grad, create_graph=True)
        grad_x.square().sum().backward(inputs=[table])
    assert [call.args[4] for call in run.call_args_list] == [hashgrid_autograd._X, hashgrid_autograd._TABLE]


def test_hessians_and_their_products(device):
    """`hvp` takes a third backward pass, with respect to the second's gradient alone."""

    def results(function, x, table):
        def loss(x, table):
            return function(x, table).sin().sum()

        products = torch.autograd.functional.hvp(loss, (x, table), (noise(x), noise(table)))[1]
        return [*products, torch.autograd.functional.hessian(partial(loss, table=table), x)]

    x, table, _ = smooth_inputs(2)
    got = results(encode, x.to(device), table.to(device))
    assert_all_near(got, results(encode_reference, x.double(), table.double()))


@pytest.mark.parametrize("order", [*itertools.product(range(3), repeat=2)])
def test_third_derivatives_are_right_or_an_error(device, order):
    """After the points' gradient come two more passes. None can follow a second one in the points."""

    def third(function, tensors):
        x, table, grad = leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        (value,) = torch.autograd.grad(function(x, table), x, grad, create_graph=True)
        for k in order:
            (value,) = torch.autograd.grad(value.square(), leaves[k], noise(value), create_graph=True)
        return value

    inputs = smooth_inputs(9)
    if order[0] == 0:
        with pytest.raises(RuntimeError, match="no third derivative"):
            third(encode, [tensor.to(device) for tensor in inputs])
    else:
        want = third(encode_reference, [tensor.double() for tensor in inputs])
        assert_near(third(encode, [tensor.to(device) for tensor in inputs]), want, GRADIENT_TOLERANCE)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function, *arrays: function(*arrays).abs(),
        lambda function, *arrays: function(*arrays).mul_(2),
        lambda function, *arrays: checkpoint(function, *arrays, use_reentrant=False),
    ],
    ids=["abs", "in place", "checkpoint"],
)
def test_with_other_ops_under_autocast(device, wrap):
    inputs = smooth_inputs(9)
    with torch.autocast(device):
        got = double_backward(partial(wrap, encode), [tensor.to(device) for tensor in inputs])
    assert_all_near(got, double_backward(partial(wrap, encode_reference), [t.double() for t in inputs]))


def test_a_table_changed_between_the_passes_is_an_error():
    x, table, grad = (tensor.requires_grad_() for tensor in smooth_inputs(9))
    (grad_x,) = torch.autograd.grad(encode(x, table), x, grad, create_graph=True)
    with torch.no_grad():
        table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad_x.sum().backward()


def train_sdf(function, device, dtype, steps):
    """Fits a circle's SDF to its outline, with an eikonal loss. Yields each loss and gradients."""
    generator = torch.Generator().manual_seed(0)
    table, hidden, last = parameters = [
        (scale * torch.randn(shape, generator=generator)).to(device, dtype).requires_grad_()
        for shape, scale in [((1, sum(SIZES), 2), 0.02), ((8, 16), 0.3), ((16,), 0.3)]
    ]
    x = off_cell_boundaries(torch.rand(1, 400, 2, generator=generator), len(SIZES), **SETTINGS)
    x, optimizer = x.to(device, dtype).requires_grad_(), torch.optim.Adam(parameters, 0.005)
    distance = (x.detach() - 0.5).norm(dim=-1) - 0.3
    for _ in range(steps):
        sdf = (function(x, table) @ hidden).tanh() @ last
        (normals,) = torch.autograd.grad(sdf.sum(), x, create_graph=True)
        eikonal = (normals.norm(dim=-1) - 1).square().mean()
        optimizer.zero_grad()
        (eikonal + sdf[distance.abs() < 0.02].square().mean()).backward()
        yield eikonal.item(), [tensor.grad.clone() for tensor in (x, *parameters)]
        optimizer.step()


def test_an_eikonal_loss_trains_a_table_and_an_mlp(device):
    steps = list(train_sdf(encode, device, torch.float32, 60))
    ((loss, gradients),) = train_sdf(encode_reference, "cpu", torch.float64, 1)
    assert steps[0][0] == pytest.approx(loss, rel=1e-5)
    assert_all_near(steps[0][1], gradients)
    assert steps[-1][0] < 0.05 * loss


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_a_half_table_compiles_to_first_order(device, deterministic_mode, dtype):
    x, table, grad = (tensor.to(device) for tensor in smooth_inputs(9))
    leaves = x.requires_grad_(), table.to(dtype).requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(encode, fullgraph=True, backend="aot_eager")
    got, want = (torch.autograd.grad(function(*leaves), leaves, grad) for function in (compiled, encode))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.slow
def test_a_compiled_call_s_second_derivative_is_an_error():
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"create_graph|double backward"):
        double_backward(torch.compile(encode, backend="aot_eager"), smooth_inputs(9))


@pytest.mark.cuda
def test_runs_on_a_side_stream():
    inputs, stream = [tensor.cuda() for tensor in smooth_inputs(500)], torch.cuda.Stream()
    want, late = double_backward(encode, inputs), [*map(torch.zeros_like, inputs)]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # cycles, so that a kernel on any other stream would read zeros
        got = double_backward(encode, [copy.copy_(t) for copy, t in zip(late, inputs, strict=True)])
    stream.synchronize()
    assert_all_near(got, want)


@pytest.mark.cuda
def test_a_cuda_graph_replays_all_passes_on_new_values():
    inputs, graph = [tensor.cuda() for tensor in smooth_inputs(500)], torch.cuda.CUDAGraph()
    double_backward(encode, inputs)
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        got = double_backward(encode, inputs)
    inputs[0].copy_(inputs[0].flip(1))
    graph.replay()
    assert_all_near(got, double_backward(encode, inputs))
