import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import renderkit
from renderkit.io.images.reader import read_image
from renderkit.train import trainer
from renderkit.train.config import fit_overrides
from renderkit.train.run import callbacks
from renderkit.train.run.folder import FRAMES, RunFolder
from renderkit.train.runner import run_fit
from tests.callbacks import listening

SMALL = {"count": 100, "steps": 30}
DOT = """
image: {size: 96x64, background: transparent}
objects:
  dot: {type: gaussians2d, means: [[20, 20]], scales: 4, colors: red, alphas: 1}
fit: {target: photo.png, steps: 600}
"""


def read_frames(path):
    with Image.open(path) as gif:
        return [np.asarray(frame.convert("RGB")) / 255 for frame in ImageSequence.Iterator(gif)]


@pytest.mark.slow
def test_it_runs_from_the_start_values_to_the_result_over_a_checkerboard(device, target, scene_file):
    scene = scene_file(DOT)
    start = renderkit.load(scene, device="cpu").render().alpha.detach().numpy()
    renderkit.fit(scene, "run", timelapse="fit.gif", device=device)
    frames = read_frames("fit.gif")
    assert 115 <= len(frames) <= 120
    assert set(frames[0][start == 0].round(1).flat) == {0.6, 0.8}
    assert np.allclose(frames[0][start > 0.95], [1, 0, 0], atol=0.06)
    assert np.abs(frames[-1] - read_image(Path("run/render.png")).over_checkerboard().pixels).mean() < 0.02
    assert not Path("run", FRAMES).exists()


@pytest.mark.parametrize("kind", ["gaussians2d", "spheres"])
def test_it_changes_neither_the_bits_nor_the_log(device, target, kind):
    for run, video in (("plain", False), ("filmed", "fit.gif")):
        renderkit.fit(target, run, type=kind, timelapse=video, device=device, **SMALL)
    plain, filmed = (RunFolder(Path(run)).read_checkpoint() for run in ("plain", "filmed"))
    np.testing.assert_equal(plain.state, filmed.state)
    assert [line["loss"] for line in plain.log] == [line["loss"] for line in filmed.log]


def test_its_time_is_not_the_fits(target, monkeypatch):
    lost, clock, write = [], time.perf_counter, callbacks.write_image
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(lost))
    monkeypatch.setattr(callbacks, "write_image", lambda *given: (lost.append(100), write(*given)))
    assert renderkit.fit(target, timelapse="fit.gif", **SMALL).summary["fit_seconds"] < 100
    assert len(read_frames("fit.gif")) == 31


def test_a_large_image_is_downscaled(cwd):
    renderkit.fit(torch.zeros(20, 2048), timelapse="fit.gif", count=10, steps=2)
    assert read_frames("fit.gif")[0].shape == (10, 1024, 3)


def kill():
    raise SystemError


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_seconds", [0, 1e9])
@pytest.mark.parametrize("stop", [kill, lambda: signal.raise_signal(signal.SIGINT)])
def test_an_interrupted_fit_resumes_to_the_same_video(target, monkeypatch, stop, checkpoint_seconds):
    monkeypatch.setattr(callbacks, "CHECKPOINT_SECONDS", checkpoint_seconds)
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)
    options, cpu = fit_overrides("{}", **SMALL), torch.device("cpu")

    def listen(progress):
        if progress.step == 20:
            stop()

    try:
        run_fit(
            target,
            options,
            cpu,
            RunFolder(Path("broken")),
            video=Path("broken.gif"),
            extensions=listening(listen),
        )
        assert 20 < len(read_frames("broken.gif")) < 30
    except SystemError:
        assert not Path("broken.gif").exists()
    renderkit.fit(target, timelapse="whole.gif", device="cpu", **SMALL)
    for video in (False, "broken.gif"):  # the second time, it has finished
        renderkit.fit(target, "broken", resume=True, timelapse=video, device="cpu", **SMALL)
        assert Path("broken.gif").read_bytes() == Path("whole.gif").read_bytes()


@pytest.mark.slow
def test_each_run_gets_a_video_which_overwrite_removes(cli, target):
    av = pytest.importorskip("av")
    Path("other.png").write_bytes(target.read_bytes())
    assert cli("fit", target, "other.png", "--steps", 5, "--timelapse").code == 0
    for run in ("photo", "other"):
        with av.open(f"runs/{run}/timelapse.mp4") as video:
            assert len(list(video.decode())) == 6
    assert cli("fit", target, "--steps", 5, "--overwrite").code == 0
    assert not list(Path("runs/photo").glob("*timelapse*"))
    assert "had finished" in cli("fit", target, "--resume", "--timelapse").err


def test_the_flag_leaves_the_target_that_follows_it(cli, target):
    pytest.importorskip("av")
    assert cli("fit", "--timelapse", target, "--steps", 2).code == 0
    assert Path("runs/photo/timelapse.mp4").exists()


def test_a_named_file_needs_no_flag(cli, target):
    assert cli("fit", "--timelapse-file", "fit.gif", target, "--steps", 2).code == 0
    assert len(read_frames("fit.gif")) == 3


@pytest.mark.parametrize(
    "words",
    [
        "photo.png --timelapse mine.gif",
        "--timelapse mine.gif photo.png --overwrite",
        "photo.png --timelapse=mine.gif",
        "photo.png --timelapse new.MP4",
    ],
)
def test_a_video_after_the_flag_is_refused_and_not_fitted(cli, cwd, target, words):
    Image.open(target).save("mine.gif")
    before = {path: path.read_bytes() for path in cwd.iterdir()}
    outcome = cli("fit", *words.split())
    assert outcome.code == 2 and "--timelapse-file" in outcome.err
    assert {path: path.read_bytes() for path in cwd.iterdir()} == before


@pytest.mark.slow
def test_gifs_can_be_targets_with_the_flag(cli, target):
    pytest.importorskip("av")
    Image.open(target).save("other.gif")
    assert len(cli("fit", target, "other.gif", "--timelapse", "--steps", 2, "--json").json["runs"]) == 2


def test_what_cannot_be_written_is_refused_before_any_work(cli, target, monkeypatch):
    Image.open(target).save("photo.gif")
    for arguments, message in [
        ((target, "--timelapse-file", "fit.avi"), "a .mp4 or a .gif"),
        ((target, "--timelapse-file", "runs/photo/.timelapse/fit.gif"), "is the fit's own, and is removed"),
        ((target, "photo.gif", "--timelapse-file", "fit.gif"), "only with one target"),
        (("photo.gif", "--timelapse-file", "photo.gif", "--overwrite"), "would replace this input"),
    ]:
        outcome = cli("fit", *arguments)
        assert outcome.code == 2
        assert message in outcome.err
    with pytest.raises(ValueError, match="needs a path"):
        renderkit.fit(target, timelapse=True)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install 'renderkit[video]'; or write a .gif" in cli("fit", target, "--timelapse").err
    assert not Path("runs").exists()
