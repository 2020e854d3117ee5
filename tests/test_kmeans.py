"""Weighted k-means, and scalar codebooks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from renderkit.geometry.kmeans import kmeans, scalar_codebook


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(
    count=st.integers(1, 300),
    k=st.integers(1, 40),
    scale=st.sampled_from([1e-30, 1, 1e30]),
    seed=st.integers(0, 99),
)
def test_each_centroid_is_the_weighted_mean_of_its_points(device, count, k, scale, seed):
    points, weights = normal(count, 5, seed=seed), normal(count, seed=seed + 1).exp()
    centroids, labels = (x.cpu() for x in kmeans((scale * points).to(device), weights.to(device), k, 3))
    assert len(centroids) <= k and labels.unique().tolist() == list(range(len(centroids)))
    members = (labels == torch.arange(len(centroids))[:, None]) * weights
    torch.testing.assert_close(centroids / scale, members @ points / members.sum(1, keepdim=True))


def test_few_distinct_points_are_kept_exactly(device):
    points = normal(50, 9).repeat(40, 1).to(device)
    centroids, labels = kmeans(points, points.new_zeros(2000), 50, 1)
    assert torch.equal(centroids[labels], points)


def test_the_error_is_near_that_of_an_exhaustive_search(device):
    points = normal(5000, 6).to(device)
    centroids, labels = kmeans(points, points.new_ones(5000), 400, 6)
    best = torch.cdist(points, centroids).amin(1).square().mean()
    assert (points - centroids[labels]).square().sum(1).mean() < 1.02 * best < 0.2 * 6


def test_a_seed_repeats(device):
    points, weights = normal(5000, 6).to(device), normal(5000).exp().to(device)
    first, again, other = (kmeans(points, weights, 100, 3, seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first[0], other[0])


def test_a_codebook_with_room_has_even_steps(device):
    values = normal(500, 3).to(device)
    levels, codes = scalar_codebook(values, values.new_ones(500), 256, 0.125)
    assert torch.equal(levels[codes.cpu()].float(), (8 * values).round().cpu() / 8)


@pytest.mark.parametrize("step", [1e-2, 1e-5])
def test_a_full_codebook_is_finest_where_the_weight_is(device, step):
    values = torch.linspace(-1, 1, 10_000, device=device)[:, None]
    levels, codes = scalar_codebook(values, torch.where(values[:, 0] > 0, 1, 1e-3), 32, step)
    errors = (levels[codes.cpu()] - values.cpu()).abs()
    assert len(levels) == 32 and errors[5500:].max() < 0.04 < errors[:5000].max() < 0.4
