"""Stratified sampling of pixels from a density."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit.primitives.placement import Placer


@given(width=st.integers(1, 90), height=st.integers(1, 90))
def test_the_space_filling_curve_visits_each_pixel_once(width, height):
    assert Placer(width, height, torch.device("cpu")).curve.sort().values.tolist() == list(
        range(width * height)
    )


def test_samples_follow_the_density(device):
    density = torch.ones(64, 64, device=device)
    density[:, :32] = 1 / 3
    density[:16] = 0
    pixels, sample_density = Placer(64, 64, torch.device(device)).pick(density, 600, phase=0.3)
    assert (pixels // 64).min() >= 16
    assert abs((pixels % 64 >= 32).sum() - 450) <= 3
    torch.testing.assert_close(sample_density, density.flatten()[pixels] * 600 / density.sum())


def test_a_density_spike_does_not_get_many_samples(device):
    density = torch.full((64, 64), 1e-7, device=device)
    density[5, 5] = 1
    pixels, _ = Placer(64, 64, torch.device(device)).pick(density, 500, phase=0.5)
    assert pixels.bincount().max() <= 2
