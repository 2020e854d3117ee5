"""PyTorch3D's searches and its Chamfer distance, against brute force in float64 on each cloud alone."""

import itertools

import numpy as np
import pytest
import torch

from renderkit.compat.pytorch3d.loss import chamfer_distance
from renderkit.compat.pytorch3d.ops import ball_query, knn_gather, knn_points, sample_farthest_points
from renderkit.compat.pytorch3d.structures import Pointclouds
from tests.agreement import assert_agrees, assert_near, forward_backward
from tests.reference import pointops as reference

LENGTHS1, LENGTHS2 = [20, 7, 0, 12], [30, 3, 9, 0]


def random(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) - 0.5


def pair(dims=3):
    return random(4, 20, dims), random(4, 30, dims, seed=1)


def lengths(device):
    return torch.tensor(LENGTHS1, device=device), torch.tensor(LENGTHS2, device=device)


def padded_neighbors(p1, p2, k, **metric):
    """The indices, with -1 in all the padding."""
    index = torch.full((*p1.shape[:2], k), -1)
    for cloud, (n1, n2) in enumerate(zip(LENGTHS1, LENGTHS2, strict=True)):
        found = reference.neighbors(p2[cloud, :n2].numpy(), p1[cloud, :n1].numpy(), k, **metric)[0]
        index[cloud, :n1] = torch.tensor(found)
    return index


def gather(points, index):
    return torch.stack([reference.group(*each) for each in zip(points, index, strict=True)])


@pytest.mark.parametrize("dims", [2, 3, 16])
@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("k", [1, 5, 35])
def test_knn_points(device, dims, norm, k):
    p1, p2 = pair(dims)
    index = padded_neighbors(p1, p2, k, norm=norm)
    dists, idx, knn = knn_points(p1.to(device), p2.to(device), *lengths(device), norm, k, return_nn=True)
    assert idx.dtype == torch.int64 and torch.equal(idx.cpu(), index.clamp(min=0))
    assert not dists.cpu()[index < 0].any()
    for cloud, count in enumerate(LENGTHS1):
        assert torch.equal(knn[cloud, :count].cpu(), gather(p2, index)[cloud, :count])
    assert_agrees(
        lambda a, b: knn_points(a, b, *lengths(device), norm=norm, K=k).dists,
        lambda a, b: reference.neighbor_distances(b, a, index, norm),
        [p1, p2],
        device,
    )


def test_knn_points_by_default_finds_one_neighbor_and_pads_a_small_cloud_with_zeros(device):
    line = torch.tensor([[[0.0], [5.0], [2.0]]], device=device)
    found = knn_points(line + 0.5, line)
    assert found._fields == ("dists", "idx", "knn") and found.knn is None
    assert found.idx.tolist() == [[[0], [1], [2]]] and found.dists.unique().tolist() == [0.25]
    found = knn_points(line[:, 1:2], line + 1, K=4, version=2, return_nn=True, return_sorted=False)
    assert [values.flatten().tolist() for values in found] == [[1, 4, 16, 0], [1, 2, 0, 0], [6, 3, 1, 0]]


@pytest.mark.parametrize("name", ["knn_self", "knn_ragged"])
def test_knn_points_finds_what_pointops_does(device, shared, name):
    case = np.load(shared / f"conformance/pointops_{name}.npz")

    def padded(values, ends):
        clouds = Pointclouds(
            [torch.tensor(part, device=device) for part in np.split(case[values], case[ends][:-1])]
        )
        return clouds.points_padded(), clouds.num_points_per_cloud(), clouds

    (p1, n1, queries), (p2, n2, points) = padded("new_xyz", "new_offset"), padded("xyz", "offset")
    idx = knn_points(p1, p2, n1, n2, K=int(case["k"])).idx + points.cloud_to_packed_first_idx()[:, None, None]
    np.testing.assert_array_equal(idx.flatten(0, 1)[queries.padded_to_packed_idx()].cpu(), case["idx"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int64])
def test_knn_gather(device, dtype):
    x = (100 * random(4, 30, 5)).to(dtype)
    idx = torch.randint(30, (4, 6, 8), generator=torch.Generator().manual_seed(0))
    kept = idx.where(torch.arange(8) < torch.tensor(LENGTHS2)[:, None, None], -1)
    torch.testing.assert_close(knn_gather(x.to(device), idx.to(device)).cpu(), gather(x, idx), rtol=0, atol=0)

    def gathered(values):
        return knn_gather(values, idx.to(device), lengths(device)[1])

    torch.testing.assert_close(gathered(x.to(device)).cpu(), gather(x, kept), rtol=0, atol=0)
    if dtype in (torch.float32, torch.float64):
        assert_agrees(gathered, lambda values: gather(values, kept), [x], device)
    with pytest.raises(ValueError, match="30 is out of range for 30 rows"):
        knn_gather(x.to(device), torch.full((4, 1, 1), 30, device=device))


@pytest.mark.parametrize(("dims", "radius"), [(2, 0.3), (3, 0.45), (8, 1.0)])
@pytest.mark.parametrize("k", [4, 500])
def test_ball_query(device, dims, radius, k):
    p1, p2 = pair(dims)
    index = padded_neighbors(p1, p2, k, radius=radius)
    assert (index[0, :, 3] >= 0).any() and (index[1, :7, 0] < 0).any()

    def query(a, b, **options):
        return ball_query(a, b, *lengths(device), K=k, radius=radius, **options)

    found = query(p1.to(device), p2.to(device), return_nn=False, skip_points_outside_cube=True)
    assert found.idx.dtype == torch.int64 and torch.equal(found.idx.cpu(), index) and found.knn is None
    assert_agrees(
        lambda a, b: query(a, b).dists,
        lambda a, b: reference.neighbor_distances(b, a, index, 2),
        [p1, p2],
        device,
    )
    assert_agrees(lambda b: query(p1.to(device), b).knn, lambda b: gather(b, index), [p2], device)


@pytest.mark.parametrize("dims", [2, 3, 6])
@pytest.mark.parametrize("k", [5, 40, [4, 8, 0, 2], np.array([3, 5, 1, 2]), torch.tensor([31, 2, 9, 1])])
def test_sample_farthest_points(device, dims, k):
    points, counts = pair(dims)[1], torch.as_tensor(k).expand(4).tolist()
    index = torch.full((4, max(counts)), -1)
    for cloud, (size, count) in enumerate(zip(LENGTHS2, counts, strict=True)):
        found = reference.farthest_points(points[cloud, :size].numpy(), min(size, count))
        index[cloud, : len(found)] = torch.tensor(found)
    idx = sample_farthest_points(points.to(device), lengths(device)[1], k)[1]
    assert idx.dtype == torch.int64 and torch.equal(idx.cpu(), index)
    assert_agrees(
        lambda p: sample_farthest_points(p, lengths(device)[1], k)[0],
        lambda p: gather(p, index),
        [points],
        device,
    )


@pytest.mark.parametrize("dims", [3, 6])
def test_a_random_start_is_any_point_of_the_cloud_and_follows_the_seed(device, dims):
    points, sizes = random(1, 12, dims).expand(200, -1, -1), torch.tensor([12, 5, 0, 12] * 50)
    torch.manual_seed(0)
    idx = sample_farthest_points(points.to(device), sizes, 8, random_start_point=True)[1].cpu()
    assert [set(idx[k::n, 0].tolist()) for k, n in [(1, 4), (2, 4)]] == [set(range(5)), {-1}]
    assert len(idx[::4, 0].unique()) > 9
    for samples, size in zip(idx[:20], sizes.tolist(), strict=False):
        assert (samples[size:] == -1).all()
        assert (
            not size or reference.shortfalls(points[0, :size].numpy(), samples[:size].tolist()).max() <= 1e-6
        )
    torch.manual_seed(0)
    assert torch.equal(sample_farthest_points(points.to(device), sizes, 8, True)[1].cpu(), idx)


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 0, 6)])
def test_empty_batches_and_clouds(device, shape):
    empty, other = torch.zeros(shape, device=device), torch.ones(shape[0], 4, shape[2], device=device)
    for p1, p2 in [(empty, other), (other, empty)]:
        found = knn_points(p1, p2, K=2, return_nn=True)
        assert found.knn.shape == (*p1.shape[:2], 2, shape[2]) and not any(values.any() for values in found)
        assert (ball_query(p1, p2, K=2).idx == -1).all()
        assert chamfer_distance(p1, p2)[0] == chamfer_distance(p1, p2, point_reduction="max")[0] == 0
    assert sample_farthest_points(empty, K=3)[1].tolist() == [[-1] * 3] * shape[0]


def reference_chamfer(
    x, y, nx, ny, weights, batch_reduction, point_reduction, norm, single_directional, abs_cosine
):
    """Both losses as one flat tensor, from a distance matrix for each pair of clouds."""

    def direction(a, b, na, nb, sizes_a, sizes_b):
        losses = torch.zeros(2, *a.shape[:2], dtype=torch.float64)
        for k, (m, n) in enumerate(zip(sizes_a, sizes_b, strict=True)):
            losses[1, k, :m] = 1
            if m and n:
                losses[0, k, :m], nearest = (a[k, :m, None] - b[k, :n]).abs().pow(norm).sum(-1).min(1)
                cosine = (
                    (na[k, :m] * nb[k, nearest]).sum(1) / na[k, :m].norm(dim=1) / nb[k, nearest].norm(dim=1)
                )
                losses[1, k, :m] = 1 - (cosine.abs() if abs_cosine else cosine)
        losses = losses * (1 if weights is None else weights[:, None])
        return {
            None: losses.flatten(1),
            "sum": losses.sum(2),
            "mean": losses.sum(2) / torch.tensor(sizes_a).clamp(min=1),
            "max": losses[:1].amax(2),
        }[point_reduction]

    losses = direction(x, y, nx, ny, LENGTHS1, LENGTHS2)
    if not single_directional:
        back = direction(y, x, ny, nx, LENGTHS2, LENGTHS1)
        join = {None: lambda *both: torch.cat(both, 1), "max": torch.maximum}.get(point_reduction, torch.add)
        losses = join(losses, back)
    if batch_reduction:
        losses = losses.sum(1) / (
            1 if batch_reduction == "sum" else len(x) if weights is None else weights.sum()
        )
    return losses.flatten() + 0 * (nx.sum() + ny.sum())


def flatten(value):
    if isinstance(value, tuple):
        return torch.cat([flatten(item) for item in value if item is not None])
    return value.flatten()


@pytest.mark.parametrize(
    ("batch_reduction", "point_reduction"),
    [(None, None), *itertools.product([None, "sum", "mean"], ["sum", "mean", "max"])],
)
@pytest.mark.parametrize("single_directional", [False, True])
@pytest.mark.parametrize(
    ("dims", "norm", "weights", "abs_cosine"),
    [(3, 2, None, True), (5, 1, torch.tensor([0.5, 2, 1, 0]), False)],
)
def test_chamfer_distance(
    device, batch_reduction, point_reduction, single_directional, dims, norm, weights, abs_cosine
):
    options = weights, batch_reduction, point_reduction, norm, single_directional, abs_cosine

    def loss(x, y, nx, ny):
        normals = (None, None) if point_reduction == "max" else (nx, ny)
        return flatten(chamfer_distance(x, y, *lengths(device), *normals, *options)) + 0 * (
            nx.sum() + ny.sum()
        )

    inputs = [*pair(dims), random(4, 20, dims, seed=2), random(4, 30, dims, seed=3)]
    assert_agrees(loss, lambda *tensors: reference_chamfer(*tensors, *options), inputs, device)


def test_the_shapes_of_the_chamfer_distance(device):
    x, y = (points.to(device) for points in pair())
    loss, normals = chamfer_distance(x, y, x_normals=x)
    assert loss.shape == () and normals is None
    squares = torch.cdist(x.cpu().double(), y.cpu().double()).square()
    assert_near(loss, squares.amin(1).mean() + squares.amin(2).mean(), 1e-6)
    assert chamfer_distance(x, y, batch_reduction=None)[0].shape == (4,)
    for both in chamfer_distance(x, y, None, None, x, y, batch_reduction=None, point_reduction=None):
        assert [one.shape for one in both] == [(4, 20), (4, 30)]
    loss, grad = forward_backward(lambda x: chamfer_distance(x, y, weights=torch.zeros(4))[0], [x])
    assert loss == 0 and not grad.any()


def test_pointclouds_bring_their_lengths_and_normals_and_padding_is_never_read(device):
    def as_clouds(padded, sizes):
        points = [cloud[:size] for cloud, size in zip(padded, sizes, strict=True)]
        return Pointclouds(points, [cloud.flip(1) for cloud in points])

    def from_clouds(x, y):
        return flatten(chamfer_distance(as_clouds(x, LENGTHS1), as_clouds(y, LENGTHS2)))

    def from_tensors(x, y):
        return flatten(chamfer_distance(x, y, *lengths(device), x.flip(2), y.flip(2)))

    x, y = (points.to(device) for points in pair())
    x[1, 7:], y[1, 3:] = torch.nan, torch.inf
    torch.testing.assert_close(forward_backward(from_tensors, [x, y]), forward_backward(from_clouds, [x, y]))


@pytest.mark.parametrize("dims", [3, 5])
def test_a_point_that_is_not_finite_shows_in_the_loss_and_is_no_neighbor(device, dims):
    x, y = (points.to(device) for points in pair(dims))
    x[1, 0, 0] = torch.nan
    assert chamfer_distance(x, y, batch_reduction=None)[0].isnan().tolist() == [False, True, False, False]
    found = knn_points(y, x, K=3)
    assert found.dists.isfinite().all() and found.idx[1].all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: knn_points(x, y[:2]), "p2: expected a batch of 4, got 2"),
        (lambda x, y: knn_points(x, y[..., :2]), r"p2: expected shape \(4, .*, 3\), got \(4, 30, 2\)"),
        (lambda x, y: knn_points(x[0], y[0]), "p1: expected shape"),
        (lambda x, y: knn_points(x[..., :0], y[..., :0]), "p1: expected at least one coordinate"),
        (lambda x, y: knn_points(x, y, norm=3), "norm: expected 1 or 2"),
        (lambda x, y: knn_points(x, y, K=-1), "K: expected 0 to"),
        (lambda x, y: knn_points(x, y, torch.tensor([1, 2])), r"lengths1: expected shape \(4,\)"),
        (
            lambda x, y: ball_query(x, y, None, torch.tensor([1, 2, 3, 31])),
            "lengths2: expected 0 to 30 points",
        ),
        (lambda x, y: ball_query(x, y, radius=-1), "radius: expected a number of at least 0"),
        (lambda x, y: knn_gather(x, y[:2].long()), "expected x of shape"),
        (lambda x, y: sample_farthest_points(x, K=[1, 2]), r"K: expected shape \(4,\)"),
        (lambda x, y: chamfer_distance(x, y, point_reduction=None), "batch_reduction: must be None"),
        (lambda x, y: chamfer_distance(x, y, point_reduction="min"), "point_reduction: expected"),
        (lambda x, y: chamfer_distance(x, y, batch_reduction="max"), "batch_reduction: expected"),
        (lambda x, y: chamfer_distance(x, y, None, None, x, y, point_reduction="max"), "takes no normals"),
        (lambda x, y: chamfer_distance(x, y, None, None, y, y), "x_normals: expected shape"),
        (
            lambda x, y: chamfer_distance(x, y, weights=-torch.ones(4)),
            "weights: expected numbers of at least",
        ),
        (lambda x, y: chamfer_distance(x, y, weights=torch.ones(3)), "weights: expected shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*pair())


def test_float64_map_coordinates_keep_their_precision(device, deterministic_mode):
    def results(offset):
        p1, p2 = (cloud.double().to(device) + offset for cloud in pair())
        p2[0, 0], p2[0, 1], p2[1, 3:] = 1e12, torch.nan, 0  # an outlier, a hole, and padding
        arguments = p1.requires_grad_(), p2, *lengths(device)
        knn, ball = knn_points(*arguments, K=4), ball_query(*arguments, K=4, radius=0.4)
        loss, _ = chamfer_distance(*arguments, single_directional=True)
        samples, sampled = sample_farthest_points(p1, K=5)
        assert samples.dtype == torch.float64
        return *knn[:2], *ball[:2], loss, *torch.autograd.grad(loss, p1), samples - offset, sampled

    torch.testing.assert_close(results(5e6), results(0), rtol=0, atol=1e-6)


def test_slips_name_their_argument():
    p1, p2 = pair()
    with pytest.raises(ValueError, match="y_normals: expected 3 coordinates"):
        chamfer_distance(p1, p2, x_normals=p1, y_normals=p2[..., :1])
    with pytest.raises(TypeError, match="got ndarray"):
        knn_gather(p2.numpy(), knn_points(p1, p2).idx)
    assert chamfer_distance(p1, p2, weights=[2, 2, 2, 2])[0] == chamfer_distance(p1, p2)[0]
