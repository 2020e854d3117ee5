"""A view matrix with a uniform scale shows what the rigid one does, with its depths scaled."""

import numpy as np
import pytest
import torch

from renderkit.compat.gsplat import rasterization
from tests import boxes
from tests.agreement import assert_near
from tests.cloud_scenes import SIZE, VIEWMAT, sphere_points
from tests.frames import CAMERA_MODELS
from tests.ops import test_gaussians3d, test_mvp
from tests.random_gaussians import random_gaussians, to_device
from tests.splat_scenes import splat_arrays
from tests.unsorted_raster import SPHERES

BLOCKS = {
    "gaussians3d": splat_arrays(degree=3),
    "mvp": {"type": "mvp", "random": {"count": 8}, "resolution": 8, "densities": 0.5},
    "spheres": {"type": "spheres", "random": {"count": 20}, "gamma": 0.1},
    "spheres in pixels": {"type": "spheres", "positions": sphere_points(30), "radius": "3px", "gamma": 0.1},
    "points": {"type": "points", "positions": sphere_points(80), "radius": 0.2, "shading": "lambert"},
}


def scale_viewmat(tensors, scale):
    return tensors | {"viewmat": tensors["viewmat"] * torch.tensor([[scale]] * 3 + [[1]])}


@pytest.mark.parametrize("scale", [2**-10, 4])
@pytest.mark.parametrize("model", CAMERA_MODELS)
@pytest.mark.parametrize("name", BLOCKS)
def test_every_type_looks_the_same(load_3d, name, model, scale):
    def render(scale):
        focal = 10 / scale if model == "ortho" else 40
        viewmat = np.diag([scale, scale, scale, 1]) @ VIEWMAT
        camera = {"viewmat": viewmat, "K": [[focal, 0, 24], [0, focal, 16], [0, 0, 1]], "model": model}
        return load_3d(BLOCKS[name], camera=camera, size=SIZE).render()

    got, want = render(scale), render(1)
    assert want.alpha.max() > 0.5
    for plane, expected in zip(got._replace(depth=got.depth / scale), want, strict=True):
        assert_near(plane, expected.cpu(), 1e-4)


def test_the_gsplat_signature_evaluates_sh_from_the_true_camera_center(device):
    tensors = to_device(random_gaussians(60, 24, 20, row=(16, 3)), "cpu")

    def render(scale):
        *arrays, viewmat, K = to_device(scale_viewmat(tensors, scale), device).values()
        return rasterization(*arrays, viewmat[None], K[None], 24, 20, sh_degree=3)[0]

    assert_near(render(4), render(1).cpu(), 1e-5)


@pytest.mark.parametrize("scale", [0.7, 1.6])
def test_the_ops_agree_with_their_references(device, scale):
    test_gaussians3d.assert_agrees(
        scale_viewmat(random_gaussians(60, 24, 20, row=(16, 3)), scale), 24, 20, device, sh_degree=3
    )
    SPHERES.assert_agrees(scale_viewmat(SPHERES.random_scene(40, 24, 20), scale), 24, 20, device)
    test_mvp.agrees(scale_viewmat(boxes.random_boxes(12), scale), device)
