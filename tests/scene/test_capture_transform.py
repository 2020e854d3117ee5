"""`Scene.scene_to_capture`: where it comes from, and that a model file keeps it."""

import json

import numpy as np
import pytest
import torch

import renderkit
from renderkit.geometry.sim3 import Similarity
from renderkit.io.splats import Splats, write_splats
from renderkit.io.tensors import read_tensors, write_tensors
from renderkit.scene.module import get_to_capture, set_to_capture
from renderkit.scene.serialization import save_scene

BLOB = "objects: {a: {type: gaussians3d, means: [1, 2, 3]}}"
ON_A_MAP = Similarity.from_trs([512345.678, 5412345.678, 301.1], [10, 200, 33], 17.3)


def random_similarity(seed):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    matrix = np.eye(4)
    matrix[:3, :3] = rotation * np.linalg.det(rotation) * 10 ** rng.uniform(-6, 6)
    matrix[:3, 3] = rng.normal(size=3) * 1e6
    return matrix


def write_splat(path, up=(0.0, -1.0, 0.0)):
    rows = [[1, 2, 3]], [[1, 0, 0, 0]], [[1, 1, 1]], [0.5], [[1, 1, 1]], np.zeros((1, 0, 3))
    write_splats(path, Splats(*(np.array(row, np.float32) for row in rows), up=up))


def in_capture(scene):
    (model,) = (scene.objects[name] for name in scene.objects)
    in_scene = model.to_world.apply(next(model.parameters())[0].tolist())
    return (scene.scene_to_capture @ [*in_scene, 1])[:3]


def test_a_matrix_comes_back():
    half_turns = [np.diag([*signs, 1.0]) for signs in ((1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1))]
    for matrix in [*half_turns, *map(random_similarity, range(200))]:
        error = np.abs(Similarity.from_matrix(matrix).matrix() - matrix).max()
        assert error < 1e-14 * np.linalg.norm(matrix[:3, 0])


@pytest.mark.parametrize(
    "matrix",
    [
        np.eye(3),
        "identity",
        np.diag([1, 1, -1, 1]),
        np.diag([-1, -1, -1, 1]),
        np.diag([1, 1.01, 1, 1]),
        np.diag([0, 0, 0, 1]),
        np.diag([1e-300, 1e300, 1, 1]),
        np.full((4, 4), np.nan),
        random_similarity(0).T,
    ],
)
def test_only_a_similarity_can_be_assigned(scene_file, matrix):
    with pytest.raises(ValueError, match=r"^scene_to_capture: "):
        renderkit.load(scene_file(BLOB)).scene_to_capture = matrix


def test_it_can_be_assigned_and_cleared(scene_file, device):
    scene = renderkit.load(scene_file(BLOB), device=device)
    assert scene.scene_to_capture is None
    scene.scene_to_capture = torch.tensor(random_similarity(1), device=device, requires_grad=True)
    np.testing.assert_allclose(scene.scene_to_capture, random_similarity(1), rtol=1e-12)
    scene.scene_to_capture = None
    assert get_to_capture(scene) is None


def test_a_model_keeps_every_bit(scene_file, cwd):
    scene = renderkit.load(scene_file(BLOB))
    set_to_capture(scene, ON_A_MAP)
    save_scene(scene, cwd / "run")
    (cwd / "run/cameras.json").write_text(json.dumps({"scene_to_capture": np.eye(4).tolist()}))
    for path in ("run", "run/model.safetensors"):
        assert get_to_capture(renderkit.load(path)) == ON_A_MAP


@pytest.mark.parametrize(
    "stored", [None, {"scale": 1}, {"scale": 1, "quat": [0] * 4, "translation": [0] * 3}]
)
def test_a_damaged_header_is_an_error(scene_file, cwd, stored):
    save_scene(renderkit.load(scene_file(BLOB)), cwd)
    arrays, header = read_tensors(cwd / "model.safetensors", "model")
    write_tensors(cwd / "model.safetensors", arrays, "model", header | {"scene_to_capture": stored})
    with pytest.raises(ValueError, match="its header is damaged"):
        renderkit.load("model.safetensors")


@pytest.mark.parametrize("views", [1, 50_000])
def test_a_run_falls_back_on_its_cameras(scene_file, cwd, views):
    save_scene(renderkit.load(scene_file(BLOB)), cwd / "run")
    cameras = {"scene_to_capture": random_similarity(2).tolist(), "cameras": [{"name": "a.png"}] * views}
    (cwd / "run/cameras.json").write_text(json.dumps(cameras))
    np.testing.assert_allclose(renderkit.load("run").scene_to_capture, random_similarity(2), rtol=1e-12)
    (cwd / "run/model.safetensors").rename("run/other.safetensors")
    assert renderkit.load("run/other.safetensors").scene_to_capture is None


@pytest.mark.parametrize(
    "text",
    [b'[{"id": 0}]', b"", b"\xff", b"[" * 10**6, b'{"scene_to_capture": {}, "splats_origin": [1, NaN, 2]}'],
    ids=["list", "empty", "binary", "deep", "wrong values"],
)
def test_foreign_cameras_say_nothing(scene_file, cwd, text):
    save_scene(renderkit.load(scene_file(BLOB)), cwd / "run")
    write_splat(cwd / "run/splats.ply")
    (cwd / "run/cameras.json").write_bytes(text)
    assert renderkit.load("run").scene_to_capture is None
    np.testing.assert_allclose(in_capture(renderkit.load("run/splats.ply")), [1, 2, 3])


@pytest.mark.parametrize("up", [(0.0, -1.0, 0.0), (0.0, 0.0, 1.0), (0.6, 0.0, 0.8)])
def test_a_splat_file_is_in_its_captures_coordinates(cwd, up):
    (cwd / "cameras.json").write_text('{"splats_origin": [500000, 4000000.0, 0]}')
    for name, want in (("splats.ply", [500_001, 4_000_002, 3]), ("other.ply", [1, 2, 3])):
        write_splat(cwd / name, up)
        np.testing.assert_allclose(in_capture(renderkit.load(name)), want, rtol=1e-12)
    for key, value in (("up", "-y"), ("transform.scale", 2)):
        assert (
            renderkit.load("splats.ply", overrides={f"objects.model.{key}": value}).scene_to_capture is None
        )


def test_a_cloud_keeps_its_map_coordinates(cwd):
    (cwd / "scan.csv").write_text("easting,northing,elevation\n500000.25,4000000.5,30\n500001,4000001,31\n")
    np.testing.assert_allclose(
        in_capture(renderkit.load("scan.csv")), [500000.25, 4000000.5, 30], atol=1e-6, rtol=0
    )
