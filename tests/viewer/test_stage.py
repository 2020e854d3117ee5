import math

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import renderkit
from renderkit.scene.module import rig_of
from renderkit.scene.optics import viewmat_of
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
    x, _, z, _ = viewmat_of(spec) @ [*stage.pivot, 1]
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
