"""`ops.ssim`, and the photometric loss that shares its kernels."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from renderkit import ops
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack
from tests import sample_images
from tests.agreement import (
    GRADIENT_TOLERANCE,
    assert_agrees,
    assert_near,
    assert_rows_near,
    assert_thread_count_invariant,
    forward_backward,
)
from tests.reference.ssim import ssim as reference


def image_pair(*shape, seed=0, noise=0.2):
    generator = torch.Generator().manual_seed(seed)
    a = torch.rand(shape, generator=generator)
    return [a, a + noise * torch.randn(shape, generator=generator)]


# Each side of the tiles on both devices, and of the window.
@pytest.mark.parametrize(
    "size", [(1, 1), (2, 9), (10, 11), (11, 12), (32, 33), (43, 42), (48, 71), (49, 70), (59, 81), (97, 161)]
)
def test_matches_the_reference(device, size):
    assert_agrees(ops.ssim, reference, image_pair(*size, 3), device)


@pytest.mark.slow
@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 90), st.integers(1, 5), st.integers(0, 2**31))
def test_random_batches(device, batch, height, width, channels, seed):
    assert_agrees(ops.ssim, reference, image_pair(batch, height, width, channels, seed=seed), device)


def test_is_what_scikit_image_gives(device):
    a, b = sample_images.photo(seed=0), sample_images.photo(seed=1)
    want = structural_similarity(
        a.astype(float), b, gaussian_weights=True, use_sample_covariance=False, channel_axis=2, data_range=1
    )
    assert ops.ssim(*(torch.tensor(one, device=device) for one in (a, b))).item() == pytest.approx(
        want, abs=1e-5
    )


def test_smooth_images_that_are_nearly_equal_keep_their_precision(device):
    a = torch.tensor(sample_images.photo()) * 0.1 + 0.85
    assert_agrees(ops.ssim, reference, [a, a + 1e-3 * image_pair(*a.shape)[0]], device)


def test_equal_images_score_one_and_have_no_gradient(device):
    a = image_pair(40, 50, 3)[0].to(device)
    score, *gradients = forward_backward(ops.ssim, [a, a])
    assert score.item() == 1
    assert not any(gradient.any() for gradient in gradients)


def test_data_range_and_an_image_for_the_whole_batch(device):
    a, b = (255 * image for image in image_pair(2, 20, 30, 1))
    assert_agrees(partial(ops.ssim, data_range=255), partial(reference, data_range=255), [a, b[0]], device)


def test_other_types_and_strides_an_empty_batch_and_nan(device):
    a, b = (image.to(device) for image in image_pair(2, 30, 20, 3))
    want = ops.ssim(a, b)
    assert torch.equal(ops.ssim(a.double(), b.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)), want)
    assert [tuple(one.shape) for one in forward_backward(ops.ssim, [a[:0], b[:0]])[:2]] == [
        (0,),
        (0, 30, 20, 3),
    ]
    a[1, 15, 10, 0] = math.nan
    with_nan = ops.ssim(a, b)
    assert with_nan[0] == want[0] and with_nan[1].isnan()


def test_deterministic_on_any_thread_count(device):
    inputs = [image.to(device) for image in image_pair(200, 300, 3)]
    assert_thread_count_invariant(lambda: forward_backward(ops.ssim, inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": torch.ones(5, 7, 3)}, r"b: expected shape \(5, 6, 3\)"),
        ({"a": torch.ones(5, 6)}, r"a: expected shape \(H, W, C\)"),
        (
            {"a": torch.ones(0, 6, 3), "b": torch.ones(0, 6, 3)},
            "a: expected an image with at least one pixel",
        ),
        ({"b": None}, "b: expected a torch.Tensor"),
        ({"data_range": 0}, "data_range: expected a number from"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.ssim(**{"a": torch.ones(5, 6, 3), "b": torch.ones(5, 6, 3)} | change)


@pytest.mark.parametrize(("channels", "masked"), [(3, False), (4, False), (3, True), (4, True)])
def test_the_photometric_loss(device, channels, masked):
    generator = torch.Generator().manual_seed(2)
    photo_uint8 = torch.randint(256, (50, 75, channels), generator=generator, dtype=torch.uint8)
    mask = torch.randint(3, (50, 75), generator=generator, dtype=torch.uint8) * 127 if masked else None
    rendered, background = torch.rand(50, 75, 3, generator=generator), torch.tensor([0.2, 0.9, 0.5])

    leaf, photo = rendered.double().requires_grad_(), photo_uint8.double() / 255
    photo = photo[..., :3] + (1 - photo[..., 3:]) * background if channels == 4 else photo
    masked_render = photo + (leaf - photo) * (mask[..., None].double() / 255 if masked else 1)
    squared = (masked_render - photo).square().mean()
    loss = (
        0.3 * squared
        + 0.5 * (masked_render - photo).abs().mean()
        + 0.2 * (1 - reference(masked_render, photo))
    )

    errors, gradient = (
        torch.ones(2, dtype=torch.int64, device=device),
        torch.empty_like(rendered, device=device),
    )
    arrays = (
        maybe_to_dlpack(None if array is None else array.to(device))
        for array in (photo_uint8, mask, background)
    )
    native = kernels.ssim.PhotometricLoss(
        launch_context(errors.device), *arrays, to_dlpack(errors), 0.3, 0.5, 0.2
    )
    native.loss_and_grad(to_dlpack(rendered.to(device)), to_dlpack(gradient))
    assert_near(errors.double() * kernels.ssim.loss_unit, torch.stack([loss, squared]), 1e-5)
    (expected,) = torch.autograd.grad(loss, leaf)
    assert_near(gradient, expected, GRADIENT_TOLERANCE)
    assert_rows_near(gradient, expected)
