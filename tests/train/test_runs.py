"""Repeating, stopping and resuming a fit, and what it leaves in its folder."""

import errno
import json
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import metrics

import renderkit
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.io.tensors import read_tensors, write_tensors
from renderkit.ops.native import choose_device
from renderkit.train import trainer
from renderkit.train.backend import Backend
from renderkit.train.config import fit_overrides
from renderkit.train.run import callbacks
from renderkit.train.run.folder import RunFolder
from renderkit.train.runner import run_fit
from renderkit.train.strategies import strategy_values
from renderkit.train.strategies.image import Gaussians2DStrategy
from tests import sample_images
from tests.callbacks import listening

LOSSES = ["l2", "l1=0.8,ssim=0.2"]


def same_parameters(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.parameters(), b.parameters(), strict=True))


def log_of(run):
    return [json.loads(line) for line in Path(run, "log.jsonl").read_text().splitlines()]


def fit_until(step, action, target, device, **options):
    """Calls `action` once the fit has taken that many steps."""

    pending = [action]

    def listen(progress):
        if progress.step >= step and pending:
            pending.pop()()

    overrides, folder = fit_overrides("{}", **options), RunFolder(Path("broken"))
    with mock.patch.object(trainer, "CHUNK_SECONDS", 0):
        return run_fit(target, overrides, choose_device(device), folder, extensions=listening(listen))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_seed_gives_the_same_bits(device, loss):
    first, again, other = (
        renderkit.fit(sample_images.photo(), device=device, steps=60, seed=seed, loss=loss).scene
        for seed in (1, 1, 2)
    )
    assert same_parameters(first, again)
    assert not same_parameters(first, other)


def test_the_fused_fit_ignores_the_thread_count():
    threads, scenes = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            scenes.append(
                renderkit.fit(sample_images.photo(501, 333), device="cpu", steps=50, count=40_001).scene
            )
    finally:
        torch.set_num_threads(threads)
    assert same_parameters(*scenes)


@pytest.mark.parametrize("loss", LOSSES)
def test_how_steps_are_cut_into_calls_changes_nothing(device, loss, monkeypatch):
    whole = renderkit.fit(sample_images.photo(), device=device, steps=70, loss=loss).scene
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)
    assert same_parameters(
        whole, renderkit.fit(sample_images.photo(), device=device, steps=70, loss=loss).scene
    )


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "step"), [("l2", 1), ("l2", 20), ("l2", 100), ("l2", 170), (LOSSES[1], 50)])
def test_an_interrupted_run_resumes_to_the_same_bits(device, target, loss, step):
    options = {"steps": 240 if loss == "l2" else 80, "count": 700, "loss": loss, "seed": 3}
    renderkit.fit(target, "whole", device=device, **options)
    stopped = fit_until(step, lambda: signal.raise_signal(signal.SIGINT), target, device, **options).summary
    assert stopped["stopped"] == "interrupted"
    assert step <= stopped["steps"] < options["steps"]
    assert renderkit.load("broken").render().color.shape == (64, 96, 3)

    renderkit.fit(target, "broken", device=device, resume=True)
    for name in ("model.safetensors", "render.png"):
        assert Path("broken", name).read_bytes() == Path("whole", name).read_bytes()
    assert [line["step"] for line in log_of("broken")] == [line["step"] for line in log_of("whole")]


def test_a_crashed_run_resumes_from_its_last_checkpoint(device, target, monkeypatch):
    whole = renderkit.fit(target, device=device, steps=100).scene
    monkeypatch.setattr(callbacks, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(ZeroDivisionError):
        fit_until(50, lambda: 1 / 0, target, device, steps=100)
    assert same_parameters(whole, renderkit.fit(target, "broken", device=device, resume=True).scene)
    assert [line["step"] for line in log_of("broken")] == [1, *range(10, 101, 10)]


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]])
def test_a_folder_takes_one_fit_at_a_time(cli, target, flags):
    def intrude():
        outcome = cli("fit", target, "-o", "broken", *flags)
        assert outcome.code == 2 and "broken: another fit is running there" in outcome.err
        with pytest.raises(ValueError, match="another fit is running"):  # one that had passed that check
            fit_until(1, None, target, "cpu", steps=5)

    assert fit_until(10, intrude, target, "cpu", steps=20).summary["steps"] == 20
    assert [line["step"] for line in log_of("broken")] == [1, 10, 20]
    assert renderkit.fit(target, "broken", steps=5, overwrite=True).summary["steps"] == 5


def test_a_file_system_without_locks_takes_a_fit(target):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        assert renderkit.fit(target, "run", steps=5).summary["steps"] == 5


def test_resuming_refuses_another_fit(target):
    first = renderkit.fit(target, "run", steps=10)
    with pytest.raises(ValueError, match="was begun with steps 10, not 20"):
        renderkit.fit(target, "run", steps=20, resume=True)
    with pytest.raises(ValueError, match="another target"):
        renderkit.fit(sample_images.photo(seed=1), "run", resume=True)
    assert same_parameters(first.scene, renderkit.fit(target, "run", resume=True).scene)


@pytest.mark.parametrize("loss", ["l2", "l1"])
def test_psnr_stops_early_and_a_higher_one_goes_on(device, target, loss):
    early = renderkit.fit(target, "run", device=device, steps=400, psnr=33, loss=loss).summary
    assert early["stopped"] == "psnr"
    assert early["steps"] < 300
    assert early["psnr"] >= 33
    assert (
        renderkit.fit(target, "run", device=device, psnr=30, resume=True).summary["steps"] == early["steps"]
    )
    later = renderkit.fit(target, "run", device=device, psnr=38, resume=True).summary
    assert later["steps"] > early["steps"]
    assert later["psnr"] >= 38


def test_time_spreads_the_schedule_over_the_time_given(device, target, monkeypatch):
    """On a clock that only steps advance, a millisecond each."""
    now, advance = [0.0], Backend.advance

    def timed_advance(self, progress, measured=()):
        now[0] += len(progress) / 1000
        return advance(self, progress, measured)

    by_steps = renderkit.fit(target, device=device, steps=300, count=900).summary
    monkeypatch.setattr(Backend, "advance", timed_advance)
    monkeypatch.setattr(trainer.time, "perf_counter", lambda: now[0])
    by_time = renderkit.fit(target, device=device, time=0.3, count=900).summary
    assert (by_time["stopped"], by_time["steps"], by_time["count"]) == ("time", 300, 900)
    assert by_time["psnr"] == pytest.approx(by_steps["psnr"], abs=0.5)
    assert renderkit.fit(target, device=device, time=0.3, steps=40).summary["steps"] == 40


@pytest.mark.parametrize("channels", [[0], [0, 1], [0, 1, 2], [0, 1, 2, 0]])
def test_a_run_reproduces_and_its_scores_are_another_librarys(cli, device, channels):
    write_image(Path("target.png"), ImageBuffer(sample_images.photo()[..., channels]))
    summary = cli("fit", "target.png", "-o", "run", "--steps", 100, "--device", device, "--json").json
    assert json.loads(Path("run/summary.json").read_text()).items() <= summary.items()
    for source in ("run", "run/scene.yaml", "run/model.safetensors"):
        assert cli("render", source, "--device", device).code == 0
        assert Path("out.png").read_bytes() == Path("run/render.png").read_bytes()

    target, result = (np.atleast_3d(Image.open(name)) for name in ("target.png", "run/render.png"))
    assert result.shape == target.shape
    assert summary["psnr"] == pytest.approx(metrics.peak_signal_noise_ratio(target, result), abs=1e-4)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    assert summary["ssim"] == pytest.approx(
        metrics.structural_similarity(target, result, **options), abs=1e-4
    )
    assert summary["fit_psnr"] > 38
    assert read_image(Path("run/compare.png")).size == (3 * 96, 64)
    assert read_image(Path("run/curves.png")).pixels.std() > 0
    assert list(log_of("run")[-1]) == ["step", "seconds", "loss", "psnr", "count"]


def test_a_float_target_is_also_written_as_floats(cwd, device):
    picture = sample_images.photo() * 50
    write_image(cwd / "bright.exr", ImageBuffer(picture, is_float=True))
    renderkit.fit("bright.exr", "run", device=device, steps=200)
    assert np.abs(read_image(cwd / "run/render.exr").pixels - picture).mean() < 0.5


def test_a_scene_fits_only_what_it_names(scene_file, device):
    dots = "image: {size: 48x32, background: white}\nobjects:\n  dots: {type: gaussians2d, scales: 4, %s}\n"
    truth = renderkit.load(
        scene_file(dots % "means: [[14, 12], [33, 20]], colors: [red, blue]", "truth.yaml")
    )
    write_image(Path("truth.png"), ImageBuffer(truth.render().color.detach().cpu().numpy()))
    fit = "fit: {target: truth.png, optimize: [objects.dots.means, '*.colors'], steps: 500}"
    guess = scene_file(dots % "means: [[17, 14], [30, 17]], colors: [grey, grey]" + fit)
    renderkit.fit(guess, "run", device=device)
    dots = renderkit.load("run", device="cpu").objects["dots"]
    torch.testing.assert_close(dots.means, torch.tensor([[14.0, 12], [33, 20]]), atol=0.05, rtol=0)
    torch.testing.assert_close(dots.colors, torch.tensor([[1.0, 0, 0], [0, 0, 1]]), atol=0.02, rtol=0)
    assert dots.scales.unique().tolist() == [4]
    with pytest.raises(ValueError, match=r"names no parameter; did you mean 'objects\.dots\.means'"):
        renderkit.fit(guess, overrides={"fit.optimize": "objects.dots.mean"})
    with pytest.raises(ValueError, match="another target, mask or scene"):
        renderkit.fit(guess, "run", resume=True, overrides={"objects.dots.means.0": [1, 1]})


@pytest.mark.parametrize(
    "block", ["size: 1x1, means: [0.3, 0.5], scales: 0.05", "means: [20.5, 30.5], scales: 0.3"]
)
def test_a_scene_that_is_already_right_stays_so(scene_file, block):
    path = scene_file(f"image: {{size: 64x64}}\nobjects: {{a: {{type: gaussians2d, {block}}}}}")
    write_image(Path("own.png"), ImageBuffer(renderkit.load(path).render().color.detach().cpu().numpy()))
    assert renderkit.fit(path, steps=200, overrides={"fit.target": "own.png"}).summary["psnr"] > 65


@pytest.mark.parametrize(
    "damage",
    [
        lambda state, header: header.update(options=[1]),
        lambda state, header: header.update(step="a"),
        lambda state, header: header.pop("log"),
        lambda state, header: state.pop("moments"),
        lambda state, header: state.update(moments=state["moments"][:1]),
    ],
    ids=["options", "step", "no log", "no array", "shape"],
)
def test_a_damaged_checkpoint_is_named(cli, target, damage):
    cli("fit", target, "--count", 50, "--steps", 5)
    state, header = read_tensors(path := Path("runs/photo/checkpoint.safetensors"), "checkpoint")
    damage(state, header)
    write_tensors(path, state, "checkpoint", header)
    outcome = cli("fit", target, "--resume")
    assert outcome.code == 2 and f"{path}: is damaged" in outcome.err


def test_a_strategy_that_has_gained_a_key_resumes(target):
    def older(strategy):
        return {key: value for key, value in strategy_values(strategy).items() if "subpixel" not in key}

    options = {"strategy": Gaussians2DStrategy(), "steps": 20, "count": 50}
    with mock.patch("renderkit.train.runner.strategy_values", older):
        renderkit.fit(target, "run", callbacks=[lambda trainer, _: trainer.stop()], **options)
    assert renderkit.fit(target, "run", resume=True, **options).summary["steps"] == 20
    with pytest.raises(ValueError, match=r"was begun with strategy\.hold"):
        renderkit.fit(target, "run", resume=True, **options | {"strategy": Gaussians2DStrategy(hold=0.3)})
