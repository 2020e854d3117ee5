"""The transform from the browser's orbit camera to the scene's camera."""

import math

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import renderkit
from renderkit.scene.camera_matrices import spec_viewmat
from renderkit.scene.module import rig_of
from renderkit.scene.rig import camera_of
from renderkit.viewer.stage import HOME_DISTANCE, SPREAD, Pose, Stage, as_yaml

BODY = """
image: {size: [64, 48]}
objects:
  haze: {type: gaussians3d, random: {count: 60, seed: 1}}
  ball: {type: spheres, positions: [0.5, 0.2, 0], radii: 0.4, colors: gold, gamma: 0.2}
"""
CAMERAS = [
    "null",
    "{position: [1, 2, 3], look_at: [0, 0.2, 0], fov: 30, far: 9}",
    "{position: [2, -3, 1], up: z}",
    "{position: [2, -3, 1], up: [1, 1, 0]}",
    "{position: [0, 4, 0], look_at: [0, 0, 0]}",
    "{model: ortho}",
    "{model: fisheye, fov: 180}",
    "{viewmat: [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 4], [0, 0, 0, 1]], "
    "K: [[50, 0, 32], [0, 50, 24], [0, 0, 1]]}",
    "{viewmat: [[0, 1, 0, 0], [-1, 0, 0, 0.3], [0, 0, 1, 4], [0, 0, 0, 1]]}",
    "{keyframes: [{time: 0, position: [0, 1, 4]}, {time: 1, position: [3, 1, 1]}]}",
]
ASIDE = Pose(np.array([1.5, -1.0, 0.8]), np.array([0.2, 0.1, -0.1]))


def seen(scene, spec, device):
    return scene.render(camera=camera_of(spec, scene.size, torch.device(device))).color


@pytest.mark.parametrize("camera", CAMERAS)
def test_home_is_the_scenes_own_camera(scene_file, device, camera):
    scene = renderkit.load(scene_file(f"camera: {camera}{BODY}"), device=device)
    stage = Stage.of(rig_of(scene))
    own = scene.render().color
    assert own.max() > 0.3
    assert (seen(scene, stage.camera(stage.home), device) - own).abs().mean() < 1e-3


@pytest.mark.parametrize("camera", CAMERAS)
def test_a_copied_camera_draws_what_the_window_showed(scene_file, device, camera):
    scene = renderkit.load(scene_file(f"camera: {camera}{BODY}"), device=device)
    spec = Stage.of(rig_of(scene)).camera(ASIDE)
    pasted = renderkit.load(scene_file(as_yaml(spec) + BODY, "pasted.yaml"), device=device)
    shown = seen(scene, spec, device)
    assert (shown - scene.render().color).abs().max() > 0.1
    torch.testing.assert_close(pasted.render().color, shown, atol=1e-4, rtol=0)


@pytest.mark.parametrize("camera", ["{fov: 10}", "{fov: 100}", "{model: ortho}"])
def test_a_pan_by_the_windows_height_moves_the_subject_as_far(scene_file, camera):
    scene = renderkit.load(scene_file(f"camera: {camera}{BODY}"), device="cpu")
    stage = Stage.of(rig_of(scene))
    shift = np.array([SPREAD * HOME_DISTANCE, 0, 0])
    spec = stage.camera(Pose(stage.home.position + shift, shift))
    x, _, z, _ = spec_viewmat(spec) @ [*stage.pivot, 1]
    focal = camera_of(spec, scene.size, torch.device("cpu")).K[0, 0]
    assert focal * (x if spec.model == "ortho" else x / z) == pytest.approx(-48, abs=0.01)


def test_an_ortho_camera_zooms_by_its_height(scene_file):
    scene = renderkit.load(scene_file("camera: {model: ortho, height: 3, position: [0, 0, 5]}" + BODY))
    stage = Stage.of(rig_of(scene))
    spec = stage.camera(Pose(stage.home.position / 4, np.zeros(3)))
    assert spec.height == 0.75 and spec.position == pytest.approx([0, 0, 5], abs=1e-5)


def test_map_coordinates_keep_their_digits(scene_file):
    text = """
    camera: {up: z, position: [637000.125, 5648000.25, 303], look_at: [637001.5, 5648002.75, 300]}
    objects: {a: {type: points, up: y, positions: [637001.5, 5648002.75, 300], radii: 1}}
    """
    stage = Stage.of(rig_of(renderkit.load(scene_file(text))))
    block = yaml.safe_load(as_yaml(stage.camera(stage.home)))["camera"]
    assert block["position"] == [637000.125, 5648000.25, 303] and block["up"] == [0, 0, 1]


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("camera", ["{position: [0, 4, 0], look_at: [0, 0, 0]}", "{up: [1, 2, 3]}"])
def test_at_a_pole_the_picture_turns_with_the_azimuth(scene_file, camera, side):
    stage = Stage.of(rig_of(renderkit.load(scene_file(f"camera: {camera}{BODY}"))))

    @given(st.floats(-math.pi, math.pi), st.floats(1e-6, 1e-2), st.floats(-3, 3))
    def check(azimuth, offset, pan):
        right = np.array([-math.sin(azimuth), math.cos(azimuth), 0])
        direction = np.array([offset * math.cos(azimuth), offset * math.sin(azimuth), side])
        spec = stage.camera(Pose(pan * right + HOME_DISTANCE * direction, pan * right))
        np.testing.assert_allclose(spec_viewmat(spec)[0, :3], right @ stage.axes, atol=1e-4)

    check()


@pytest.mark.parametrize("azimuth", [-2.0, 0.0, 0.7])
def test_at_a_pole_a_position_that_lags_in_a_pan_does_not_turn_the_picture(scene_file, azimuth):
    stage = Stage.of(rig_of(renderkit.load(scene_file(f"camera: {{position: [0, 4, 0]}}{BODY}"))))
    right = np.array([-math.sin(azimuth), math.cos(azimuth), 0])
    half = math.atan2(right[1], right[0]) / 2
    looking_down = np.array([0, math.cos(half), math.sin(half), 0])
    spec = stage.camera(Pose(np.array([2e-6, -5e-6, HOME_DISTANCE]), np.zeros(3), looking_down))
    np.testing.assert_allclose(spec_viewmat(spec)[0, :3], right @ stage.axes, atol=1e-4)


@pytest.mark.parametrize(
    ("lens", "expected"),
    [
        ("fov: 20", {"fov": 20, "model": "pinhole"}),
        ("fov: 150, model: fisheye, near: 0.5", {"fov": 150, "model": "fisheye", "near": 0.5}),
        (
            "model: ortho, height: 6",
            {"height": pytest.approx(6 * ASIDE.distance / HOME_DISTANCE, rel=1e-5), "model": "ortho"},
        ),
    ],
)
def test_a_new_lens_reaches_a_camera_that_has_moved_and_leaves_its_aim(scene_file, lens, expected):
    old, new = (
        Stage.of(rig_of(renderkit.load(scene_file(f"camera: {{{keys}}}{BODY}"))))
        for keys in ("position: [1, 2, 3], fov: 60", f"position: [9, 0, 0], {lens}")
    )
    before, after = old.camera(ASIDE), old.with_lens_of(new, ASIDE).camera(ASIDE)
    assert {key: getattr(after, key) for key in expected} == expected
    assert after.look_at == pytest.approx(before.look_at, abs=1e-4)
    np.testing.assert_allclose(spec_viewmat(after)[:3, :3], spec_viewmat(before)[:3, :3], atol=1e-4)
    assert "ortho" in lens or after.position == pytest.approx(before.position, abs=1e-4)


def test_a_subject_that_grows_does_not_zoom_an_ortho_camera_that_has_moved(scene_file):
    old, new = (
        Stage.of(rig_of(renderkit.load(scene_file("camera: {model: ortho}" + body))))
        for body in (BODY, BODY.replace("radii: 0.4", "radii: 4"))
    )
    assert new.span > 2 * old.span
    assert old.with_lens_of(new, ASIDE).camera(ASIDE).height == old.camera(ASIDE).height


def test_any_orbit_keeps_its_distance_and_its_up(scene_file):
    scene = renderkit.load(scene_file("camera: {position: [3, 4, 0], look_at: [0, 0, 0]}" + BODY))
    stage = Stage.of(rig_of(scene))

    @given(st.floats(-math.pi, math.pi), st.floats(-1.57, 1.57), st.floats(0.01, 1e4))
    def check(turn, rise, distance):
        level = math.cos(rise)
        position = distance * np.array([level * math.cos(turn), level * math.sin(turn), math.sin(rise)])
        spec = stage.camera(Pose(position, np.zeros(3)))
        reach = 5 * distance / HOME_DISTANCE
        assert math.hypot(*spec.position) == pytest.approx(reach, rel=1e-4)
        assert spec.position[1] / reach == pytest.approx(math.sin(rise), abs=1e-4)
        assert spec.up == [0, 1, 0]

    check()
