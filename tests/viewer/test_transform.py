"""The transform from the browser's orbit camera to the scene's camera."""

import math

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import renderkit
from renderkit.scene.camera import make_camera
from renderkit.scene.camera_matrices import spec_viewmat
from renderkit.scene.module import get_camera
from renderkit.viewer.transform import HOME_DISTANCE, BrowserPose, ViewerTransform, camera_yaml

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
MOVED_POSE = BrowserPose(np.array([1.5, -1.0, 0.8]), np.array([0.2, 0.1, -0.1]))


def render_with(scene, spec, device):
    return scene.render(camera=make_camera(spec, scene.size, torch.device(device))).color


@pytest.mark.parametrize("camera", CAMERAS)
def test_home_is_the_scenes_own_camera(scene_file, device, camera):
    scene = renderkit.load(scene_file(f"camera: {camera}{BODY}"), device=device)
    transform = ViewerTransform.from_camera(get_camera(scene))
    own = scene.render().color
    assert own.max() > 0.3
    assert (render_with(scene, transform.camera(transform.home), device) - own).abs().mean() < 1e-3


@pytest.mark.parametrize("camera", CAMERAS)
def test_a_copied_camera_renders_what_the_viewer_showed(scene_file, device, camera):
    scene = renderkit.load(scene_file(f"camera: {camera}{BODY}"), device=device)
    spec = ViewerTransform.from_camera(get_camera(scene)).camera(MOVED_POSE)
    pasted = renderkit.load(scene_file(camera_yaml(spec) + BODY, "pasted.yaml"), device=device)
    shown = render_with(scene, spec, device)
    assert (shown - scene.render().color).abs().max() > 0.1
    torch.testing.assert_close(pasted.render().color, shown, atol=1e-4, rtol=0)


@pytest.mark.parametrize("camera", ["{fov: 10}", "{fov: 100}", "{model: ortho}"])
def test_a_pan_by_the_viewports_height_moves_the_subject_as_far(scene_file, camera):
    scene = renderkit.load(scene_file(f"camera: {camera}{BODY}"), device="cpu")
    transform = ViewerTransform.from_camera(get_camera(scene))
    translation = np.array([2 * math.tan(transform.browser_fov / 2) * HOME_DISTANCE, 0, 0])
    spec = transform.camera(BrowserPose(transform.home.position + translation, translation))
    x, _, z, _ = spec_viewmat(spec) @ [*transform.pivot, 1]
    focal = make_camera(spec, scene.size, torch.device("cpu")).K[0, 0]
    assert focal * (x if spec.model == "ortho" else x / z) == pytest.approx(-48, abs=0.01)


def test_an_ortho_camera_zooms_by_its_height(scene_file):
    scene = renderkit.load(scene_file("camera: {model: ortho, height: 3, position: [0, 0, 5]}" + BODY))
    transform = ViewerTransform.from_camera(get_camera(scene))
    spec = transform.camera(BrowserPose(transform.home.position / 4, np.zeros(3)))
    assert spec.height == 0.75 and spec.position == pytest.approx([0, 0, 5], abs=1e-5)


def test_map_coordinates_keep_their_digits(scene_file):
    text = """
    camera: {up: z, position: [637000.125, 5648000.25, 303], look_at: [637001.5, 5648002.75, 300]}
    objects: {a: {type: points, up: y, positions: [637001.5, 5648002.75, 300], radii: 1}}
    """
    transform = ViewerTransform.from_camera(get_camera(renderkit.load(scene_file(text))))
    block = yaml.safe_load(camera_yaml(transform.camera(transform.home)))["camera"]
    assert block["position"] == [637000.125, 5648000.25, 303] and block["up"] == [0, 0, 1]


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("camera", ["{position: [0, 4, 0], look_at: [0, 0, 0]}", "{up: [1, 2, 3]}"])
def test_at_a_pole_the_image_rotates_with_the_azimuth(scene_file, camera, side):
    transform = ViewerTransform.from_camera(get_camera(renderkit.load(scene_file(f"camera: {camera}{BODY}"))))

    @given(st.floats(-math.pi, math.pi), st.floats(1e-6, 1e-2), st.floats(-3, 3))
    def check(azimuth, offset, pan):
        right = np.array([-math.sin(azimuth), math.cos(azimuth), 0])
        direction = np.array([offset * math.cos(azimuth), offset * math.sin(azimuth), side])
        spec = transform.camera(BrowserPose(pan * right + HOME_DISTANCE * direction, pan * right))
        np.testing.assert_allclose(spec_viewmat(spec)[0, :3], right @ transform.axes, atol=1e-4)

    check()


@pytest.mark.parametrize("azimuth", [-2.0, 0.0, 0.7])
def test_at_a_pole_a_position_that_lags_in_a_pan_does_not_rotate_the_image(scene_file, azimuth):
    transform = ViewerTransform.from_camera(
        get_camera(renderkit.load(scene_file(f"camera: {{position: [0, 4, 0]}}{BODY}")))
    )
    right = np.array([-math.sin(azimuth), math.cos(azimuth), 0])
    half = math.atan2(right[1], right[0]) / 2
    looking_down = np.array([0, math.cos(half), math.sin(half), 0])
    spec = transform.camera(BrowserPose(np.array([2e-6, -5e-6, HOME_DISTANCE]), np.zeros(3), looking_down))
    np.testing.assert_allclose(spec_viewmat(spec)[0, :3], right @ transform.axes, atol=1e-4)


@pytest.mark.parametrize(
    ("intrinsics", "expected"),
    [
        ("fov: 20", {"fov": 20, "model": "pinhole"}),
        ("fov: 150, model: fisheye, near: 0.5", {"fov": 150, "model": "fisheye", "near": 0.5}),
        (
            "model: ortho, height: 6",
            {"height": pytest.approx(6 * MOVED_POSE.distance / HOME_DISTANCE, rel=1e-5), "model": "ortho"},
        ),
    ],
)
def test_new_intrinsics_reach_a_camera_that_has_moved_and_keep_its_pose(scene_file, intrinsics, expected):
    old, new = (
        ViewerTransform.from_camera(get_camera(renderkit.load(scene_file(f"camera: {{{keys}}}{BODY}"))))
        for keys in ("position: [1, 2, 3], fov: 60", f"position: [9, 0, 0], {intrinsics}")
    )
    before, after = old.camera(MOVED_POSE), old.with_intrinsics(new, MOVED_POSE).camera(MOVED_POSE)
    assert {key: getattr(after, key) for key in expected} == expected
    assert after.look_at == pytest.approx(before.look_at, abs=1e-4)
    np.testing.assert_allclose(spec_viewmat(after)[:3, :3], spec_viewmat(before)[:3, :3], atol=1e-4)
    assert "ortho" in intrinsics or after.position == pytest.approx(before.position, abs=1e-4)


def test_a_subject_that_grows_does_not_zoom_an_ortho_camera_that_has_moved(scene_file):
    old, new = (
        ViewerTransform.from_camera(get_camera(renderkit.load(scene_file("camera: {model: ortho}" + body))))
        for body in (BODY, BODY.replace("radii: 0.4", "radii: 4"))
    )
    assert new.span > 2 * old.span
    assert old.with_intrinsics(new, MOVED_POSE).camera(MOVED_POSE).height == old.camera(MOVED_POSE).height


def test_any_orbit_keeps_its_distance_and_its_up(scene_file):
    scene = renderkit.load(scene_file("camera: {position: [3, 4, 0], look_at: [0, 0, 0]}" + BODY))
    transform = ViewerTransform.from_camera(get_camera(scene))

    @given(st.floats(-math.pi, math.pi), st.floats(-1.57, 1.57), st.floats(0.01, 1e4))
    def check(azimuth, elevation, distance):
        horizontal = math.cos(elevation)
        position = distance * np.array(
            [horizontal * math.cos(azimuth), horizontal * math.sin(azimuth), math.sin(elevation)]
        )
        spec = transform.camera(BrowserPose(position, np.zeros(3)))
        radius = 5 * distance / HOME_DISTANCE
        assert math.hypot(*spec.position) == pytest.approx(radius, rel=1e-4)
        assert spec.position[1] / radius == pytest.approx(math.sin(elevation), abs=1e-4)
        assert spec.up == [0, 1, 0]

    check()
