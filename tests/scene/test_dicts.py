"""`renderkit.load` of a dict, against the same scene as a file."""

import json
from types import MappingProxyType

import numpy as np
import pytest
import torch

import renderkit
from renderkit.io.document import Node
from renderkit.primitives import TYPES

MEANS = np.arange(12, dtype=np.float32).reshape(4, 3)


def load(kind="gaussians3d", overrides=None, **block):
    return renderkit.load({"objects": {"a": {"type": kind, **block}}}, overrides=overrides).objects["a"]


@pytest.mark.parametrize("kind", TYPES)
def test_arrays_of_any_kind_give_the_scene_of_a_file(scene_file, device, kind):
    block = {"type": kind, "random": {"count": 20}} | ({"resolution": 4} if kind == "mvp" else {})
    tensors = renderkit.load({"objects": {"a": block}}, device=device).objects["a"].arrays()

    def content(convert):
        arrays = {key: convert(tensor) for key, tensor in tensors.items()}
        return {"image": {"size": (24, 16)}, "objects": {"a": {"type": kind, **arrays}}}

    want = renderkit.load(scene_file(json.dumps(content(torch.Tensor.tolist))), device=device)
    for convert in (torch.Tensor.tolist, lambda x: x, lambda x: x.double(), lambda x: x.numpy(force=True)):
        scene = renderkit.load(MappingProxyType(content(convert)), device=device)
        torch.testing.assert_close(scene.state_dict(), want.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(scene.render(), want.render(), rtol=0, atol=0)


def test_short_forms_read_as_in_a_file():
    block = {
        "means": MEANS,
        "scales": np.arange(1, 5),
        "colors": np.array([1, 0.5, 0]),
        "opacities": np.array(0.5),
    }
    want = load(**{key: array.tolist() for key, array in block.items()})
    torch.testing.assert_close(load(**block).arrays(), want.arrays())


def test_arrays_are_copied_and_the_dict_is_unchanged():
    block = {"type": "gaussians3d", "means": MEANS.copy(), "scales": torch.ones(4, 3, requires_grad=True)}
    content = {"objects": {"a": dict(block)}}
    for parameter in renderkit.load(content, device="cpu", overrides={"image.size": "8x8"}).parameters():
        parameter.detach().zero_()
    assert list(content) == ["objects"] and content["objects"]["a"].keys() == block.keys()
    assert (block["means"] == MEANS).all() and block["scales"].all()


def test_odd_layouts_and_types_are_converted():
    for means in (
        MEANS[::-1],
        MEANS.astype(">f4"),
        np.broadcast_to(MEANS[0], (4, 3)),
        MEANS.astype(np.uint8),
    ):
        assert load("points", positions=means).positions.tolist() == means.tolist()
    assert load(means=torch.tensor(MEANS).bfloat16()).means.tolist() == MEANS.tolist()


def test_arrays_bypass_the_schema(monkeypatch):
    seen, from_data = [], Node.from_data
    monkeypatch.setattr(Node, "from_data", lambda data, *rest: seen.append(data) or from_data(data, *rest))
    assert load(means=np.zeros((1000, 3)), opacities=torch.ones(1000)).count == 1000
    assert len(seen) < 10


def test_map_coordinates_keep_their_precision():
    cloud = load("points", positions=MEANS.astype(np.float64) / 100 + 5e6)
    np.testing.assert_allclose(np.subtract(cloud.aabb()[1], 5e6), [0.09, 0.1, 0.11], rtol=1e-6)


def test_overrides_replace_arrays_and_rows():
    assert load(means=MEANS, overrides={"objects.a.means": [1, 2, 3]}).means.tolist() == [[1, 2, 3]]
    assert load(means=MEANS, overrides={"objects.a.means.1.0": -1}).means[1].tolist() == [-1, 4, 5]
    assert load(means=MEANS, overrides={"objects.a": {"type": "points", "positions": [0, 0, 0]}}).count == 1


def test_arrays_override_a_file_in_the_working_folder(cwd):
    np.savetxt(cwd / "scan.xyz", MEANS)
    assert load("points", file="scan.xyz", radii=torch.arange(4.0)).radii.tolist() == [0, 1, 2, 3]


def test_rows_that_are_not_finite_are_skipped():
    with pytest.warns(UserWarning, match="objects.a: skipped 1 primitive"):
        assert load(means=MEANS, opacities=np.array([1, np.nan, 1, 1])).count == 3


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"means": np.zeros((4, 2))}, r"objects.a.means: expected shape \(N, 3\), got \(4, 2\)"),
        (
            {"means": MEANS, "opacities": torch.arange(4)},
            "objects.a.opacities: must be from 0 to 1, but row 2",
        ),
        ({"means": MEANS, "quats": np.ones((3, 4))}, "objects.a: expected 4 rows .* but quats has 3"),
        ({"means": MEANS * 1j}, "objects.a.means: expected real numbers"),
        ({"means": [[0, 0, "x"]]}, "objects.a.means.0.2: expected a number"),
        ({"mean": MEANS}, "objects.a: unknown key 'mean'"),
        ({"scales": MEANS}, "objects.a: needs `means`"),
        ({"kind": "gaussian", "means": MEANS}, "objects.a: unknown type"),
        (
            {"kind": "points", "positions": MEANS, "radius": 1, "radii": np.ones(4)},
            "objects.a.radii: .* exclude",
        ),
        ({"kind": "gaussians2d", "means": MEANS[:, :2], "opaque": True, "alphas": np.ones(4)}, "no `alphas`"),
    ],
)
def test_errors_name_the_key(block, message):
    with pytest.raises(ValueError, match=message):
        load(**block)
