import numpy as np
import pytest
import torch

from renderkit import ops
from renderkit.compat.mvp import compute_raydirs, mvpraymarch
from tests.agreement import assert_near
from tests.boxes import POSES, STEP, random_boxes, render, to_device, with_rays
from tests.frames import RAYS
from tests.reference.mvp import camera_rays

INPUTS = "primpos", "primrot", "primscale", "template", "warp"


@pytest.fixture(params=["thin", "opaque", "warp"])
def vector(request, shared, device):
    with np.load(shared / "conformance" / f"mvp_{request.param}.npz") as file:
        return {
            name: torch.tensor(array, device=device, requires_grad=name in INPUTS)
            if array.ndim
            else array.item()
            for name, array in file.items()
        }


def assert_conforms(rgba, vector):
    assert (rgba - vector["rgba"]).abs().max() <= 1e-4
    rgba.backward(vector["grad_rgba"])
    for name in vector.keys() & INPUTS:
        assert_near(vector[name].grad, vector[f"grad_{name}"].cpu(), 2e-4)


def test_conformance_by_rays(vector):
    rgba = mvpraymarch(
        vector["raypos"], vector["raydir"], vector["stepsize"], vector["tminmax"],
        tuple(vector[name] for name in INPUTS[:3]), vector["template"], vector.get("warp"),
        algo=int("warp" in vector), fadescale=vector["fadescale"], fadeexp=vector["fadeexp"],
    )  # fmt: skip
    assert_conforms(rgba, vector)


def test_conformance_by_camera(vector):
    _, height, width, _ = vector["rgba"].shape
    frame = ops.mvp(
        *(vector[name] for name in INPUTS[:4]), ops.Camera(vector["viewmat"], vector["K"], width, height),
        vector["stepsize"], vector.get("warp"),
        fade_scale=vector["fadescale"], fade_exponent=vector["fadeexp"], volume_radius=1,
    )  # fmt: skip
    assert_conforms(torch.cat([frame.color, frame.alpha[..., None]], -1), vector)


def compat_rays(viewmat, K, pixels, radius=1.0):
    rotation = viewmat[:, :3, :3]
    center = -(viewmat[:, None, :3, 3] @ rotation)[:, 0]
    return compute_raydirs(
        center, rotation, K.diagonal(dim1=1, dim2=2)[:, :2], K[:, :2, 2] - 0.5, pixels, radius
    )


def test_conformance_of_the_rays(vector):
    _, height, width, _ = vector["rgba"].shape
    rays = compat_rays(vector["viewmat"], vector["K"], (width, height))
    for got, name in zip(rays, ("raypos", "raydir", "tminmax"), strict=True):
        assert (got - vector[name]).abs().max() <= 1e-5


def test_rays_are_in_units_of_the_radius_and_at_any_pixels(device):
    tensors = random_boxes(1)
    origins, directions, spans = camera_rays(
        tensors["viewmat"].double(), tensors["K"].double(), 16, 12, volume_radius=2
    )
    pixels = torch.tensor([[[[3, 7], [15, 0]]]], device=device)
    got = compat_rays(tensors["viewmat"][None].to(device), tensors["K"][None].to(device), pixels, 2)
    for array, want in zip(got, (origins / 2, directions, spans / 2), strict=True):
        assert_near(array[0, 0], want[[7, 0], [3, 15]], 1e-5)


def test_every_form_of_the_call_is_the_op(device):
    tensors = {
        name: value[None]
        for name, value in to_device(with_rays(random_boxes(9, warp=(2, 3, 2))), device).items()
    }
    origins, directions, spans = (tensors[name] for name in RAYS)
    positions, rotations, scales = poses = tuple(tensors[name] for name in POSES)
    template, warp = tensors["template"], tensors["warp"]

    def march(*arguments, **options):
        return mvpraymarch(origins, directions, STEP, spans, *arguments, **options)

    warped, plain = (
        torch.cat([frame.color, frame.alpha[..., None]], -1)
        for frame in (render(tensors, 0, 0), render(tensors | {"warp": None}, 0, 0))
    )
    packed = torch.cat([positions[:, :, None], rotations, scales[:, :, None]], 2)
    assert torch.equal(march(poses, template, warp), plain) and not torch.equal(plain, warped)
    assert torch.equal(march(packed, template, warp, algo=1), warped)
    assert torch.equal(
        march(poses, template.movedim(-1, 2), warp.movedim(-1, 2), algo=1, chlast=False), warped
    )
    assert torch.equal(march(poses, template, None, usebvh=True, maxhitboxes=1, blocksize=(4, 4)), plain)
    for arguments, options, message in [
        ((poses, template, None), {"algo": 1}, "warp: is None"),
        ((poses, template, None), {"algo": 2}, "algo: expected"),
        ((packed[:, :, :4], template, None), {}, "primtransf: expected"),
        (
            ((positions, rotations, scales[:, :3]), template, None),
            {},
            "primscale: expected 9 rows to match primpos",
        ),
        ((poses, template, None), {"fadeexp": 0}, "fadeexp: expected"),
    ]:
        with pytest.raises(ValueError, match=message):
            march(*arguments, **options)
