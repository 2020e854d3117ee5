import enum

import numpy as np
import pytest
import torch

from renderkit import ops
from renderkit.compat.gsplat import rasterization
from tests.agreement import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, assert_near
from tests.random_gaussians import random_gaussians, to_device
from tests.reference import gaussians3d as reference

WIDTH, HEIGHT = 36, 22


def make_arguments(device, count=60, row=(3,)):
    """gsplat's arguments, with two cameras."""
    tensors = to_device(random_gaussians(count, WIDTH, HEIGHT, row=row, spread=1.8), device)
    viewmat, K = tensors.pop("viewmat"), tensors.pop("K")
    tensors.update(viewmats=torch.stack([viewmat, viewmat]), Ks=torch.stack([K, 1.2 * K]))
    tensors["viewmats"][1, 0, 3] += 0.5
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


def render(arguments, **options):
    return rasterization(**{**arguments, "width": WIDTH, "height": HEIGHT, **options})


def random_loss(image):
    return (image * torch.randn(image.shape, generator=torch.Generator().manual_seed(2)).to(image)).sum()


def assert_same_with_gradients(got, want, leaves):
    assert_near(got, want.cpu(), OUTPUT_TOLERANCE)
    found = (
        torch.autograd.grad(random_loss(image), list(leaves), materialize_grads=True) for image in (got, want)
    )
    for gradient, expected in zip(*found, strict=True):
        assert_near(gradient, expected.cpu(), GRADIENT_TOLERANCE)


def along_rigid_motions(grad, viewmats):
    """gsplat 1.6 takes a rotation's transpose for its inverse, so with SH only this part is true."""
    grad = torch.as_tensor(grad).cpu()[..., :3, :]
    rotation_grad = grad[..., :3] @ torch.as_tensor(viewmats)[..., :3, :3].mT
    return torch.cat([rotation_grad - rotation_grad.mT, grad[..., 3:]], -1)


@pytest.mark.parametrize("case", ["basic", "sh3", "antialiased", "dense", "edges", "ortho", "fisheye"])
def test_conformance(device, shared, case):
    data = np.load(shared / "conformance" / f"gaussians3d_{case}.npz")
    names = ["means", "quats", "scales", "opacities", "colors", "viewmats", "Ks", "backgrounds"]
    tensors = {
        name: torch.tensor(data[name], device=device, requires_grad=True) for name in names if name in data
    }
    names = ["width", "height", "near_plane", "far_plane", "radius_clip", "eps2d", "sh_degree"]
    options = {name: data[name].item() for name in [*names, "render_mode", "rasterize_mode", "camera_model"]}
    options["sh_degree"] = None if options["sh_degree"] < 0 else options["sh_degree"]
    image, alpha, meta = rasterization(**tensors, **options, packed=False, absgrad=True)
    meta["means2d"].retain_grad()
    torch.autograd.backward(
        [image, alpha], [torch.tensor(data[key], device=device) for key in ("v_image", "v_alpha")]
    )

    for got, want in [(image, data["image"]), (alpha, data["alpha"])]:
        error = np.abs(got.detach().cpu().numpy() - want) / np.maximum(1, np.abs(want))
        assert error[data["stable"]].max() <= 1e-4 and error.max() <= 2e-2
    assert np.abs(meta["means2d"].detach().cpu().numpy() - data["means2d"]).max() <= 1e-3
    assert np.array_equal(meta["radii"].cpu(), data["radii"])
    for name, tensor in {**tensors, "means2d": meta["means2d"]}.items():
        if name == "viewmats" and options["sh_degree"]:
            found = (along_rigid_motions(grad, data[name]) for grad in (tensor.grad, data["grad_viewmats"]))
            assert_near(*found, 2e-3)
        elif name != "Ks":
            assert_near(tensor.grad, data[f"grad_{name}"], 2e-3)
    assert_near(meta["means2d"].absgrad, data["absgrad_means2d"], 2e-3)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "D", "ED", "RGB+D", "RGB+ED"])
def test_render_modes(device, mode, packed):
    arguments = {
        **make_arguments(device, row=(4, 3)),
        "backgrounds": torch.rand(2, 3, device=device, requires_grad=True),
    }
    image, alpha, _ = render(arguments, sh_degree=1, render_mode=mode, packed=packed)
    *arrays, viewmats, Ks, backgrounds = arguments.values()
    frame = ops.gaussians3d(*arrays, ops.Camera(viewmats, Ks, WIDTH, HEIGHT), 1, backgrounds)
    planes = {"RGB": frame.color, "D": (frame.depth * frame.alpha)[..., None], "ED": frame.depth[..., None]}
    assert_same_with_gradients(
        image, torch.cat([planes[part] for part in mode.split("+")], 3), arguments.values()
    )
    assert torch.equal(alpha, frame.alpha[..., None])


@pytest.mark.parametrize("mode", ["classic", "antialiased"])
def test_covariances(device, mode):
    arguments = make_arguments(device)
    leaves = [arguments[name] for name in ("means", "quats", "scales", "viewmats")]
    covars = reference.covariances(arguments["quats"], arguments["scales"])
    got = render(arguments, quats=None, scales=None, covars=covars, rasterize_mode=mode)[0]
    assert_same_with_gradients(got, render(arguments, rasterize_mode=mode)[0], leaves)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("degree", "channels"), [(4, 3), (2, 5)])
def test_sh_of_degree_4_and_of_any_channel_count(device, degree, channels, packed):
    arguments = make_arguments(device, row=(25, channels))
    *arrays, viewmats, Ks = arguments.values()
    want = ops.gaussians3d(*arrays, ops.Camera(viewmats, Ks, WIDTH, HEIGHT), degree).color
    assert_same_with_gradients(
        render(arguments, sh_degree=degree, packed=packed)[0], want, arguments.values()
    )


@pytest.mark.parametrize("degree", [None, 1, 4])
@pytest.mark.parametrize("own_colors", [False, True])
def test_batches_and_colors_for_each_camera(device, degree, own_colors):
    single = make_arguments(device, row=(5,) if degree is None else (25, 3))
    if own_colors:
        single["colors"] = torch.stack([single["colors"], -single["colors"]])
    scenes = [{name: tensor * (1 + 0.03 * k) for name, tensor in single.items()} for k in range(6)]
    batch = {
        name: torch.stack([one[name] for one in scenes]).unflatten(0, (2, 3)).detach().requires_grad_()
        for name in single
    }
    image, alpha, meta = render(batch, sh_degree=degree)

    def alone(i, j, camera):
        one = {name: tensor[i, j] for name, tensor in batch.items()}
        one.update({name: one[name][camera, None] for name in ("viewmats", "Ks")})
        return render(one, colors=one["colors"][camera] if own_colors else one["colors"], sh_degree=degree)[0]

    assert_same_with_gradients(
        image,
        torch.cat([alone(*index) for index in np.ndindex(2, 3, 2)]).unflatten(0, (2, 3, 2)),
        batch.values(),
    )
    assert alpha.shape == (2, 3, 2, HEIGHT, WIDTH, 1)
    assert (meta["n_batches"], meta["n_cameras"], meta["batch_ids"].unique().tolist()) == (6, 2, [*range(6)])


def meta_after_backward(arguments, **options):
    image, _, meta = render(arguments, absgrad=True, **options)
    meta["means2d"].retain_grad()
    random_loss(image).backward()
    return {**meta, "grad": meta["means2d"].grad, "absgrad": meta["means2d"].absgrad}


def test_packed_arrays_are_the_visible_rows(device):
    full, packed = (
        meta_after_backward(make_arguments(device), packed=False),
        meta_after_backward(make_arguments(device)),
    )
    assert full["camera_ids"] is None and full["gaussian_ids"] is None
    assert (full["width"], full["height"], full["radii"].dtype) == (WIDTH, HEIGHT, torch.int32)
    visible = (full["radii"] > 0).all(2)
    assert 0 < visible.sum() < visible.numel()
    assert torch.equal(torch.stack([packed["camera_ids"], packed["gaussian_ids"]], 1), visible.nonzero())
    for key in ("radii", "means2d", "depths", "conics", "opacities", "grad", "absgrad"):
        assert_near(packed[key], full[key][visible].cpu(), OUTPUT_TOLERANCE)
        assert not full[key][~visible].any()


def test_what_trainers_read(device):
    """One round Gaussian, whose pixels' gradients cancel in `grad` but not in `absgrad`."""
    arrays = [
        [[0.0, 0, 2]],
        [[1.0, 0, 0, 0]],
        [[0.2] * 3],
        [0.5],
        [[1.0]],
        [np.eye(4).tolist()],
        [[[20.0, 0, 16], [0, 20, 12], [0, 0, 1]]],
    ]
    tensors = [torch.tensor(array, device=device, requires_grad=True) for array in arrays]
    image, _, meta = rasterization(*tensors, 32, 24, absgrad=True)
    (grad,) = torch.autograd.grad(image.sum(), meta["means2d"])
    variance, offsets = 2**2 + 0.3, torch.arange(32) + 0.5 - 16
    assert meta["means2d"].tolist() == [[16, 12]] and meta["radii"].tolist() == [[7, 7]]
    assert [*meta["conics"][0].tolist(), meta["depths"].item(), meta["opacities"].item()] == pytest.approx(
        [1 / variance, 0, 1 / variance, 2, 0.5]
    )
    assert grad.abs().max() < 1e-4
    absgrad = (image[0, ..., 0].detach().cpu() * offsets.abs() / variance).sum().item()
    assert meta["means2d"].absgrad[0].tolist() == pytest.approx([absgrad, absgrad], rel=1e-4)


@pytest.mark.parametrize("packed", [False, True])
def test_a_loss_may_use_the_projected_values(device, packed):
    arguments = make_arguments(device)
    image, _, meta = render(arguments, packed=packed)
    visible = (render(arguments, packed=False)[2]["radii"] > 0).all(2)
    points = arguments["means"] @ arguments["viewmats"][:, :3, :3].mT + arguments["viewmats"][:, None, :3, 3]
    means2d = (points / points[..., 2:]) @ arguments["Ks"].mT
    got = meta["means2d"].sum() + meta["depths"].square().sum() + meta["opacities"].sum() + random_loss(image)
    want = (means2d[..., :2].sum(2) + points[..., 2].square() + arguments["opacities"])[visible].sum()
    assert_same_with_gradients(
        got, want + random_loss(render(arguments)[0]), [arguments["means"], arguments["opacities"]]
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_on_means2d_changes_what_reaches_the_means(device, packed, in_place):
    def grad_means(factor):
        arguments = make_arguments(device)
        image, _, meta = render(arguments, packed=packed)
        meta["means2d"].register_hook(lambda grad: grad.mul_(factor) if in_place else grad * factor)
        return torch.autograd.grad(random_loss(image), arguments["means"])[0].cpu()

    without, once, thrice = map(grad_means, (0, 1, 3))
    assert (once - without).abs().max() > 0.1 * once.abs().max()
    assert_near(thrice - without, 3 * (once - without), GRADIENT_TOLERANCE)


@pytest.mark.parametrize("packed", [False, True])
def test_gradients_of_only_means2d_or_only_colors(device, packed):
    arguments = make_arguments(device)
    (grad,) = torch.autograd.grad(render(arguments, packed=packed)[2]["means2d"].sum(), arguments["means"])
    assert grad.any() and grad.isfinite().all()
    frozen = {name: tensor.detach() for name, tensor in arguments.items()} | {"colors": arguments["colors"]}
    got, want = (render(given, packed=packed, absgrad=True)[0] for given in (frozen, arguments))
    assert_same_with_gradients(got, want, [arguments["colors"]])


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_a_compiled_trainer_still_reads_the_means2d_gradients(packed):
    torch.compiler.reset()
    image, _, meta = torch.compile(render, backend="aot_eager")(
        make_arguments("cpu"), absgrad=True, packed=packed
    )
    meta["means2d"].retain_grad()
    random_loss(image).backward()
    want = meta_after_backward(make_arguments("cpu"), packed=packed)
    assert torch.equal(meta["means2d"].grad, want["grad"])
    assert torch.equal(meta["means2d"].absgrad, want["absgrad"])


def test_radius_clip_culls_the_small(device):
    arguments = make_arguments(device)
    radii = render(arguments, packed=False)[2]["radii"]
    clipped = render(arguments, packed=False, radius_clip=6)[2]["radii"]
    assert torch.equal(clipped, radii * (radii.amax(2, keepdim=True) > 6))
    assert not torch.equal(clipped, radii)


def test_sparse_gradients(device):
    dense, sparse = make_arguments(device), make_arguments(device)
    meta_after_backward(dense)
    meta_after_backward(sparse, sparse_grad=True)
    for name in ("means", "quats", "scales"):
        assert sparse[name].grad.is_sparse
        assert_near(sparse[name].grad.to_dense(), dense[name].grad.cpu(), GRADIENT_TOLERANCE)


@pytest.mark.parametrize("packed", [False, True])
def test_no_gaussians(device, packed):
    arguments = make_arguments(device, count=0)
    meta = meta_after_backward(arguments, packed=packed, backgrounds=torch.ones(3, device=device))
    assert meta["grad"].shape == meta["absgrad"].shape == ((0, 2) if packed else (2, 0, 2))
    assert not arguments["viewmats"].grad.any()


def test_tuning_options_and_defaults_change_nothing():
    shutter = enum.IntEnum("RollingShutterType", "GLOBAL")
    options = {
        "tile_size": 8,
        "channel_chunk": 2,
        "segmented": True,
        "with_ut": 0,
        "distributed": np.False_,
        "radial_coeffs": None,
        "renderer_config": object(),
    }
    image = render(make_arguments("cpu"), **options, rolling_shutter=shutter.GLOBAL, global_z_order=True)[0]
    assert torch.equal(image, render(make_arguments("cpu"))[0])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"with_ut": True}, NotImplementedError),
        ({"with_eval3d": True}, NotImplementedError),
        ({"distributed": True}, NotImplementedError),
        ({"radial_coeffs": torch.zeros(2, 6)}, NotImplementedError),
        ({"rolling_shutter": "ROLLING_TOP_TO_BOTTOM"}, NotImplementedError),
        ({"global_z_order": False}, NotImplementedError),
        ({"camera_model": "ftheta"}, NotImplementedError),
        ({"near": 1}, TypeError),
        ({"quats": None}, TypeError),
        ({"render_mode": "RGBD"}, ValueError),
        ({"rasterize_mode": "mip"}, ValueError),
        ({"viewmats": torch.eye(4)}, ValueError),
        ({"Ks": torch.ones(3, 3, 3)}, ValueError),
        ({"colors": torch.ones(60, 16, 3)}, ValueError),
        ({"backgrounds": torch.ones(2, 4)}, ValueError),
        ({"sparse_grad": True, "packed": False}, ValueError),
    ],
)
def test_an_unsupported_or_wrong_argument_is_named(change, error):
    with pytest.raises(error, match=next(iter(change))):
        render(make_arguments("cpu"), **change)
