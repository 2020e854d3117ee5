import math
from functools import partial

import numpy as np
import pytest
import torch

from renderkit.compat.gsasr import gaussiansplatting_render
from tests.agreement import assert_agrees, assert_results_near, forward_backward
from tests.reference.gaussians2d import render_sigma_rho


def random_gaussians(count=70, channels=3):
    rng = np.random.default_rng(0)
    sigmas = np.hstack([rng.uniform(0.03, 0.9, (count, 2)), rng.uniform(-0.95, 0.95, (count, 1))])
    arrays = sigmas, rng.uniform(-1.1, 1.1, (count, 2)), rng.random((count, channels))
    return [torch.tensor(array, dtype=torch.float32) for array in arrays]


@pytest.mark.parametrize("dmax", [None, 100, 0.37, 0.05])
@pytest.mark.parametrize("channels", [1, 3, 6])
def test_matches_the_formula(device, dmax, channels):
    render = partial(gaussiansplatting_render, image_size=(29, 83), dmax=dmax)
    reference = partial(render_sigma_rho, image_size=(29, 83), dmax=dmax or math.inf)
    assert_agrees(render, reference, random_gaussians(channels=channels), device)


def test_the_window_includes_its_edges(device):
    inputs = [torch.tensor([row], device=device) for row in ([9.0, 9.0, 0.0], [0.0, 0.0], [1.0])]
    image = gaussiansplatting_render(*inputs, torch.tensor([9, 9, 3]), 0.5)
    assert image[..., 0].nonzero().tolist() == [[y, x] for y in range(2, 7) for x in range(2, 7)]


def test_what_the_networks_emit_stays_finite(device):
    sigmas, coords, colors = random_gaussians(400)
    sigmas[:200, :2] = torch.logspace(-8, -2, 200)[:, None]
    sigmas[::2, 2] = 0.999999
    sigmas[1::4, 2] = -0.999999
    coords[::3] = (coords[::3] * 8).round() / 8  # on pixels
    render = partial(gaussiansplatting_render, image_size=(17, 17), dmax=0.5)
    results = forward_backward(render, [tensor.to(device) for tensor in (sigmas, coords, colors)])
    assert all(result.isfinite().all() and result.any() for result in results)


@pytest.mark.parametrize(("size", "dmax"), [((1, 8), None), ((8, 1), None), ((8,), None), ((8, 8), -1)])
def test_wrong_sizes_and_windows_are_refused(size, dmax):
    with pytest.raises(ValueError, match=r"image_size|dmax"):
        gaussiansplatting_render(*random_gaussians(), size, dmax)


@pytest.mark.parametrize("name", ["sr_dense", "sr_dmax", "sr_extreme"])
def test_conformance(device, shared, name):
    vectors = {k: torch.tensor(v) for k, v in np.load(shared / f"conformance/gaussians2d_{name}.npz").items()}
    dmax = vectors["dmax"].item()
    window = {"dmax": dmax} if math.isfinite(dmax) else {}
    render = partial(gaussiansplatting_render, image_size=vectors["grad_out"].shape, **window)
    got = forward_backward(
        render, [vectors[key].to(device) for key in ("sigmas", "coords", "colors")], vectors["grad_out"]
    )
    assert_results_near(got, [vectors[key] for key in ("out", "grad_sigmas", "grad_coords", "grad_colors")])
