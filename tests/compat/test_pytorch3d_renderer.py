"""PyTorch3D's point renderer, against its own results and a float64 reference."""

import importlib
from unittest import mock

import numpy as np
import pytest
import torch

from renderkit import ops
from renderkit.compat import pytorch3d as p3d
from renderkit.compat.pytorch3d.renderer.compositing import alpha_composite, norm_weighted_sum, weighted_sum
from tests.agreement import assert_agrees, assert_near, forward_backward
from tests.pytorch3d_cameras import CAMERAS, make_camera, poses, reference_ndc
from tests.reference import pytorch3d as reference
from tests.unsorted_raster import POINT_TOLERANCES

COMPOSITE = {"alpha": alpha_composite, "norm": norm_weighted_sum, "sum": weighted_sum}
COMPOSITORS = {"alpha": p3d.AlphaCompositor, "norm": p3d.NormWeightedCompositor}
SIZES = [25, 40]


def random(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def unpad(padded):
    return [cloud[:size] for cloud, size in zip(padded, SIZES, strict=True)]


def make_renderer(cameras, settings, compositor, fused=True):
    """A compositor that is a plain function of the stock one takes the renderer's general path."""
    rasterizer = p3d.PointsRasterizer(cameras, settings)
    return p3d.PointsRenderer(rasterizer, compositor if fused else compositor.forward)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *((name, path) for name in COMPOSITORS for path in ("fused", "general")),
        ("sum", "general"),
        ("fragments", "general"),
    ],
)
@pytest.mark.parametrize("in_ndc", [True, False])
def test_conformance(device, shared, name, path, in_ndc):
    case = {
        key: value
        for key, value in np.load(shared / f"conformance/points_{name}.npz").items()
        if key != "mode"
    }
    case = {key: torch.tensor(value, device=device) for key, value in case.items()}
    leaves = {
        key: case[key].requires_grad_() for key in ("positions", "features", "viewmat", "K") if key in case
    }
    height, width, flip = int(case["height"]), int(case["width"]), case["K"].new_tensor([-1, -1, 1])
    scale, focal, principal = min(height, width) / 2, case["K"].diagonal()[None, :2], case["K"][None, :2, 2]
    if in_ndc:
        focal, principal = focal / scale, (focal.new_tensor([width, height]) / 2 - principal) / scale
    R, T = case["viewmat"][None, :3, :3].mT * flip, case["viewmat"][None, :3, 3] * flip
    cameras = p3d.PerspectiveCameras(focal, principal, R, T, None, device, in_ndc, ((height, width),))
    radius = case["radii"][None] / scale if name == "fragments" else float(case["radii"][0]) / scale
    settings = p3d.PointsRasterizationSettings((height, width), radius, int(case["points_per_pixel"]))
    clouds = p3d.Pointclouds([case["positions"]], features=[case["features"]] if "features" in case else None)

    idx, zbuf, dists = p3d.PointsRasterizer(cameras, settings)(clouds)
    assert idx.dtype == torch.int32 and torch.equal(idx[0], case["idx"])
    if name == "fragments":
        outputs = {"depth": zbuf, "dist2": torch.where(idx < 0, dists, dists * scale**2)}
    elif name == "sum":
        outputs = {"image": p3d.PointsRenderer(p3d.PointsRasterizer(cameras, settings), weighted_sum)(clouds)}
    else:
        compositor = COMPOSITORS[name](case.get("background"))
        outputs = {"image": make_renderer(cameras, settings, compositor, path == "fused")(clouds)}
    sum((value[0] * case[f"grad_{key}"]).sum() for key, value in outputs.items()).backward()
    for key, value in outputs.items():
        assert (value[0] - case[key]).abs().max() <= POINT_TOLERANCES[0]
    for key, leaf in leaves.items():
        assert_near(leaf.grad, case[f"grad_{key}"].cpu(), POINT_TOLERANCES[1])


@pytest.mark.parametrize("kind", CAMERAS)
@pytest.mark.parametrize(
    ("mode", "fused", "size", "radius"),
    [
        ("alpha", True, (14, 22), 0.25),
        ("norm", True, (22, 14), 0.15 + 0.2 * random(2, 40, seed=5)),
        ("alpha", False, (16, 16), 0.15 + 0.2 * random(2, 40, seed=5)),
    ],
)
def test_each_camera_renders_a_batch_of_two_sizes(device, kind, mode, fused, size, radius):
    settings = p3d.PointsRasterizationSettings(size, radius, 3, bin_size=0, max_points_per_bin=1)
    renderer = make_renderer(make_camera(kind, "cpu"), settings, COMPOSITORS[mode](), fused).to(device)

    def render(points, features, R, T, background):
        clouds = p3d.Pointclouds(unpad(points), features=unpad(features))
        return renderer(clouds, R=R, T=T, background_color=background)

    def render_reference(points, features, R, T, background):
        radii = unpad(torch.as_tensor(radius).double().expand(2, 40))
        idx, _, dists = reference.rasterize(unpad(reference_ndc(kind, points, R, T)), radii, *size, 3)
        assert 0.1 < (idx[..., 0] >= 0).float().mean() < 0.9 and (idx[..., 2] >= 0).any()
        color = reference.composite(
            mode, idx, 1 - dists / torch.cat(radii)[idx] ** 2, torch.cat(unpad(features))
        )
        return color.where(idx[..., :1] >= 0, background)

    inputs = [random(2, 40, 3) - 0.5, random(2, 40, 4, seed=1), *poses(), random(4, seed=2)]
    assert_agrees(render, render_reference, inputs, device)


@pytest.mark.parametrize("size", [(9, 17), (17, 9)])
@pytest.mark.parametrize("output", [1, 2])
def test_rasterize_points(device, size, output):
    points, radii = 2 * random(2, 40, 3) - torch.tensor([1, 1, 0.3]), 0.5 * random(2, 40, seed=1)

    def rasterize(points):
        return p3d.rasterize_points(p3d.Pointclouds(unpad(points)), size, radii.to(device), 4)

    def rasterize_reference(points):
        return reference.rasterize(unpad(points), unpad(radii.double()), *size, 4)

    assert torch.equal(rasterize(points.to(device))[0].cpu().long(), rasterize_reference(points.double())[0])
    assert_agrees(lambda p: rasterize(p)[output], lambda p: rasterize_reference(p)[output], [points], device)


def test_x_is_to_the_left_and_y_is_up(device):
    clouds = p3d.Pointclouds(torch.tensor([[[0.75, 0.25, 2.0]]], device=device))
    fragments = p3d.PointsRasterizer()(
        clouds, cameras=p3d.FoVOrthographicCameras(), raster_settings=p3d.PointsRasterizationSettings(4)
    )
    assert fragments._fields == ("idx", "zbuf", "dists") and fragments.idx.shape == (1, 4, 4, 8)
    assert (fragments.idx >= 0).nonzero().tolist() == [[0, 1, 0, 0]]
    assert fragments.zbuf.unique().tolist() == [-1, 2] and fragments.dists.unique().tolist() == [-1, 0]


@pytest.mark.parametrize("mode", COMPOSITE)
@pytest.mark.parametrize("slots", [1, 6])
def test_compositing_with_empty_slots_anywhere_and_alphas_of_zero_and_one(device, mode, slots):
    index = (random(2, slots, 5, 7) * 14).long().sub(3).clamp(min=-1)
    alphas = (1.4 * random(2, slots, 5, 7, seed=1) - 0.2).clamp(0, 1)
    if mode == "norm":  # a sum of zero would outweigh all other gradients, and one alpha alone has none
        alphas[:, 0], index[:, 0] = 0.5 if slots > 1 else 5e-5, 0
    assert_agrees(
        lambda alphas, features: COMPOSITE[mode](index.to(device), alphas, features),
        lambda alphas, features: reference.composite(
            mode, index.movedim(1, 3), alphas.movedim(1, 3), features.T
        ).movedim(3, 1),
        [alphas, random(5, 11, seed=2)],
        device,
    )


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("color", "want"),
    [(None, [0, 0, 0, 0]), (0.5, [0.5] * 4), ((1, 0, 0.5), [1, 0, 0.5, 1]), ([1, 2, 3, 4], [1, 2, 3, 4])],
)
@pytest.mark.parametrize("count", [0, 3])
def test_the_background(device, fused, color, want, count):
    behind = p3d.Pointclouds(
        -torch.ones(1, count, 3, device=device), features=torch.ones(1, count, 4, device=device)
    )
    renderer = make_renderer(
        p3d.PerspectiveCameras(), p3d.PointsRasterizationSettings(2), p3d.AlphaCompositor(color), fused
    )
    assert renderer(behind).tolist() == [[[want] * 2] * 2]


def test_the_stock_renderer_stores_no_fragments_unless_a_hook_wants_them():
    clouds = p3d.Pointclouds(random(2, 40, 3) - 0.5, features=random(2, 40, 3))
    settings = p3d.PointsRasterizationSettings(16, 0.2)
    renderer, seen = make_renderer(make_camera("perspective", "cpu"), settings, p3d.AlphaCompositor()), []
    with mock.patch("renderkit.ops.points", wraps=ops.points) as op:
        image = renderer(clouds)
    assert op.call_count == 1 and op.call_args.args[0] is clouds.points_padded() and not op.call_args.kwargs
    renderer.rasterizer.register_forward_hook(lambda *arguments: seen.append(arguments[2]))
    assert_near(renderer(clouds), image, 1e-5)
    assert isinstance(seen[0], p3d.PointFragments)


def test_a_camera_of_another_class_projects_the_points_itself(device):
    class Mirrored(p3d.PerspectiveCameras):
        def transform_points_ndc(self, points, **kwargs):
            return super().transform_points_ndc(points, **kwargs) * points.new_tensor([-1, 1, 1])

    def render(cameras, points):
        """The padding lies at the camera's centre, where a projection is 0 / 0."""
        clouds = p3d.Pointclouds(unpad(points), features=unpad(points.square()))
        return make_renderer(cameras, p3d.PointsRasterizationSettings(12, 0.3), p3d.AlphaCompositor())(clouds)

    points, focal = (
        (random(2, 40, 3) + torch.tensor([-0.5, -0.5, 1])).to(device),
        torch.ones(1, device=device),
    )
    got = forward_backward(lambda p, f: render(Mirrored(f, device=device), p).flip(2), [points, focal])
    want = forward_backward(lambda p, f: render(p3d.PerspectiveCameras(f, device=device), p), [points, focal])
    for values, expected in zip(got, want, strict=True):
        assert_near(values, expected.cpu(), 2e-5)


def test_bad_arguments_are_named():
    clouds, settings = (
        p3d.Pointclouds(random(1, 5, 3), features=random(1, 5, 4)),
        p3d.PointsRasterizationSettings,
    )
    renderer = make_renderer(p3d.PerspectiveCameras(), settings(4), p3d.AlphaCompositor())
    for options, message in [
        ({"cameras": None}, "cameras: give them"),
        ({"cameras": make_camera("perspective", "cpu")}, "cameras: expected one, or one for each of 1 cloud"),
        ({"background_color": (1, 1)}, "background_color: expected a number, or 4 or 3 values"),
        ({"raster_settings": settings((4, 4, 4))}, "image_size: expected one side or"),
        ({"raster_settings": settings(4, torch.ones(4))}, r"radius: expected a number or shape \(1, 5\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            renderer(clouds, **options)
    with pytest.raises(ValueError, match="no features"):
        renderer(p3d.Pointclouds(random(1, 5, 3)))
    with pytest.raises(ValueError, match="pointsidx: 5 is out of range for 5 points"):
        weighted_sum(torch.full((1, 1, 2, 2), 5), torch.ones(1, 1, 2, 2), torch.ones(3, 5))


@pytest.mark.parametrize(
    ("module", "names"),
    {
        "ops": "ball_query knn_gather knn_points sample_farthest_points",
        "ops.knn": "knn_gather knn_points",
        "ops.ball_query": "ball_query",
        "ops.sample_farthest_points": "sample_farthest_points",
        "loss.chamfer": "chamfer_distance",
        "structures.pointclouds": "Pointclouds join_pointclouds_as_batch join_pointclouds_as_scene",
        "renderer": "FoVPerspectiveCameras look_at_view_transform PointsRenderer AlphaCompositor",
        "renderer.cameras": "CamerasBase OrthographicCameras look_at_rotation look_at_view_transform",
        "renderer.compositing": "alpha_composite norm_weighted_sum weighted_sum",
        "renderer.points": "PointsRasterizer PointsRasterizationSettings PointsRenderer rasterize_points",
        "renderer.points.compositor": "AlphaCompositor NormWeightedCompositor",
        "renderer.points.rasterize_points": "rasterize_points",
        "renderer.points.rasterizer": "PointFragments PointsRasterizationSettings PointsRasterizer",
        "renderer.points.renderer": "PointsRenderer",
    }.items(),
)
def test_names_import_from_their_modules_and_from_the_package(module, names):
    imported = importlib.import_module(f"renderkit.compat.pytorch3d.{module}")
    assert all(getattr(imported, name) is getattr(p3d, name) for name in names.split())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_point_that_is_not_finite_spares_a_camera_with_its_own_matrix(device, bad):
    def gradients(points):
        points, T = points.to(device).requires_grad_(), torch.tensor([[0.0, 0, 3]], requires_grad=True)
        K = p3d.PerspectiveCameras(2.0).get_projection_transform().get_matrix().mT
        cameras, settings = (
            p3d.PerspectiveCameras(K=K, T=T, device=device),
            p3d.PointsRasterizationSettings(16, 0.3),
        )
        clouds = p3d.Pointclouds([points], features=[torch.ones_like(points)])
        make_renderer(cameras, settings, p3d.AlphaCompositor())(clouds).square().sum().backward()
        return points.grad.cpu(), T.grad

    points = random(20, 3) - 0.5
    got, got_T = gradients(torch.cat([points, torch.tensor([[bad, 0, 0]])]))
    assert not got[-1].any()
    torch.testing.assert_close((got[:-1], got_T), gradients(points), rtol=1e-4, atol=1e-4)


def test_the_pulsar_renderer_imports_and_says_that_it_is_missing():
    with pytest.raises(NotImplementedError, match="PulsarPointsRenderer"):
        p3d.renderer.PulsarPointsRenderer(rasterizer=None, n_channels=4)
