"""Lambert shading of spheres and points."""

import numpy as np
import pytest
import torch

from renderkit import ops
from tests.cloud_scenes import (
    FRONT,
    SIZE,
    TRANSFORM,
    VIEWMAT,
    all_lenses,
    both_types,
    globe,
    odd_camera,
    plain,
    rays,
    sheet,
    traced_ball,
)

LIGHT = {"direction": [2, 3, 6], "ambient": 0.2}
TOWARDS = np.array([2, 3, 6]) / 7


def assert_lambert(frame, position, radius, camera):
    _, normals = traced_ball(position, radius, camera)
    inside = (normals * rays(camera)[1]).sum(2) < -0.2
    wanted = 0.2 + 0.8 * np.maximum(normals @ VIEWMAT[:3, :3] @ TOWARDS, 0)
    assert inside.sum() > 30 and np.ptp(wanted[inside]) > 0.5
    assert plain(frame.color)[inside][:, 0] == pytest.approx(wanted[inside], abs=1e-3)


@all_lenses
def test_a_ball_follows_lamberts_law(space, lens):
    block = {"type": "spheres", "positions": [0.7, 0.2, 0.1], "radius": 0.8, "light": LIGHT}
    assert_lambert(space(block, camera=odd_camera(lens)).render(), [0.7, 0.2, 0.1], 0.8, odd_camera(lens))


@pytest.mark.parametrize("lens", ["pinhole", "fisheye"])
@pytest.mark.parametrize(("position", "radius"), [([0, -31, 5], 30), ([0, -31, 1], 30), ([1.5, 0, 1.5], 1.8)])
def test_a_vast_ball_has_its_true_outline(space, lens, position, radius):
    """The first is a floor whose centre lies behind the camera."""
    camera = odd_camera(lens) | {"K": [[20, 0, 20.4], [0, 18, 12.7], [0, 0, 1]]}
    scene = space({"type": "spheres", "positions": position, "radius": radius, "light": LIGHT}, camera=camera)
    frame, (hits, normals) = scene.render(), traced_ball(position, radius, camera)
    covered = np.isfinite(hits[..., 2])
    assert 0.1 < covered.mean() < 0.9 and ((plain(frame.alpha) > 0.5) != covered).sum() <= 1
    steep = (normals * rays(camera)[1]).sum(2) < -0.2
    assert plain(frame.depth)[steep] == pytest.approx(hits[steep][:, 2], rel=1e-3)
    wanted = 0.2 + 0.8 * np.maximum(normals @ VIEWMAT[:3, :3] @ TOWARDS, 0)
    assert plain(frame.color)[steep][:, 0] == pytest.approx(wanted[steep], abs=1e-3)
    frame.depth.cpu()[steep].sum().backward()
    slope = (traced_ball(position, radius + 1e-6, camera)[0] - hits)[steep][:, 2].sum() / 1e-6
    assert scene.objects["a"].radii.grad.item() == pytest.approx(slope, rel=1e-2)


def test_a_ball_on_a_vast_floor_keeps_its_shading_where_they_touch(space):
    def red(positions, radii):
        block = {
            "type": "spheres",
            "positions": positions,
            "radii": radii,
            "colors": ["red", "blue"][: len(radii)],
        }
        return space(block, camera=FRONT | {"fov": 20, "near": 0.01}, size=(200, 200)).render().color[..., 0]

    ball, on_floor = red([[0, 0, 0]], [0.5]), red([[0, 0, 0], [0, -100.5, 0]], [0.5, 100])
    assert (on_floor - ball).max() < 0.03 and ball.max() > 0.9


def test_a_ball_across_a_fisheyes_rim_follows_it_too(space):
    camera = {**odd_camera("fisheye"), "K": [[12, 0, 24.2], [0, 12, 16.1], [0, 0, 1]]}
    block = {"type": "spheres", "positions": [-2, 0, 3.8], "radius": 0.8, "light": LIGHT}
    assert_lambert(space(block, camera=camera).render(), [-2, 0, 3.8], 0.8, camera)


def test_a_soft_ball_is_shaded_as_a_solid_one(space):
    block = {"type": "spheres", "positions": [0, 0, 0], "radius": 0.9, "light": LIGHT}
    frame = space({**block, "gamma": 1, "opacities": 0.5}, camera=odd_camera("ortho")).render()
    assert frame.alpha.max() < 0.5
    straight = frame._replace(color=frame.color / frame.alpha[..., None])
    assert_lambert(straight, [0, 0, 0], 0.9, odd_camera("ortho"))


@pytest.mark.parametrize(
    ("normal", "cosine"), [([0, 0, 5], 6 / 7), ([0, -1, 0], 3 / 7), ([3, -2, 0], 0), ([0, 0, 0], 1)]
)
def test_a_point_is_lit_on_both_sides(space, normal, cosine):
    block = {"type": "points", "positions": [0, 0, 0], "normals": normal, "shading": "lambert"}
    frame = space({**block, "light": LIGHT}, camera=FRONT).render()
    assert torch.allclose(frame.color[..., 0], frame.alpha * (0.2 + 0.8 * cosine), atol=1e-5)
    assert frame.alpha.max() > 0.9


@pytest.mark.parametrize("beside_a_larger", [False, True])
def test_estimated_normals_turn_with_their_object(space, beside_a_larger):
    block = {"type": "points", "shading": "lambert", "light": LIGHT}
    floor = {**block, "positions": sheet(), "up": "z"}
    unseen = {**block, "positions": globe(500), "opacities": 0, "radius": 1e-3, "transform": TRANSFORM}
    frame = space(floor, *[unseen] * beside_a_larger, camera={**FRONT, "position": [1, 3, 2]}).render()
    assert frame.alpha.mean() > 0.1
    assert torch.allclose(frame.color[..., 0], frame.alpha * (0.2 + 0.8 * 3 / 7), atol=1e-4)


def test_a_balls_light_stays_in_the_scenes_axes(space):
    block = {"type": "spheres", "positions": [0, 0, 0], "radius": 0.6, "light": LIGHT}
    frame = space({**block, "up": "x", "transform": TRANSFORM}, camera=odd_camera("pinhole")).render()
    assert_lambert(frame, TRANSFORM["translate"], 0.6 * TRANSFORM["scale"], odd_camera("pinhole"))


@both_types
@pytest.mark.parametrize("position", [[0, 0, 4], [-3, -2, -2]])
def test_the_default_light_is_above_and_left_of_any_camera(space, kind, position):
    shape = {"positions": globe()} if kind == "points" else {"positions": [0, 0, 0], "radius": 1}
    block = {"type": kind, **shape, "shading": "lambert", "transform": {"rotate": [40, 80, 10]}}
    frame = space(block, camera={**FRONT, "position": position}).render()
    grey = frame.color[..., 0] / frame.alpha
    assert grey[9:11, 18:20].mean() > 0.95 and grey[20:22, 28:30].mean() < 0.55


@both_types
@all_lenses
def test_a_batch_of_cameras_draws_what_each_does(space, device, kind, lens):
    block = {"type": kind, "random": {"count": 30}, "shading": "lambert", "light": LIGHT, "up": "z"}
    scene = space(block, {**block, "radius": "2px", "light": {}}, camera={"far": 20})
    viewmats = torch.tensor(np.stack([VIEWMAT, VIEWMAT[:, [1, 2, 0, 3]]]), device=device)
    Ks = torch.tensor([odd_camera(lens)["K"]] * 2, device=device)
    Ks[1, :2] *= 0.8
    for K in (Ks, Ks[0]):
        both = scene.render(camera=ops.Camera(viewmats, K, *SIZE, lens))
        for index in range(2):
            one = scene.render(camera=ops.Camera(viewmats[index], K.expand(2, 3, 3)[index], *SIZE, lens))
            assert one.alpha.any() and torch.allclose(both.color[index], one.color, atol=1e-4)


@both_types
@all_lenses
def test_gradients_are_finite_and_reach_everything(space, device, kind, lens):
    """The first item lies on the axis, which passes through a pixel's centre; the last is a speck."""
    block = {"type": kind, "positions": [[-0.1, -0.2, 1.5], *globe(20)], "radii": [0.3] * 20 + [1e-9]}
    scene = space({**block, "shading": "lambert", **({"gamma": 0.05} if kind == "spheres" else {})})
    with torch.inference_mode():  # what a scene caches must serve autograd later
        scene.render()
    K = torch.tensor(odd_camera(lens)["K"], device=device)
    K[:2, 2] = 16.5
    matrices = torch.tensor(VIEWMAT, device=device).requires_grad_(), K.requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        frame = scene.render(camera=ops.Camera(*matrices, *SIZE, lens))
    assert torch.equal(frame.color, scene.render(camera=ops.Camera(*matrices, *SIZE, lens)).color)
    frame.color.square().sum().backward()
    for value in (*scene.parameters(), *matrices):
        assert value.grad.isfinite().all() and value.grad.any()


@all_lenses
def test_a_balls_shading_has_true_gradients(space, lens):
    position, radius, camera = np.array([0.7, 0.2, 0.1]), 0.8, odd_camera(lens)
    light = VIEWMAT[:3, :3] @ TOWARDS
    normals = traced_ball(position, radius, camera)[1]
    inside = ((normals * rays(camera)[1]).sum(2) < -0.4) & (normals @ light > 0.1)

    def brightness(change):
        return 0.8 * (traced_ball(position + change[:3], radius + change[3], camera)[1] @ light)[inside].sum()

    wanted = [(brightness(step) - brightness(-step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    scene = space({"type": "spheres", "positions": position, "radius": radius, "light": LIGHT}, camera=camera)
    scene.render().color[..., 0].cpu()[torch.from_numpy(inside)].sum().backward()
    model = scene.objects["a"]
    got = [*model.positions.grad[0].tolist(), model.radii.grad.item()]
    assert got == pytest.approx(wanted, abs=1e-3 * np.abs(wanted).max())
