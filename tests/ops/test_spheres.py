import numpy as np
import pytest
import torch

from renderkit import ops
from tests.agreement import assert_near
from tests.frames import CAMERA_MODELS, assert_gradients_agree, make_leaves
from tests.random_gaussians import to_device
from tests.unsorted_raster import NAMES, PRIMITIVE_NAMES, SPHERE_TOLERANCES, SPHERES

SHARP_TOLERANCES = 2e-3, 5e-3


def opaque_spheres(positions, radii, focal, width, height):
    """Opaque spheres with seeded colours, in front of a camera at the origin."""
    positions, radii = torch.tensor(positions), torch.tensor(radii)
    features = torch.rand(len(radii), 3, generator=torch.Generator().manual_seed(0))
    K = torch.tensor([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
    return dict(
        zip(
            NAMES,
            (positions, radii, features, torch.ones_like(radii), torch.ones(3), torch.eye(4), K),
            strict=True,
        )
    )


@pytest.mark.parametrize("name", ["soft", "medium", "sharp", "dots"])
def test_conformance(device, shared, name):
    case = np.load(shared / "conformance" / f"spheres_{name}.npz")
    leaves = make_leaves({key: torch.from_numpy(case[key]) for key in NAMES}, device)
    options = {key: float(case[key]) for key in ("gamma", "near", "far", "background_depth")}
    image = SPHERES.render(leaves, *case["image"].shape[1::-1], **options).color
    image.backward(torch.from_numpy(case["grad_image"]).to(device))
    image_tolerance, gradient_tolerance = SHARP_TOLERANCES if name == "sharp" else SPHERE_TOLERANCES
    assert np.abs(image.detach().cpu().numpy() - case["image"]).max() <= image_tolerance
    from_stock = np.abs(image.detach().cpu().numpy() - case["image_stock"])
    assert from_stock.max() <= 0.02 and from_stock.mean() <= 0.003
    for key in PRIMITIVE_NAMES:
        known = ~np.isnan(case[f"grad_{key}"])
        assert_near(leaves[key].grad.cpu()[known], case[f"grad_{key}"][known], gradient_tolerance)


@pytest.mark.parametrize(("gamma", "background_depth"), [(1, 1e-6), (0.3, 0.9), (0.02, 0.3), (1e-3, 1e-6)])
def test_from_soft_to_sharp(device, gamma, background_depth):
    tensors = SPHERES.random_scene(100, 40, 30, pixels=(2, 8), spread=0.8)
    tensors["opacities"] = 1 - gamma * tensors["opacities"]
    tolerances = SHARP_TOLERANCES if gamma < 0.01 else SPHERE_TOLERANCES
    SPHERES.assert_agrees(
        tensors, 40, 30, device, gamma=gamma, background_depth=background_depth, tolerances=tolerances
    )


def test_the_minimum_gamma_is_a_z_buffer(device):
    tensors = to_device(opaque_spheres([[0, 0, 3.0], [0.3, 0, 3.6]], [0.5, 0.5], 40, 41, 31), device)
    got = SPHERES.outputs_and_grads(tensors, 41, 31, gamma=1e-5)
    assert_near(got["color"][15, [20, 27, 0]], torch.cat([tensors["features"].cpu(), torch.ones(1, 3)]), 1e-6)
    assert got["alpha"][15, [20, 27, 0]].tolist() == [1, 1, 0]
    assert got["depth"][15, 20].item() == pytest.approx(2.5)
    assert all(result.isfinite().all() for result in got.values())


@pytest.mark.parametrize("output", ["color", "depth"])
@pytest.mark.parametrize("distance", [4, 4000])
def test_rounding_gives_a_lone_solid_sphere_no_gradient_of_opacity(device, output, distance):
    leaves = make_leaves(opaque_spheres([[0.1, 0.2, distance]], [1.0], 20 * distance, 64, 64), device)
    frame = SPHERES.render(leaves, 64, 64, gamma=np.float32(1e-5), far=2 * distance)
    (getattr(frame, output) - 0.5).square().sum().backward()
    assert frame.alpha.sum() > 1000 and leaves["opacities"].grad == 0


def test_the_depths_of_distant_spheres_keep_their_gradients(device):
    centers = torch.randn(20, 3, generator=torch.Generator().manual_seed(0)) * 0.4 + torch.tensor(
        [0, 0, 4000]
    )
    tensors = opaque_spheres(centers.tolist(), [0.3] * 20, 20, 40, 40)
    options = {"model": "ortho", "near": 3990, "far": 4010, "gamma": 0.05}
    tensors["positions"][:, 2], tensors["radii"][:] = (tensors["positions"][:, 2] * 64).round() / 64, 0.3125
    leaves, exact = make_leaves(tensors, device), make_leaves(tensors, torch.float64)
    *_, want, stable = SPHERES.reference(exact, 40, 40, **options)
    want[stable].sum().backward()
    SPHERES.render(leaves, 40, 40, **options).depth.cpu()[stable].sum().backward()
    for name in ("positions", "radii", "opacities"):
        assert_gradients_agree({name: leaves[name].grad}, {name: exact[name].grad}, SPHERE_TOLERANCES[1])


def test_a_sphere_that_fills_a_large_image_sums_all_its_pixels(device):
    leaves = make_leaves(opaque_spheres([[0, 0, 2.0]], [1.5], 3000, 2048, 1500), device)
    SPHERES.render(leaves, 2048, 1500, gamma=1e-4).color.mean().backward()
    assert leaves["features"].grad.sum().item() == pytest.approx(1, abs=2e-4)


def test_small_spheres_far_away_keep_their_precision(device):
    """Radii of 1/500 of the distance, where T² - s² in float32 would put pixels off by 0.17."""
    centers = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [6e-3, 6e-3, 5e-4]
    )
    tensors = opaque_spheres((centers + torch.tensor([0, 0, 3])).tolist(), [6e-3] * 40, 2000, 24, 24)
    options = {"gamma": 1e-4, "near": 1, "far": 5}
    want, *_, stable = SPHERES.reference(to_device(tensors, torch.float64), 24, 24, **options)
    assert_near(
        SPHERES.render(to_device(tensors, device), 24, 24, **options).color.cpu()[stable], want[stable], 2e-3
    )


def test_a_vast_sphere_as_the_ground_stays_finite(device):
    tensors = opaque_spheres([[0, 1e6 + 1, 10], [0, 0, 3]], [1e6, 1.0], 20, 32, 24)
    got = SPHERES.outputs_and_grads(to_device(tensors, device), 32, 24, gamma=1e-5)
    assert all(result.isfinite().all() for result in got.values()) and got["alpha"][12, 16] == 1


@pytest.mark.parametrize("model", ["pinhole", "fisheye"])
@pytest.mark.parametrize("focal", [0.7, 4, 9])
def test_wide_views_of_spheres_beside_the_camera(device, model, focal):
    """Their cones cross the camera's plane. The fisheye's corners lie past straight back."""
    positions = [[2, 0, 0.1], [-1.5, 0.4, 0.5], [0.3, 2, 0.2], [0.1, -1.2, 1], [0, 0, 2], [1, 1, -0.1]]
    tensors = opaque_spheres(positions, [1.5, 1.0, 1.7, 0.9, 0.3, 1.0], focal, 40, 34)
    options = {"model": model, "gamma": 0.5, "tolerances": SPHERES.wide_row_tolerances}
    assert SPHERES.assert_agrees(tensors, 40, 34, device, **options).alpha.any()


def test_a_fisheye_is_smooth_on_its_axis(device):
    tensors = opaque_spheres([[0.02, 0.01, 2], [0, 0, 3]], [0.5, 0.01], 20, 15, 15)
    SPHERES.assert_agrees(tensors, 15, 15, device, model="fisheye")


@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_a_sphere_is_rendered_whole_or_not_at_all(device, model):
    tensors = SPHERES.random_scene(80, 30, 30, pixels=(2, 5), model=model)
    some, every = (
        SPHERES.assert_agrees(tensors, 30, 30, device, model=model, near=near, far=far)
        for near, far in [(2.5, 3.3), (0, 9)]
    )
    assert 0 < (some.alpha > 0).sum() < (every.alpha > 0).sum()


def test_a_transparent_sphere_changes_nothing_but_gets_an_opacity_gradient(device):
    tensors = to_device(opaque_spheres([[0, 0, 2.0], [0, 0, 4]], [0.5, 2], 20, 15, 15), device)
    tensors["opacities"][0] = 0
    both = SPHERES.outputs_and_grads(tensors, 15, 15, gamma=1)
    alone = SPHERES.outputs_and_grads(
        tensors | {name: tensors[name][1:] for name in PRIMITIVE_NAMES}, 15, 15, gamma=1
    )
    assert_near(both["color"], alone["color"].cpu(), 1e-6)
    assert both["opacities"][0] != 0


def test_tens_of_thousands_in_one_pixel_all_get_a_gradient(device):
    count = 30_000
    tensors = opaque_spheres([[0, 0, 3.0]] * count, [1.0] * count, 2, 3, 3)
    tensors["positions"][:, 2] += torch.linspace(0, 1, count)
    tensors["positions"][:, 0] += 0.1
    SPHERES.assert_agrees(tensors, 3, 3, device, gamma=1)
    assert SPHERES.outputs_and_grads(to_device(tensors, device), 3, 3, gamma=1)["features"].all()


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("model", ["pinhole", "ortho"])
def test_the_world_may_have_any_unit(device, scale, model):
    tensors = SPHERES.random_scene(50, 24, 20, model=model)
    tensors["positions"] *= scale
    tensors["radii"] *= scale
    tensors["viewmat"][:3, 3] *= scale
    tensors["K"].diagonal()[:2] /= scale if model == "ortho" else 1
    SPHERES.assert_agrees(tensors, 24, 20, device, model=model, near=0.2 * scale, far=7 * scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 0}, "gamma: expected a number from 1e-05 to 1"),
        ({"gamma": 2}, "gamma: expected a number from"),
        ({"far": 1e39}, "far: expected a distance .* up to 1e"),
        ({"near": 5, "far": 5}, "far: expected a distance beyond near"),
        ({"background_depth": 2}, "background_depth: expected a number from 0 to 1"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        SPHERES.render(SPHERES.random_scene(4, 8, 8), 8, 8, **options)


def test_the_defaults_render_solid_spheres(device):
    positions = torch.tensor([[0, 0, 3.0], [0, 0, 5]], device=device)
    K = torch.tensor([[10, 0, 4.5], [0, 10, 4.5], [0, 0, 1]])
    frame = ops.spheres(positions, 1, torch.eye(2, device=device), ops.Camera(torch.eye(4), K, 9, 9))
    assert frame.color[4, 4].tolist() == pytest.approx([1, 0], abs=1e-6) and not frame.color[0, 0].any()
