"""The camera block, framing, and camera paths."""

import numpy as np
import pytest
import torch

import renderkit
from renderkit import ops
from renderkit.scene import camera_paths
from renderkit.scene.module import get_camera
from renderkit.scene.serialization import save_scene
from tests.splat_scenes import assert_fills, assert_same_frame, centroid, covered_box, splat_arrays

FRONT = {"position": [0, 0, 4], "look_at": [0, 0, 0]}
MODELS = ["pinhole", "ortho", "fisheye"]


def unit_vectors(count=600, seed=0):
    directions = np.random.default_rng(seed).normal(size=(count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def camera_position(camera):
    return torch.linalg.inv(camera.viewmat)[:3, 3].tolist()


@pytest.mark.parametrize("camera", [None, FRONT, {"model": "ortho"}, {"model": "fisheye"}])
def test_x_is_right_and_y_is_up(load_3d, camera):
    block = {"means": [[1, 0, 0], [0, 1, 0], [0, 0, 0]], "colors": ["red", "lime", "blue"]}
    red, green, blue = map(centroid, load_3d(block, camera=camera).render().color.unbind(2))
    assert red[0] > blue[0] + 5 and red[1] == pytest.approx(blue[1], abs=1)
    assert green[1] < blue[1] - 5 and green[0] == pytest.approx(blue[0], abs=1)


@pytest.mark.parametrize(
    ("intrinsics", "pixels"),
    [
        ({"fov": 90}, 16 / 4),
        ({"model": "ortho", "height": 4}, 32 / 4),
        ({"model": "fisheye", "fov": 60}, np.degrees(np.arctan(1 / 4)) * 32 / 60),
    ],
)
def test_the_field_of_view_is_vertical(load_3d, intrinsics, pixels):
    scene = load_3d({"means": [0, 1, 0], "scales": 0.2}, camera={**FRONT, **intrinsics})
    assert centroid(scene.render().alpha) == pytest.approx([24, 16 - pixels], abs=0.02)
    assert centroid(scene.render(size=(40, 64)).alpha) == pytest.approx([20, 32 - 2 * pixels], abs=0.02)


def test_k_is_honoured_and_scales_with_the_output(load_3d, cwd):
    camera = {"viewmat": np.eye(4), "K": [[60, 0, 15], [0, 20, 19.5], [0, 0, 1]]}
    scene = load_3d({"means": [0.5, -1, 5], "scales": 0.2}, camera=camera)
    assert centroid(scene.render().alpha) == pytest.approx([21, 15.5], abs=0.02)
    assert centroid(scene.render(size=(96, 96)).alpha) == pytest.approx([42, 46.5], abs=0.02)
    scene.size = (96, 96)
    save_scene(scene, cwd / "run")
    assert centroid(renderkit.load("run").render().alpha) == pytest.approx([42, 46.5], abs=0.02)


def test_near_and_far_clip(load_3d):
    block = {"means": [[0, 0, 2], [0, 0, 0], [0, 0, -2]], "colors": ["red", "lime", "blue"]}
    frame = load_3d(block, camera={**FRONT, "near": 3, "far": 5}).render()
    assert frame.color.amax((0, 1)).round().tolist() == [0, 1, 0]
    assert frame.depth[16, 24].item() == pytest.approx(4)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("size", [(96, 48), (32, 96)])
def test_the_subject_fills_any_shape_of_frame(load_3d, model, size):
    scene = load_3d(
        {"means": unit_vectors() * [1, 0.7, 0.5] + 7, "scales": 0.02}, camera={"model": model}, size=(64, 64)
    )
    assert_fills(scene.render(size=size).alpha)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("scale", "translation"), [(1e-5, 0), (1e6, 0), (1, 1e7)])
def test_framing_works_at_any_scale_and_translation(load_3d, model, scale, translation):
    transform = {"scale": scale, "translate": [translation] * 3}
    frame = load_3d({**splat_arrays(), "transform": transform}, camera={"model": model}).render()
    assert_same_frame(
        frame._replace(depth=frame.depth / scale), load_3d(splat_arrays(), camera={"model": model}).render()
    )


@pytest.mark.parametrize("model", ["pinhole", "ortho"])
@pytest.mark.parametrize("scale", [1e-4, 50])
def test_framing_follows_the_scale_of_a_viewmat(load_3d, model, scale):
    viewmat = np.array([[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, 4], [0, 0, 0, 1]], float)
    rigid, scaled = (
        load_3d(splat_arrays(), camera={"model": model, "viewmat": np.diag([s, s, s, 1]) @ viewmat})
        for s in (1, scale)
    )
    near = [get_camera(scene).resolve(scene.size).near for scene in (rigid, scaled)]
    assert near[1] == pytest.approx(scale * near[0])
    frame = scaled.render()
    assert_same_frame(frame._replace(depth=frame.depth / scale), rigid.render())


def test_floaters_and_sky_do_not_shrink_the_subject(load_3d):
    means = np.concatenate([unit_vectors(1000), 1.8 * unit_vectors(10, 1), 300 * unit_vectors(200, 2)])
    colors = [[1, 0, 0]] * 1000 + [[0, 0, 1]] * 210
    assert_fills(
        load_3d({"means": means, "colors": colors, "scales": 0.02}, size=(64, 64)).render().color[..., 0]
    )


def auto_position(scene):
    return np.array(get_camera(scene).resolve(scene.size).position)


def haze(count):
    return unit_vectors(count, 1) * np.random.default_rng(1).uniform(2, 8, (count, 1))


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 600, 30_000])
@pytest.mark.parametrize("kind", ["gaussians3d", "points"])
def test_haze_too_faint_to_see_does_not_move_the_camera(load_3d, kind, count):
    def block(positions, opacities):
        names = ("means", "scales") if kind == "gaussians3d" else ("positions", "radius")
        return {"type": kind, names[0]: positions, names[1]: 0.02, "opacities": opacities}

    subject, far = unit_vectors(count), haze(count)
    expected = pytest.approx(auto_position(load_3d(block(subject, 0.9))), abs=0.02)
    opacities = [0.9] * count + [0.007] * count
    assert auto_position(load_3d(block(np.concatenate([subject, far]), opacities))) == expected
    assert auto_position(load_3d(block(subject, 0.9), block(far, 0.007))) == expected


def test_faint_gaussians_that_add_up_to_a_fog_are_framed_and_the_haze_around_is_not(load_3d):
    fog = unit_vectors(2000, 2) * np.random.default_rng(2).uniform(0, 0.8, (2000, 1)) + [2.5, 0, 0]
    means, opacities = np.concatenate([unit_vectors(), fog, haze(1000)]), [0.9] * 600 + [0.007] * 3000
    scene = load_3d({"means": means, "opacities": opacities, "scales": 0.08}, size=(96, 64))
    assert get_camera(scene).bounds.center == pytest.approx([1.15, 0, 0], abs=0.15)
    assert_fills(scene.render().alpha)


def test_a_faint_but_bright_gaussian_is_framed(load_3d):
    scene = load_3d({"means": [[0, 0, 0], [4, 0, 0]], "opacities": [1, 0.01], "colors": [[1], [50.0]]})
    assert get_camera(scene).bounds.center == pytest.approx([2, 0, 0])


def test_a_scene_of_nothing_but_haze_is_framed_by_its_positions(load_3d):
    scene = load_3d({"means": unit_vectors() + 7, "opacities": 0.005, "scales": 0.01})
    assert get_camera(scene).bounds.center == pytest.approx([7, 7, 7], abs=0.05)


@pytest.mark.parametrize(
    "part",
    [
        np.linspace([0, 1, 0], [0, 1.8, 0], 25),  # a mast, among the outermost 1%
        np.linspace([0, 1, 0], [0, 4, 0], 100),  # and one that passes the fence
        0.3 * unit_vectors(300, 3) + [0, 6, 0],  # a balloon
    ],
)
def test_an_outlying_solid_part_is_not_cut_off(load_3d, part):
    means = np.concatenate([unit_vectors(4000), part, 300 * unit_vectors(50, 2)])
    colors = [[1, 0, 0]] * (len(means) - 50) + [[0, 0, 1]] * 50
    scene = load_3d({"means": means, "colors": colors, "scales": 0.02}, size=(64, 64))
    assert get_camera(scene).bounds.centers[:, 1].max() == pytest.approx(part[:, 1].max(), abs=0.07)
    assert_fills(scene.render().color[..., 0])


def test_a_lone_large_gaussian_is_not_an_outlier(load_3d):
    scene = load_3d(
        {"means": [*unit_vectors(1000).tolist(), [3, 0, 0]], "scales": [0.02] * 1000 + [0.2]}, size=(96, 64)
    )
    assert get_camera(scene).bounds.centers[:, 0].max() == 3
    assert_fills(scene.render().alpha)


def test_a_solid_backdrop_all_round_is_sky(load_3d):
    means, scales = (
        np.concatenate([unit_vectors(4000), 10 * unit_vectors(1000, 2)]),
        [0.02] * 4000 + [0.5] * 1000,
    )
    subject = get_camera(load_3d({"means": means, "scales": scales})).bounds
    assert subject.radius(subject.center) == pytest.approx(1.05, abs=0.02)


def test_a_small_object_beside_a_large_one_is_in_view(load_3d):
    frame = load_3d(
        {"means": unit_vectors(), "colors": "red"}, {"means": [5, 0, 0], "colors": "lime"}
    ).render()
    assert_fills(frame.alpha)
    assert frame.color[..., 1].max() > 0.5


def test_a_floor_is_seen_from_above(load_3d):
    _, top, _, bottom = covered_box(
        load_3d({"means": unit_vectors() * [1, 0, 1], "scales": 0.01}).render().alpha
    )
    assert bottom - top > 0.5


@pytest.mark.parametrize(
    "camera",
    [{"look_at": [0.2, 0, 0]}, {"fov": 10}, {"up": "z"}, {"K": [[30, 0, 24], [0, 50, 14], [0, 0, 1]]}],
)
def test_a_partial_camera_is_completed(load_3d, camera):
    assert_fills(load_3d({"means": unit_vectors(), "scales": 0.02}, camera=camera).render().alpha, 0.55)


def test_the_automatic_camera_does_not_follow_the_parameters(load_3d):
    scene = load_3d({"means": [0, 0, 0]})
    with torch.no_grad():
        scene.objects["a"].means[0, 0] += 0.1
    assert centroid(scene.render(size=(60, 32)).alpha)[0] > 33


@pytest.mark.parametrize("camera", [None, {"model": "ortho"}, {"position": [0, 0, 0]}])
@pytest.mark.parametrize("blocks", [[], [{"means": []}], [{"means": [0, 0, 0], "opacities": 0}]])
def test_nothing_to_see_gives_the_background(load_3d, camera, blocks):
    frame = load_3d(*blocks, camera=camera, background="red", size=(5, 4)).render()
    assert frame.color.tolist() == [[[1, 0, 0]] * 5] * 4


@pytest.mark.parametrize("count", [1, 500])
def test_primitives_at_one_point_are_centered(load_3d, count):
    alpha = load_3d(
        {"random": {"count": count}, "means": [3, 4, 5], "scales": 0.1, "opacities": 1 / count**0.5}
    )
    assert centroid(alpha.render().alpha) == pytest.approx([24, 16], abs=0.01)


def test_looking_straight_down_keeps_x_to_the_right(load_3d):
    x, y = centroid(load_3d({"means": [1, 0, -1]}, camera={**FRONT, "position": [0, 5, 0]}).render().alpha)
    assert x > 30 and y < 10


def test_render_takes_a_camera_and_gives_it_gradients(load_3d):
    block = {**splat_arrays(), "up": "z"}
    viewmat = torch.tensor([[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, 4], [0, 0, 0, 1.0]], requires_grad=True)
    K = torch.tensor([[20, 0, 15], [0, 20, 20], [0, 0, 1.0]], requires_grad=True)
    frame = load_3d(block).render(camera=ops.Camera(viewmat, K, 30, 40))
    assert_same_frame(frame, load_3d(block, camera={**FRONT, "fov": 90}, size=(30, 40)).render())
    frame.color.sum().backward()
    assert viewmat.grad.any() and K.grad.any()
    both = load_3d(block).render(camera=ops.Camera(viewmat.expand(2, 4, 4), K.expand(2, 3, 3), 30, 40))
    assert torch.equal(both.color[1], frame.color)


def test_render_refuses_a_camera_that_cannot_apply(load_3d, scene_file):
    camera = ops.Camera(torch.eye(4), torch.eye(3), 8, 8)
    with pytest.raises(ValueError, match="no size or scale"):
        load_3d(splat_arrays()).render(camera=camera, scale=2)
    with pytest.raises(ValueError, match=r"viewmat: expected shape \(4, 4\)"):
        load_3d(splat_arrays()).render(camera=camera._replace(viewmat=torch.eye(3)))
    with pytest.raises(TypeError, match=r"expected a renderkit\.ops\.Camera"):
        load_3d(splat_arrays()).render(camera=FRONT)
    with pytest.raises(ValueError, match="these are 2D"):
        renderkit.load(scene_file("objects: {a: {type: gaussians2d, means: []}}")).render(camera=camera)


@pytest.mark.parametrize("model", MODELS)
def test_an_orbit_keeps_a_long_subject_in_the_frame(load_3d, device, model):
    scene = load_3d(
        {"means": unit_vectors() * [0.2, 0.2, 2], "scales": 0.02}, camera={"model": model}, size=(64, 64)
    )
    path = camera_paths.orbit_path(get_camera(scene), scene.size, torch.device(device), 12)
    boxes = np.array([covered_box(scene.render(camera=path(time)).alpha) for time in range(12)])
    assert boxes.min() > 0 and boxes.max() < 1
    assert (boxes[:, 2] - boxes[:, 0]).max() > 0.7


@pytest.mark.parametrize(
    ("camera", "quarter"),
    [
        ({"position": [1, 2, 5], "look_at": [1, 0, 1]}, [5, 2, 1]),
        ({"position": [0, -3, 1], "look_at": [0, 0, 0], "up": "z"}, [3, 0, 1]),
        ({"viewmat": [[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, 4], [0, 0, 0, 1]]}, [4, 0, 0]),
    ],
)
def test_an_orbit_starts_at_the_camera_and_closes(load_3d, device, camera, quarter):
    scene = load_3d({"means": [0, 0, 0]}, camera=camera)
    path = camera_paths.orbit_path(get_camera(scene), scene.size, torch.device(device), 4)
    assert camera_position(path(1)) == pytest.approx(quarter)
    for time in (0, 4):
        assert_same_frame(scene.render(camera=path(time)), scene.render())


@pytest.mark.parametrize(
    ("camera", "position"),
    [
        ({"position": [5, 0, 1], "look_at": [1, 0, 1]}, [1 + 12**0.5, 2, 1]),
        ({"position": [0, -4, 0], "look_at": [0, 0, 0], "up": "z"}, [0, -(12**0.5), 2]),
        ({"position": [0, 4, 0], "look_at": [0, 0, 0]}, [0, 2, 12**0.5]),
        ({"viewmat": [[2, 0, 0, 0], [0, -2, 0, 0], [0, 0, -2, 8], [0, 0, 0, 1]]}, [0, 2, 12**0.5]),
    ],
)
def test_elevation_keeps_the_distance_and_the_azimuth(load_3d, device, camera, position):
    scene = load_3d({"means": [0, 0, 0]}, camera={**camera, "elevation": 30})
    path = camera_paths.orbit_path(get_camera(scene), scene.size, torch.device(device), 4)
    assert camera_position(path(0)) == pytest.approx(position, abs=1e-9)
    assert_same_frame(scene.render(camera=path(0)), scene.render())


def test_a_view_from_straight_above_keeps_its_azimuth(load_3d):
    camera = {"position": [4, 0, 0], "look_at": [0, 0, 0], "elevation": 90}
    x, y = centroid(load_3d({"means": [1, 0, 0], "scales": 0.1}, camera=camera).render().alpha)
    assert x == pytest.approx(24, abs=0.6) and y > 22


@pytest.mark.parametrize("model", MODELS)
def test_a_camera_that_is_framed_for_you_is_framed_from_its_elevation(load_3d, model):
    rod = {"means": np.linspace([0, 0, -3], [0, 0, 3], 40), "scales": 0.1}
    scene = load_3d(rod, camera={"model": model, "elevation": 80})
    spec = get_camera(scene).resolve(scene.size)
    _, y, z = np.subtract(spec.position, spec.look_at)
    assert np.degrees(np.arctan2(y, z)) == pytest.approx(80)
    rows = scene.render().alpha.amax(1) > 0.5
    assert not rows[0] and not rows[-1] and rows.sum() > 20


def test_elevation_moves_each_keyframe_and_is_saved_as_a_pose(load_3d, device, tmp_path):
    keyframes = [{"time": 0}, {"time": 1, "position": [8, 0, 0]}]
    scene = load_3d({"means": [0, 1, 0]}, camera={**FRONT, "keyframes": keyframes, "elevation": 30})
    save_scene(scene, tmp_path)
    saved = get_camera(renderkit.load(tmp_path, device=device))
    assert saved.spec.elevation is None
    for camera in (get_camera(scene), saved):
        path = camera_paths.keyframe_path(camera, scene.size, torch.device(device))
        assert camera_position(path(0)) == pytest.approx([0, 2, 12**0.5])
        assert camera_position(path(1)) == pytest.approx([48**0.5, 4, 0])


def test_keyframes_are_passed_smoothly_and_held_values_stay(load_3d, device):
    keyframes = [
        {"time": 1, "position": [0, 1, 4], "look_at": [0, 0, 0]},
        {"time": 2, "position": [1, 1, 3]},
        {"time": 5, "position": [9, 1, 2], "fov": 90},
    ]
    scene = load_3d(splat_arrays(), camera={"fov": 30, "keyframes": keyframes})
    path = camera_paths.keyframe_path(get_camera(scene), scene.size, torch.device(device))
    assert_same_frame(scene.render(camera=path(0)), scene.render())
    for keyframe in keyframes:
        assert camera_position(path(keyframe["time"])) == pytest.approx(keyframe["position"], abs=1e-9)
    track = np.array([camera_position(path(time)) for time in np.linspace(1, 5, 401)])
    assert track[:, 1] == pytest.approx(1)
    assert np.abs(np.diff(track, 2, axis=0)).max() < 1e-3  # a corner would give 0.017
    focals = [path(time).K[1, 1].item() for time in (1.5, 5)]
    assert focals == pytest.approx([16 / np.tan(np.radians(15)), 16])


@pytest.mark.parametrize(
    ("camera", "message"),
    [
        ("positon: [0, 0, 1]", "unknown key 'positon'; did you mean 'position'"),
        ("position: [1, 2, 3], look_at: [1, 2, 3]", "the same point"),
        ("position: [1, 2]", "expected 3 items"),
        ("up: [0, 0, 0]", "no direction"),
        ("up: sky", "one of x, y, z"),
        ("fov: 180", "under 180"),
        ("fov: 0", "greater than"),
        ("model: ortho, fov: 30", "has a `height`"),
        ("height: 720", "is for `model: ortho`"),
        ("model: perspective", "'pinhole', 'ortho' or 'fisheye'"),
        ("near: 2, far: 1", "less than `far`"),
        ("K: [[9, 0, 4], [0, 9, 4], [0, 0, 1]]", "needs `image.size`"),
        ("K: [[9, 0, 4], [0, 9, 4], [0, 0, 1]], fov: 30", "`K` and `fov` exclude"),
        ("K: [[9, 0, 0], [0, 9, 0], [4, 4, 1]]", r"expected \[\[fx"),
        ("viewmat: [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 4, 1]]", "transposed"),
        ("keyframes: [{time: 1}, {time: 1}]", "the times must rise"),
        ("keyframes: [{time: 1}]", "two keyframes or more"),
        ("keyframes: [{time: 0}, {time: 1, lookat: 3}]", "keyframes.1: unknown key 'lookat'; did you mean"),
        ("keyframes: [{time: 0}, {fov: 3}]", "missing key 'time'"),
    ],
)
def test_a_wrong_camera(scene_file, camera, message):
    with pytest.raises(ValueError, match=rf"^scene.yaml:1:\d+: camera.*{message}"):
        renderkit.load(scene_file(f"camera: {{{camera}}}\nobjects: {{}}"))
