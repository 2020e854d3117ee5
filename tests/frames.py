"""Comparing the frames of the ops in space, with their gradients. A draw takes named tensors and a size."""

import pytest
import torch

from renderkit import ops
from tests.agreement import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, assert_near

MODELS = ("pinhole", "ortho", "fisheye")
ON_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def leaves_of(tensors, to=None):
    return {
        name: tensor.detach().to(to or tensor.device).clone().requires_grad_()
        for name, tensor in tensors.items()
    }


def gradients(frame, leaves, mask=None):
    """Of a seeded loss on colour, alpha and depth."""
    generator, loss = torch.Generator().manual_seed(1), 0
    for plane in frame[:3]:
        weights = torch.randn(plane.shape, generator=generator)
        if mask is not None:
            weights[~mask] = 0
        loss = loss + (plane * weights.to(plane)).sum()
    return dict(
        zip(leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True)
    )


def results(draw, tensors, width, height, **options):
    leaves = leaves_of(tensors)
    frame = draw(leaves, width, height, **options)
    return {**frame._asdict(), **gradients(frame, leaves)}


def assert_same(got, want, tolerances=(OUTPUT_TOLERANCE, GRADIENT_TOLERANCE)):
    for name in want:
        assert_near(got[name], want[name].cpu(), tolerances[name not in ops.Frame._fields])


def assert_agrees(
    draw,
    reference,
    tensors,
    width,
    height,
    device,
    tolerances=(OUTPUT_TOLERANCE, GRADIENT_TOLERANCE),
    **options,
):
    """The reference also gives a mask of the pixels that rounding cannot change much."""
    exact, leaves = leaves_of(tensors, torch.float64), leaves_of(tensors, device)
    *want, stable = reference(exact, width, height, **options)
    got = draw(leaves, width, height, **options)
    assert (~stable).sum() <= 1 + 0.1 * stable.numel(), (
        f"{(~stable).float().mean():.0%} of the pixels are unstable"
    )
    for plane, wanted in zip(got, want, strict=True):
        assert plane.shape == wanted.shape
        assert_near(plane.cpu()[stable], wanted[stable], tolerances[0])
    assert_same(gradients(got, leaves, stable), gradients(want, exact, stable), tolerances)
    return got
