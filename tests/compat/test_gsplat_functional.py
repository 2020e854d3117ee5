import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit.compat.gsplat import rasterization
from renderkit.compat.gsplat.functional import (
    fully_fused_projection,
    quat_scale_to_covar_preci,
    spherical_harmonics,
)
from tests.agreement import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, assert_near
from tests.compat.test_gsplat import HEIGHT, WIDTH, make_arguments, random_loss
from tests.frames import CAMERA_MODELS, make_leaves
from tests.random_gaussians import random_gaussians
from tests.reference import gaussians3d as reference

ROWS, COLUMNS = torch.triu_indices(3, 3)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))


def assert_agrees(function, exact_function, tensors, device):
    """Compares each output, and its gradients, with the reference's in float64."""
    leaves, exact = make_leaves(tensors, device), make_leaves(tensors, torch.float64)
    for got, want in zip(function(**leaves), exact_function(**exact), strict=True):
        assert got.shape == want.shape
        assert_near(got, want, OUTPUT_TOLERANCE)
        grads = (
            torch.autograd.grad(
                random_loss(output), [*given.values()], retain_graph=True, materialize_grads=True
            )
            for output, given in [(got, leaves), (want, exact)]
        )
        for grad, expected in zip(*grads, strict=True):
            assert_near(grad, expected, GRADIENT_TOLERANCE)


def exact_sh(degree, dirs, coeffs):
    basis = reference.sh_basis(dirs.reshape(-1, 3), degree).view(*dirs.shape[:-1], (degree + 1) ** 2)
    return (basis[..., None] * coeffs[..., : basis.shape[-1], :]).sum(-2)


@given(
    degree=st.integers(0, 4),
    unused=st.sampled_from([0, 1, 11]),
    channels=st.integers(1, 6),
    shape=st.lists(st.integers(0, 5), max_size=3).map(tuple),
    shares_coeffs=st.booleans(),
    masked=st.booleans(),
)
def test_spherical_harmonics(device, degree, unused, channels, shape, shares_coeffs, masked):
    rows = shape[-1:] if shares_coeffs else shape
    tensors = {"dirs": 3 * randn(*shape, 3), "coeffs": randn(*rows, (degree + 1) ** 2 + unused, channels)}
    masks = randn(*shape) > -0.5 if masked else torch.ones(shape, dtype=torch.bool)
    assert_agrees(
        lambda **given: [spherical_harmonics(degree, **given, masks=masks.to(device) if masked else None)],
        lambda **given: [exact_sh(degree, **given) * masks[..., None]],
        tensors,
        device,
    )


def test_masked_and_zero_directions_spoil_nothing(device):
    leaves = make_leaves(
        {"dirs": torch.tensor([[math.nan] * 3, [0, 0, 0]]), "coeffs": randn(2, 16, 3)}, device
    )
    values = spherical_harmonics(3, **leaves, masks=torch.tensor([False, True], device=device))
    grads = torch.autograd.grad(values.sum(), [*leaves.values()])
    assert all(not tensor[0].any() and tensor.isfinite().all() for tensor in (values, *grads))


def test_spherical_harmonics_give_the_colors_of_rasterization(device):
    arguments = make_arguments(device, row=(16, 3))
    dirs = arguments["means"] - arguments["viewmats"].inverse()[:, None, :3, 3]
    colors = (spherical_harmonics(3, dirs, arguments["colors"].expand(2, -1, -1, -1)) + 0.5).clamp(min=0)
    got = rasterization(**arguments | {"colors": colors}, width=WIDTH, height=HEIGHT)[0]
    want = rasterization(**arguments, width=WIDTH, height=HEIGHT, sh_degree=3)[0]
    assert_near(got, want.cpu(), OUTPUT_TOLERANCE)


@pytest.mark.parametrize("triu", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (300,), (2, 3, 5)])
def test_covariances_and_precisions(device, shape, triu):
    def exact(quats, scales):
        covars = reference.covariances(quats.view(-1, 4), scales.view(-1, 3)).view(*shape, 3, 3)
        return [matrix[..., ROWS, COLUMNS] if triu else matrix for matrix in (covars, covars.inverse())]

    tensors = {"quats": 3 * randn(*shape, 4), "scales": (0.5 * randn(*shape, 3)).exp()}
    assert_agrees(lambda **given: quat_scale_to_covar_preci(**given, triu=triu), exact, tensors, device)


def test_what_is_not_computed_is_none():
    covars, precis = quat_scale_to_covar_preci(
        torch.eye(1, 4), torch.tensor([[1.0, 2, 4]]), compute_covar=False
    )
    assert covars is None and precis[0].tolist() == np.diag([1, 1 / 4, 1 / 16]).tolist()
    assert quat_scale_to_covar_preci(torch.eye(1, 4), torch.ones(1, 3), compute_preci=False)[1] is None


@pytest.mark.parametrize("with_covars", [False, True])
@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_projection(device, model, with_covars):
    tensors = random_gaussians(80, WIDTH, HEIGHT, model=model, spread=2.5)
    del tensors["opacities"], tensors["colors"]

    def projection(means, quats, scales, viewmat, K):
        covars = quat_scale_to_covar_preci(quats, scales, triu=True)[0] if with_covars else None
        return fully_fused_projection(
            means, covars, quats, scales, viewmat[None], K[None], WIDTH, HEIGHT,
            eps2d=0.2, far_plane=3.8, calc_compensations=True, camera_model=model,
        )  # fmt: skip

    def exact(means, quats, scales, viewmat, K):
        covars = reference.covariances(quats, scales)
        means2d, depths, blurred, factors = reference.project(
            means, covars, viewmat, K, WIDTH, HEIGHT, model, 0.2
        )
        radii = (3.33 * blurred.diagonal(0, 1, 2).sqrt()).ceil()
        inside = (means2d + radii > 0) & (means2d - radii < torch.tensor([WIDTH, HEIGHT]))
        visible = inside.all(1) & (depths <= 3.8)
        assert 10 < visible.sum() < 70
        outputs = radii, means2d, depths, blurred.inverse().flatten(1)[:, [0, 1, 3]], factors
        return [(output.movedim(0, -1) * visible).movedim(-1, 0)[None] for output in outputs]

    radii = projection(**make_leaves(tensors, device))[0]
    assert radii.dtype == torch.int32
    assert torch.equal(radii.cpu(), exact(**make_leaves(tensors, torch.float64))[0].int())
    assert_agrees(
        lambda **given: projection(**given)[1:], lambda **given: exact(**given)[1:], tensors, device
    )


def project(arguments, **options):
    given = {"covars": None, "width": WIDTH, "height": HEIGHT, **arguments, **options}
    del given["colors"]
    return fully_fused_projection(**given)


@pytest.mark.parametrize("antialiased", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_projection_with_opacities_is_that_of_rasterization(device, packed, antialiased):
    arguments = {name: torch.stack([one, one * 1.1]) for name, one in make_arguments(device).items()}
    *results, compensations = project(arguments, packed=packed, calc_compensations=antialiased)
    mode = "antialiased" if antialiased else "classic"
    meta = rasterization(**arguments, width=WIDTH, height=HEIGHT, packed=packed, rasterize_mode=mode)[2]
    names = ["batch_ids", "camera_ids", "gaussian_ids"] * packed + ["radii", "means2d", "depths", "conics"]
    for name, got in zip(names, results, strict=True):
        assert_near(got.float(), meta[name].float().cpu(), OUTPUT_TOLERANCE)
    if not antialiased:
        assert compensations is None
        return
    opacities = arguments["opacities"][results[0], results[2]] if packed else arguments["opacities"][:, None]
    assert_near(compensations * opacities, meta["opacities"].cpu(), OUTPUT_TOLERANCE)


def test_sparse_gradients_of_projection(device):
    arguments = make_arguments(device)
    leaves = [arguments[name] for name in ("means", "quats", "scales")]
    sparse, dense = (
        torch.autograd.grad(random_loss(project(arguments, packed=True, sparse_grad=is_sparse)[6]), leaves)
        for is_sparse in (True, False)
    )
    for got, want in zip(sparse, dense, strict=True):
        assert got.is_sparse
        assert_near(got.to_dense(), want.cpu(), GRADIENT_TOLERANCE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spherical_harmonics(5, randn(2, 3), randn(2, 36, 3)), "degrees_to_use: expected 0 to 4"),
        (lambda: spherical_harmonics(2, randn(2, 3), randn(2, 4, 3)), "coeffs: degree 2 needs 9"),
        (lambda: spherical_harmonics(0, randn(2, 3), randn(3, 1, 3)), r"coeffs: expected shape \(2, K, C\)"),
        (lambda: spherical_harmonics(0, randn(2, 3), randn(2, 1, 3), randn(3) > 0), "masks: expected"),
        (lambda: quat_scale_to_covar_preci(randn(2, 4), randn(3, 3)), r"scales: expected shape \(2, 3\)"),
        (lambda: project(make_arguments("cpu"), covars=randn(60, 3, 3)), r"covars: expected shape \(N, 6\)"),
        (lambda: project(make_arguments("cpu"), sparse_grad=True), "sparse_grad: needs packed"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
