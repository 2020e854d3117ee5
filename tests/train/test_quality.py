"""No fit diverges or breaks, whatever the image, the count or the steps."""

import numpy as np
import pytest
import torch
from PIL import Image

import renderkit
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from tests import sample_images

HARD = {
    "flat": (np.full((40, 60, 3), 0.7, np.float32), 40),
    "black": (np.zeros((20, 20, 3), np.float32), 100),
    "white": (np.ones((20, 20, 1), np.float32), 40),
    "logo": (sample_images.logo(), 40),
    "logo on black": (sample_images.logo(background=(0, 0, 0)), 40),
    "logo with alpha": (sample_images.logo(background=(255, 255, 255, 0)), 40),
    "text": (sample_images.text(), 30),
    "noise": (sample_images.noise(), 20),
    "1x1": (np.array([[[0, 0, 1]]], np.float32), 40),
    "7x3000": (sample_images.photo(7, 3000), 38),
    "300x1": (sample_images.photo(300, 1), 40),
}


def quality(image, device, **options):
    result = renderkit.fit(image, device=device, **options)
    assert all(value.isfinite().all() for value in result.scene.parameters())
    return result.summary["fit_psnr"]


@pytest.mark.slow
@pytest.mark.parametrize("name", HARD)
def test_hard_images(device, name):
    image, least = HARD[name]
    assert quality(image, device, steps=400) > least


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("count", [None, 1, 9, 300, 30_000])
def test_twenty_steps_beat_a_black_image(device, name, count):
    image = HARD[name][0]
    black = -10 * np.log10(np.mean(ImageBuffer(image).premultiply() ** 2) + 1e-12)
    assert quality(image, device, steps=20, count=count) > black - 0.1


@pytest.mark.parametrize("steps", [1, 2, 5, 13])
def test_a_handful_of_steps_reach_the_count(device, steps):
    summary = renderkit.fit(sample_images.photo(), device=device, steps=steps, count=500).summary
    assert (summary["steps"], summary["count"]) == (steps, 500)
    assert summary["psnr"] > 15


@pytest.mark.slow
@pytest.mark.parametrize(
    "image", [sample_images.photo(32, 24), sample_images.logo()[45:75, 65:95], HARD["flat"][0][:9]]
)
def test_twenty_thousand_steps_are_no_worse_than_a_thousand(device, image):
    short, long = (quality(image, device, count=60, steps=steps) for steps in (1000, 20_000))
    assert long > min(short, 50) - 1


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["l2", "l1"])
@pytest.mark.parametrize("factor", [0.01, 1000])
def test_brightness_does_not_matter(device, loss, factor):
    def relative_error(factor):
        image = sample_images.photo() * factor
        scene = renderkit.fit(image, device=device, steps=150, count=800, loss=loss).scene
        return np.std(scene.render().color.detach().cpu().numpy() - image) / factor

    assert relative_error(factor) == pytest.approx(relative_error(1), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["l2", "l1"])
def test_a_sun_does_not_cost_the_rest_of_the_image(device, loss):
    image = sample_images.photo()
    image[4:7, 4:7] = 5000
    drawn = (
        renderkit.fit(image, device=device, steps=600, loss=loss).scene.render().color.detach().cpu().numpy()
    )
    assert drawn[5, 5] == pytest.approx(5000, rel=0.1)
    assert np.abs(drawn - image)[24:, 24:].mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["l1", "ssim", "l1=0.8,ssim=0.2", {"l2": 1, "ssim": 0.01}])
@pytest.mark.parametrize(
    "image", [sample_images.photo(), sample_images.text(), HARD["logo with alpha"][0], HARD["1x1"][0]]
)
def test_the_general_loop(device, loss, image):
    assert quality(image, device, steps=150, loss=loss) > 22


def test_each_loss_wins_by_its_own_measure(device):
    image = sample_images.photo() * 0.7 + 0.3 * sample_images.noise(96, 64)
    l2, ssim = (
        renderkit.fit(image, device=device, count=300, steps=200, loss=n).summary for n in ("l2", "ssim")
    )
    assert l2["psnr"] > ssim["psnr"]
    assert ssim["ssim"] > l2["ssim"]


@pytest.mark.parametrize("loss", ["l2", "l1=1,ssim=1"])
def test_a_mask_hides_what_is_under_it(device, cwd, loss):
    mask = np.zeros((64, 96, 1), np.float32)
    mask[:, :40] = 1
    write_image(cwd / "mask.png", ImageBuffer(mask))
    spoiled = np.where(mask > 0, sample_images.photo(), sample_images.noise(96, 64))
    options = {"device": device, "mask": "mask.png", "count": 400, "steps": 150, "loss": loss}
    clean, dirty = (renderkit.fit(image, **options) for image in (sample_images.photo(), spoiled))
    assert clean.summary["fit_psnr"] == dirty.summary["fit_psnr"] > 36
    assert clean.scene.objects["picture"].means[:, 0].quantile(0.98) < 44


def test_a_masks_brightness_does_not_matter(device):
    labels = np.zeros((64, 96), np.uint8)
    labels[10:50, 20:70] = 1
    faint, full = (
        quality(sample_images.photo(), device, steps=50, mask=mask) for mask in (labels, labels > 0)
    )
    assert faint == full


def test_a_nearly_black_surround_costs_no_more_than_a_black_one(device):
    black, nearly = (
        np.pad(sample_images.photo(), [(60, 60), (60, 60), (0, 0)], constant_values=v) for v in (0, 1 / 255)
    )
    assert quality(nearly, device, steps=200, count=1500) > quality(black, device, steps=200, count=1500) - 2


@pytest.mark.parametrize("mode", ["P", "CMYK"])
def test_a_pillow_image_is_fitted_by_its_colours(mode):
    image = Image.new("RGB", (16, 16), (204, 102, 51)).convert(mode)
    color = renderkit.fit(image, steps=100).scene.render().color
    assert color.mean((0, 1)).tolist() == pytest.approx([0.8, 0.4, 0.2], abs=0.01)


def test_the_callers_torch_modes_do_not_matter(device):
    plain = quality(sample_images.photo(), device, steps=20, loss="ssim")
    with torch.inference_mode(), torch.autocast(device):
        assert quality(sample_images.photo(), device, steps=20, loss="ssim") == plain


def test_pixels_that_are_not_finite_are_skipped_and_counted(device):
    image = sample_images.photo()
    image[3, 4, 0], image[9, 9] = np.nan, np.inf
    with pytest.warns(UserWarning, match=r"skipped 2 pixel"):
        assert quality(image, device, steps=150) > 38


@pytest.mark.parametrize("loss", ["l2", "l1"])
def test_the_least_sigma_is_kept(device, loss):
    overrides = {"objects.picture.min_sigma": 0.8}
    scene = renderkit.fit(sample_images.text(), device=device, steps=60, loss=loss, overrides=overrides).scene
    assert scene.objects["picture"].scales.min().item() == pytest.approx(0.8, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("kodim01", 43.45), ("kodim19", 45.69)])
def test_kodak_photos_in_200_steps(device, shared, name, least):
    assert quality(shared / f"data/photos/{name}.png", device, count=70_000, steps=200) > least - 0.1
