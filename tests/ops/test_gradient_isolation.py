"""A pixel's gradient reaches only the primitives that contribute to it, even if it is not finite."""

import math

import pytest
import torch

from renderkit import ops
from tests import boxes
from tests.agreement import assert_near
from tests.frames import SHARED, make_leaves
from tests.ops import test_medium
from tests.random_gaussians import random_gaussians
from tests.unsorted_raster import POINTS, SPHERES

WIDTH, HEIGHT = 40, 24


def random_gaussians2d(count, width, height, sigma=1.5):
    generator = torch.Generator().manual_seed(0)
    means, factors, colors = (torch.rand(count, size, generator=generator) for size in (2, 3, 3))
    factors = sigma * (factors + torch.tensor([0.4, -0.5, 0.4]))
    return {"means": means * torch.tensor([width, height]), "cholesky": factors, "colors": colors + 0.1}


def render_gaussians2d(tensors, width, height):
    return [ops.gaussians2d(**tensors, width=width, height=height)]


def render_gaussians3d(tensors, width, height):
    *arrays, viewmat, K = tensors.values()
    return ops.gaussians3d(*arrays, ops.Camera(viewmat, K, width, height))


CASES = {
    "gaussians2d": (render_gaussians2d, lambda: random_gaussians2d(60, WIDTH, HEIGHT)),
    "gaussians3d": (render_gaussians3d, lambda: random_gaussians(120, WIDTH, HEIGHT, sigmas=(0.3, 2))),
    "spheres": (SPHERES.render, lambda: SPHERES.random_scene(80, WIDTH, HEIGHT, pixels=(1, 4))),
    "points": (POINTS.render, lambda: POINTS.random_scene(80, WIDTH, HEIGHT, pixels=(1, 4))),
    "mvp": (boxes.render, lambda: boxes.random_boxes(40, WIDTH, HEIGHT, size=0.12, warp=(2, 2, 2))),
    "interleaved": (
        test_medium.render,
        lambda: test_medium.random_scene(60, WIDTH, HEIGHT, density=0.1, sigma=0.05),
    ),
}


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("case", CASES)
def test_a_non_finite_pixel_gradient_reaches_only_its_contributors(device, case, value):
    render, make = CASES[case]
    leaves = make_leaves(make(), device)
    frame = render(leaves, WIDTH, HEIGHT)
    per_primitive = [leaf for name, leaf in leaves.items() if name not in SHARED]
    reached = 0
    for output in frame:
        for pixel in [(12, 20), (7, 15), (16, 24), (0, 0)]:

            def gradients(elsewhere, there, output=output, pixel=pixel):
                grad_output = torch.full_like(output, elsewhere)
                grad_output[pixel] = there
                found = torch.autograd.grad(output, per_primitive, grad_output, True, materialize_grads=True)
                return [grad.reshape(len(grad), -1) for grad in found]

            alone = torch.autograd.grad(frame[0][pixel].sum(), per_primitive, retain_graph=True)
            for got, want, contributed in zip(
                gradients(1, value), gradients(1, 0), _contributing_rows(alone), strict=True
            ):
                assert_near(got[~contributed], want[~contributed].cpu(), 1e-5)
                reached += not got[contributed].isfinite().all()
    assert reached


def _contributing_rows(grads):
    """For each array, the rows of the primitives that have a gradient in any array of that length."""
    touched = [grad.reshape(len(grad), -1).any(1) for grad in grads]
    return [torch.stack([rows for rows in touched if len(rows) == len(own)]).any(0) for own in touched]


@pytest.mark.parametrize("sigma", [1, 40])
def test_a_gamma_loss_takes_no_nan_from_empty_pixels(device, sigma):
    """There are so many rim pixels that the two passes round some to different sides of the cut-off."""
    count, side = (20_000, 2000) if sigma == 1 else (12, 1500)
    leaves = make_leaves(random_gaussians2d(count, side, side, sigma), device)
    (image,) = render_gaussians2d(leaves, side, side)
    assert (image == 0).float().mean() > 0.3
    got = torch.autograd.grad(image.pow(1 / 2.2).sum(), list(leaves.values()), retain_graph=True)
    want = torch.autograd.grad(image[image > 0].pow(1 / 2.2).sum(), list(leaves.values()))
    for gradient, expected in zip(got, want, strict=True):
        assert_near(gradient, expected.cpu(), 1e-4)


def test_rays_through_a_box_s_empty_corners_pass_on_no_infinity(device):
    tensors = boxes.random_boxes(3, WIDTH, HEIGHT, grid=(7, 7, 7))
    tensors["template"][..., :3] += 0.1
    tensors["template"][..., 3] *= torch.nn.functional.pad(torch.ones(3, 3, 3), (2,) * 6)
    leaves = make_leaves(tensors, device)
    color = boxes.render(leaves, WIDTH, HEIGHT).color
    got = torch.autograd.grad(color.pow(1 / 2.2).sum(), list(leaves.values()), retain_graph=True)
    want = torch.autograd.grad(color[color > 0].pow(1 / 2.2).sum(), list(leaves.values()))
    for gradient, expected in zip(got, want, strict=True):
        assert_near(gradient, expected.cpu(), 1e-4)


@pytest.mark.parametrize("case", ["points", "mvp"])
def test_a_covered_pixel_passes_nothing_to_the_background(device, case):
    render, make = CASES[case]
    leaves = make_leaves(make() | {"background": torch.ones(3)}, device)
    if case == "mvp":
        leaves["template"] = 9 * leaves["template"]
        frame = render(leaves, WIDTH, HEIGHT, background=leaves["background"])
    else:
        frame = render(leaves, WIDTH, HEIGHT)
    covered = frame.alpha == 1 if case == "mvp" else frame.alpha > 0
    grad_output = torch.where(covered[..., None], math.nan, torch.ones_like(frame.color))
    assert (
        covered.any()
        and torch.autograd.grad(frame.color, leaves["background"], grad_output)[0].isfinite().all()
    )
