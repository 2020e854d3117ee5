import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from renderkit.compat import pointops
from tests.agreement import assert_agrees, assert_near, forward_backward
from tests.point_sets import point_set
from tests.reference import pointops as reference


def load_vectors(shared, name, device):
    arrays = np.load(shared / f"conformance/pointops_{name}.npz")
    return {key: torch.tensor(value, device=device) for key, value in arrays.items()}


def ends(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.fixture
def scene():
    """Two clouds of 40 and 60 points with 10 and 20 queries, their features, and the 4 nearest."""
    xyz, new_xyz = point_set("uniform", 100), point_set("uniform", 30, seed=1)
    first, second = reference.knn(xyz[:40], new_xyz[:10], 4), reference.knn(xyz[40:], new_xyz[10:], 4)
    idx, dist = np.concatenate([first[0], second[0] + 40]), np.concatenate([first[1], second[1]])
    feat = torch.randn(100, 5, generator=torch.Generator().manual_seed(0))
    return torch.tensor(xyz), torch.tensor(new_xyz), feat, torch.tensor(idx), torch.tensor(dist)


@pytest.mark.parametrize("name", ["knn_self", "knn_ragged"])
def test_conformance_of_knnquery(device, shared, name):
    v = load_vectors(shared, name, device)
    for new_xyz in [v["new_xyz"], *[None] * (name == "knn_self")]:
        idx, dist = pointops.knnquery(int(v["k"]), v["xyz"], new_xyz, v["offset"], v["new_offset"])
        torch.testing.assert_close(idx, v["idx"], rtol=0, atol=0)
        torch.testing.assert_close(dist, v["dist"], rtol=1e-6, atol=0)


def test_conformance_of_furthestsampling(device, shared):
    v = load_vectors(shared, "fps_ragged", device)
    idx = pointops.furthestsampling(v["xyz"], v["offset"], v["new_offset"])
    torch.testing.assert_close(idx, v["idx"], rtol=0, atol=0)


def test_conformance_of_grouping(device, shared):
    v = load_vectors(shared, "group", device)
    out, gradient = forward_backward(partial(pointops.grouping, idx=v["idx"]), [v["input"]], v["grad_out"])
    assert torch.equal(out, v["out"])
    assert_near(gradient, v["grad_input"].cpu(), 2e-6)


def test_a_small_cloud_is_padded_and_a_far_point_is_found(device):
    xyz = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 3e6, 0]], device=device)
    idx, dist = pointops.knnquery(3, xyz, xyz[3:], ends(2, 2, 4, device=device), ends(0, 0, 1, device=device))
    assert (idx.tolist(), dist.tolist()) == ([[3, 2, 2]], [[0, 3e6, 1e5]])


def test_the_points_may_be_divided_otherwise_as_queries(device):
    xyz = torch.tensor([[0.0, 0, 0], [1, 0, 0], [5, 0, 0]], device=device)
    assert pointops.knnquery(1, xyz, None, ends(2, 3), ends(1, 3))[0].tolist() == [[0], [2], [2]]


def test_a_cloud_may_ask_for_no_samples(device):
    xyz = torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0], [3, 0, 0]], device=device)
    assert pointops.furthestsampling(xyz, ends(2, 2, 4), ends(0, 0, 3)).tolist() == [2, 3, 2]
    assert pointops.furthestsampling(xyz[:0], ends(), ends()).shape == (0,)


@pytest.mark.parametrize("given", [False, True])
def test_queryandgroup(device, scene, given):
    xyz, new_xyz, feat, idx, _ = scene
    known, offsets = idx.to(device) if given else None, (ends(40, 100, device=device), ends(10, 30))
    assert_agrees(
        lambda *arrays: pointops.queryandgroup(4, *arrays, known, *offsets),
        lambda xyz, new_xyz, feat: torch.cat([xyz[idx] - new_xyz[:, None], feat[idx]], dim=2),
        [xyz, new_xyz, feat],
        device,
    )
    arrays = [array.to(device) for array in (xyz, new_xyz, feat)]
    grouped, found = pointops.queryandgroup(4, *arrays, known, *offsets, use_xyz=False, return_indx=True)
    assert torch.equal(grouped.cpu(), feat[idx])
    assert found.tolist() == idx.tolist()


def test_interpolation(device, scene):
    xyz, new_xyz, feat, idx, dist = scene
    weights = 1 / (dist[:, :3, None] + 1e-8)
    xyz, new_xyz = xyz.to(device).requires_grad_(), new_xyz.to(device)
    interpolate = partial(pointops.interpolation, xyz, new_xyz, offset=ends(40, 100), new_offset=ends(10, 30))
    assert_agrees(
        interpolate, lambda feat: (feat[idx[:, :3]] * weights).sum(1) / weights.sum(1), [feat], device
    )
    assert not interpolate(feat.to(device)).requires_grad


def test_wrong_arguments_go_by_the_librarys_names(device):
    xyz, idx = torch.ones(4, 3, device=device), torch.zeros(4, 2, dtype=torch.int32, device=device)
    for call, arguments, message in [
        (pointops.knnquery, (2, xyz, xyz, ends(4, 4), ends(3, 4)), "xyz: cloud 1 is empty"),
        (
            pointops.knnquery,
            (2, xyz, None, ends(4), ends(3)),
            "new_offset: expected the last cloud to end at 4",
        ),
        (pointops.knnquery, (2, xyz[None], None, ends(4), ends(4)), "xyz: expected shape"),
        (pointops.knnquery, (-2, xyz, None, ends(4), ends(4)), "nsample: expected 0 to"),
        (pointops.furthestsampling, (xyz, ends(0, 4), ends(1, 2)), "xyz: cloud 0 is empty"),
        (pointops.furthestsampling, (xyz, ends(5), ends(1)), "offset: expected the last cloud to end at 4"),
        (pointops.furthestsampling, (xyz, ends(4), ends(-1)), "new_offset: expected running totals"),
        (pointops.grouping, (xyz, idx - 1), "idx: -1 is out of range for 4 rows"),
        (pointops.grouping, (xyz, idx + 4), "idx: 4 is out of range for 4 rows"),
        (pointops.grouping, (xyz, idx[0]), r"idx: expected shape \(m, k\)"),
        (pointops.queryandgroup, (2, xyz, None, xyz, idx[:1], ends(4), ends(4)), "idx: expected 4 rows"),
        (pointops.interpolation, (xyz, xyz, xyz[:3], ends(4), ends(4)), "feat: expected 4 rows to match xyz"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_layer_compiles(device, scene, fullgraph):
    xyz, _, feat, _, _ = (array.to(device) for array in scene)
    offset, new_offset = ends(40, 100, device=device), ends(10, 30, device=device)

    def layer(feat):
        new_xyz = xyz[pointops.furthestsampling(xyz, offset, new_offset).long()]
        pooled = pointops.queryandgroup(4, xyz, new_xyz, feat, None, offset, new_offset).sum(1)
        return pointops.interpolation(new_xyz, xyz, pooled, new_offset, offset)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=fullgraph, backend="aot_eager")
    torch.testing.assert_close(forward_backward(compiled, [feat]), forward_backward(layer, [feat]))


@pytest.mark.slow
def test_ordinary_use_leaves_the_compiler_unloaded():
    script = """
import sys, torch
from renderkit.compat import pointops
xyz, offset = torch.rand(9, 3, requires_grad=True), torch.tensor([9])
pointops.furthestsampling(xyz, offset, offset)
pointops.queryandgroup(2, xyz, None, xyz, None, offset, offset).sum().backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
