"""Seeded images to fit."""

import numpy as np
from PIL import Image, ImageDraw


def photo(width=96, height=64, seed=0):
    """Noise with a photo's falling spectrum, and a few hard edges."""
    rng = np.random.default_rng(seed)
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(width), np.fft.fftfreq(height))) + 0.02
    layers = np.fft.irfft2(
        np.fft.rfft2(rng.normal(size=(3, height, width))) / frequency**1.8, (height, width)
    )
    layers = (layers[0] + 0.3 * layers) / (layers.std() + 1e-9)
    pixels = 0.5 + 0.15 * np.moveaxis(layers, 0, 2)
    pixels[height // 4 : height // 2, width // 3 : width // 2] *= (1.3, 0.5, 0.4)
    return (np.round(pixels.clip(0, 1) * 255) / 255).astype(np.float32)


def logo(width=160, height=120, background=(255, 255, 255)):
    image = Image.new("RGBA" if len(background) == 4 else "RGB", (width, height), background)
    draw = ImageDraw.Draw(image)
    draw.ellipse([70, 50, 90, 70], fill="#d02020")
    draw.rectangle([78, 40, 82, 80], fill="#102080")
    return np.asarray(image, np.float32) / 255


def text(width=160, height=60):
    image = Image.new("L", (width, height), 255)
    ImageDraw.Draw(image).multiline_text((4, 4), "Sphinx of black quartz,\njudge my vow.\n0123456789", fill=0)
    return np.asarray(image, np.float32)[..., None] / 255


def noise(width=48, height=48):
    return np.random.default_rng(0).random((height, width, 3), np.float32)
