import numpy as np
import pytest
import torch

from renderkit import ops
from tests.agreement import assert_near
from tests.frames import assert_gradients_agree, gradients, make_leaves
from tests.random_gaussians import to_device
from tests.reference import unsorted_raster as reference
from tests.unsorted_raster import NAMES, POINT_TOLERANCES, POINTS

MODES = ("alpha", "norm", "sum")


def render_screen_points(screen_positions, radii, width, device, **options):
    """Points given in pixels and depths, whose one feature is their row plus one."""
    positions = torch.tensor(screen_positions, device=device, requires_grad=True)
    features = torch.arange(1.0, len(screen_positions) + 1, device=device)[:, None].requires_grad_()
    camera = ops.Camera(torch.eye(4), torch.eye(3), width, width, "ortho")
    return ops.points(positions, radii, features, camera, **options), positions, features


@pytest.mark.parametrize("name", [*MODES, "fragments"])
def test_conformance(device, shared, name):
    case = np.load(shared / "conformance" / f"points_{name}.npz")
    leaves = make_leaves({key: torch.from_numpy(case[key]) for key in NAMES if key in case}, device)
    frame, fragments = POINTS.render(
        {"features": torch.ones_like(leaves["positions"]), **leaves},
        int(case["width"]),
        int(case["height"]),
        mode=name if name in MODES else "alpha",
        points_per_pixel=int(case["points_per_pixel"]),
        return_fragments=True,
    )
    assert fragments.idx.dtype == torch.int32 and np.array_equal(fragments.idx.cpu(), case["idx"])
    outputs = {"image": frame.color, "depth": fragments.depth, "dist2": fragments.dist2}
    outputs = {key: value for key, value in outputs.items() if key in case}
    sum(
        (value * torch.from_numpy(case[f"grad_{key}"]).to(device)).sum() for key, value in outputs.items()
    ).backward()
    for key, value in outputs.items():
        assert np.abs(value.detach().cpu().numpy() - case[key]).max() <= POINT_TOLERANCES[0]
    for key in {"positions", "features", "viewmat", "K"} & leaves.keys():
        assert_near(leaves[key].grad, case[f"grad_{key}"], POINT_TOLERANCES[1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("points_per_pixel", [1, 3, 8, 9, 16, 21, 150])
def test_compositors_and_points_per_pixel(device, mode, points_per_pixel):
    tensors = POINTS.random_scene(200, 21, 18, channels=4, pixels=(1, 7))
    tensors["opacities"] = 0.2 + 0.8 * tensors["opacities"]
    POINTS.assert_agrees(tensors, 21, 18, device, mode=mode, points_per_pixel=points_per_pixel)


@pytest.mark.parametrize("points_per_pixel", [2, 8, 19, 300])
def test_fragments(device, points_per_pixel):
    tensors = POINTS.random_scene(150, 41, 18, pixels=(1, 7), spread=0.6)
    geometry = {name: tensors[name] for name in ("positions", "radii", "viewmat", "K")}
    leaves, exact = make_leaves(geometry, device), make_leaves(geometry, torch.float64)
    _, got = POINTS.render(
        to_device(tensors, device) | leaves, 41, 18, points_per_pixel=points_per_pixel, return_fragments=True
    )
    rows, *want, stable = reference.fragments(
        **exact, width=41, height=18, model="pinhole", points_per_pixel=points_per_pixel
    )
    assert torch.equal(got.idx.cpu()[stable].long(), rows[stable]) and (rows < 0).any()
    for values, expected in zip(got[1:], want, strict=True):
        assert_near(values.cpu()[stable], expected[stable], 2e-5)
    assert_gradients_agree(gradients(got[1:], leaves, stable), gradients(want, exact, stable))


def test_equal_depths_go_by_index_however_they_are_binned(device):
    count, generator = 20_000, torch.Generator().manual_seed(0)
    screen_positions = torch.cat(
        [8 + 6 * (torch.rand(count, 2, generator=generator) - 0.5), torch.ones(count, 1)], 1
    )
    screen_positions[-3:, 2] = 0.5
    radii = 6 + 60 * torch.rand(count, generator=generator) ** 4
    (_, fragments), *_ = render_screen_points(
        screen_positions.tolist(), radii.to(device), 16, device, points_per_pixel=20, return_fragments=True
    )
    assert fragments.idx[8, 8].tolist() == [count - 3, count - 2, count - 1, *range(17)]


def test_the_rim_is_outside_and_so_is_the_cameras_plane(device):
    frame, *_ = render_screen_points([[2.5, 2.5, 1], [0.5, 0.5, 0]], 2, 5, device, background=[7])
    assert frame.color[2, :, 0].tolist() == [7, 0.75, 1, 0.75, 7] and frame.color[0, 0] == 7


def test_a_point_on_a_pixels_center_hides_what_is_behind_and_keeps_its_gradient(device):
    opacities = torch.ones(2, device=device, requires_grad=True)
    frame, _, features = render_screen_points(
        [[0.5, 0.5, 1], [0.5, 0.5, 2]], 1, 1, device, opacities=opacities
    )
    frame.color.sum().backward()
    assert (frame.color.item(), frame.alpha.item(), frame.depth.item()) == (1, 1, 1)
    assert features.grad.flatten().tolist() == [1, 0] and opacities.grad.tolist() == [-1, 0]


def test_a_tiny_point_on_a_pixel_center_has_finite_gradients(device):
    frame, positions, _ = render_screen_points([[0.5, 0.5, 1]], 1e-18, 1, device)
    (1000 * frame.color).sum().backward()
    assert frame.color.item() == 1 and not positions.grad.any()


def test_a_faint_norm_has_a_constant_divisor(device):
    opacities = torch.tensor([2e-5], device=device, requires_grad=True)
    frame, *_ = render_screen_points([[0.5, 0.5, 1]], 1, 1, device, opacities=opacities, mode="norm")
    frame.color.sum().backward()
    assert (frame.color.item(), opacities.grad.item()) == pytest.approx((0.2, 1e4))


def test_near_and_far(device):
    frame = POINTS.assert_agrees(POINTS.random_scene(80, 30, 30), 30, 30, device, near=2.5, far=3.5)
    assert 2.5 < frame.depth[frame.alpha > 0].min() < frame.depth.max() < 3.5


def test_discs_far_outside_the_image_reach_into_it(device):
    tensors = POINTS.random_scene(30, 20, 16, pixels=(100, 3000), spread=30)
    assert POINTS.assert_agrees(tensors, 20, 16, device).alpha.min() > 0


def test_no_fragments_are_saved_without_gradients(device):
    tensors = to_device(POINTS.random_scene(5, 256, 256), device).values()
    sizes = [
        torch.ops.renderkit.points(*tensors, 256, 256, 0, 8, 0.0, 9.0, for_backward, [0.0], False)[-1].nbytes
        for for_backward in (False, True)
    ]
    assert sizes[1] - sizes[0] == 256 * 256 * 8 * 4 and sizes[0] < 256 * 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "alhpa"}, "mode: .* did you mean 'alpha'"),
        ({"points_per_pixel": 0}, "points_per_pixel: expected 1 to 1,024"),
        ({"points_per_pixel": 10**9}, "points_per_pixel: expected 1 to 1,024"),
        ({"points_per_pixel": 2.5}, "points_per_pixel: expected a whole number"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        POINTS.render(POINTS.random_scene(4, 8, 8), 8, 8, **options)
