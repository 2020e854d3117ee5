"""A capture's default camera: its orbit among the photos, and its framing of the fitted subject."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import renderkit
from renderkit.geometry.sim3 import Similarity
from renderkit.io.captures import Intrinsics
from renderkit.scene.camera_paths import orbit_path
from renderkit.scene.module import get_camera
from renderkit.train.default_camera import default_camera, frame_subject
from tests import captures
from tests.capture_files import look_at

SIZE, UP = (64, 48), (0, 1, 0)
BALL = np.array([0.08, 0.1, 0.12])


def direction(azimuth, elevation=0):
    a, e = np.radians([azimuth, elevation])
    return np.array([np.cos(e) * np.sin(a), np.sin(e), np.cos(e) * np.cos(a)])


def view(eye, target=(0, 0, 0), face=None):
    """What the camera needs of a `LoadedView`, in coordinates that are normalised already."""
    source = SimpleNamespace(viewmat=look_at(eye, target, UP), face=face)
    intrinsics = Intrinsics(model="pinhole", size=SIZE, fx=60, fy=60, cx=32, cy=24)
    return SimpleNamespace(source=source, intrinsics=intrinsics, up=(0, -1), mask=None)


def arc(first, last, count=20, elevation=20, distance=1):
    return [view(distance * direction(azimuth, elevation)) for azimuth in np.linspace(first, last, count)]


def keys_of(views):
    return default_camera(views, Similarity())[0]


def test_photos_that_go_round_give_a_full_turn_at_their_typical_distance_and_height():
    keys = keys_of([*arc(0, 342), view(3 * direction(0, 70)), view(0.3 * direction(10, -5))])
    assert (keys["swing"], keys["look_at"]) == (None, [0, 0, 0])
    assert np.linalg.norm(keys["position"]) == pytest.approx(1)
    assert keys["position"][1] == pytest.approx(np.sin(np.radians(20)))
    assert keys["fov"] == pytest.approx(2 * np.degrees(np.arctan(24 / 60)))


@pytest.mark.parametrize(
    "others",
    [[], arc(140, 145, 30), arc(240, 270, 4, elevation=60), arc(240, 270, 4, distance=0.5), arc(0, 10, 2)],
    ids=["none", "crowded at one end", "far above", "close-ups", "beyond a gap"],
)
def test_a_swing_is_centered_on_the_covered_arc(others):
    keys = keys_of([*arc(130, 230), *others])
    assert keys["swing"] == 100
    assert keys["position"] == pytest.approx(direction(180, 20))


def test_an_orbit_is_on_one_of_two_rings_and_not_between_them():
    keys = keys_of([*arc(-40, 40, elevation=0), *arc(-40, 40, elevation=60)])
    assert keys["position"] == pytest.approx([0, 0, 1])


@pytest.mark.parametrize(("reach", "swing"), [(0.01, 10), (0.2, 23), (5, 53)])
def test_parallel_photos_swing_over_those_that_see_the_pivot(reach, swing):
    keys = keys_of([view((x, 0, 1), (x, 0, 0)) for x in np.linspace(-reach, reach, 21)])
    assert keys["swing"] == swing
    assert keys["position"][:2] == pytest.approx([0, 0])


@pytest.mark.parametrize(("last", "swing"), [(340, None), (150, 150)])
def test_photos_that_face_outwards_look_around(last, swing):
    keys = keys_of([view(0.1 * direction(a), direction(a)) for a in np.linspace(0, last, 18)])
    assert keys["swing"] == swing
    assert np.linalg.norm(keys["position"]) <= 0.2 + 1e-9
    if swing:
        assert np.subtract(keys["look_at"], keys["position"]) == pytest.approx(0.1 * direction(75))


def test_panoramas_along_a_line_look_around_from_the_middle_one():
    spots = [np.array([x, 0, 0.3]) for x in (-1, -0.4, 0.2, 0.6, 1)]
    keys = keys_of([view(at, at + direction(a), "front") for at in spots for a in (0, 90, 180, 270)])
    assert keys["swing"] is None
    assert keys["look_at"] == pytest.approx(spots[2])


def fitted(views, radius, *, ball=True, floor=True):
    """A ball beside the photos' focus, on a floor, under the camera that `frame_subject` leaves."""
    normals = np.random.default_rng(0).normal(size=(2000 * ball, 3))
    means = BALL + radius * normals / np.linalg.norm(normals, axis=1, keepdims=True)
    x, z = np.meshgrid(*[np.linspace(-2, 2, 80)] * 2)
    ground = np.stack([x.ravel(), np.full(x.size, BALL[1] - radius), z.ravel()], 1)
    objects = {"ball": {"means": means, "scales": radius / 20, "colors": "red"}} if ball else {}
    objects |= (
        {"floor": {"means": ground, "scales": [[0.04, 0.002, 0.04]], "colors": "blue"}} if floor else {}
    )
    objects = {name: {"type": "gaussians3d", **block} for name, block in objects.items()}
    document = {"image": {"size": SIZE}, "camera": keys_of(views), "objects": objects}
    scene = renderkit.load(document, device="cpu")
    frame_subject(scene, views, Similarity(), 1000)
    return scene


@pytest.mark.parametrize("floor", [True, False])
@pytest.mark.parametrize("last", [342, 140])
def test_the_pivot_is_the_subjects_center_and_not_the_photos_focus(last, floor):
    spec = get_camera(fitted(arc(0, last), 0.15, floor=floor)).spec
    assert spec.look_at == pytest.approx(BALL, abs=0.04)
    assert spec.fov == keys_of(arc(0, last))["fov"]


def test_the_view_widens_until_the_subject_fits_throughout_the_orbit():
    views = [view(direction(a, 20), (0, 0.1 + 0.12 * (-1) ** (a // 15), 0)) for a in range(0, 360, 15)]
    scene = fitted(views, 0.38, floor=False)
    path = orbit_path(get_camera(scene), SIZE, torch.device("cpu"), 8)
    for time in range(8):
        rows = scene.render(camera=path(time)).alpha.amax(1) > 0.5
        assert not rows[0] and not rows[-1] and rows.sum() > 36


@pytest.mark.parametrize(("last", "ball"), [(342, False), (20, True)], ids=["bare floor", "forward-facing"])
def test_with_no_subject_to_frame_the_photos_framing_stays(last, ball):
    spec, keys = get_camera(fitted(arc(0, last), 0.15, ball=ball)).spec, keys_of(arc(0, last))
    assert {key: getattr(spec, key) for key in keys} == keys


@pytest.mark.filterwarnings("ignore:.*(more than --count|less than a flat colour)")
@pytest.mark.usefixtures("cwd", "one_thread")
def test_a_run_stores_its_swing_and_an_extended_one_keeps_its_camera():
    angles = np.radians(np.linspace(0, 100, captures.VIEWS))
    poses = np.stack([look_at((2.5 * np.cos(a), 2.5 * np.sin(a), 2.6)) for a in angles])
    captures.write_capture(
        poses=poses, render_photo=lambda i, _: captures.render_view(captures.camera(poses[i]))
    )
    renderkit.fit("capture", "run", steps=150, count=500, holdout=0, device="cpu")
    document = yaml.safe_load(Path("run/scene.yaml").read_text())
    swing = document["camera"].pop("swing")
    assert swing == json.loads(Path("run/summary.json").read_text())["swing"] == pytest.approx(100, abs=5)

    resumed = renderkit.fit("capture", "run", resume=True, device="cpu").scene
    assert get_camera(resumed).spec.look_at == document["camera"]["look_at"] != [0, 0, 0]

    document["camera"]["fov"] = 17
    Path("run/scene.yaml").write_text(yaml.safe_dump(document))
    spec = get_camera(renderkit.fit("capture", "more", init="run", steps=1).scene).spec
    assert (spec.fov, spec.swing) == (17, pytest.approx(100, abs=5))
