import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from tests.agreement import assert_thread_count_invariant
from tests.point_sets import KINDS, point_set
from tests.reference import pointops as reference

AROUND_BLOCKS = [1, 2, 31, 32, 33, 255, 256, 257, 512, 513, 1023, 1024, 1025, 2048, 2049, 8193, 32_769]


def to_tensor(device, array):
    return None if array is None else torch.as_tensor(array, device=device)


def assert_equal(got, want):
    np.testing.assert_array_equal(got.cpu().numpy(), want)


def check_knn(points, queries, k, device):
    """Bit for bit, on up to 100 of the queries."""
    index, distance = ops.knn(to_tensor(device, points), to_tensor(device, queries), k)
    assert (index.dtype, distance.dtype) == (torch.int32, torch.float32)
    queries = points if queries is None else queries
    assert index.shape == distance.shape == (len(queries), k)
    rows = np.random.default_rng(0).permutation(len(queries))[: 100 if len(points) < 10_000 else 20]
    for got, want in zip((index, distance), reference.knn(points, queries[rows], k, np.float32), strict=True):
        assert_equal(got[rows], want)


def check_samples(points, count, device):
    sampled = ops.farthest_points(to_tensor(device, points), count)
    assert sampled.dtype == torch.int32
    assert_equal(sampled, reference.farthest_points(points, count, np.float32))


def knn_and_fps(points, **options):
    return [*ops.knn(points, None, 5, **options), ops.farthest_points(points, 40)]


def test_neighbors_agree_with_float64(device):
    points, queries = point_set("uniform", 3000), point_set("uniform", 200, seed=1) * 1.5
    index, distance = ops.knn(to_tensor(device, points), to_tensor(device, queries), 16)
    want_index, want_distance = reference.knn(points, queries, 16)
    assert_equal(index, want_index)
    np.testing.assert_allclose(distance.cpu(), want_distance, rtol=2e-7)


def test_each_sample_is_the_farthest_in_float64(device):
    points = point_set("uniform", 10_000)
    sampled = ops.farthest_points(to_tensor(device, points), 1500).tolist()
    assert sampled[0] == 0
    assert reference.shortfalls(points, sampled).max() <= 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_hard_clouds(device, kind):
    points = point_set(kind, 4500)
    check_knn(points, None, 16, device)
    check_knn(points, point_set(kind, 60, seed=1), 40, device)
    check_samples(points, 1200, device)
    check_samples(points[:700], 710, device)


@pytest.mark.parametrize("count", AROUND_BLOCKS)
def test_counts_around_block_sizes(device, count):
    points = point_set("uniform", count, seed=count)
    check_knn(points, None, 3, device)
    check_samples(points, min(count + 2, 300), device)


@pytest.mark.parametrize("k", [0, 1, 31, 32, 33, 64, 100, 128, 129, 299, 300, 301, 700])
def test_any_k_even_past_the_cloud(device, k):
    check_knn(point_set("lattice", 300), point_set("lattice", 9), k, device)


@given(
    kind=st.sampled_from(KINDS),
    seed=st.integers(0, 2**31),
    sizes=st.lists(st.tuples(st.sampled_from([0, 1, 5, 70, 1100, 2500]), st.integers(0, 20)), max_size=4),
    k=st.integers(1, 40),
)
def test_packed_clouds_never_interact(device, kind, seed, sizes, k):
    ends = list(itertools.accumulate(size for size, _ in sizes))
    query_ends = list(itertools.accumulate(asked for _, asked in sizes))
    sample_ends = list(itertools.accumulate(asked * (size > 0) for size, asked in sizes))
    points, queries = (point_set(kind, max(e, default=0), seed + i) for i, e in enumerate((ends, query_ends)))
    packed = to_tensor(device, points)
    index, distance = ops.knn(packed, to_tensor(device, queries), k, offsets=ends, query_offsets=query_ends)
    own_index, _ = ops.knn(packed, None, k, offsets=ends)
    sampled = ops.farthest_points(
        packed, max(sample_ends, default=0), offsets=ends, sample_offsets=sample_ends
    )

    def parts(ends):
        return itertools.starmap(slice, itertools.pairwise([0, *ends]))

    for rows, asked, samples in zip(parts(ends), parts(query_ends), parts(sample_ends), strict=True):
        want_index, want_distance = reference.knn(points[rows], queries[asked], k, np.float32)
        assert_equal(index[asked], np.where(want_index < 0, -1, want_index + rows.start))
        assert_equal(distance[asked], want_distance)
        want_index, _ = reference.knn(points[rows], points[rows][-3:], k, np.float32)
        assert_equal(own_index[rows][-3:], np.where(want_index < 0, -1, want_index + rows.start))
        want_sampled = reference.farthest_points(points[rows], samples.stop - samples.start, np.float32)
        assert_equal(sampled[samples], want_sampled + rows.start)


@pytest.mark.parametrize("size", [4, 2100])
def test_a_batch_matches_its_clouds_one_by_one(device, size):
    clouds = to_tensor(device, point_set("uniform", 3 * size)).view(3, size, 3)
    singles = [torch.stack(results) for results in zip(*map(knn_and_fps, clouds), strict=True)]
    assert all(map(torch.equal, knn_and_fps(clouds), singles))


def test_an_unbatched_array_is_broadcast(device):
    points, queries = (
        to_tensor(device, point_set("uniform", 200)),
        to_tensor(device, point_set("uniform", 14, seed=1)),
    )
    points, queries = points.view(2, 100, 3), queries.view(2, 7, 3)
    for given_points, given_queries in [(points[0], queries), (points, queries[0]), (points, queries)]:
        pairs = zip(given_points.expand_as(points), given_queries.expand_as(queries), strict=True)
        want = torch.stack([ops.knn(*pair, 4)[0] for pair in pairs])
        assert torch.equal(ops.knn(given_points, given_queries, 4)[0], want)


def test_ties_go_to_the_lower_index(device):
    square = to_tensor(device, [[0.0, 0, 0], [1, 1, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]])
    index, distance = ops.knn(square, square[[0, 4]], 6)
    assert index.tolist() == [[0, 2, 3, 1, 4, -1], [1, 4, 2, 3, 0, -1]]
    assert distance[0].tolist() == pytest.approx([0, 1, 1, math.sqrt(2), math.sqrt(2), math.inf])
    assert ops.farthest_points(square, 6).tolist() == [0, 1, 2, 3, 0, 0]


def test_non_finite_points_are_skipped(device):
    points = to_tensor(device, [[math.nan, 0, 0], [0, 0, 0], [0, math.inf, 0], [2, 0, 0]])
    index, distance = ops.knn(points, None, 3)
    assert index.tolist() == [[-1, -1, -1], [1, 3, -1], [-1, -1, -1], [3, 1, -1]]
    assert torch.equal(distance.isinf(), index < 0)
    assert ops.farthest_points(points, 4).tolist() == [1, 3, 1, 1]
    for size in (2, 3000):
        broken = torch.full((2 * size, 3), math.nan, device=device)
        sampled = ops.farthest_points(broken, 3, offsets=[size, 2 * size], sample_offsets=[1, 3])
        assert sampled.tolist() == [0, size, size]
        assert (ops.knn(broken, points, 2)[0] == -1).all()


def test_many_coincident_points(device):
    """By brute force, this would be 10^10 distances."""
    points = torch.zeros(100_000, 3, device=device)
    points[70_000] = 1e9
    index, distance = ops.knn(points, None, 8)
    assert index[70_000].tolist() == [70_000, *range(7)]
    assert (index[points[:, 0] == 0] == torch.arange(8, device=device)).all()
    assert distance.count_nonzero() == 7
    assert ops.farthest_points(points, 50_000).tolist() == [0, 70_000, *[0] * 49_998]


@pytest.mark.parametrize("kind", ["uniform", "lattice"])
def test_a_large_cloud_is_sampled_to_its_end(device, kind):
    points = to_tensor(device, point_set(kind, 40_000))
    sampled = ops.farthest_points(points, 40_000).long()
    assert torch.equal(sampled.sort().values, torch.arange(40_000, device=device))
    assert torch.equal(sampled[:500], ops.farthest_points(points, 500))
    for done in (3000, 20_000, 39_000):
        gaps = ops.knn(points[sampled[:done]], points, 1)[1][:, 0]
        assert gaps[sampled[done]] == gaps.max()


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("clouds", [4, 32, 70])
def test_the_devices_sample_unequal_clouds_alike(kind, clouds):
    """The GPU's blocks sample a few clouds together, and each take one of many."""
    sizes, counts = [34_000, 0, 3000, 9000, *range(1, clouds - 3)], [5000, 0, 3100, 0, *[9] * (clouds - 4)]
    points = torch.tensor(point_set(kind, sum(sizes)))
    offsets = {"offsets": np.cumsum(sizes), "sample_offsets": np.cumsum(counts)}
    got, want = (ops.farthest_points(points.to(device), sum(counts), **offsets) for device in ("cuda", "cpu"))
    assert torch.equal(got.cpu(), want)


@pytest.mark.cuda
def test_a_cuda_graph_samples_a_new_large_cloud():
    points, graph = torch.zeros(20_000, 3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sampled = ops.farthest_points(points, 3000)
    for kind in ("uniform", "lattice"):
        cloud = torch.tensor(point_set(kind, len(points)))
        points.copy_(cloud)
        graph.replay()
        assert torch.equal(sampled.cpu(), ops.farthest_points(cloud, 3000))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0, 3), (0, 5, 3)])
def test_nothing_to_search(device, shape):
    points = torch.ones(shape, device=device)
    assert [result.shape for result in ops.knn(points, None, 2)] == [(*shape[:-1], 2)] * 2
    assert ops.farthest_points(points, 0).shape == (*shape[:-2], 0)
    index, distance = ops.knn(points, torch.ones(4, 3, device=device), 2)
    assert index.shape == (*shape[:-2], 4, 2)
    assert (index == -1).all()
    assert distance.isinf().all()


def test_deterministic_on_any_thread_count(device):
    clouds = to_tensor(device, point_set("clustered", 40_000)).view(2, -1, 3)
    assert_thread_count_invariant(lambda: knn_and_fps(clouds), (1, 2, 5))


def test_other_types_and_layouts_are_converted(device):
    points = to_tensor(device, point_set("lattice", 200))
    want = knn_and_fps(points)
    for other in (points.double().requires_grad_(), points.T.contiguous().T, points.half(), points.int()):
        with torch.autocast(device):
            got = knn_and_fps(other)
        assert all(map(torch.equal, got, want))
        assert not got[1].requires_grad
    want = ops.knn(points, None, 3, offsets=[50, 200])[0]
    for offsets in (np.array([50, 200]), torch.tensor([50, 200]), to_tensor(device, [50, 0, 200]).int()[::2]):
        assert torch.equal(ops.knn(points, None, np.int64(3), offsets=offsets)[0], want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.ones(6, 2)}, r"points: expected shape \(N, 3\)"),
        ({"queries": np.ones((4, 3))}, "queries: expected a torch.Tensor"),
        ({"queries": torch.ones(4, 3, device="meta")}, "queries: is on meta"),
        ({"points": torch.ones(2, 6, 3), "queries": torch.ones(3, 4, 3)}, "queries: expected a batch of 2"),
        ({"points": torch.ones(2, 3, 3), "offsets": [6]}, r"points: expected shape \(N, 3\), got"),
        ({"k": -1}, "k: expected 0 to"),
        ({"k": 2.0}, "k: expected a whole number"),
        ({"offsets": [6]}, "query_offsets: give them"),
        ({"query_offsets": [4]}, "query_offsets: give them"),
        ({"offsets": [6.0], "queries": None}, "offsets: expected whole numbers"),
        ({"offsets": 6, "queries": None}, "offsets: expected a torch.Tensor"),
        ({"offsets": [[6]], "queries": None}, "offsets: expected shape"),
        ({"offsets": [7, 6], "queries": None}, "offsets: .* cloud 1 ends at 6, before it begins"),
        ({"offsets": [-1, 6], "queries": None}, "offsets: .* cloud 0 ends at -1"),
        ({"offsets": [2**32 + 6], "queries": None}, "offsets: expected the last cloud to end at 6"),
        ({"offsets": [2, 6], "query_offsets": [4]}, r"query_offsets: expected shape \(2,\)"),
        ({"offsets": [2, 6], "query_offsets": [4, 5]}, "query_offsets: expected the last cloud to end at 4"),
    ],
)
def test_a_wrong_argument_of_knn_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.knn(**{"points": torch.ones(6, 3), "queries": torch.ones(4, 3), "k": 2, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.ones(0, 3)}, "points: cloud 0 is empty, so it cannot serve 4 samples"),
        ({"count": -1}, "count: expected 0 to"),
        ({"points": torch.ones(2, 6, 3), "count": 2**30}, "count: one call takes at most"),
        ({"offsets": [6]}, "sample_offsets: give them"),
        ({"offsets": [6], "sample_offsets": [3]}, "sample_offsets: expected the last cloud to end at 4"),
        ({"offsets": [6, 6], "sample_offsets": [3, 4]}, "points: cloud 1 is empty"),
    ],
)
def test_a_wrong_argument_of_farthest_points_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.farthest_points(**{"points": torch.ones(6, 3), "count": 4, **change})


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["clustered", "lattice"])
def test_the_devices_agree_on_over_a_million_points(kind):
    points = torch.tensor(point_set(kind, 1_100_000))
    for search in (lambda p: ops.knn(p, p[::50], 8), lambda p: [ops.farthest_points(p, 30_000)]):
        for got, want in zip(search(points.cuda()), search(points), strict=True):
            assert torch.equal(got.cpu(), want)
