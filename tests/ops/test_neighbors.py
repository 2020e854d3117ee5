import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit.ops import neighbors
from tests.agreement import assert_agrees, assert_thread_count_invariant, forward_backward
from tests.point_sets import KINDS, point_set
from tests.reference import pointops as reference


def clouds(count, dims, kind="uniform", batch=2, seed=0):
    """`(batch, count, dims)`, whose axes come from several 3D clouds."""
    parts = [point_set(kind, batch * count, 100 * seed + part) for part in range(-(-dims // 3))]
    return np.concatenate(parts, 1)[:, :dims].reshape(batch, count, dims).copy()


def search(points, queries, k, norm=2, radius=None):
    if radius is None:
        index = neighbors.nearest_neighbors(points, queries, k, norm)
    else:
        index = neighbors.ball_query(points, queries, k, radius)
    return index, neighbors.neighbor_distances(points, queries, index, norm)


def check_search(points, queries, k, device, **metric):
    """Bit for bit, on up to 30 queries of each cloud. None queries the points themselves."""
    on_device = torch.tensor(points, device=device)
    got = search(
        on_device, on_device if queries is None else torch.tensor(queries, device=device), k, **metric
    )
    queries = points if queries is None else queries
    assert got[0].dtype == torch.int32 and got[0].shape == got[1].shape == (*queries.shape[:2], k)
    rows = np.unique(np.linspace(0, queries.shape[1] - 1, min(queries.shape[1], 30)).astype(int))
    for cloud in range(len(points)):
        want = reference.neighbors(points[cloud], queries[cloud, rows], k, **metric, dtype=np.float32)
        index, distance = (values[cloud].cpu().numpy()[rows] for values in got)
        np.testing.assert_array_equal(index, want[0])
        subnormals = points.shape[2] * np.finfo(np.float32).tiny  # the CPU's distances flush them to zero
        np.testing.assert_allclose(distance, want[1], rtol=0, atol=subnormals)


def check_samples(points, count, device):
    sampled = neighbors.farthest_points_nd(torch.tensor(points, device=device), count)
    want = [reference.farthest_points(cloud, count, np.float32) for cloud in points]
    np.testing.assert_array_equal(sampled.cpu().numpy(), want)


@pytest.mark.parametrize("dims", [1, 2, 3, 4, 64])
@pytest.mark.parametrize("metric", ["l1", "l2", "ball"])
def test_neighbors_agree_with_float64(device, dims, metric):
    points, queries = clouds(2100, dims), clouds(21, dims, seed=1)
    options = {"l1": {"norm": 1}, "l2": {}, "ball": {"radius": 5.3 if dims == 64 else 0.012 * 3**dims}}[
        metric
    ]
    index, distance = search(
        torch.tensor(points, device=device), torch.tensor(queries, device=device), 12, **options
    )
    assert (index >= 0).float().mean() > 0.3
    for cloud in range(2):
        want_index, want_distance = reference.neighbors(points[cloud], queries[cloud], 12, **options)
        np.testing.assert_array_equal(index[cloud].cpu(), want_index)
        np.testing.assert_allclose(distance[cloud].cpu(), want_distance, rtol=1e-6)


@pytest.mark.parametrize("dims", [2, 5, 33])
def test_each_sample_is_the_farthest_in_float64(device, dims):
    points = clouds(1500, dims)
    sampled = neighbors.farthest_points_nd(torch.tensor(points, device=device), 60).tolist()
    for cloud, samples in zip(points, sampled, strict=True):
        assert samples[0] == 0 and reference.shortfalls(cloud, samples).max() <= 1e-6


@pytest.mark.parametrize("count", [1, 3, 4, 5, 31, 32, 33, 255, 257, 1023, 1025, 2048, 2049])
def test_counts_around_block_sizes(device, count):
    for dims in (3, 5):
        points = clouds(count, dims)
        check_search(points, None, 5, device)
        check_search(points, clouds(7, dims, seed=1), 5, device, norm=1)
        check_search(points, None, 5, device, radius=0.1 * dims)
    check_samples(points, 40, device)


@pytest.mark.parametrize("k", [1, 31, 32, 33, 65, 128, 129, 300])
def test_any_k(device, k):
    for count, dims in [(100, 3), (100, 6), (400, 6), (2100, 3)]:
        points, queries = clouds(count, dims, batch=1), clouds(6, dims, batch=1, seed=1)
        for metric in [{}, {"norm": 1}, {"radius": 0.3}, {"radius": 1.5}, {"radius": np.inf}]:
            check_search(points, queries, k, device, **metric)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dims", [3, 4])
def test_hard_clouds(device, kind, dims):
    points, queries = clouds(2500, dims, kind), clouds(30, dims, kind, seed=1)
    check_search(points, queries, 40, device)
    check_search(points, queries, 40, device, radius=1.0)
    if kind != "subnormal_squares":  # the GPU flushes subnormal offsets to zero, which only L1 can show
        check_search(points, queries, 40, device, norm=1)
    check_samples(points[:, :150], 160, device)


@pytest.mark.parametrize("count", [2049, 33_000])
@pytest.mark.parametrize("k", [1, 20, 200])
@pytest.mark.parametrize("order", ["random", "by x"])
def test_a_ball_query_is_the_same_by_brute_force_and_in_the_tree(device, count, k, order):
    """A query goes to the tree if the first points have few hits: in a small ball, or in a sorted cloud."""
    points, queries = clouds(count, 3, batch=1), clouds(14, 3, batch=1, seed=1)
    if order == "by x":
        points, queries = (array[:, array[0, :, 0].argsort()] for array in (points, queries))
    for radius in (0.1, 0.25, 0.7):
        check_search(points.copy(), queries.copy(), k, device, radius=radius)


@pytest.mark.parametrize("count", [10, 3000])
def test_a_point_on_the_sphere_is_outside_the_ball(device, count):
    line = torch.arange(float(count), device=device).view(1, -1, 1)
    assert neighbors.ball_query(line, line[:, 5:6], 4, 2.0).tolist() == [[[4, 5, 6, -1]]]
    assert neighbors.ball_query(line, line[:, 5:6], 2, 0.0).tolist() == [[[-1, -1]]]


@given(
    sizes=st.tuples(st.integers(0, 70), st.integers(0, 9)),
    dims=st.integers(1, 9),
    batch=st.integers(1, 3),
    k=st.integers(0, 40),
    kind=st.sampled_from(["uniform", "copies", "not_finite"]),
    metric=st.sampled_from([{}, {"norm": 1}, {"radius": 0.7}, {"radius": 2.0}]),
)
def test_any_shape(device, sizes, dims, batch, k, kind, metric):
    points, queries = (clouds(size, dims, kind, batch, seed) for seed, size in enumerate(sizes))
    check_search(points, queries, k, device, **metric)
    if sizes[0]:
        check_samples(points, k, device)


@pytest.mark.parametrize("dims", [1, 3, 7, 40])
@pytest.mark.parametrize("norm", [1, 2])
def test_distances_and_gradients(device, dims, norm):
    inputs = [torch.tensor(clouds(count, dims, seed=count)) for count in (50, 70)]
    index = torch.randint(-1, 50, (2, 70, 6), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    assert_agrees(
        lambda *both: neighbors.neighbor_distances(*both, index.to(device), norm),
        lambda *both: reference.neighbor_distances(*both, index, norm),
        inputs,
        device,
    )


@pytest.mark.parametrize("norm", [1, 2])
def test_a_point_has_no_gradient_from_itself_or_from_those_that_are_not_finite(device, norm):
    points = torch.tensor(clouds(40, 4, "not_finite"), device=device)
    distance, grad = forward_backward(lambda cloud: search(cloud, cloud, 1, norm)[1], [points])
    assert not distance.any() and not grad.any()


@pytest.mark.parametrize("sizes", [(0, 4, 2), (4, 0, 2), (4, 4, 0)])
def test_nothing_to_find_gives_zero_gradients(device, sizes):
    inputs = [torch.ones(2, size, 5, device=device) for size in sizes[:2]]
    distance, *grads = forward_backward(lambda *both: search(*both, sizes[2])[1], inputs)
    assert distance.shape == (2, *sizes[1:]) and not any(values.any() for values in (distance, *grads))


def test_the_thread_count_changes_nothing():
    points = torch.tensor(clouds(600, 6))
    assert_thread_count_invariant(
        lambda: [
            *forward_backward(lambda cloud: search(cloud, cloud, 9)[1], [points]),
            *search(points, points, 9, radius=1.0),
            neighbors.farthest_points_nd(points, 50),
        ]
    )
