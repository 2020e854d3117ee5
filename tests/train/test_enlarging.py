"""A fit of 2D Gaussians, drawn larger than its target."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import minimum_filter
from skimage.metrics import peak_signal_noise_ratio

import renderkit
from tests.sample_images import logo, text

pytestmark = pytest.mark.slow


@torch.no_grad()
def enlarged(scene, zoom):
    color = scene.render(size=(zoom * scene.size[0], zoom * scene.size[1])).color
    return (255 * color.clamp(0, 1)).round().byte().cpu().numpy()


def darkest_white(image, **options):
    """The lowest level, at 2x and 4x, where the image is white for two pixels around."""
    scene, white = renderkit.fit(image, **options).scene, minimum_filter(image.min(2), 5, mode="nearest") == 1
    return min(enlarged(scene, zoom)[white.repeat(zoom, 0).repeat(zoom, 1)].min() for zoom in (2, 4))


def artwork():
    return np.concatenate([logo(160, 90), text().repeat(3, 2)])


def test_white_has_no_hairlines(device):
    assert darkest_white(artwork(), device=device) > 250
    assert darkest_white(artwork(), device=device, strategy={"subpixel_interval": 0}) < 240


@pytest.mark.parametrize("options", [{"loss": "l1"}, {"bpp": 4}])
def test_other_fits_have_at_most_faint_ones(device, options):
    plain = darkest_white(artwork(), device=device, strategy={"subpixel_interval": 0}, **options)
    assert darkest_white(artwork(), device=device, **options) > max(plain, 240)


@pytest.mark.parametrize("seed", range(3))
def test_the_shared_logo_has_none(shared, device, seed):
    image = np.asarray(Image.open(shared / "data/cases/pictures/logo.png").convert("RGB"), np.float32) / 255
    assert darkest_white(image, device=device, seed=seed) > 250


def test_photos_enlarge_better_than_with_lanczos(shared, device):
    gains = []
    for path in sorted((shared / "data/photos").glob("*.png")):
        half = (photo := Image.open(path)).reduce(2)
        ours = enlarged(renderkit.fit(np.asarray(half), device=device).scene, 2)
        lanczos = np.asarray(half.resize(photo.size, Image.Resampling.LANCZOS))
        gains.append(
            np.subtract(*(peak_signal_noise_ratio(np.asarray(photo), one) for one in (ours, lanczos)))
        )
    assert np.mean(gains) > 0
