import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from tests.agreement import assert_near, assert_rows_near, assert_thread_count_invariant, forward_backward
from tests.reference import pointops as reference


def random_inputs(rows, channels, shape, batch=(), seed=0):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(*batch, rows, channels, generator=generator)
    return features, torch.randint(-1, rows, (*batch, *shape), generator=generator, dtype=torch.int32)


def grouped_with_gradient(features, index):
    return forward_backward(partial(ops.group, index=index), [features])


def check(features, index, device):
    def expected(features):
        if features.ndim == 2:
            return reference.group(features, index)
        return torch.stack(list(map(reference.group, features, index)))

    got = grouped_with_gradient(features.to(device), index.to(device))
    want = forward_backward(expected, [features.double()])
    assert_near(got[0], want[0], 0)
    assert_near(got[1], want[1], 2e-6)
    assert_rows_near(got[1], want[1])


@pytest.mark.parametrize("channels", [1, 3, 4, 7, 8, 9, 48, 70, 4100])
def test_any_channel_count(device, channels):
    check(*random_inputs(40, channels, (33, 5)), device)


@pytest.mark.parametrize("entries", [255, 256, 257, 512, 513, 1025, 2049, 70_000])
def test_counts_around_block_sizes(device, entries):
    check(*random_inputs(entries, 4, (entries,)), device)


@given(
    rows=st.integers(1, 50),
    channels=st.integers(1, 20),
    shape=st.lists(st.integers(1, 7), max_size=3),
    batch=st.lists(st.integers(1, 4), max_size=1),
    seed=st.integers(0, 2**31),
)
def test_any_shape_of_index_and_batch(device, rows, channels, shape, batch, seed):
    check(*random_inputs(rows, channels, shape, batch, seed), device)


def test_values_are_copied_bit_for_bit_and_an_empty_slot_is_zeros(device):
    features = torch.tensor([[math.nan, -0.0], [math.inf, 1e-42]], device=device)
    grouped = ops.group(features, torch.tensor([1, -1, 0], device=device)).view(torch.int32)
    assert torch.equal(grouped[[2, 0]], features.view(torch.int32))
    assert not grouped[1].any()


def test_tens_of_thousands_of_indices_to_one_row(device):
    features = torch.zeros(3, 8, device=device, requires_grad=True)
    ops.group(features, torch.ones(5000, 10, dtype=torch.int32, device=device)).sum().backward()
    assert features.grad.tolist() == [[0] * 8, [50_000] * 8, [0] * 8]


@pytest.mark.parametrize(
    ("features", "index"),
    [((5, 2), (0, 3)), ((5, 2), (3, 0)), ((5, 0), (3, 2)), ((0, 2), (3, 2)), ((0, 5, 2), (0, 3))],
)
def test_nothing_to_group(device, features, index):
    grouped, gradient = grouped_with_gradient(
        torch.ones(features, device=device), torch.full(index, -1, device=device)
    )
    assert (grouped.shape, gradient.shape) == ((*index, features[-1]), features)
    assert not grouped.any()
    assert not gradient.any()


@pytest.mark.parametrize("value", [9, -2, 2**31 - 1, -(2**31), 2**32, 2**32 - 1])
@pytest.mark.parametrize("channels", [0, 4])
def test_an_index_out_of_range_is_an_error(device, value, channels):
    features, index = (array.to(device) for array in random_inputs(9, channels, (700, 3), batch=(2,)))
    wrong = index.long() if value >= 2**31 else index.clone()
    wrong[0, -1, 1] = value
    with pytest.raises(ValueError, match=f"index: {value} is out of range for 9 rows"):
        ops.group(features, wrong)
    check(features.cpu(), index.cpu(), device)


def test_the_cpu_is_deterministic_on_any_thread_count():
    features, index = random_inputs(300, 16, (4000, 8))
    assert_thread_count_invariant(lambda: grouped_with_gradient(features, index), (1, 2, 5))


def test_other_types_and_layouts_are_converted(device):
    features, index = (array.to(device) for array in random_inputs(20, 4, (6, 3)))
    features, grad_output = (
        features.half().float(),
        torch.arange(72.0, device=device).view(4, 3, 6).permute(2, 1, 0),
    )
    want = forward_backward(partial(ops.group, index=index), [features], grad_output.contiguous())
    unaligned = torch.cat([features.new_zeros(1), features.flatten()])[1:].view(20, 4)
    for leaf, other in [
        (features.half(), index.long()),
        (features.T.contiguous().T, index.T.contiguous().T),
        (unaligned, index.to(torch.int8)),
    ]:
        with torch.autocast(device):
            grouped = ops.group(leaf.requires_grad_(), other)
        grouped.backward(grad_output)
        assert torch.equal(grouped, want[0])
        assert torch.equal(leaf.grad, want[1].to(leaf.dtype))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": torch.ones(4)}, "features: expected shape"),
        ({"features": torch.ones(2, 4, 3)}, r"index: expected a batch of 2, got shape \(5,\)"),
        ({"index": [0, 1]}, "index: expected a torch.Tensor"),
        ({"index": torch.zeros(5)}, "index: expected whole numbers, got torch.float32"),
        ({"index": torch.zeros(5, dtype=torch.bool)}, "index: expected whole numbers"),
        ({"index": torch.zeros(5, dtype=torch.int32, device="meta")}, "index: is on meta"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.group(**{"features": torch.ones(4, 3), "index": torch.zeros(5, dtype=torch.int32), **change})


@pytest.mark.cuda
@pytest.mark.parametrize(("batch", "rows_to_a_list"), [((), 1), ((2,), 1), ((2,), 2)])
def test_cuda_with_a_table_far_larger_than_the_cache(batch, rows_to_a_list):
    channels = 256
    rows = 3 * torch.cuda.get_device_properties().L2_cache_size // (4 * channels) + 7
    features = torch.randn(*batch, rows, channels, device="cuda")
    index = random_inputs(rows, 0, (rows // rows_to_a_list, 5), batch)[1].cuda()
    grad_output = torch.randint(9, (*index.shape, channels), dtype=torch.float32, device="cuda")
    got = forward_backward(partial(ops.group, index=index), [features], grad_output)
    expected = torch.vmap(reference.group) if batch else reference.group
    assert all(map(torch.equal, got, forward_backward(lambda f: expected(f, index), [features], grad_output)))
    index[..., -1, -1] = rows
    with pytest.raises(ValueError, match=f"index: {rows} is out of range"):
        ops.group(features, index)


@pytest.mark.cuda
def test_cuda_past_two_billion_values():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB on the GPU")
    features = torch.ones(2, 1023, device="cuda", requires_grad=True)
    index = torch.full((2**21 + 2**12,), -1, dtype=torch.int32, device="cuda")
    index[-1] = 1
    grouped = ops.group(features, index)
    grouped.backward(grouped.detach())
    assert grouped[-1].sum() == grouped.sum() == 1023
    assert features.grad.sum(1).tolist() == [0, 1023]
