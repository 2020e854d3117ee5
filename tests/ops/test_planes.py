"""The normals and the surface depth of `ops.gaussians3d`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from tests.agreement import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, assert_near
from tests.frames import CAMERA_MODELS, assert_gradients_agree, make_leaves
from tests.ops.test_gaussians3d import render
from tests.random_gaussians import random_gaussians, to_device
from tests.reference import gaussians3d, surfaces


def surface_gradients(normal, depth, leaves, mask):
    outputs = torch.cat([normal, depth[..., None]], -1)
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)) * mask[..., None]
    grads = torch.autograd.grad(outputs, [*leaves.values()], weights.to(outputs), materialize_grads=True)
    return dict(zip(leaves, grads, strict=True))


@pytest.mark.parametrize("scale", [1, 2.5])
@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_the_surface_and_its_gradients_match_the_reference(device, model, scale):
    tensors = random_gaussians(80, 37, 29, model=model, sigmas=(1, 6))
    tensors["viewmat"][:3, :3] *= scale
    tensors["means"], tensors["scales"] = tensors["means"] / scale, tensors["scales"] / scale
    exact, leaves = make_leaves(tensors, torch.float64), make_leaves(tensors, device)
    means, quats, scales, opacities, _, *camera = exact.values()
    covars = gaussians3d.covariances(quats, scales)
    normal, depth, stable = surfaces.gaussian_geometry(means, covars, opacities, *camera, 37, 29, model)
    got = render(leaves, 37, 29, model, geometry=True)
    assert stable.float().mean() > 0.9 and got.alpha.mean() > 0.3
    assert_near(got.normal.cpu()[stable], normal[stable], OUTPUT_TOLERANCE)
    assert_near(got.surface_depth.cpu()[stable], depth[stable], OUTPUT_TOLERANCE)
    want = surface_gradients(normal, depth, exact, stable)
    assert_gradients_agree(surface_gradients(*got[3:], leaves, stable), want, GRADIENT_TOLERANCE)


@pytest.mark.parametrize(("row", "sh_degree"), [((1,), None), ((3,), None), ((9, 3), 2)])
def test_colour_alpha_and_depth_are_those_of_a_plain_frame(device, row, sh_degree):
    tensors = to_device(random_gaussians(60, 30, 20, row=row), device)
    options = {"sh_degree": sh_degree, "background": [0.3] * row[-1]}
    plain, full = render(tensors, 30, 20, **options), render(tensors, 30, 20, geometry=True, **options)
    assert type(plain) is ops.Frame and len(plain) == 3 and type(full) is ops.GeometryFrame
    torch.testing.assert_close(full.frame, plain, rtol=1e-5, atol=1e-6)


@given(st.integers(0, 2**16), st.sampled_from(CAMERA_MODELS), st.sampled_from([0, 1e-5]))
def test_discs_on_a_plane_have_its_normal_and_its_depth_at_any_opacity(seed, model, thickness):
    generator = torch.Generator().manual_seed(seed)
    quat = torch.tensor([[1.0, 0, 0, 0]]) + 0.4 * (torch.rand(1, 4, generator=generator) - 0.5)
    axes = gaussians3d.quat_to_rotmat(quat)[0]
    means = torch.randn(6, 2, generator=generator) * 0.5 @ axes[:, :2].T + torch.tensor([0, 0, 4.0])
    K = torch.tensor([[30.0, 0, 15], [0, 28, 11], [0, 0, 1]])
    frame = ops.gaussians3d(
        means, quat.expand(6, 4), torch.tensor([0.6, 0.4, thickness]).expand(6, 3),
        torch.rand(6, generator=generator) + 0.05, torch.ones(6, 1),
        ops.Camera(torch.eye(4), K, 28, 24, model), geometry=True,
    )  # fmt: skip
    origins, directions = surfaces.rays(K.double(), 28, 24, model)
    covered, normal = frame.alpha > 0, -axes[:, 2].double()
    depth = ((means[0] - origins) @ normal) / (directions @ normal)
    assert covered.any() and not frame.normal[~covered].any() and not frame.surface_depth[~covered].any()
    assert_near(frame.normal[covered], normal.expand(int(covered.sum()), 3), 1e-5)
    assert_near(frame.surface_depth[covered], depth[covered], 1e-5)


@pytest.mark.parametrize(("opacity", "depth"), [(0.9, 2), (0.5, 2), (0.1, 18.2)])
def test_a_distant_sky_behind_a_translucent_surface_is_no_part_of_it(device, opacity, depth):
    arrays = [[0, 0, 2.0], [0, 0, 20]], [[1.0, 0, 0, 0]] * 2, [[1e3, 1e3, 0]] * 2, [opacity, 1], [[1.0]] * 2
    camera = ops.Camera(torch.eye(4), torch.tensor([[9.0, 0, 4], [0, 9, 3], [0, 0, 1]]), 8, 6)
    frame = ops.gaussians3d(*(torch.tensor(array, device=device) for array in arrays), camera, geometry=True)
    assert frame.depth.min() > 3.5 and frame.surface_depth.cpu().numpy() == pytest.approx(depth, rel=2e-3)


def test_batches_of_views_and_of_scenes_are_rendered_as_each_alone(device):
    first, second = (to_device(random_gaussians(40, 20, 16, seed=seed), device) for seed in (0, 1))
    moved = first | {
        "viewmat": first["viewmat"]
        + 0.1 * torch.eye(4, device=device).roll(3, 1) * (torch.arange(4, device=device) == 3)
    }
    for other, batched in ((moved, ["viewmat"]), (second, list(first))):
        both = render(
            first | {key: torch.stack([first[key], other[key]]) for key in batched}, 20, 16, geometry=True
        )
        for index, tensors in enumerate((first, other)):
            alone = render(tensors, 20, 16, geometry=True)
            torch.testing.assert_close([output[index] for output in both], list(alone), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("means", torch.nan),
        ("quats", 0),
        ("scales", torch.inf),
        ("opacities", torch.nan),
        ("colors", torch.nan),
    ],
)
def test_a_culled_gaussian_spoils_no_output_and_no_gradient(device, key, value):
    tensors = random_gaussians(30, 20, 16, spread=0.6)
    tensors[key][0] = value
    leaves = make_leaves(tensors, device)
    frame = render(leaves, 20, 16, geometry=True)
    rest = {name: array if name in ("viewmat", "K") else array[1:] for name, array in leaves.items()}
    torch.testing.assert_close(frame, render(rest, 20, 16, geometry=True))
    grads = surface_gradients(*frame[3:], leaves, torch.ones(16, 20))
    assert all(grad.isfinite().all() for grad in grads.values()) and not grads["means"][0].any()


@pytest.mark.parametrize("scales", [(0, 0, 0), (0.5, 0, 0), (1e-30, 1e-30, 1e-30), (1e6, 1e6, 1)])
def test_degenerate_scales_give_unit_normals_and_finite_gradients(device, scales):
    tensors = random_gaussians(5, 20, 16, spread=0.6)
    tensors["scales"][:] = torch.tensor(scales)
    leaves = make_leaves(tensors, device)
    frame = render(leaves, 20, 16, geometry=True)
    assert frame.alpha.any()
    torch.testing.assert_close(frame.normal.norm(dim=2), (frame.alpha > 0).float())
    assert all(
        grad.isfinite().all() for grad in surface_gradients(*frame[3:], leaves, torch.ones(16, 20)).values()
    )


def test_no_gaussians_give_an_empty_surface(device):
    frame = render(to_device(random_gaussians(0, 8, 6), device), 8, 6, geometry=True)
    assert frame.normal.shape == (6, 8, 3) and not any(output.any() for output in frame)
