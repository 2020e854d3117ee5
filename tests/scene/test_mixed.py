"""Surfaces and volumes in one scene."""

import numpy as np
import pytest
import torch

from renderkit import ops
from renderkit.ops.capacity import IntersectionCapacity
from tests.agreement import assert_near
from tests.cloud_scenes import (
    SIZE,
    TRANSFORM,
    VIEWMAT,
    camera_rays,
    sphere_points,
    to_numpy,
    trace_sphere,
    world_to_camera,
)

FOCAL = 10
CAMERA = {"viewmat": VIEWMAT, "K": [[FOCAL, 0, 22.33], [0, FOCAL, 17.14], [0, 0, 1]], "model": "ortho"}

# Smoke in front of the surfaces, between them and behind them.
SMOKE = {
    "means": np.array([[0.4, 0.1, 1.6], [-0.5, 0, 0.9], [0, -0.3, 0.4], [0.2, 0.3, -0.6], [0, 0, -2]]),
    "scales": np.array([0.25, 0.4, 0.3, 0.5, 1.2]),
    "opacities": np.array([0.8, 0.5, 0.6, 0.7, 0.9]),
    "colors": np.array([[1, 0, 0], [0.2, 0.9, 0.1], [0.9, 0.8, 0], [0.1, 0.7, 0.9], [0.5, 0.5, 0.5]]),
}
SPHERE = {"type": "spheres", "positions": [0.1, 0, 0], "radius": 0.7, "colors": [0, 0, 1], "shading": "flat"}
NEAR_DISC = {"type": "points", "positions": [-0.3, 0.2, 1.2], "radius": 0.9, "colors": [1, 0, 1]}
FAR_DISC = {"type": "points", "positions": [0.6, -0.2, -1], "radius": 1.1, "colors": [0.3]}
ODD_ROWS = {key: value[1::2] for key, value in SMOKE.items()}


def squared_pixel_distances(position):
    return np.square(FOCAL * (camera_rays(CAMERA)[0] - world_to_camera(position))[..., :2]).sum(2)


def fragments(block):
    """Alpha, depth and colour of each primitive."""
    if "means" in block:
        for mean, scale, opacity, color in zip(*(block[key] for key in SMOKE), strict=True):
            alpha = opacity * np.exp(-0.5 * squared_pixel_distances(mean) / ((FOCAL * scale) ** 2 + 0.3))
            yield alpha * (alpha >= 1 / 255), world_to_camera(mean)[2], color
    elif block["type"] == "spheres":
        depth = trace_sphere(block["positions"], block["radius"], CAMERA)[0][..., 2]
        yield np.isfinite(depth), np.nan_to_num(depth), block["colors"]
    else:
        alpha = np.maximum(
            1 - squared_pixel_distances(block["positions"]) / (FOCAL * block["radius"]) ** 2, 0
        )
        yield alpha, world_to_camera(block["positions"])[2], block["colors"]


def composite_reference(blocks):
    """Every primitive of every object, composited from front to back in each pixel."""
    shape, primitives = SIZE[::-1], [primitive for block in blocks for primitive in fragments(block)]
    alphas, depths = (
        np.array([np.broadcast_to(primitive[i], shape) for primitive in primitives], float) for i in (0, 1)
    )
    colors = np.array([np.broadcast_to(primitive[2], 3) for primitive in primitives])
    order = depths.argsort(0)
    alphas, depths = (np.take_along_axis(values, order, 0) for values in (alphas, depths))
    weights = alphas * np.cumprod([np.ones(shape), *(1 - alphas[:-1])], 0)
    alpha = weights.sum(0)
    return (weights[..., None] * colors[order]).sum(0), alpha, (weights * depths).sum(0) / alpha.clip(1e-9)


@pytest.mark.parametrize(
    "blocks",
    [
        [SMOKE, SPHERE],
        [NEAR_DISC, SMOKE],
        [FAR_DISC, SPHERE, SMOKE, {**NEAR_DISC, "points_per_pixel": 4}],
        [SPHERE, FAR_DISC, {**NEAR_DISC, "points_per_pixel": 4}],
        [SPHERE, FAR_DISC, NEAR_DISC],
        [{key: value[::2] for key, value in SMOKE.items()} | {"blur": 0.3 + 1e-6}, ODD_ROWS],
    ],
)
def test_a_mixed_scene_is_its_primitives_composited_by_depth(load_3d, blocks):
    frame = load_3d(*blocks, camera=CAMERA).render()
    for plane, expected in zip(frame, composite_reference(blocks), strict=True):
        assert to_numpy(plane) == pytest.approx(expected, abs=2e-4)


def test_smoke_and_a_sphere_lie_between_the_discs_of_one_cloud(load_3d):
    blocks = [SMOKE, SPHERE, NEAR_DISC, FAR_DISC]
    for plane, expected in zip(
        load_3d(*blocks, camera=CAMERA).render(), composite_reference(blocks), strict=True
    ):
        # Where less than 1e-3 is at stake, a disc takes the smoke that is in front of the first.
        assert to_numpy(plane) == pytest.approx(expected, abs=4e-3)
        assert np.abs(to_numpy(plane) - expected).mean() < 2e-5


def test_a_disc_in_fog_fades_smoothly_with_its_depth(load_3d):
    """Half the fog's opacity of 0.9 lies on each side of the middle, and a step is an eighth of the way."""
    fog = {
        "type": "mvp",
        "positions": [0, 0, 0],
        "scales": 1,
        "template": [[[[0, 0, 1, 0.45]]]],
        "fade_scale": 0,
    }
    camera = {"model": "ortho", "position": [0, 0, 4.0625], "look_at": [0, 0, 0], "height": 1}
    for z in np.linspace(-1.2, 1.2, 17):
        disc = {"means": [[0, 0, z]], "scales": [[30, 30, 0.001]], "colors": "red", "opacities": 0.9}
        scene = load_3d(disc, fog, camera=camera, size=(5, 5))
        color, in_front = scene.render().color[2, 2], 0.45 * np.clip(1 - z, 0, 2)
        assert color.tolist() == pytest.approx([0.9 * (1 - in_front), 0, 0.09 + 0.9 * in_front], abs=1e-4)
        color[0].backward()
        assert scene.objects["a"].means.grad[0, 2].item() == pytest.approx(0.405 * (abs(z) < 1), abs=1e-3)


@pytest.mark.parametrize("z", [-3, 3])
def test_volumes_with_disjoint_depths_composite_as_if_interleaved(load_3d, device, z):
    fog = {"type": "mvp", "positions": [0, 0, z], "scales": 0.5, "resolution": 8, "densities": 0.5}
    scene = load_3d(
        {"random": {"count": 40}}, fog, SPHERE, camera={"position": [0, 0.3, 6], "look_at": [0, 0, 0]}
    )
    layered = scene.render()
    with IntersectionCapacity(
        torch.device(device)
    ).activate():  # as in a CUDA graph, where nothing can be read back
        interleaved = scene.render()
    for plane, expected in zip(interleaved, layered, strict=True):
        assert_near(plane, expected.cpu(), 1e-5)


def test_a_sphere_occludes_what_is_behind_it_and_changes_nothing_beside_it(load_3d):
    mixed = load_3d(SMOKE, SPHERE, camera=CAMERA).render()
    covered = load_3d(SPHERE, camera=CAMERA).render().alpha > 0
    for plane, alone in zip(mixed, load_3d(SMOKE, camera=CAMERA).render(), strict=True):
        assert torch.allclose(plane[~covered], alone[~covered], rtol=1e-6, atol=0)
    recolored = {**SMOKE, "colors": np.concatenate([SMOKE["colors"][:3], np.ones((2, 3))])}
    assert torch.equal(
        load_3d(recolored, SPHERE, camera=CAMERA).render().color[covered], mixed.color[covered]
    )
    assert mixed.color[covered][:, 0].max() > 0.7


def test_a_sphere_lies_between_two_volumes(load_3d):
    front, back = ({key: value[rows] for key, value in SMOKE.items()} for rows in (slice(3), slice(3, 5)))
    scene = load_3d({**back, "antialiased": True}, SPHERE, front, camera=CAMERA)
    covered = np.isfinite(trace_sphere(SPHERE["positions"], SPHERE["radius"], CAMERA)[0][..., 2])
    assert to_numpy(scene.render().color)[covered] == pytest.approx(
        composite_reference([SMOKE, SPHERE])[0][covered], abs=2e-4
    )


def test_gradients_match_finite_differences_of_the_reference(load_3d):
    blocks = [SMOKE, SPHERE, NEAR_DISC]
    weights = [np.random.default_rng(0).normal(size=plane.shape) for plane in composite_reference(blocks)]
    scene = load_3d(*blocks, camera=CAMERA)
    planes = zip(scene.render(), weights, strict=True)
    sum((plane.cpu() * torch.from_numpy(weight)).sum() for plane, weight in planes).backward()

    def loss(index, key, step):
        changed = [*blocks[:index], {**blocks[index], key: blocks[index][key] + step}, *blocks[index + 1 :]]
        return sum(
            (plane * weight).sum()
            for plane, weight in zip(composite_reference(changed), weights, strict=True)
        )

    for index, key in [(0, "means"), (0, "opacities"), (0, "colors"), (1, "colors"), (2, "positions")]:
        direction = np.random.default_rng(1).normal(size=np.shape(blocks[index][key]))
        expected = (loss(index, key, 1e-7 * direction) - loss(index, key, -1e-7 * direction)) / 2e-7
        got = (to_numpy(scene.objects["abc"[index]].get_parameter(key).grad) * direction).sum()
        assert got == pytest.approx(expected, rel=2e-3), (index, key)


def test_gradients_reach_every_object_through_a_batch_of_cameras(load_3d, device):
    scene = load_3d(
        {"random": {"count": 30}, "transform": TRANSFORM},
        {"type": "spheres", "random": {"count": 9}, "gamma": 0.1, "up": "z"},
        {"type": "points", "positions": sphere_points(50), "radius": 0.2, "shading": "lambert"},
        {"type": "mvp", "random": {"count": 5}, "resolution": 6, "densities": 0.3},
        camera={"blend_range": 20},
    )
    viewmats = torch.tensor(np.stack([VIEWMAT, VIEWMAT[:, [1, 2, 0, 3]]]), device=device)
    camera = ops.Camera(viewmats, torch.tensor([[40, 0, 24.0], [0, 40, 16], [0, 0, 1]]), *SIZE)
    both = scene.render(camera=camera)
    second = scene.render(camera=camera._replace(viewmat=viewmats[1]))
    assert torch.allclose(both.color[1], second.color, atol=1e-5)
    sum(plane.square().sum() for plane in both).backward()
    assert len(list(scene.parameters())) == 20
    for name, value in scene.named_parameters():
        assert value.grad.isfinite().all() and value.grad.any(), name


def test_empty_objects_change_nothing(load_3d):
    nothing = [{"means": []}, {"type": "spheres", "positions": []}, {"type": "points", "positions": []}]
    for block in (SMOKE, SPHERE, NEAR_DISC):
        frame = load_3d(block, *nothing, camera=CAMERA).render()
        assert to_numpy(frame.color) == pytest.approx(composite_reference([block])[0], abs=2e-4)
