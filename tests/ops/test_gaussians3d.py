import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit import ops
from renderkit.compat.gsplat import rasterization
from renderkit.ops.gaussians3d import Gaussians, ProjectedGaussians, render_split_sh
from renderkit.ops.gaussians3d_pipeline import ProjectOptions, project
from tests import frames
from tests.agreement import (
    OUTPUT_TOLERANCE,
    assert_near,
    assert_thread_count_invariant,
)
from tests.frames import CAMERA_MODELS, assert_all_near, make_leaves
from tests.random_gaussians import NAMES, random_gaussians, to_device
from tests.reference import gaussians3d as reference


def render(tensors, width, height, model="pinhole", **options):
    arrays = {name: value for name, value in tensors.items() if name not in ("viewmat", "K")}
    camera = ops.Camera(tensors["viewmat"], tensors["K"], width, height, model)
    return ops.gaussians3d(**arrays, camera=camera, **options)


def render_reference(tensors, width, height, **options):
    arrays = dict(tensors)
    covars = reference.covariances(arrays.pop("quats"), arrays.pop("scales"))
    return reference.render(**arrays, covars=covars, width=width, height=height, **options)


def outputs_and_grads(tensors, width, height, render_fn=render, **options):
    return frames.outputs_and_grads(render_fn, tensors, width, height, **options)


assert_agrees = partial(frames.assert_agrees, render, render_reference)


@pytest.mark.parametrize("antialiased", [False, True])
@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_cameras_and_modes(device, model, antialiased):
    tensors = {
        **random_gaussians(120, 45, 37, row=(16, 3), model=model),
        "background": torch.tensor([0.2, 0.5, 0.9]),
    }
    frame = assert_agrees(tensors, 45, 37, device, model=model, antialiased=antialiased, sh_degree=3)
    assert frame.alpha.mean() > 0.3


@pytest.mark.parametrize(
    ("degree", "stored"), [(0, 1), (1, 4), (2, 9), (0, 16), (2, 16), (3, 25), (4, 25), (4, 36)]
)
def test_sh_degrees(device, degree, stored):
    assert_agrees(random_gaussians(70, 24, 20, row=(stored, 3)), 24, 20, device, sh_degree=degree)


@pytest.mark.parametrize(("degree", "channels"), [(0, 1), (1, 2), (3, 4), (4, 7)])
def test_sh_of_any_channel_count(device, degree, channels):
    tensors = random_gaussians(70, 24, 20, row=((degree + 1) ** 2, channels))
    tensors["viewmat"][:3] *= 1.5
    assert_agrees({**tensors, "background": torch.rand(channels)}, 24, 20, device, sh_degree=degree)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["means", "colors"])
def test_degree_4_culls_what_is_not_finite(device, name, bad):
    tensors = to_device(random_gaussians(30, 24, 20, row=(25, 3), spread=0.8), device)
    others = {key: tensor[1:] if len(tensor) == 30 else tensor for key, tensor in tensors.items()}
    tensors[name][0, 0] = bad
    got, want = (outputs_and_grads(given, 24, 20, sh_degree=4) for given in (tensors, others))
    assert not any(got[key][0].any() for key in NAMES[:5])
    assert_all_near(got | {key: got[key][1:] for key in NAMES[:5]}, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("degree", "stored"), [(0, 1), (2, 9), (3, 16), (3, 25), (4, 25)])
def test_16_bit_sh_give_what_their_values_do(device, deterministic_mode, dtype, degree, stored):
    tensors = to_device(random_gaussians(301, 40, 24, row=(stored, 3), spread=2), device)
    tensors["colors"][::7] *= 1e-5  # subnormal in float16
    tensors["colors"][5, 0, 1] = math.inf
    half = tensors["colors"].to(dtype)
    got, want = (
        outputs_and_grads({**tensors, "colors": sh}, 40, 24, sh_degree=degree) for sh in (half, half.float())
    )
    assert got["colors"].dtype == dtype and got["colors"].any()
    assert all(torch.equal(got[name], want[name].to(got[name].dtype)) for name in want)


@pytest.mark.parametrize("degree", [3, 4])
def test_16_bit_sh_are_not_copied(device, degree):
    leaves = make_leaves(random_gaussians(50, 16, 12, row=(25, 3)), device)
    leaves["colors"], saved = leaves["colors"].detach().half().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        render(leaves, 16, 12, sh_degree=degree)
    assert [t.data_ptr() for t in saved if t.numel() == 50 * 25 * 3] == [leaves["colors"].data_ptr()]


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 8, 9, 32, 33, 70])
def test_any_channel_count(device, channels):
    tensors = {**random_gaussians(60, 35, 18, row=(channels,)), "background": torch.linspace(-1, 1, channels)}
    assert_agrees(tensors, 35, 18, device)


@pytest.mark.parametrize("antialiased", [False, True])
@pytest.mark.parametrize("sigmas", [(0.002, 0.3), (0.3, 2), (5, 40), (100, 3000)])
def test_from_far_under_a_pixel_to_larger_than_the_image(device, sigmas, antialiased):
    assert_agrees(random_gaussians(50, 70, 40, sigmas=sigmas), 70, 40, device, antialiased=antialiased)


def test_needles_and_flat_gaussians(device):
    tensors = random_gaussians(30, 96, 80, sigmas=(20, 200), spread=0.8)
    tensors["scales"][:20, 1:] *= 1e-3
    tensors["scales"][20:, 2] = 0
    assert_agrees(tensors, 96, 80, device)


@pytest.mark.parametrize("length", [100, 1000])
def test_needles_far_longer_than_the_image(device, length):
    tensors = random_gaussians(8, 40, 32, spread=0.7)
    tensors["scales"][:] = torch.tensor([length, 1e-3, 1e-3])
    assert_agrees(tensors, 40, 32, device)


def test_a_black_base_color_gets_a_gradient(device):
    means, quats, scales, opacities, colors, *camera = to_device(
        random_gaussians(9, 16, 12, spread=0.5), device
    ).values()
    black = torch.zeros_like(colors, requires_grad=True)
    gaussians = Gaussians(means, quats, scales, opacities, black, colors.new_empty(9, 0, 3))
    frame = render_split_sh(gaussians, ops.Camera(*camera, 16, 12))
    frame.color.sum().backward()
    assert black.grad.sum().item() == pytest.approx(3 * frame.alpha.sum().item(), rel=1e-5)


def test_gaussians_far_outside_the_image_reach_into_it(device):
    assert (
        assert_agrees(random_gaussians(60, 32, 24, sigmas=(8, 30), spread=4), 32, 24, device).alpha.min() > 0
    )


def test_a_fisheye_is_smooth_on_its_axis(device):
    tensors = random_gaussians(6, 24, 24, sigmas=(1, 3))
    tensors["viewmat"] = torch.eye(4)
    tensors["means"] = torch.tensor([[r, -r / 2, 2 + r] for r in (0, 1e-4, 1e-2, 0.15, 0.25, 1)])
    tensors["opacities"] = torch.full((6,), 0.4)
    assert_agrees(tensors, 24, 24, device, model="fisheye")


@pytest.mark.slow
@pytest.mark.parametrize("opacity", [0.15, 1])
@pytest.mark.parametrize("spread", [0.1, 0.5, 1.2])
def test_an_overloaded_tile(device, spread, opacity):
    """The GPU culls the saturated entries of a list of 32,768 entries or more. A few Gaussians are large."""
    tensors = random_gaussians(40_000, 12, 9, sigmas=(0.1, 0.4), spread=spread)
    tensors["opacities"] *= opacity
    tensors["scales"][:5] *= 30
    assert assert_agrees(tensors, 12, 9, device).alpha.max() > 0.999


def test_near_far_and_blur(device):
    tensors = random_gaussians(80, 30, 30)
    frame = assert_agrees(tensors, 30, 30, device, near=2.5, far=3.5, blur=0.1)
    assert 2.5 < frame.depth[frame.alpha > 0].min() < frame.depth.max() < 3.5


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_depth_limit_is_a_far_plane_for_each_pixel(device, batch):
    tensors = to_device(random_gaussians(150, 45, 37, row=(3,)), device)
    planes = torch.tensor([-1, 2.7, 3.3, math.inf], device=device)
    choice = torch.randint(4, (*batch, 37, 45), generator=torch.Generator().manual_seed(0)).to(device)

    def split(leaves, width, height, far=1e10, limit=None):
        *arrays, viewmat, K = leaves.values()
        camera = ops.Camera(viewmat.expand(*batch, 4, 4), K, width, height)
        return ProjectedGaussians([Gaussians(*arrays, K.new_empty(150, 0, 3))], camera, 0.01, far).rasterize(
            limit
        )

    def one_by_one(*arguments):
        each = [split(*arguments, far=max(far, 0.01)) for far in planes.tolist()]
        masks = [choice == k for k in range(4)]
        color = sum(frame.color * mask[..., None] for frame, mask in zip(each, masks, strict=True))
        return ops.Frame(
            color, *(sum(f[k] * mask for f, mask in zip(each, masks, strict=True)) for k in (1, 2))
        )

    assert_all_near(
        outputs_and_grads(tensors, 45, 37, split, limit=planes[choice]),
        outputs_and_grads(tensors, 45, 37, one_by_one),
    )


def test_an_orthographic_camera_may_see_behind_itself(device):
    tensors = random_gaussians(40, 20, 20, model="ortho")
    tensors["viewmat"][2, 3] -= 3
    assert assert_agrees(tensors, 20, 20, device, model="ortho", near=-5).depth.min() < 0


@pytest.mark.parametrize("count", [1, 7, 8, 9, 31, 32, 33, 255, 256, 257, 512, 513])
def test_counts_around_block_sizes(device, count):
    tensors = random_gaussians(count, 20, 12, row=(4, 3), spread=1)
    tensors["opacities"] = tensors["opacities"] * 0.1 + 0.02
    assert_agrees(tensors, 20, 12, device, sh_degree=1)


@given(
    seed=st.integers(0, 2**31),
    count=st.integers(1, 150),
    width=st.integers(1, 70),
    height=st.integers(1, 40),
    model=st.sampled_from(CAMERA_MODELS),
    degree=st.sampled_from([None, 0, 1, 2, 3]),
    antialiased=st.booleans(),
)
def test_random_scenes(device, seed, count, width, height, model, degree, antialiased):
    tensors = random_gaussians(
        count, width, height, row=(2,) if degree is None else (16, 3), model=model, seed=seed
    )
    assert_agrees(tensors, width, height, device, model=model, sh_degree=degree, antialiased=antialiased)


def test_early_termination(device):
    frame = assert_agrees(random_gaussians(600, 24, 20, sigmas=(2, 8), spread=1), 24, 20, device)
    assert 0.99 < frame.alpha.median() <= frame.alpha.max() <= 1 - 1e-4


@pytest.mark.parametrize("opacity", [0.02, 0.1, 1])
@pytest.mark.parametrize("count", [900, 7000])
def test_long_lists_whose_pixels_stop_anywhere(device, count, opacity):
    """The GPU cuts these into segments for the backward pass, and shares the longer among warps forwards."""
    tensors = {**random_gaussians(count, 19, 12, sigmas=(0.2, 2), spread=0.9), "background": torch.ones(3)}
    tensors["opacities"] *= opacity
    frame = assert_agrees(tensors, 19, 12, device)
    with torch.no_grad():
        assert torch.equal(render(to_device(tensors, device), 19, 12).color, frame.color)


@pytest.mark.parametrize("absgrad", [False, True])
def test_a_loss_on_color_alone_has_the_gradient_of_one_with_no_weight_on_depth(device, absgrad):
    """The first takes the backward pass that leaves depth out."""
    leaves, grads = make_leaves(random_gaussians(3000, 40, 30, sigmas=(0.3, 3)), device), []
    *arrays, viewmat, K = leaves.values()
    weights = torch.randn(30, 40, 4, generator=torch.Generator().manual_seed(0)).to(device)
    for mode in ("RGB", "RGB+ED"):
        image = rasterization(*arrays, viewmat[None], K[None], 40, 30, render_mode=mode, absgrad=absgrad)[0]
        loss = (image[0, ..., :3] * weights[..., :3]).sum() + (0 * image[0, ..., 3:]).sum()
        grads.append(torch.autograd.grad(loss, arrays))
    for without, with_depth in zip(*grads, strict=True):
        assert_near(without, with_depth.cpu(), 1e-5)


def test_tens_of_thousands_in_one_tile(device):
    """So small and faint that no pixel stops, and the last of the list still shows."""
    tensors = random_gaussians(20_000, 12, 12, sigmas=(0.01, 0.02), spread=1)
    tensors["opacities"] = torch.full((20_000,), 0.02)
    assert assert_agrees(tensors, 12, 12, device, blur=0.1).alpha.max() < 0.99


@pytest.mark.slow
@pytest.mark.parametrize("count", [2047, 2049, 4096, 4097, 70_000, 300_000])
def test_the_order_holds_around_the_sorts_limits(device, count):
    """Each pixel has a stack of Gaussians of its own, many of them at equal depths."""
    width, height, generator = 320, 200, torch.Generator().manual_seed(0)
    pixels = torch.randint(width * height, (count,), generator=generator)
    depths = torch.randint(1, 6, (count,), generator=generator) * 10.0 ** torch.randint(
        -1, 2, (count,), generator=generator
    )
    means = torch.stack([pixels % width + 0.5, pixels // width + 0.5, depths], 1)
    colors = torch.rand(count, 1, generator=generator)
    want, transmittance = np.zeros(width * height), np.ones(width * height)
    for index in np.argsort(depths.numpy(), kind="stable"):
        pixel = pixels.numpy()[index]
        want[pixel] += 0.25 * transmittance[pixel] * colors.numpy()[index, 0]
        transmittance[pixel] *= 0.75
    arrays = means, torch.ones(count, 4), torch.full((count, 3), 0.2), torch.full((count,), 0.25), colors
    camera = ops.Camera(torch.eye(4), torch.eye(3), width, height, "ortho")
    got = ops.gaussians3d(*(array.to(device) for array in arrays), camera, blur=0)
    assert_near(got.color.flatten(), want, OUTPUT_TOLERANCE)


def test_a_few_huge_among_many_small_in_a_large_image(device):
    """A crop of the image is what a camera with a shifted principal point sees."""
    size, (left, top) = (4500, 2100), (3001, 1503)
    tensors = random_gaussians(3000, *size, sigmas=(2, 40), model="ortho")
    tensors["scales"][:6] *= 200
    tensors["opacities"][:6] = 0.3
    got = render(to_device(tensors, device), *size, "ortho").color[top : top + 30, left : left + 40].cpu()
    tensors["K"][:2, 2] -= torch.tensor([left, top])
    want, _, _, stable = render_reference(to_device(tensors, torch.float64), 40, 30, model="ortho")
    assert_near(got[stable], want[stable], 1e-4)  # float32 holds these coordinates to 2e-4 pixels


def test_four_times_the_gaussians_and_pixels_make_four_times_the_lists(device):
    def entries(count, side):
        means, quats, scales, opacities, colors, *camera = to_device(
            random_gaussians(count, side, side), device
        ).values()
        options = ProjectOptions(side, side, 0, -1, False, 0.01, 1e10, 0.3)
        splats = project((means, quats, scales, opacities, None, None, *camera), options)[0]
        return len(torch.ops.renderkit.gaussians3d_rasterize(splats, colors, None, side, side, True, -1)[-1])

    assert entries(20_000, 512) / entries(5000, 256) == pytest.approx(4, rel=0.1)


def test_too_many_intersections_are_an_error(device):
    tensors = random_gaussians(80_000, 3840, 2160, sigmas=(5000, 6000), spread=0.5)
    with pytest.raises(ValueError, match="at most 1,000,000,000"):
        render(to_device(tensors, device), 3840, 2160)
    tensors["opacities"][:] = 0.5
    tensors = {
        name: tensor.repeat(2, *[1] * (tensor.ndim - 1)) if len(tensor) > 4 else tensor
        for name, tensor in tensors.items()
    }
    with pytest.raises(ValueError, match="overlap 2,592,000,000 tiles"):  # past 2^31
        render(to_device(tensors, device), 3840, 2160)


def test_a_mean_projects_to_the_expected_pixel(device):
    K = torch.tensor([[40.0, 0, 10], [0, 20, 17], [0, 0, 1]])
    arrays = [[[1.025, -0.65, 2]], [[1.0, 0, 0, 0]], [[1e-4] * 3], [0.8], [[1.0]]]
    frame = ops.gaussians3d(
        *(torch.tensor(a, device=device) for a in arrays), ops.Camera(torch.eye(4), K, 48, 24)
    )
    assert divmod(frame.alpha.argmax().item(), 48) == (10, 30)
    assert (frame.alpha.max().item(), frame.depth[10, 30].item()) == pytest.approx((0.8, 2))


@pytest.mark.parametrize("degree", [None, 2])
@pytest.mark.parametrize(
    "batched", [("viewmat",), ("viewmat", "K", "background"), ("colors",), ("means",), (*NAMES, "background")]
)
def test_a_batch_matches_its_images_one_by_one(device, batched, degree):
    base = {
        **random_gaussians(75, 40, 21, row=(5,) if degree is None else (9, 3)),
        "background": torch.rand(3 if degree else 5),
    }
    base = to_device(base, device)
    tensors = {
        **base,
        **{name: torch.stack([base[name] * (1 + 0.04 * k) for k in range(3)]) for name in batched},
    }

    def one_by_one(leaves, *size, **options):
        singles = [{**leaves, **{name: leaves[name][k] for name in batched}} for k in range(3)]
        return ops.Frame(
            *map(torch.stack, zip(*(render(one, *size, **options) for one in singles), strict=True))
        )

    assert_all_near(
        outputs_and_grads(tensors, 40, 21, sh_degree=degree),
        outputs_and_grads(tensors, 40, 21, one_by_one, sh_degree=degree),
    )


@pytest.mark.parametrize(
    ("degree", "geometry"), [(None, False), (None, True), (2, False), (2, True), (4, False)]
)
@pytest.mark.parametrize(
    ("per_scene", "per_view"),
    [
        (NAMES[:5], ("viewmat",)),
        (("means", "K", "background"), ("viewmat",)),
        ((), ("viewmat", "K", "background")),
    ],
)
def test_scenes_times_views_match_their_images_one_by_one(device, per_scene, per_view, degree, geometry):
    base = random_gaussians(60, 30, 21, row=(3,) if degree is None else (25, 3))
    tensors = to_device({**base, "background": torch.rand(3)}, device)
    for names, shape in [(per_scene, (2,)), (per_view, (2, 3))]:
        for name in names:
            copies = [tensors[name] * (1 + 0.04 * k) for k in range(math.prod(shape))]
            tensors[name] = torch.stack(copies).unflatten(0, shape)
    # A view matrix's scale does not move the image, so each view also steps aside.
    tensors["viewmat"][..., 0, 3] += 0.1 * torch.arange(6, device=device).view(2, 3)

    def one_by_one(leaves, *size, **options):
        def single(scene, view):
            chosen = {name: leaves[name][scene] for name in per_scene}
            chosen |= {name: leaves[name][scene, view] for name in per_view}
            return render(leaves | chosen, *size, **options)

        singles = [single(*index) for index in np.ndindex(2, 3)]
        return type(singles[0])(
            *(torch.stack(each).unflatten(0, (2, 3)) for each in zip(*singles, strict=True))
        )

    got = outputs_and_grads(tensors, 30, 21, sh_degree=degree, geometry=geometry)
    assert got["color"].shape == (2, 3, 21, 30, 3)
    assert_all_near(got, outputs_and_grads(tensors, 30, 21, one_by_one, sh_degree=degree, geometry=geometry))


@pytest.mark.parametrize(("degree", "geometry"), [(None, False), (1, False), (4, False), (1, True)])
def test_a_capacity_changes_nothing_until_it_overflows(device, deterministic_mode, degree, geometry):
    tensors = to_device(random_gaussians(200, 70, 40, row=(3,) if degree is None else (25, 3)), device)
    run = partial(outputs_and_grads, tensors, 70, 40, sh_degree=degree, geometry=geometry)
    want, capacity = run(), ops.IntersectionCapacity(device, 100)

    overflowed = run(capacity=capacity)
    assert all(overflowed[name].isnan().all() for name in want if name not in NAMES)
    assert not any(overflowed[name].any() for name in NAMES)
    needed = int(capacity.max_intersections)
    assert not capacity.check_and_grow() and capacity.capacity > needed > 100
    assert run(capacity=needed - 1)["alpha"].isnan().all()
    for enough in (capacity, needed):
        got = run(capacity=enough)
        assert all(torch.equal(got[name], want[name]) for name in want)
    assert capacity.check_and_grow()


@pytest.mark.parametrize("geometry", [False, True])
def test_an_overflow_gives_the_background_no_gradient(device, geometry):
    tensors = to_device(random_gaussians(200, 70, 40), device)
    background = torch.ones(3, device=device, requires_grad=True)
    render(
        tensors, 70, 40, background=background, geometry=geometry, capacity=1
    ).color.square().sum().backward()
    assert background.grad.tolist() == [0, 0, 0]


def test_the_background_of_each_view_may_be_a_list(device):
    *arrays, viewmat, K = to_device(random_gaussians(20, 12, 8), device).values()
    camera, background = ops.Camera(viewmat.expand(2, 3, 4, 4), K, 12, 8), torch.rand(2, 3, 3)
    got, want = (ops.gaussians3d(*arrays, camera, None, each) for each in (background.tolist(), background))
    assert torch.equal(got.color, want.color)


@pytest.mark.cuda
def test_a_captured_graph_reports_an_overflow():
    tensors = to_device(random_gaussians(2000, 320, 200, row=(4, 3)), "cuda")
    capacity, graph = ops.IntersectionCapacity("cuda"), torch.cuda.CUDAGraph()
    want = render(tensors, 320, 200, sh_degree=1, capacity=capacity)
    with torch.cuda.graph(graph):
        frame = render(tensors, 320, 200, sh_degree=1, capacity=capacity)
    graph.replay()
    assert capacity.check_and_grow() and torch.equal(frame.color, want.color)
    tensors["scales"] *= 100
    graph.replay()
    assert frame.color.isnan().all() and not capacity.check_and_grow()


@pytest.mark.cuda
def test_capturing_without_a_capacity_says_what_to_do():
    tensors = to_device(random_gaussians(20, 32, 20), "cuda")
    render(tensors, 32, 20)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capacity="):
        render(tensors, 32, 20)


@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_depth_keys_from_projection_give_the_same_image_as_the_stages_do(device, model):
    """Some of these cover more tiles than a byte counts."""
    count = 300_000 if device == "cuda" else 3000
    tensors = random_gaussians(count, 1000, 600, row=(4, 3), sigmas=(0.3, 12), model=model, spread=2)
    tensors["scales"][:40] *= 30
    tensors["opacities"] *= 0.2
    *arrays, viewmat, K = to_device(tensors, device).values()
    camera = ops.Camera(viewmat, K, 1000, 600, model)
    gaussians = Gaussians(*arrays[:4], arrays[4][:, 0].contiguous(), arrays[4][:, 1:].contiguous())
    stages = ProjectedGaussians([gaussians], camera, 0.01, 1e10).rasterize()
    assert all(map(torch.equal, render_split_sh(gaussians, camera), stages))


@pytest.mark.parametrize("degree", range(4))
def test_a_base_color_with_separate_sh(device, degree):
    def split(leaves, width, height, sh_degree):
        *geometry, colors, viewmat, K = leaves.values()
        base = 0.5 + colors[:, 0] / math.sqrt(4 * math.pi)
        return render_split_sh(
            Gaussians(*geometry, base, colors[:, 1:]), ops.Camera(viewmat, K, width, height)
        )

    tensors = to_device(random_gaussians(100, 30, 20, row=((degree + 1) ** 2, 3)), device)
    assert_all_near(
        outputs_and_grads(tensors, 30, 20, split, sh_degree=degree),
        outputs_and_grads(tensors, 30, 20, sh_degree=degree),
    )


@pytest.mark.parametrize("degree", [None, 1])
@pytest.mark.parametrize("case", ["none", "behind", "no cameras"])
def test_nothing_to_render(device, case, degree):
    tensors = {
        **random_gaussians(0 if case == "none" else 9, 12, 10, row=(3,) if degree is None else (4, 3)),
        "background": torch.ones(3),
    }
    tensors["viewmat"][2, 3] -= 100
    if case == "no cameras":
        tensors["viewmat"] = torch.zeros(0, 4, 4)
    got = outputs_and_grads(to_device(tensors, device), 12, 10, sh_degree=degree)
    assert got["color"].shape[-3:] == (10, 12, 3)
    assert (got["color"] == 1).all() and not got["alpha"].any() and not got["depth"].any()
    for name in NAMES:
        assert got[name].shape == tensors[name].shape and not got[name].any()


@pytest.mark.parametrize("degree", [None, 1])
@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in NAMES[:5] for value in (math.nan, math.inf, -math.inf)]
    + [("quats", 0), ("opacities", -1), ("scales", 1e30), ("means", 1e30)],
)
def test_an_invalid_gaussian_is_culled(device, name, value, degree):
    tensors = to_device(
        random_gaussians(20, 16, 12, row=(3,) if degree is None else (4, 3), spread=0.8), device
    )
    tensors["opacities"][-1] = 0.5
    want = outputs_and_grads(
        {key: a if key in NAMES[5:] else a[:-1] for key, a in tensors.items()}, 16, 12, sh_degree=degree
    )
    tensors[name][-1:].view(-1)[slice(None) if value == 0 else -1] = value
    got = outputs_and_grads(tensors, 16, 12, sh_degree=degree)
    for key in NAMES[:5]:
        assert not got[key][-1].any()
        got[key] = got[key][:-1]
    assert_all_near(got, want)


@pytest.mark.parametrize("name", ["viewmat", "K"])
def test_a_non_finite_camera_renders_nothing(device, name):
    tensors = random_gaussians(20, 16, 12)
    tensors[name][0, 0] = math.nan
    assert not any(result.any() for result in outputs_and_grads(to_device(tensors, device), 16, 12).values())


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_world_may_have_any_unit(device, scale):
    tensors = random_gaussians(50, 24, 20, row=(4, 3))
    tensors["means"] *= scale
    tensors["scales"] *= scale
    tensors["viewmat"][:3, 3] *= scale
    assert_agrees(tensors, 24, 20, device, sh_degree=1, near=0.01 * scale)


def test_deterministic_on_any_thread_count(device):
    tensors = {**random_gaussians(70_000, 300, 200, row=(4, 3), sigmas=(0.3, 9)), "background": torch.ones(3)}
    tensors["opacities"] *= 0.05
    tensors, compared = to_device(tensors, device), slice(3 if device == "cuda" else None)
    assert_thread_count_invariant(
        lambda: [*outputs_and_grads(tensors, 300, 200, sh_degree=1).values()][compared]
    )


def test_more_intersections_than_one_cpu_band(device):
    """With colours of one, the colours' gradients add up to the image's alpha."""
    tensors = random_gaussians(60_000, 640, 400, row=(1,), sigmas=(8, 20))
    tensors["opacities"][:] = 0.01
    leaves = make_leaves(tensors, device)
    frame = render(leaves, 640, 400)
    frame.color.sum().backward()
    assert leaves["colors"].grad.sum(dtype=torch.float64).item() == pytest.approx(
        frame.alpha.sum().item(), rel=1e-5
    )


def test_the_background_may_be_a_list(device):
    tensors = to_device(random_gaussians(20, 16, 12), device)
    want = outputs_and_grads(tensors, 16, 12, background=torch.tensor([0.0, 0.5, 1.0]))
    assert_all_near(outputs_and_grads(tensors, 16, 12, background=[0, 0.5, 1]), want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"means": torch.ones(4, 2)}, r"means: expected shape \(N, 3\)"),
        ({"quats": torch.ones(5, 4)}, "quats: expected 4 rows to match means, got 5"),
        ({"opacities": torch.ones(4, 1)}, r"opacities: .* reading \(4, 1\) as \(B, N\); drop its last axis"),
        ({"scales": np.ones((4, 3))}, "scales: expected a torch.Tensor"),
        ({"scales": torch.ones(4, 3, device="meta")}, "scales: is on meta"),
        ({"colors": torch.ones(4, 16, 3)}, "colors: .* sh_degree"),
        ({"sh_degree": 1}, r"colors: expected shape \(N, K, C\)"),
        ({"sh_degree": 2, "colors": torch.ones(4, 4, 3)}, "colors: degree 2 needs 9"),
        ({"sh_degree": 5, "colors": torch.ones(4, 36, 3)}, "sh_degree: expected 0 to 4"),
        ({"viewmat": torch.ones(2, 3, 4, 4), "K": torch.ones(2, 4, 3, 3)}, "camera.K: expected shape"),
        ({"capacity": -1}, "capacity: expected 0 to 1,000,000,000"),
        ({"capacity": 1e6}, "capacity: expected a whole number"),
        ({"background": [1, 1]}, r"background: expected shape \(3,\)"),
        ({"background": "white"}, "background: expected a torch.Tensor"),
        ({"viewmat": torch.ones(3, 4)}, r"camera.viewmat: expected shape \(4, 4\)"),
        ({"viewmat": torch.ones(2, 4, 4), "K": torch.ones(3, 3, 3)}, "camera.K: expected a batch of 2"),
        ({"model": "orthographic"}, "camera.model: .* pinhole, ortho, fisheye"),
        ({"width": 0}, "camera.width: expected 1 to"),
        ({"width": 2**20, "height": 2**20}, "at most 16,777,215 tiles"),
        ({"sh_degree": 3, "colors": torch.ones(4, 3, 16)}, "colors: degree 3 needs 16 coefficients, got 3"),
        ({"near": "close"}, "near: expected a number"),
        ({"near": math.nan}, "near: expected a number"),
        ({"far": 0}, "far: expected a number of at least 0.01"),
        ({"blur": -1}, "blur: expected a number of at least 0"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    given = {**random_gaussians(4, 8, 8), "width": 8, "height": 8, **change}
    with pytest.raises((ValueError, TypeError), match=message):
        render({name: given.pop(name) for name in NAMES}, **given)


@pytest.mark.cuda
def test_the_devices_agree_on_a_large_scene():
    """A few pixels may fall on either side of a threshold, so errors are measured in the mean."""
    tensors = random_gaussians(400_000, 1280, 720, row=(16, 3), sigmas=(0.3, 8))
    tensors["opacities"] *= 0.3
    got, want = (
        outputs_and_grads(to_device(tensors, device), 1280, 720, sh_degree=3) for device in ("cuda", "cpu")
    )
    for name in (*ops.Frame._fields, *NAMES[:5]):
        assert (got[name].cpu() - want[name]).abs().mean() <= 1e-3 * want[name].abs().mean()
