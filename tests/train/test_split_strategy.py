"""The default strategy for 3D Gaussians on a capture."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

import renderkit
from renderkit import ops
from renderkit.train import Dataset, SplitStrategy, Trainer, TrainView, initialize
from renderkit.train.pyramid import downscale
from renderkit.train.strategies.split import split
from tests import captures
from tests.agreement import assert_near
from tests.captures import write_capture

pytestmark = pytest.mark.usefixtures("cwd", "one_thread")


@given(st.lists(st.integers(2, 9), min_size=1, max_size=4), st.integers(0, 99))
def test_children_keep_their_parents_mean_and_its_variance_along_the_longest_axis(device, counts, seed):
    rng, parents = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    means, quats = rng.normal(size=(len(counts), 3)), rng.normal(size=(len(counts), 4))
    scales, opacities = rng.uniform(0.1, 1, (len(counts), 3)), rng.uniform(0.1, 0.9, len(counts))
    arrays = {"means": means, "quats": quats, "scales": scales, "opacities": opacities}
    rows = {
        key: torch.tensor(array[parents], dtype=torch.float32, device=device) for key, array in arrays.items()
    }
    children = split(
        rows, *(torch.tensor(array, device=device) for array in (parents, np.array(counts)[parents]))
    )
    for parent, count in enumerate(counts):
        own = {key: array.cpu().double().numpy()[parents == parent] for key, array in children.items()}
        longest = scales[parent].argmax()
        local = Rotation.from_quat(np.roll(quats[parent], -1)).inv().apply(own["means"] - means[parent])
        assert np.abs(local.mean(0)).max() < 1e-5 and np.abs(np.delete(local, longest, 1)).max() < 1e-5
        variance = local[:, longest].var() + own["scales"][0, longest] ** 2
        assert variance == pytest.approx(scales[parent, longest] ** 2, rel=1e-4)
        assert (1 - own["opacities"]) ** count**0.5 == pytest.approx(1 - opacities[parent], rel=1e-4)


@pytest.mark.parametrize(
    ("side", "factors"), [(2000, [4, 8**0.5, 2, 2**0.5, 1]), (400, [2, 2, 2**0.5, 2**0.5, 1]), (200, [1] * 5)]
)
def test_the_resolution_rises_from_no_less_than_the_least_side(side, factors):
    progress = [0, 0.15, 0.3, 0.5, 0.55]
    assert [SplitStrategy().downscale_at(one, side) for one in progress] == pytest.approx(factors)


@pytest.mark.parametrize("factor", [2**0.5, 4])
def test_a_downscaled_view_is_pillows_and_its_camera_sees_the_same(device, factor):
    pixels = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    camera = captures.camera(captures.viewmats()[0])
    small = downscale(TrainView(torch.tensor(pixels, device=device), camera=camera), factor)
    size = small.camera.width, small.camera.height
    assert size == (round(64 / factor), round(48 / factor)) and small.image.dtype == torch.uint8
    wanted = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR), int)
    assert np.abs(small.image.cpu().numpy() - wanted).max() <= 1
    ray = torch.tensor([0.1, -0.2, 1])
    assert_near(
        (small.camera.K @ ray)[:2] / torch.tensor(size), (camera.K @ ray)[:2] / torch.tensor([64, 48]), 1e-6
    )


def test_what_a_mask_hides_does_not_leak_into_a_downscaled_view(device):
    mask = (torch.rand(48, 64, generator=torch.Generator().manual_seed(0)) > 0.5).to(
        device, torch.uint8
    ) * 255
    image = torch.where(mask[..., None] > 0, 100, 255).expand(-1, -1, 3).to(torch.uint8)
    small = downscale(TrainView(image, mask, captures.camera(np.eye(4))), 4)
    assert small.image.unique().tolist() == [100] and small.mask.float().mean().item() == pytest.approx(
        128, abs=6
    )


def test_coarse_steps_train_and_a_custom_loss_sees_whole_photos(device):
    options = {"steps": 150, "count": 1200, "device": device, "strategy": {"min_coarse_side": 24}}
    assert renderkit.fit(write_capture(), **options).summary["psnr"] > 28
    sizes = set()

    def l1(out, view):
        sizes.add(view.image.shape[:2])
        return (out.color - view.image).abs().mean()

    renderkit.fit("capture", **options | {"steps": 5, "loss": l1})
    assert sizes == {(48, 64)}


def exposed_capture(gains, folder="capture"):
    def render_photo(index, viewmat):
        return gains[index] * captures.render_view(captures.camera(viewmat))

    return write_capture(folder, render_photo=render_photo)


def gains_of(run):
    cameras = json.loads(Path(run, "cameras.json").read_text())["cameras"]
    return np.array([one["gain"] for one in cameras]), np.array([one["held_out"] for one in cameras])


@pytest.mark.slow
def test_each_photos_exposure_and_white_balance_are_found_and_the_model_has_their_mean(device):
    true = np.exp(np.random.default_rng(0).normal(0, 0.1, (captures.VIEWS, 3)))
    is_trained = np.arange(captures.VIEWS) % 8 > 0
    true[~is_trained] = mean = np.exp(np.log(true[is_trained]).mean(0))
    options = {"steps": 1600, "count": 1500, "device": device}
    summary = renderkit.fit(exposed_capture(true), "run", **options).summary
    gains, held_out = gains_of("run")
    assert (held_out == ~is_trained).all()
    assert np.log(gains * mean / true)[is_trained].std() < 0.05  # the SH explain some of it
    without = renderkit.fit("capture", strategy={"train_exposure": False}, **options).summary
    assert summary["psnr"] > without["psnr"] + 2 and "psnr_corrected" not in without


def test_held_out_photos_borrow_their_neighbors_exposure_and_lend_no_pixel():
    true = np.where(np.arange(captures.VIEWS) % 8 < 4, 1.0, 0.8)[np.arange(captures.VIEWS) - 6]
    options = {"steps": 200, "count": 800, "device": "cpu"}
    summary = renderkit.fit(exposed_capture(true), "run", **options).summary
    assert summary["psnr_corrected"] > summary["psnr"] + 0.5
    for model in ("run", "run/splats.ply"):
        scores = renderkit.evaluate(model, "capture", device="cpu")
        for key in ("psnr", "psnr_corrected"):
            assert scores[key] == pytest.approx(summary[key], abs=0.01)
    true[::8] = 0.3
    renderkit.fit(exposed_capture(true, "darker"), "other", **options)
    assert (gains_of("other")[0] == gains_of("run")[0]).all()


def test_no_scale_is_under_the_smallest_for_its_nearest_camera(device):
    data = Dataset.from_capture(write_capture(), device=device)
    thinnest = {}
    for min_scale in (0, 1.5):
        strategy, options = SplitStrategy(min_scale=min_scale), {"count": 1000, "steps": 150}
        scene = Trainer(
            initialize(data, strategy=strategy, **options), data, strategy=strategy, **options
        ).run()
        model = scene.objects["capture"]
        means, scales = (array.detach().cpu().numpy() for array in (model.means, model.scales))
        distances = np.linalg.norm(means[:, None] - data.camera_positions, axis=2).min(1)
        thinnest[min_scale] = (scales.min(1) / distances * max(captures.PINHOLE[:2])).min()
    assert thinnest[0] < 0.8 and thinnest[1.5] > 1.3  # a Gaussian moves after its bound is set


def sphere_before(color):
    """Level photos of a sphere, with one colour all round it."""
    angles = np.linspace(0, 2 * np.pi, captures.VIEWS, endpoint=False)
    poses = np.stack(
        [captures.look_at((3.5 * np.cos(a), 3.5 * np.sin(a), 0.3 * np.sin(5 * a))) for a in angles]
    )

    def render_photo(index, _):
        pixels = captures.render_view(captures.camera(poses[index]), alpha=True)
        return pixels[..., :3] * pixels[..., 3:] + (1 - pixels[..., 3:]) * np.array(color)

    return write_capture(poses=poses, render_photo=render_photo, alpha=True)


def test_a_sky_starts_far_in_discs_that_face_the_subject_and_renders_its_color(device):
    data = Dataset.from_capture(sphere_before([0.4, 0.6, 0.9]), device=device)
    model = (scene := initialize(data, count=3000)).objects["capture"]
    means, quats, scales = (
        array.detach().cpu().numpy() for array in (model.means, model.quats, model.scales)
    )
    is_sky = (distances := np.linalg.norm(means, axis=1)) > 8
    normals = Rotation.from_quat(np.roll(quats, -1, 1)).apply(np.eye(3)[scales.argmin(1)])
    assert is_sky.sum() == 200 and np.abs((normals * means).sum(1) / distances)[is_sky].min() > 0.999
    with torch.no_grad():
        corner = scene.render(camera=data.test[0].camera).color[:8, :8].mean((0, 1))
    assert corner.tolist() == pytest.approx([0.4, 0.6, 0.9], abs=0.15)


@pytest.mark.parametrize(("hidden_rows", "has_sky"), [(12, True), (30, False)])
def test_what_masks_hide_is_no_backdrop_and_an_objects_masks_mean_no_sky(hidden_rows, has_sky):
    mask = (torch.arange(48) >= hidden_rows)[:, None].expand(-1, 64)
    views = [TrainView(0.5 * mask[..., None].expand(-1, -1, 3), mask, captures.camera(np.eye(4)))]
    strategy = SplitStrategy().for_background(Dataset(views, device="cpu"), [0.0])
    assert strategy.random_background and bool(strategy.init_sky_fraction) == has_sky


def test_no_sky_starts_behind_the_ground(device):
    data = Dataset.from_capture(write_capture(), device=device)
    assert initialize(data, count=3000).objects["capture"].means.norm(dim=1).max() < 8


@pytest.mark.parametrize(("color", "background"), [([0, 0, 0], None), ([1, 1, 1], "white")])
def test_an_object_on_the_scenes_own_background_gets_no_backdrop(device, color, background):
    overrides = {"image.background": background} if background else {}
    result = renderkit.fit(sphere_before(color), steps=300, count=1000, device=device, overrides=overrides)
    camera = Dataset.from_capture("capture", device=device).test[0].camera
    with torch.no_grad():
        assert result.scene.render(camera=camera).alpha[:, :8].mean() < 0.2
    assert result.summary["psnr"] > 28 and result.scene.objects["capture"].means.abs().max() < 8


@pytest.mark.slow
def test_a_camera_above_the_photos_sees_the_subject_unveiled(device, shared):
    path = shared / "data/cases/captures/sky_stays_far"
    result = renderkit.fit(path, "run", steps=1000, count=3000, device=device)
    assert result.summary["psnr"] > 29
    scene = renderkit.load(
        {"objects": {"a": {"type": "gaussians3d", "file": "run/splats.ply", "up": "y"}}}, device=device
    )
    for angle in np.linspace(0, 2 * np.pi, 6, endpoint=False):
        position = [2.5 * np.cos(angle), 2.5 * np.sin(angle), 2]
        camera = ops.Camera.look_at(position, [0, 0, 0.3], "z", width=64, height=48, fov=50)
        with torch.no_grad():
            depth = scene.render(camera=camera).depth[12:36, 16:48]
        assert depth.min() > 1.6  # the subject is within 1.2 of the origin, which is 3.2 away


def test_mcmc_is_chosen_by_name_and_its_run_resumes_with_it(cli, at_step_10):
    flags = [write_capture(), "--count", 300, "--steps", 60, "--device", "cpu", "--json"]
    whole = cli("fit", *flags, "-o", "whole", "--set", "fit.strategy.name=mcmc").json
    assert whole["settings"]["strategy"]["noise_lr"] and "psnr_corrected" not in whole
    at_step_10(lambda: signal.raise_signal(signal.SIGINT))
    assert cli("fit", *flags, "-o", "run", "--set", "fit.strategy.name=mcmc").code == 130
    assert cli("fit", *flags, "-o", "run", "--resume").json["psnr"] == whole["psnr"]
