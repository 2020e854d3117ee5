"""Stratified sampling of pixels from a density."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit.train.pixel_sampling import StratifiedSampler


@given(width=st.integers(1, 90), height=st.integers(1, 90))
def test_the_space_filling_curve_visits_each_pixel_once(width, height):
    assert StratifiedSampler(width, height, torch.device("cpu")).curve.sort().values.tolist() == list(
        range(width * height)
    )


def test_samples_follow_the_density(device):
    density = torch.ones(64, 64, device=device)
    density[:, :32] = 1 / 3
    density[:16] = 0
    pixels, sample_density = StratifiedSampler(64, 64, torch.device(device)).sample(
        density, 600, seed=0, stage=0
    )
    assert (pixels // 64).min() >= 16
    assert abs((pixels % 64 >= 32).sum() - 450) <= 3
    torch.testing.assert_close(sample_density, density.flatten()[pixels] * 600 / density.sum())


def test_a_density_spike_does_not_get_many_samples(device):
    density = torch.full((64, 64), 1e-7, device=device)
    density[5, 5] = 1
    pixels, _ = StratifiedSampler(64, 64, torch.device(device)).sample(density, 500, seed=0, stage=0)
    assert pixels.bincount().max() <= 2
