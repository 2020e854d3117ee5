"""The spacings, normals and height colours that are derived from a cloud's positions."""

import numpy as np
import pytest
import torch

from renderkit.primitives.cloud import pca
from renderkit.primitives.cloud.colormap import height_colors
from renderkit.primitives.cloud.neighbors import Neighbors
from tests.cloud_scenes import grid_points, sphere_points


def find_neighbors(positions):
    return Neighbors(torch.tensor(np.array(positions), dtype=torch.float32).reshape(-1, 3))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_a_grids_spacing_is_its_diagonal(scale):
    inner = np.abs(grid_points(41)).max(1) < 0.9
    assert find_neighbors(scale * grid_points(41)).spacings()[inner] == pytest.approx(
        scale * 0.05 * 2**0.5, rel=1e-4
    )


def test_spacing_follows_the_density():
    spacings = find_neighbors(
        np.concatenate([grid_points(41), grid_points(81) + np.array([0, 0, 1])])
    ).spacings()
    assert spacings[: 41**2].median() / spacings[41**2 :].median() == pytest.approx(2, rel=1e-3)


def test_outliers_are_no_larger_than_the_rest():
    isolated, cluster = [[0, 0, 50], [1e7, 0, 0]], 1000 + 100 * sphere_points(30)
    spacings = find_neighbors(np.concatenate([isolated, cluster, grid_points(41)])).spacings()
    assert spacings[0] < 1.3 * spacings.median() and spacings.max() < 2.51 * spacings.median()


def test_a_thin_scatter_around_a_surface_stays_smaller_than_the_surfaces_points():
    haze = np.random.default_rng(0).uniform([-1, -1, 1], [1, 1, 3], (400, 3))
    spacings = find_neighbors(np.concatenate([haze, grid_points(41)])).spacings()
    assert spacings[:400].median() < 0.8 * spacings[400:].median()


def test_duplicate_points_count_as_one():
    unique, duplicated = (
        find_neighbors(sphere_points(300)),
        find_neighbors(np.tile(sphere_points(300), (20, 1))),
    )
    assert torch.allclose(duplicated.spacings(), unique.spacings().repeat(20), rtol=1e-5)
    assert (duplicated.normals() * unique.normals().repeat(20, 1)).sum(1).abs().min() > 0.9999


@pytest.mark.parametrize(
    ("positions", "spacing"),
    [([], 1), ([[3, 2, 1]], 1), ([[0, 0, 0], [-0.0, 0, 0]], 1), ([[0, 0, 0], [0, 30, 40]], 1.25)],
)
def test_too_few_points_for_a_surface(positions, spacing):
    assert find_neighbors(positions).spacings().tolist() == pytest.approx([spacing] * len(positions))
    assert find_neighbors(positions).normals().tolist() == [[0, 0, 0]] * len(positions)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_a_spheres_normals_are_radial(scale):
    normals = find_neighbors(scale * (sphere_points() + 3)).normals().numpy()
    assert np.abs((normals * sphere_points()).sum(1)).min() > 0.98
    assert np.linalg.norm(normals, axis=1) == pytest.approx(1, abs=1e-5)


def test_closed_form_pca_matches_eigh():
    rng = np.random.default_rng(0)
    groups = np.einsum("kni,nij->knj", rng.normal(size=(13, 500, 3)), rng.normal(size=(500, 3, 3)))
    matrices = pca.covariances(np.float32(groups))
    values, vectors = np.linalg.eigh([np.cov(group.T) for group in groups.swapaxes(0, 1)])
    assert np.abs((pca.pca_normal(matrices).T * vectors[..., 0]).sum(1)) == pytest.approx(1, abs=1e-6)
    assert pca.sphericity(matrices) == pytest.approx(values.prod(1) / values.mean(1) ** 3, abs=1e-5)


def test_collinear_points_have_finite_normals():
    assert find_neighbors(np.arange(30)[:, None] * [1, 2, 0]).normals().isfinite().all()


def test_heights_run_from_blue_to_red_whatever_the_outliers():
    positions = torch.zeros(201, 3)
    positions[:, 2] = torch.linspace(0, 1, 201)
    colors = height_colors(positions, "z")
    assert colors[[0, 100, 200]].argmax(1).tolist() == [2, 1, 0]
    assert torch.allclose(height_colors(positions, "-z"), colors.flip(0), atol=1e-5)
    assert torch.allclose(height_colors(positions, "y"), colors[100], atol=1e-5)
    positions[-1, 2] = 1e9
    assert torch.equal(height_colors(positions, "z"), colors)
