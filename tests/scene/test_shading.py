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
    all_camera_models,
    asymmetric_camera,
    both_types,
    camera_rays,
    grid_points,
    sphere_points,
    to_numpy,
    trace_sphere,
)

LIGHT = {"direction": [2, 3, 6], "ambient": 0.2}
LIGHT_DIRECTION = np.array([2, 3, 6]) / 7


def assert_lambert(frame, position, radius, camera):
    _, normals = trace_sphere(position, radius, camera)
    inside = (normals * camera_rays(camera)[1]).sum(2) < -0.2
    expected = 0.2 + 0.8 * np.maximum(normals @ VIEWMAT[:3, :3] @ LIGHT_DIRECTION, 0)
    assert inside.sum() > 30 and np.ptp(expected[inside]) > 0.5
    assert to_numpy(frame.color)[inside][:, 0] == pytest.approx(expected[inside], abs=1e-3)


@all_camera_models
def test_a_sphere_follows_lamberts_law(load_3d, camera_model):
    block = {"type": "spheres", "positions": [0.7, 0.2, 0.1], "radius": 0.8, "light": LIGHT}
    assert_lambert(
        load_3d(block, camera=asymmetric_camera(camera_model)).render(),
        [0.7, 0.2, 0.1],
        0.8,
        asymmetric_camera(camera_model),
    )


@pytest.mark.parametrize("camera_model", ["pinhole", "fisheye"])
@pytest.mark.parametrize(("position", "radius"), [([0, -31, 5], 30), ([0, -31, 1], 30), ([1.5, 0, 1.5], 1.8)])
def test_a_huge_sphere_has_its_exact_silhouette(load_3d, camera_model, position, radius):
    """The first is a floor whose centre lies behind the camera."""
    camera = asymmetric_camera(camera_model) | {"K": [[20, 0, 20.4], [0, 18, 12.7], [0, 0, 1]]}
    scene = load_3d(
        {"type": "spheres", "positions": position, "radius": radius, "light": LIGHT}, camera=camera
    )
    frame, (hits, normals) = scene.render(), trace_sphere(position, radius, camera)
    covered = np.isfinite(hits[..., 2])
    assert 0.1 < covered.mean() < 0.9 and ((to_numpy(frame.alpha) > 0.5) != covered).sum() <= 1
    steep = (normals * camera_rays(camera)[1]).sum(2) < -0.2
    assert to_numpy(frame.depth)[steep] == pytest.approx(hits[steep][:, 2], rel=1e-3)
    expected = 0.2 + 0.8 * np.maximum(normals @ VIEWMAT[:3, :3] @ LIGHT_DIRECTION, 0)
    assert to_numpy(frame.color)[steep][:, 0] == pytest.approx(expected[steep], abs=1e-3)
    frame.depth.cpu()[steep].sum().backward()
    finite_difference = (trace_sphere(position, radius + 1e-6, camera)[0] - hits)[steep][:, 2].sum() / 1e-6
    assert scene.objects["a"].radii.grad.item() == pytest.approx(finite_difference, rel=1e-2)


def test_a_sphere_on_a_huge_one_keeps_its_shading_where_they_touch(load_3d):
    def red(positions, radii):
        block = {
            "type": "spheres",
            "positions": positions,
            "radii": radii,
            "colors": ["red", "blue"][: len(radii)],
        }
        return (
            load_3d(block, camera=FRONT | {"fov": 20, "near": 0.01}, size=(200, 200)).render().color[..., 0]
        )

    alone, on_floor = red([[0, 0, 0]], [0.5]), red([[0, 0, 0], [0, -100.5, 0]], [0.5, 100])
    assert (on_floor - alone).max() < 0.03 and alone.max() > 0.9


def test_a_sphere_across_a_fisheyes_rim_follows_lamberts_law(load_3d):
    camera = {**asymmetric_camera("fisheye"), "K": [[12, 0, 24.2], [0, 12, 16.1], [0, 0, 1]]}
    block = {"type": "spheres", "positions": [-2, 0, 3.8], "radius": 0.8, "light": LIGHT}
    assert_lambert(load_3d(block, camera=camera).render(), [-2, 0, 3.8], 0.8, camera)


def test_a_soft_sphere_is_shaded_as_a_solid_one(load_3d):
    block = {"type": "spheres", "positions": [0, 0, 0], "radius": 0.9, "light": LIGHT}
    frame = load_3d({**block, "gamma": 1, "opacities": 0.5}, camera=asymmetric_camera("ortho")).render()
    assert frame.alpha.max() < 0.5
    straight = frame._replace(color=frame.color / frame.alpha[..., None])
    assert_lambert(straight, [0, 0, 0], 0.9, asymmetric_camera("ortho"))


@pytest.mark.parametrize(
    ("normal", "cosine"), [([0, 0, 5], 6 / 7), ([0, -1, 0], 3 / 7), ([3, -2, 0], 0), ([0, 0, 0], 1)]
)
def test_a_point_is_lit_on_both_sides(load_3d, normal, cosine):
    block = {"type": "points", "positions": [0, 0, 0], "normals": normal, "shading": "lambert"}
    frame = load_3d({**block, "light": LIGHT}, camera=FRONT).render()
    assert torch.allclose(frame.color[..., 0], frame.alpha * (0.2 + 0.8 * cosine), atol=1e-5)
    assert frame.alpha.max() > 0.9


@pytest.mark.parametrize("beside_a_larger", [False, True])
def test_estimated_normals_rotate_with_their_object(load_3d, beside_a_larger):
    block = {"type": "points", "shading": "lambert", "light": LIGHT}
    floor = {**block, "positions": grid_points(), "up": "z"}
    unseen = {
        **block,
        "positions": sphere_points(500),
        "opacities": 0,
        "radius": 1e-3,
        "transform": TRANSFORM,
    }
    frame = load_3d(floor, *[unseen] * beside_a_larger, camera={**FRONT, "position": [1, 3, 2]}).render()
    assert frame.alpha.mean() > 0.1
    assert torch.allclose(frame.color[..., 0], frame.alpha * (0.2 + 0.8 * 3 / 7), atol=1e-4)


def test_a_spheres_light_stays_in_the_scenes_axes(load_3d):
    block = {"type": "spheres", "positions": [0, 0, 0], "radius": 0.6, "light": LIGHT}
    frame = load_3d(
        {**block, "up": "x", "transform": TRANSFORM}, camera=asymmetric_camera("pinhole")
    ).render()
    assert_lambert(frame, TRANSFORM["translate"], 0.6 * TRANSFORM["scale"], asymmetric_camera("pinhole"))


@both_types
@pytest.mark.parametrize("position", [[0, 0, 4], [-3, -2, -2]])
def test_the_default_light_is_above_and_left_of_any_camera(load_3d, kind, position):
    shape = {"positions": sphere_points()} if kind == "points" else {"positions": [0, 0, 0], "radius": 1}
    block = {"type": kind, **shape, "shading": "lambert", "transform": {"rotate": [40, 80, 10]}}
    frame = load_3d(block, camera={**FRONT, "position": position}).render()
    gray = frame.color[..., 0] / frame.alpha
    assert gray[9:11, 18:20].mean() > 0.95 and gray[20:22, 28:30].mean() < 0.55


@both_types
@all_camera_models
def test_a_batch_of_cameras_matches_single_renders(load_3d, device, kind, camera_model):
    block = {"type": kind, "random": {"count": 30}, "shading": "lambert", "light": LIGHT, "up": "z"}
    scene = load_3d(block, {**block, "radius": "2px", "light": {}}, camera={"far": 20})
    viewmats = torch.tensor(np.stack([VIEWMAT, VIEWMAT[:, [1, 2, 0, 3]]]), device=device)
    Ks = torch.tensor([asymmetric_camera(camera_model)["K"]] * 2, device=device)
    Ks[1, :2] *= 0.8
    for K in (Ks, Ks[0]):
        both = scene.render(camera=ops.Camera(viewmats, K, *SIZE, camera_model))
        for index in range(2):
            one = scene.render(
                camera=ops.Camera(viewmats[index], K.expand(2, 3, 3)[index], *SIZE, camera_model)
            )
            assert one.alpha.any() and torch.allclose(both.color[index], one.color, atol=1e-4)


@both_types
@all_camera_models
def test_gradients_are_finite_and_reach_everything(load_3d, device, kind, camera_model):
    """The first primitive lies on the axis, which passes through a pixel's centre; the last is tiny."""
    block = {"type": kind, "positions": [[-0.1, -0.2, 1.5], *sphere_points(20)], "radii": [0.3] * 20 + [1e-9]}
    scene = load_3d({**block, "shading": "lambert", **({"gamma": 0.05} if kind == "spheres" else {})})
    with torch.inference_mode():  # what a scene caches must serve autograd later
        scene.render()
    K = torch.tensor(asymmetric_camera(camera_model)["K"], device=device)
    K[:2, 2] = 16.5
    matrices = torch.tensor(VIEWMAT, device=device).requires_grad_(), K.requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        frame = scene.render(camera=ops.Camera(*matrices, *SIZE, camera_model))
    assert torch.equal(frame.color, scene.render(camera=ops.Camera(*matrices, *SIZE, camera_model)).color)
    frame.color.square().sum().backward()
    for value in (*scene.parameters(), *matrices):
        assert value.grad.isfinite().all() and value.grad.any()


@all_camera_models
def test_sphere_shading_gradients_match_finite_differences(load_3d, camera_model):
    position, radius, camera = np.array([0.7, 0.2, 0.1]), 0.8, asymmetric_camera(camera_model)
    light = VIEWMAT[:3, :3] @ LIGHT_DIRECTION
    normals = trace_sphere(position, radius, camera)[1]
    inside = ((normals * camera_rays(camera)[1]).sum(2) < -0.4) & (normals @ light > 0.1)

    def brightness(delta):
        return 0.8 * (trace_sphere(position + delta[:3], radius + delta[3], camera)[1] @ light)[inside].sum()

    expected = [(brightness(step) - brightness(-step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    scene = load_3d(
        {"type": "spheres", "positions": position, "radius": radius, "light": LIGHT}, camera=camera
    )
    scene.render().color[..., 0].cpu()[torch.from_numpy(inside)].sum().backward()
    model = scene.objects["a"]
    got = [*model.positions.grad[0].tolist(), model.radii.grad.item()]
    assert got == pytest.approx(expected, abs=1e-3 * np.abs(expected).max())
