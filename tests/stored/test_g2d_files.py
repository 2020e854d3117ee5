"""The .g2d files of format version 1, in `g2d/`, which every later release decodes. Never rewrite them."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import renderkit
from renderkit.io.g2d import read_g2d
from renderkit.io.images.reader import read_image
from renderkit.primitives.gaussians2d.codec import decode_codes
from renderkit.scene.module import render_image
from tests.icc_profiles import ADOBE_RGB

FOLDER = Path(__file__).with_name("g2d")
# The start of the SHA-256 of each file's integers.
DIGESTS = {"photo": "a0a840bb42c6c1bf", "alpha": "16c8adc0cc57ef9e", "grey": "8b9b9c0388e88fd3"}


@pytest.mark.parametrize("name", DIGESTS)
def test_a_stored_file_gives_the_same_integers(name):
    codes = decode_codes(read_g2d(FOLDER / f"{name}.g2d"), name)
    assert hashlib.sha256(codes.astype("<i4").tobytes()).hexdigest()[:16] == DIGESTS[name]


@pytest.mark.parametrize("name", DIGESTS)
def test_a_stored_file_gives_the_same_image(device, name):
    image = render_image(renderkit.load(FOLDER / f"{name}.g2d", device=device)).round_to_8_bit()
    expected = read_image(FOLDER / f"{name}.png")
    assert image.profile == (ADOBE_RGB if name == "photo" else None)
    assert np.abs(image.premultiply() - expected.premultiply()).max() <= 2.01 / 255
    assert (image.to_uint8() != expected.to_uint8()).mean() < 0.002
