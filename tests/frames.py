"""Comparing the frames of the 3D ops, with their gradients. `render` takes named tensors and a size."""

import torch

from renderkit import ops
from tests.agreement import (
    GRADIENT_TOLERANCE,
    MAX_ROW_TOLERANCE,
    OUTPUT_TOLERANCE,
    assert_near,
    assert_rows_near,
)

CAMERA_MODELS = ("pinhole", "ortho", "fisheye")
# The tensors that all the primitives share, and those with a row for each ray.
SHARED, RAYS = ("viewmat", "K", "background"), ("origins", "directions", "spans")


def make_leaves(tensors, to=None):
    """Copies of the tensors that require a gradient, on the device or of the dtype `to`."""
    return {
        name: tensor.detach().to(to or tensor.device).clone().requires_grad_()
        for name, tensor in tensors.items()
    }


def gradients(frame, leaves, mask=None):
    """The leaves' gradients under a seeded loss on colour, alpha and depth, within `mask`."""
    generator, loss = torch.Generator().manual_seed(1), 0
    for output in frame[:3]:
        weights = torch.randn(output.shape, generator=generator)
        if mask is not None:
            weights[~mask] = 0
        loss = loss + (output * weights.to(output)).sum()
    return dict(
        zip(leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True)
    )


def outputs_and_grads(render, tensors, width, height, **options):
    leaves = make_leaves(tensors)
    frame = render(leaves, width, height, **options)
    return {**frame._asdict(), **gradients(frame, leaves)}


def assert_all_near(got, want, tolerances=(OUTPUT_TOLERANCE, GRADIENT_TOLERANCE)):
    for name in want:
        assert_near(got[name], want[name].cpu(), tolerances[name not in ops.Frame._fields])


def assert_gradients_agree(got, want, tolerance=GRADIENT_TOLERANCE, row_tolerance=None):
    """Compares gradients by name with the reference's: each as a whole, and then row by row.

    A wide `tolerance` allows for an op's worst rows, so the rows do not inherit it unless a test asks.
    """
    row_tolerance = row_tolerance or min(tolerance, MAX_ROW_TOLERANCE)
    for name, expected in want.items():
        assert_near(got[name], expected, tolerance)
        # The gradient of `spans` sums derivatives along a whole ray, which cancel as they telescope.
        if name not in (*SHARED, "spans") and expected.numel():
            shape = (-1, expected.shape[-1]) if name in RAYS else (len(expected), -1)
            assert_rows_near(got[name].reshape(shape), expected.reshape(shape), row_tolerance)


def assert_agrees(
    render,
    reference,
    tensors,
    width,
    height,
    device,
    tolerances=(OUTPUT_TOLERANCE, GRADIENT_TOLERANCE),
    **options,
):
    """Compares a frame and its gradients with the float64 reference's, and returns the frame.

    The reference also returns a mask of the stable pixels, which rounding cannot change much.
    """
    exact, leaves = make_leaves(tensors, torch.float64), make_leaves(tensors, device)
    *want, stable = reference(exact, width, height, **options)
    got = render(leaves, width, height, **options)
    assert (~stable).sum() <= 1 + 0.1 * stable.numel(), (
        f"{(~stable).float().mean():.0%} of the pixels are unstable"
    )
    for output, expected in zip(got, want, strict=True):
        assert output.shape == expected.shape
        assert_near(output.cpu()[stable], expected[stable], tolerances[0])
    assert_gradients_agree(gradients(got, leaves, stable), gradients(want, exact, stable), *tolerances[1:])
    return got
