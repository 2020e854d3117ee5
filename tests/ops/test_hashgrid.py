import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from tests.agreement import (
    assert_agrees,
    assert_near,
    assert_results_near,
    assert_thread_count_invariant,
    forward_backward,
)
from tests.reference import hashgrid as reference

MODES = "fast_hash", "grid_hash"
HALF_DTYPES = torch.float16, torch.bfloat16
# With the settings below: direct, direct with rows to spare, hashed, and hashed into a power of two.
SIZES = 216, 1000, 97, 256
SETTINGS = {"growth": 1.7, "base_resolution": 4}


def level_offsets(sizes):
    return [0, *itertools.accumulate(sizes)]


def random_inputs(count, dimensions=3, channels=2, sizes=SIZES, batch=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(batch, count, dimensions, generator=generator)
    return [x, torch.randn(batch, sum(sizes), channels, generator=generator)]


def encode(x, table, sizes=SIZES, **options):
    return ops.hashgrid(x, table, level_offsets(sizes), **SETTINGS | options)


def off_cell_boundaries(x, levels, growth, base_resolution, **_):
    return torch.where(reference.near_cell_boundary(x, levels, growth, base_resolution)[..., None], 0, x)


def agrees(x, table, device, sizes=SIZES, **options):
    options, offsets = SETTINGS | options, level_offsets(sizes)
    x = off_cell_boundaries(x, len(sizes), **options)
    assert_agrees(
        lambda *arrays: ops.hashgrid(*arrays, offsets, **options),
        lambda *arrays: reference.hashgrid(*arrays, offsets, **options),
        [x, table],
        device,
    )


def test_a_table_of_its_own_coordinates_by_hand(device):
    """One direct level with a scale of 3, and so 5 vertices a side."""
    table = torch.cartesian_prod(torch.arange(5.0), torch.arange(5.0)).flip(1).to(device)
    x = torch.tensor([[0, 1], [0.25, 0.5], [-1, 0.1]], device=device)
    assert_near(ops.hashgrid(x, table, [0, 25], base_resolution=4), x.cpu() * 3 + 0.5, 1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 6, 8, 32])
def test_against_the_reference(device, mode, dimensions, channels):
    agrees(*random_inputs(70, dimensions, channels), device, mode=mode)


@pytest.mark.parametrize("count", [1, 63, 65, 127, 128, 129, 255, 256, 257, 513, 2049])
def test_counts_around_block_sizes(device, count):
    agrees(*random_inputs(count), device)


@pytest.mark.parametrize("levels", [1, 3, 5, 32, 33, 70])
def test_any_number_of_levels(device, levels):
    sizes = [50 + level for level in range(levels)]
    agrees(*random_inputs(20, sizes=sizes), device, sizes, growth=1.03)


@pytest.mark.parametrize("mode", MODES)
def test_points_on_the_bounds_and_beyond(device, mode):
    x, table = random_inputs(125)
    x[0] = torch.cartesian_prod(*[torch.tensor([-0.4, 0, 1, 1.01, 2.7])] * 3)
    agrees(x, table, device, mode=mode)


@pytest.mark.parametrize("rows", [1, 7, 8, 26, 27, 63, 64, 124, 125, 126, 4096])
@pytest.mark.parametrize("mode", MODES)
def test_rows_around_a_whole_cube(device, mode, rows):
    agrees(*random_inputs(40, sizes=[rows, 50]), device, [rows, 50], mode=mode)


def test_levels_too_large_to_share_a_cache(device):
    sizes = [50, 600_000, 70, 300_000, 300_000]
    agrees(*random_inputs(40, sizes=sizes, batch=1), device, sizes)


def test_a_cube_of_vertices_past_32_bits_is_hashed(device):
    """2048³ wraps to 0. The scale is 2046, and these positions on it are exact."""
    x, table = random_inputs(30, sizes=[101])
    agrees((x * 256).floor() / 256, table, device, [101], base_resolution=2047)


def test_many_points_in_one_cell(device):
    x, table = random_inputs(20_000, batch=1)
    agrees(0.4 + 1e-3 * x, table, device)


@given(
    seed=st.integers(0, 2**16),
    count=st.integers(1, 200),
    dimensions=st.sampled_from([2, 3]),
    channels=st.integers(1, 9),
    sizes=st.lists(st.integers(1, 3000), max_size=4).map(lambda sizes: [*sizes, 50]),
    growth=st.floats(1, 1.8),
    mode=st.sampled_from(MODES),
)
def test_random_grids(device, seed, count, dimensions, channels, sizes, growth, mode):
    agrees(
        *random_inputs(count, dimensions, channels, sizes, seed=seed), device, sizes, growth=growth, mode=mode
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, -1e20])
@pytest.mark.parametrize("mode", MODES)
def test_a_non_finite_point_gives_zeros_and_affects_no_other(device, mode, value):
    x, table = (tensor.to(device) for tensor in random_inputs(9))
    x[:, 0, 1], grad_output = value, torch.ones(2, 9, 8)
    features, grad_x, grad_table = forward_backward(lambda *a: encode(*a, mode=mode), [x, table], grad_output)
    assert not features[:, 0].any() and not grad_x[:, 0].any()
    want = forward_backward(lambda *a: encode(*a, mode=mode), [x[:, 1:], table], grad_output[:, 1:])
    assert_results_near([features[:, 1:], grad_x[:, 1:], grad_table], [value.cpu() for value in want])


@pytest.mark.parametrize(("batch", "count"), [(2, 0), (0, 5)])
def test_no_points(device, batch, count):
    x, table = (tensor.to(device) for tensor in random_inputs(count, batch=batch))
    features, grad_x, grad_table = forward_backward(encode, [x, table])
    assert features.shape == (batch, count, 8) and grad_x.shape == x.shape
    assert grad_table.shape == table.shape and not grad_table.any()


def test_an_unbatched_array_is_broadcast(device):
    x, table = random_inputs(12)

    def plain(x, table):
        return reference.hashgrid(
            x.expand(2, -1, -1), table.expand(2, -1, -1), level_offsets(SIZES), **SETTINGS
        )

    assert_agrees(encode, plain, [x[0], table], device)
    assert_agrees(
        lambda x, table: encode(x.view(2, 3, 4, 3), table).view(2, 12, 8), plain, [x, table[0]], device
    )
    assert encode(x[0, 0], table[0]).shape == (8,)


def test_only_the_inputs_are_saved_for_backward(device):
    x, table = (tensor.to(device).requires_grad_() for tensor in random_inputs(12))
    features = encode(x, table)
    assert [tensor.data_ptr() for tensor in features.grad_fn.saved_tensors if tensor is not None] == [
        x.data_ptr(),
        table.data_ptr(),
    ]


def assert_same_as_float32(x, table, **options):
    features, grad_x, grad_table = forward_backward(partial(encode, **options), [x, table])
    want = forward_backward(partial(encode, **options), [x, table.float()])
    torch.testing.assert_close([features, grad_x], want[:2], rtol=0, atol=0)
    torch.testing.assert_close(grad_table, want[2].to(table.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 6, 8])
def test_a_half_table_gives_the_result_of_its_float32_copy(
    device, deterministic_mode, dtype, dimensions, channels
):
    x, table = random_inputs(130, dimensions, channels)
    assert_same_as_float32(x.to(device), table.to(device, dtype))


@given(
    seed=st.integers(0, 2**16),
    count=st.integers(0, 200),
    channels=st.integers(1, 9),
    sizes=st.lists(st.integers(1, 300), min_size=1, max_size=40),
    dtype=st.sampled_from(HALF_DTYPES),
    mode=st.sampled_from(MODES),
)
def test_random_half_tables(device, deterministic_mode, seed, count, channels, sizes, dtype, mode):
    x, table = random_inputs(count, 3, channels, sizes, seed=seed)
    assert_same_as_float32(x.to(device), table.to(device, dtype), sizes=sizes, growth=1.1, mode=mode)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_every_half_value_is_read_exactly(device, dtype):
    """Each is a channel of a table's only row, and the four corners weigh a quarter each."""
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None].to(device)
    got, want = (
        ops.hashgrid(torch.zeros(1, 2, device=device), values, [0, 1]) for values in (table, table.float())
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("shift", [0, 1, 2])
def test_a_half_table_is_read_in_place_at_any_alignment(device, dtype, shift):
    x, table = (tensor.to(device) for tensor in random_inputs(12, channels=4))
    table = torch.cat([table.new_zeros(shift), table.flatten()]).to(dtype)[shift:].view_as(table)
    features = encode(x.requires_grad_(), table)
    assert features.grad_fn.saved_tensors[1].data_ptr() == table.data_ptr()
    got = [features, *torch.autograd.grad(features, x, torch.ones_like(features))]
    want = forward_backward(lambda x: encode(x, table.float()), [x], torch.ones_like(features))
    assert_results_near(got, [value.cpu() for value in want])


def test_a_half_table_s_gradient_is_summed_in_float32(device):
    """A float16 sum of ones would stop at 2,048."""
    table = torch.zeros(1, 1, dtype=torch.float16, device=device, requires_grad=True)
    ops.hashgrid(torch.zeros(6000, 2, device=device), table, [0, 1]).sum().backward()
    assert table.grad.dtype == torch.float16 and table.grad.item() == 6000


def test_the_offsets_may_be_a_numpy_array(device):
    x, table = (tensor.to(device) for tensor in random_inputs(12))
    assert torch.equal(ops.hashgrid(x, table, np.array(level_offsets(SIZES)), **SETTINGS), encode(x, table))


def test_deterministic_on_any_thread_count(device):
    tensors = [tensor.to(device) for tensor in random_inputs(9000)]
    assert_thread_count_invariant(lambda: forward_backward(encode, tensors)[: 2 if device == "cuda" else 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(5, 4)}, r"x: expected points of shape \(..., 2\) or \(..., 3\)"),
        ({"x": [[0.5, 0.5]]}, "x: expected a torch.Tensor"),
        ({"x": torch.ones(5, 2, device="meta")}, "x: is on meta"),
        ({"x": torch.ones(3, 5, 2), "table": torch.ones(2, 30, 2)}, "x: expected a batch of 2, got 3"),
        ({"table": torch.ones(30)}, r"table: expected shape \(rows, C\)"),
        ({"table": torch.ones(30, 0)}, r"table: expected shape \(rows, C\)"),
        ({"offsets": [0, 10, 31]}, "offsets: end at 31, but table has 30 rows"),
        ({"offsets": [0, 30, 30]}, "offsets: expected two or more rows that rise"),
        ({"offsets": [-1, 30]}, "offsets: expected two or more rows that rise"),
        ({"offsets": [30]}, "offsets: expected two or more rows that rise"),
        ({"offsets": torch.tensor([0.0, 30.0])}, "offsets: expected a list or a tensor of whole numbers"),
        ({"growth": 0.5}, "growth: expected a number from 1"),
        ({"growth": 1e9}, "growth: 1e[+]09 takes the last of 2 levels past"),
        ({"base_resolution": math.nan}, "base_resolution: expected"),
        ({"mode": "fast"}, "mode: unknown mode 'fast'.*fast_hash"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.hashgrid(**{"x": torch.ones(5, 2), "table": torch.ones(30, 2), "offsets": [0, 10, 30]} | change)


@pytest.mark.cuda
def test_more_than_two_billion_features():
    x, table = (tensor[0].cuda() for tensor in random_inputs(1000, channels=32))
    many = x.repeat(2**24 // 1000 + 2, 1)
    table.requires_grad_()
    features = encode(many, table)
    assert features.numel() > 2**31 and torch.equal(features[-1000:], encode(x, table))
    grad_output = torch.zeros_like(features)
    grad_output[-1000:] = 1
    want = torch.autograd.grad(encode(x, table).sum(), table)[0]
    assert_near(torch.autograd.grad(features, table, grad_output)[0], want.cpu(), 1e-5)
