"""The normals and the surface depth of every 3D type, and of several together."""

from pathlib import Path

import numpy as np
import pytest
import torch

import renderkit
from renderkit import ops
from renderkit.io.images.reader import read_image
from tests.reference.surfaces import rays

CAMERA = ops.Camera.look_at([0.5, 3, 3], [0, 0, 0], width=48, height=36, fov=20)
_GRID = np.stack(np.meshgrid(np.linspace(-2, 2, 60), [0], np.linspace(-2, 2, 60)), -1).reshape(-1, 3)
# Each is a floor at y = 0.
FLOORS = {
    "gaussians3d": {
        "type": "gaussians3d",
        "means": [[0, 0, 0], [0.5, 0, 0.5]],
        "scales": [[2, 1e-5, 2]],
        "opacities": 0.7,
    },
    "points": {"type": "points", "positions": _GRID},
    "points with normals": {
        "type": "points",
        "positions": _GRID,
        "normals": [0, -2, 0],
        "shading": "lambert",
    },
    "mvp": {
        "type": "mvp",
        "positions": [0, -0.1, 0],
        "scales": [[2, 0.1, 2]],
        "template": "box",
        "densities": 500,
    },
}
BALL = {"type": "spheres", "positions": [0, 0.3, 0], "radii": 0.3, "shading": "flat"}


def load(device, **objects):
    return renderkit.load({"objects": objects}, device=device)


def in_world(frame, camera=CAMERA):
    """Each pixel's point on the surface, and its normal."""
    viewmat = camera.viewmat.double()
    origins, directions = rays(camera.K.double(), *camera[2:])
    points = origins + frame.surface_depth.detach().cpu()[..., None] * directions
    return (points - viewmat[:3, 3]) @ viewmat[:3, :3], frame.normal.detach().cpu().double() @ viewmat[:3, :3]


@pytest.mark.parametrize("name", FLOORS)
def test_a_floor_is_flat_and_faces_up_in_any_transform(device, name):
    turned = {"transform": {"rotate": [0, 30, 0], "scale": 1.5, "translate": [0, 0.25, 0]}}
    scene = load(device, floor=FLOORS[name] | turned)
    frame = scene.render(camera=CAMERA, geometry=True)
    points, normals = in_world(frame)
    tolerance = 0.02 if name == "mvp" else 1e-4  # a volume's surface lies a step deep
    assert (points[..., 1] - 0.25).abs().max() < tolerance and 1 - normals[..., 1].min() < tolerance
    torch.testing.assert_close(frame.frame, scene.render(camera=CAMERA))


@pytest.mark.parametrize("model", ["pinhole", "ortho", "fisheye"])
def test_a_sphere_has_its_own_normals(device, model):
    lens = {"ortho_height": 1.5} if model == "ortho" else {"fov": 20}
    camera = ops.Camera.look_at([0.5, 3, 3], [0, 0, 0], width=48, height=36, model=model, **lens)
    frame = load(device, ball=BALL).render(camera=camera, geometry=True)
    (points, normals), covered = in_world(frame, camera), frame.alpha.cpu() > 0
    assert covered.sum() > 100 and not normals[~covered].any()
    assert ((points - torch.tensor([0, 0.3, 0])) / 0.3 - normals)[covered].abs().max() < 0.01


@pytest.mark.parametrize("name", FLOORS)
def test_of_two_types_the_nearer_surface_shows_and_both_get_gradients(device, name):
    scene = load(device, floor=FLOORS[name], ball=BALL)
    frame = scene.render(camera=CAMERA, geometry=True)
    ball, floor = (load(device, a=one).render(camera=CAMERA, geometry=True) for one in (BALL, FLOORS[name]))
    on_ball = ball.alpha > 0
    torch.testing.assert_close(
        frame.normal, ball.normal.where(on_ball[..., None], floor.normal), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        frame.surface_depth, ball.depth.where(on_ball, floor.surface_depth), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(frame.frame, scene.render(camera=CAMERA))
    (frame.normal[..., 0].square().sum() + frame.surface_depth.sum()).backward()
    for _, model in scene.objects.items():
        assert next(model.parameters()).grad.any()
        assert all(array.grad is None or array.grad.isfinite().all() for array in model.parameters())


@pytest.mark.parametrize("name", FLOORS)
def test_a_batch_of_cameras_gives_each_ones_surface(device, name):
    eyes, scene = [[0.5, 3, 3], [2, 2, 1]], load(device, floor=FLOORS[name], ball=BALL)
    both, *alone = (
        scene.render(camera=ops.Camera.look_at(eye, [0, 0, 0], width=24, height=18), geometry=True)
        for eye in (eyes, *eyes)
    )
    torch.testing.assert_close(
        list(both), [torch.stack(pair) for pair in zip(*alone, strict=True)], atol=1e-3, rtol=0
    )


def test_estimated_normals_follow_the_points(device):
    scene = load(device, floor=FLOORS["points"])
    scene.render(camera=CAMERA, geometry=True)
    positions = scene.objects["floor"].positions.data
    positions[:, 1] = 0.5 * positions[:, 0]
    frame = scene.render(camera=CAMERA, geometry=True)
    normals = in_world(frame)[1][frame.alpha.cpu() > 0]
    assert (normals - torch.tensor([-0.5, 1, 0]) / 1.25**0.5).abs().max() < 1e-3


def test_2d_objects_have_no_surface(root):
    frame = renderkit.load(root / "configs/stars.yaml").render(size=(16, 12), geometry=True)
    assert frame.normal.shape == (12, 16, 3) and not frame.normal.any() and not frame.surface_depth.any()


def test_render_writes_raw_normals_to_exr_and_a_normal_map_to_png(cli, scene_file):
    scene = scene_file(
        "image: {size: 33x33}\ncamera: {position: [0, 0, 4]}\n"
        "objects: {a: {type: spheres, positions: [0, 0, 0], radii: 1}}"
    )
    for output in ("a.exr", "a.png"):
        assert cli("render", scene, "-o", output, "--outputs", "Normal,surface_depth").code == 0
    raw, colors, depth = (
        read_image(Path(name)).pixels for name in ("a.normal.exr", "a.normal.png", "a.surface_depth.exr")
    )
    assert raw[16, 16] == pytest.approx([0, 0, -1], abs=1e-3) and depth[16, 16] == pytest.approx(3, abs=1e-3)
    assert raw[16, 22, 0] > 0.4 and raw[10, 16, 1] < -0.4  # x is right, and y is down
    covered = raw.any(2)
    assert colors[covered] == pytest.approx((raw[covered] * [1, -1, -1] + 1) / 2, abs=1 / 255)
    assert not colors[~covered].any() and read_image(Path("a.surface_depth.png")).pixels.max() == 1


def test_a_normal_map_has_unit_vectors_where_the_surface_is_translucent(cli, scene_file):
    scene = scene_file(
        "image: {size: 33x33}\ncamera: {position: [0, 0, 4]}\n"
        "objects: {a: {type: gaussians3d, means: [0, 0, 0], scales: [[1, 1, 0.001]], opacities: 0.7}}"
    )
    assert cli("render", scene, "-o", "a.png", "--outputs", "normal").code == 0
    colors = read_image(Path("a.normal.png")).pixels
    assert colors[16, 16] == pytest.approx([0.5, 0.5, 1], abs=0.01) and not colors[0, 0].any()
