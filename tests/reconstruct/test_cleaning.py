"""`--clean` and `--count`, on scenes whose faults are planted."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array, csgraph

import renderkit
from renderkit.io.splats import read_splats, write_splats
from renderkit.ops import Camera
from renderkit.ops.gaussians3d import Gaussians, render_split_sh
from renderkit.reconstruct.cleaning import find_by_neighbors
from renderkit.reconstruct.contribution import Views, with_mask
from renderkit.reconstruct.neighborhoods import connected_components
from renderkit.reconstruct.pruning import _shares
from renderkit.reconstruct.run_cameras import RunCamera
from tests.io.test_splats import random_splats
from tests.reconstruct import fitted_run as run
from tests.reconstruct.fitted_run import arrays_of, good_parts, part, render_photos, write_run


def gaussians_of(parts, device="cpu"):
    arrays = {
        key: torch.tensor(value, dtype=torch.float32, device=device)
        for key, value in arrays_of(parts).items()
    }
    zeros = arrays["means"].new_zeros
    quats = zeros(len(arrays["means"]), 4).index_fill(1, torch.tensor(0, device=device), 1)
    return Gaussians(quats=quats, sh_rest=zeros(len(quats), 0, 3), **arrays)


def kept_fractions(parts, path):
    """The fraction of each part's splats that a converted run has."""
    means = torch.tensor(read_splats(Path(path)).means * [1, -1, -1])
    return {
        name: (torch.cdist(torch.tensor(p["means"]), means).amin(1) < 1e-5).double().mean().item()
        for name, p in parts.items()
    }


def psnr(first, second):
    return -10 * (first - second).square().mean().log10().item()


def clump(center, radius, count=40):
    return center + radius * run.fibonacci_sphere(count)


@pytest.mark.slow
def test_contribution_matches_removing_each_splat(device):
    parts = {"a": part([[0, 0, 0], [0.05, 0, 0.1], [-0.04, 0.03, -0.1], [0, 9, 0]], 0.06, 0.6)}
    gaussians, background = gaussians_of(parts, device), [0.9, 0.2, 0.4]
    photo = RunCamera("a", False, "pinhole", run.SIZE, np.array(run.K), run.VIEWMATS[0], 1.0)
    seen = Views([photo] * 400, background, lambda *_: None).contribution(gaussians)

    new = gaussians.means.new_tensor
    camera = Camera(new(photo.viewmat), new(photo.K), *photo.size)

    def image(splats):
        color, alpha, _ = render_split_sh(splats, camera)
        return color + (1 - alpha[..., None]) * new(background)

    for row, only in enumerate(torch.eye(4, device=device)):
        weight = (
            render_split_sh(gaussians._replace(colors=only[:, None].expand(-1, 3)), camera)
            .color[..., 0]
            .sum()
        )
        error = (image(with_mask(gaussians, 1 - only)) - image(gaussians)).square().mean()
        assert seen.pixels[row].item() / 400 == pytest.approx(weight.item(), rel=1e-3)
        assert seen.error[row].item() == pytest.approx(error.item(), rel=0.25)  # 3.5 standard errors
    assert seen.views.tolist() == pytest.approx([400, 400, 400, 0], rel=1e-3)


@pytest.mark.slow
def test_a_run_loses_its_faults_and_keeps_its_sky_and_floor(cwd, device):
    faults = {
        "before a camera": part(clump(0.88 * run.POSITIONS[3], 0.004), 0.002, 0.5),
        "isolated": part([[0.3, 0.15, 0.1], [-0.2, 0.2, -0.3]], 0.004),
        "unseen": part(clump([0, 3, 0], 0.05), 0.02),
        "needle": part([0, 0.151, 0], [0.3, 0.002, 0.002]),
        # Above the photos' frames, but for its edge.
        "smear": part([0, 0.42, 0], [0.2, 0.025, 0.2], 0.8, colors=[1, 0, 0]),
    }
    parts = good_parts() | faults
    write_run(cwd / "run", parts)
    summary = renderkit.convert("run", "clean.ply", clean=True, device=device)
    kept = kept_fractions(parts, "clean.ply")
    assert {name: kept[name] for name in faults} == dict.fromkeys(faults, 0)
    assert kept["sky"] == kept["floor"] == 1
    assert psnr(render_photos("clean.ply"), render_photos(write_run(cwd / "good", good_parts()))) > 50
    dropped = summary["dropped"]
    assert (summary["views"], dropped["floaters"], dropped["needles"], dropped["smears"]) == (14, 42, 1, 1)
    assert summary["count"] + sum(dropped.values()) == summary["input_count"]


@pytest.mark.slow
@pytest.mark.parametrize("has_cameras", [True, False])
def test_faint_glare_that_the_photos_show_stays(cwd, has_cameras):
    parts = good_parts() | {"glare": part([0, 0, 0.15], [0.4, 0.3, 0.3], 0.03, colors=[1, 1, 1])}
    write_run(cwd / "run", parts)
    if not has_cameras:
        (cwd / "run/cameras.json").unlink()
    renderkit.convert("run", "clean.ply", clean=True)
    assert kept_fractions(parts, "clean.ply")["glare"] == 1


@pytest.mark.slow
def test_the_cameras_follow_an_object_that_the_scene_moves(cwd):
    write_run(
        cwd / "run", good_parts() | {"floater": part(clump(0.88 * run.POSITIONS[3], 0.004), 0.002, 0.5)}
    )
    moved = {"objects.capture.transform": {"scale": 30, "rotate": [80, 0, 10], "translate": [100, 0, 0]}}
    plain, other = (
        renderkit.convert("run", "a.ply", clean=True, overwrite=True, overrides=overrides)
        for overrides in ({}, moved)
    )
    assert plain["dropped"]["floaters"] == 40
    assert other["dropped"] == pytest.approx(plain["dropped"], abs=2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "cannot be read"),
        (lambda text: text.replace("90.0", "NaN"), "cannot be read"),
        (lambda text: text.replace("[96, 64]", "[96000, 64]"), "cannot be read"),
        (lambda text: text.replace("pinhole", "pin"), "cannot be read"),
        (lambda text: text.replace("48]", "48e3]"), "its cameras see few of its splats"),
    ],
)
def test_cameras_that_cannot_be_right_give_way_to_the_neighbours(cwd, damage, message):
    cameras = write_run(cwd / "run", parts := good_parts()) / "cameras.json"
    cameras.write_text(damage(cameras.read_text()))
    with pytest.warns(UserWarning, match=message):
        summary = renderkit.convert("run", "a.ply", clean=True)
    assert (summary["views"], summary["count"]) == (0, len(arrays_of(parts)["means"]))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 0), (500, 2000)])
def test_neighbours_find_the_same_faults_in_any_units(device, scale, offset):
    faults = {
        "invisible": part([0, 0.15, 0], 0.008, 0.001),
        "floaters": part([[0.3, 0.35, 0.1], [0, 40, 0], *clump([-0.3, 0.4, 0], 0.01, 19)], 0.01),
        # The second has one tip in the ball.
        "needles": part([[0, 0.15, 0], [0.15, 0, 0]], [[0.3, 0.002, 0.002], [0.15, 0.002, 0.002]]),
        "smears": part([0, 0, 0.15], [0.4, 0.3, 0.3], 0.2),
    }
    edge = part([0, -0.16, 0], [0.25, 0.001, 0.001])  # a needle that lies along the floor
    parts = good_parts() | {"edge": edge} | faults
    gaussians = gaussians_of(parts, device)
    masks = find_by_neighbors(
        gaussians._replace(means=scale * gaussians.means + offset, scales=scale * gaussians.scales)
    )
    names = np.concatenate([[name] * len(p["means"]) for name, p in parts.items()])
    for reason, mask in masks.items():
        np.testing.assert_array_equal(mask.cpu().numpy(), names == reason, reason)


def test_a_backdrop_keeps_its_clumps_and_the_subject_does_not():
    parts = good_parts() | {"walls": part(6 * run.fibonacci_sphere(600), 0.4)}
    parts["far tree"] = part(clump([0, 11, 0], 0.05, 20), 0.03)
    parts["floater"] = part(clump([0, 0.45, 0], 0.01, 20), 0.01)
    parts["outlier"] = part(clump([0, 60, 0], 0.05, 20), 0.03)
    parts["floor"] = part(parts["floor"]["means"] * [3, 1, 3], [0.09, 0.002, 0.09])
    names = np.concatenate([[name] * len(p["means"]) for name, p in parts.items()])
    floaters = find_by_neighbors(gaussians_of(parts))["floaters"].numpy()
    np.testing.assert_array_equal(floaters, np.isin(names, ["floater", "outlier"]))


@given(st.integers(0, 2**31), st.integers(1, 200), st.integers(1, 3))
def test_connected_components_match_scipy(device, seed, count, degree):
    rng, rows = np.random.RandomState(seed), np.arange(count)[:, None].repeat(degree, 1)
    neighbors = np.where(rng.uniform(size=rows.shape) < 0.5, rows, rng.randint(count, size=rows.shape))
    graph = coo_array((np.ones(rows.size), (rows.ravel(), neighbors.ravel())), (count, count))
    expected = csgraph.connected_components(graph, directed=False)[1]
    lowest = np.unique(expected, return_index=True)[1]
    assert connected_components(torch.tensor(neighbors, device=device)).tolist() == lowest[expected].tolist()


def test_count_beats_chance_on_a_real_object(cwd, shared):
    path = shared / "data/splats/dog.ply"
    renderkit.convert(path, "half.ply", count=7500)
    write_splats(
        cwd / "chance.ply", read_splats(path).select(np.random.RandomState(0).permutation(15105)[:7500])
    )
    camera = {"camera": {"position": [0, 0.1, 0.5], "look_at": [0, -0.06, 0]}, "image.size": [128, 128]}
    whole, half, chance = (
        renderkit.load(one, overrides=camera).render().color for one in (path, "half.ply", "chance.ply")
    )
    assert psnr(half, whole) > psnr(chance, whole) + 0.5


@pytest.mark.parametrize("means", [[[0, 0, 0]], [[0, 0, 0], [9, 9, 9]], [[1, 2, 3]] * 300])
def test_few_or_coincident_splats_are_left_alone(cwd, means):
    renderkit.load({"objects": {"a": {"type": "gaussians3d", "means": means}}}).save("in.ply")
    assert renderkit.convert("in.ply", "a.ply", clean=True)["count"] == len(means)
    assert renderkit.convert("in.ply", "b.ply", clean=True, count=1)["count"] == 1


@given(st.integers(0, 2**31), st.integers(1, 300), st.sampled_from([1e-30, 1e-8, 1, 1e8, 1e30]))
def test_extreme_values_are_counted_like_any_others(cwd, seed, count, magnitude):
    splats, rng = random_splats(count, 0), np.random.RandomState(seed)
    for array in (splats.means, splats.scales):
        array[rng.uniform(size=count) < rng.uniform()] *= magnitude
    splats.quats[:-1][:2] = 0
    splats.opacities[-1] = 1
    write_splats(cwd / "in.ply", splats)
    summary = renderkit.convert("in.ply", "out.ply", clean=True, count=50, overwrite=True)
    assert summary["count"] == min(50, summary["count"] + summary["dropped"]["count"])
    assert summary["count"] + sum(summary["dropped"].values()) == count


def test_a_real_splat_loses_planted_floaters_and_little_else(cwd, shared):
    dog, rng = read_splats(shared / "data/splats/dog.ply"), np.random.RandomState(0)
    center, size = np.median(dog.means, 0), np.ptp(dog.means, axis=0).max()
    planted = center + size * rng.uniform(1, 1.5, (100, 1)) * run.fibonacci_sphere(100)
    planted = np.concatenate([planted, planted[0] + rng.normal(0, 0.02 * size, (100, 3))])  # and a clump
    block = {"type": "gaussians3d", "up": "-y", **part(planted, size * rng.uniform(0.002, 0.02, (200, 1)))}
    objects = {"dog": {"type": "gaussians3d", "file": str(shared / "data/splats/dog.ply")}, "planted": block}
    renderkit.load({"objects": objects}).save("in.ply")
    renderkit.convert("in.ply", "out.ply", clean=True)
    cleaned = read_splats(Path("out.ply"))
    is_planted = np.linalg.norm(cleaned.means - center, axis=1) > 0.9 * size
    assert not is_planted.any()
    assert (~is_planted).sum() > 0.999 * dog.count


@pytest.mark.parametrize("has_cameras", [True, False])
def test_count_keeps_what_shows(cwd, device, has_cameras):
    hidden = part(0.05 * run.fibonacci_sphere(1000), 0.01 if has_cameras else 0.0005, 1.0)
    parts = good_parts() | {"hidden": hidden}
    write_run(cwd / "run", parts)
    if not has_cameras:
        (cwd / "run/cameras.json").unlink()
    count = len(arrays_of(good_parts())["means"]) - 100
    summary = renderkit.convert("run", "a.ply", count=count, device=device)
    assert (summary["count"], summary["dropped"]["count"], summary["views"]) == (
        count,
        1100,
        14 * has_cameras,
    )
    assert kept_fractions(parts, "a.ply")["hidden"] < 0.15
    assert kept_fractions(parts, "a.ply")["ball"] > 0.75


def test_count_comes_after_the_crop_and_is_no_more_than_there_is(cwd):
    write_run(cwd / "run", good_parts())
    ball = {"crop_sphere": [0, 0, 0, 0.155]}
    assert renderkit.convert("run", "a.ply", count="1k", **ball)["count"] == 1000
    assert renderkit.convert("run", "b.ply", count="1M", **ball)["count"] == 1200


@given(st.lists(st.integers(0, 10**8), min_size=1, max_size=6), st.integers(1, 10**8))
def test_inputs_share_the_count_in_proportion(counts, limit):
    shares, total = _shares(counts, limit), sum(counts)
    assert sum(shares) == min(total, limit)
    assert all(
        share <= count and abs(share - count * min(limit / (total or 1), 1)) <= 1
        for share, count in zip(shares, counts, strict=True)
    )


def test_progress_is_reported_and_an_interrupt_writes_nothing(cwd):
    write_run(cwd / "run", good_parts())

    def interrupt(done, stage):
        assert stage and 0 <= done <= 1
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), torch.inference_mode():
        renderkit.convert("run", "a.ply", clean=True, progress=interrupt)
    assert list(cwd.iterdir()) == [cwd / "run"]
