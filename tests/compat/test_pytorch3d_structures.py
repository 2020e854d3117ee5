import numpy as np
import pytest
import torch

from renderkit.compat.pytorch3d.structures import (
    Pointclouds,
    join_pointclouds_as_batch,
    join_pointclouds_as_scene,
)

SIZES = [2, 0, 3]
PACKED = torch.arange(15.0).view(5, 3)


@pytest.fixture
def clouds(device):
    packed = PACKED.to(device)
    return Pointclouds(*(list(values.split(SIZES)) for values in (packed, -packed, packed[:, :2] + 100)))


def assert_rows(clouds, rows, sizes):
    """Asserts that the clouds hold these rows of PACKED, each with its normal and its features."""
    assert clouds.num_points_per_cloud().tolist() == sizes and len(clouds) == len(sizes)
    for name, want in {"points": PACKED, "normals": -PACKED, "features": PACKED[:, :2] + 100}.items():
        assert torch.equal(getattr(clouds, f"{name}_packed")().cpu(), want[rows])
        assert torch.equal(torch.cat(getattr(clouds, f"{name}_list")()).cpu(), want[rows])
        padded = getattr(clouds, f"{name}_padded")()
        assert padded.shape[:2] == (len(sizes), max(sizes)) and padded.sum() == want[rows].sum()
        assert torch.equal(padded.flatten(0, 1)[clouds.padded_to_packed_idx()].cpu(), want[rows])


def test_the_three_forms(clouds, device):
    assert_rows(clouds, [0, 1, 2, 3, 4], SIZES)
    assert clouds.packed_to_cloud_idx().tolist() == [0, 0, 2, 2, 2]
    assert clouds.cloud_to_packed_first_idx().tolist() == [0, 2, 2]
    assert clouds.padded_to_packed_idx().tolist() == [0, 1, 6, 7, 8]
    assert clouds.valid.tolist() == [True, False, True] and clouds.device.type == device
    assert not clouds.equisized and not clouds.isempty() and clouds[1].isempty()
    assert [values[0, 0] for values in clouds.get_cloud(2)] == [6, -6, 106]


def test_padded_tensors_and_lists_mix(clouds):
    assert_rows(
        Pointclouds(clouds.points_list(), clouds.normals_padded(), clouds.features_padded()),
        [0, 1, 2, 3, 4],
        SIZES,
    )
    full = Pointclouds(clouds.points_padded())
    assert full.equisized and full.num_points_per_cloud().tolist() == [3, 3, 3]
    assert (
        full.normals_padded()
        is full.features_packed()
        is full.features_list()
        is full.get_cloud(0)[1]
        is None
    )


def test_no_clouds_and_no_points():
    for empty in (Pointclouds([]), Pointclouds(torch.zeros(0, 4, 3)), Pointclouds([torch.tensor([])])):
        assert empty.isempty() and empty.clone().points_packed().shape == (0, 3)


def test_selecting_and_joining(clouds, device):
    assert_rows(clouds[-1], [2, 3, 4], [3])
    assert_rows(clouds[:2], [0, 1], [2, 0])
    assert_rows(clouds[[2, 0]], [2, 3, 4, 0, 1], [3, 2])
    assert_rows(clouds[torch.tensor([True, False, True], device=device)], [0, 1, 2, 3, 4], [2, 3])
    assert_rows(clouds[:2].extend(2), [0, 1, 0, 1], [2, 2, 0, 0])
    assert_rows(join_pointclouds_as_batch(clouds.split([1, 2])[::-1]), [2, 3, 4, 0, 1], [0, 3, 2])
    assert_rows(join_pointclouds_as_scene(list(clouds)), [0, 1, 2, 3, 4], [5])
    fewer = clouds.subsample(2)
    rows = (fewer.points_packed()[:, 0] / 3).long().tolist()
    assert rows[:2] == [0, 1] and len(set(rows)) == 4
    assert_rows(fewer, rows, [2, 0, 2])


def test_moving_the_points(clouds, device):
    packed, factors = PACKED.to(device), torch.tensor([2.0, 3, 4], device=device)
    assert torch.equal(clouds.offset(packed).points_packed(), 2 * packed)
    assert torch.equal(clouds.offset(factors).points_packed(), packed + factors)
    assert torch.equal(clouds.scale(factors).points_packed(), packed * factors[[0, 0, 2, 2, 2], None])
    assert torch.equal(clouds.scale(factors.tolist()).points_packed(), clouds.scale(factors).points_packed())
    with pytest.raises(ValueError, match="scale: expected one factor or 3, got 1"):
        clouds.scale(factors[:1])
    moved = clouds.update_padded(clouds.points_padded() + 1, new_features_padded=clouds.normals_padded())
    assert torch.equal(moved.points_packed(), packed + 1) and torch.equal(moved.features_packed(), -packed)
    assert torch.equal(moved.detach().normals_packed(), -packed)
    assert_rows(clouds, [0, 1, 2, 3, 4], SIZES)
    assert clouds.scale_(2) is clouds.offset_(-packed) is clouds
    assert_rows(clouds, [0, 1, 2, 3, 4], SIZES)


def test_boxes(clouds, device):
    with pytest.raises(ValueError, match="an empty cloud has no bounding box"):
        clouds.get_bounding_boxes()
    assert clouds[[0, 2]].get_bounding_boxes()[1].tolist() == [[6, 12], [7, 13], [8, 14]]
    box = torch.tensor([[3.0, 0, 0], [20, 20, 11]], device=device)
    assert clouds.inside_box(box).tolist() == [False, True, True, True, False]


def test_copies(clouds, device):
    clouds.clone().points_list()[0].zero_()
    clouds.to(device, copy=True).features_list()[0].zero_()
    assert clouds.to(device) is clouds and clouds.cpu().device.type == "cpu"
    assert_rows(clouds.cpu(), [0, 1, 2, 3, 4], SIZES)


def test_it_follows_an_optimiser_from_step_to_step():
    leaves = [torch.ones(size, 3, requires_grad=True) for size in (2, 4)]
    clouds, optimizer = Pointclouds(leaves), torch.optim.SGD(leaves, 0.25)
    for _ in range(2):
        optimizer.zero_grad()
        clouds.points_padded().square().sum().backward()
        optimizer.step()
    assert (clouds.points_packed() == 0.25).all() and not clouds.detach().points_packed().requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pointclouds(PACKED), r"points: expected shape \(N, P, 3\), got \(5, 3\)"),
        (lambda: Pointclouds(PACKED.numpy()), "points: expected a list"),
        (lambda: Pointclouds([PACKED[:, :2]]), r"points: expected shape \(5, 3\)"),
        (lambda: Pointclouds([PACKED], features=[PACKED[:4]]), r"features: expected shape \(5, 3\)"),
        (lambda: Pointclouds([PACKED], features=PACKED), r"features: expected shape \(1, 5, C\)"),
        (lambda: Pointclouds([PACKED], [PACKED] * 2), "normals: expected 1 clouds, got 2"),
        (lambda: Pointclouds([PACKED], [PACKED.to("meta")]), "normals: is on meta"),
        (lambda: Pointclouds([PACKED]).offset(PACKED[:2]), "offsets_packed: expected shape"),
        (lambda: Pointclouds([PACKED]).update_padded(PACKED[None, :2]), "new_points_padded: expected shape"),
        (
            lambda: join_pointclouds_as_batch([Pointclouds([PACKED]), Pointclouds([PACKED], [PACKED])]),
            "have normals",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_counts_may_be_numpy_integers(clouds):
    assert len(clouds.extend(np.int64(2))) == 6
    assert clouds.subsample(np.int64(1)).num_points_per_cloud().tolist() == [1, 0, 1]


def test_slips_lose_no_points_in_silence(clouds):
    with pytest.raises(ValueError, match="max_points: expected 0 to"):
        clouds.subsample(-1)
    with pytest.raises(ValueError, match="more than the 3 clouds"):
        clouds.split([1, 5])
    with pytest.raises(ValueError, match=r"features: expected a torch\.Tensor"):
        Pointclouds([PACKED], features=[PACKED.numpy()])
