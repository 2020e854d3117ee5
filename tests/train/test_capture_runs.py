"""A capture's run that is stopped, killed or starved, and runs that several ranks share."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import pytest
import torch

import renderkit
from renderkit.train import trainer
from renderkit.train.run import callbacks
from renderkit.train.run.folder import RunFolder
from renderkit.train.step import AdamBackend
from tests.captures import write_capture
from tests.train.test_runs import fit_until

pytestmark = pytest.mark.usefixtures("cwd", "one_thread")

OPTIONS = {"steps": 120, "count": 700}
FLAGS = ["capture", "--device", "cpu", "--steps", "120", "--count", "700"]
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1"}


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def same_files(first, second, *names):
    return all(Path(first, name).read_bytes() == Path(second, name).read_bytes() for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({}, 1),
        ({}, 47),
        ({"refine": "poses,exposure"}, 31),
        ({"type": "spheres"}, 60),
        ({"type": "points"}, 20),
        ({"type": "mvp", "count": 60}, 9),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_bits(options, step):
    capture, options = write_capture(points=False, alpha=step == 47), OPTIONS | options
    renderkit.fit(capture, "whole", device="cpu", **options)
    stopped = fit_until(step, lambda: signal.raise_signal(signal.SIGINT), capture, "cpu", **options).summary
    assert stopped["stopped"] == "interrupted" and step <= stopped["steps"] < options["steps"]
    renderkit.fit(capture, "broken", device="cpu", resume=True)
    assert same_files("whole", "broken", "model.safetensors", "cameras.json", "render.png")


def test_a_run_resumes_on_any_device_and_refuses_other_photos(device):
    capture = write_capture()
    whole = renderkit.fit(capture, device="cpu", **OPTIONS).summary
    fit_until(60, lambda: signal.raise_signal(signal.SIGINT), capture, device, **OPTIONS)
    resumed = renderkit.fit(capture, "broken", device="cpu", resume=True).summary
    assert resumed["psnr"] == pytest.approx(whole["psnr"], abs=1.5)
    Path("capture/images/003.png").write_bytes(Path("capture/images/004.png").read_bytes())
    with pytest.raises(ValueError, match="another target"):
        renderkit.fit(capture, "broken", resume=True)


def test_the_thread_count_changes_no_bit():
    renderkit.fit(write_capture(), "one", device="cpu", steps=40, count=5000)
    torch.set_num_threads(3)
    renderkit.fit("capture", "three", device="cpu", steps=40, count=5000)
    assert same_files("one", "three", "splats.ply")


# Kills itself just before the nth file takes its place, with a checkpoint after every few steps.
KILLED = """
import itertools, os, pathlib, signal, sys
from renderkit import cli
from renderkit.train import trainer
from renderkit.train.run import callbacks
callbacks.CHECKPOINT_SECONDS = trainer.CHUNK_SECONDS = 0
replace, calls = pathlib.Path.replace, itertools.count(1)
def fatal(path, to):
    if to.name == sys.argv[1] and next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, to)
pathlib.Path.replace = fatal
cli.main(sys.argv[3:])
"""


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(cli):
    write_capture()
    assert cli("fit", *FLAGS, "-o", "whole").code == 0
    # Before the second checkpoint there is one that holds only the settings.
    moments = [("checkpoint.safetensors", "2"), ("checkpoint.safetensors", "9"), ("splats.ply", "1")]
    for moment, flags in zip(moments, [FLAGS, FLAGS[:3], FLAGS[:3]], strict=True):
        command = [sys.executable, "-c", KILLED, *moment, "fit", *flags, "-o", "broken", "--resume"]
        assert subprocess.run(command, env=ONE_THREAD, capture_output=True).returncode == -signal.SIGKILL
    assert cli("fit", *FLAGS[:3], "-o", "broken", "--resume").code == 0
    assert same_files("whole", "broken", "model.safetensors", "splats.ply", "cameras.json")
    assert names_in("broken") == names_in("whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("memory", "out of memory"),
        ("checkpoint", "checkpoint.safetensors: No space"),
        ("log", "log.jsonl: No space"),
    ],
)
def test_running_out_of_memory_or_disk_keeps_the_checkpoint(cli, monkeypatch, fault, message):
    write_capture()
    assert cli("fit", *FLAGS, "-o", "whole").code == 0
    densify = AdamBackend.densify

    def starved(self, *arguments):
        if self.stage == 3 and fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        elif self.stage == 3 and fault == "checkpoint":
            patch.setattr(Path, "touch", lambda temporary, _mode: temporary.symlink_to("/dev/full"))
        elif self.stage == 3:
            Path("run/log.jsonl").unlink()
            Path("run/log.jsonl").symlink_to("/dev/full")
        densify(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(callbacks, "CHECKPOINT_SECONDS", 0)
        patch.setattr(trainer, "CHUNK_SECONDS", 0)
        patch.setattr(AdamBackend, "densify", starved)
        outcome = cli("fit", *FLAGS, "-o", "run")
    assert outcome.code == 3 and message in outcome.err and "keeps its last checkpoint" in outcome.err
    assert RunFolder(Path("run")).read_checkpoint().step > 20
    assert cli("fit", "capture", "--device", "cpu", "-o", "run", "--resume").code == 0
    assert same_files("whole", "run", "splats.ply")


def torchrun(*arguments):
    """Two ranks on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", "renderkit"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]
    environment = {**ONE_THREAD, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def summary_of(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return json.loads(out)


@pytest.mark.slow
def test_two_ranks_match_one_that_saw_as_many_views(device):
    """As a mean over seeds: one seed's difference varies by 0.3 dB, and on CUDA from run to run too."""
    write_capture()
    differences = []
    for seed in range(3):
        one, half = (
            renderkit.fit("capture", device=device, steps=steps, count=1500, seed=seed).summary
            for steps in (80, 40)
        )
        flags = ["--device", device, "--steps", 40, "--count", 1500, "--seed", seed, "--json"]
        two = summary_of(
            torchrun("fit", "capture", "-o", seed, *flags, "--timelapse-file", f"{seed}/fit.gif")
        )
        assert (two["ranks"], two["steps"], two["count"]) == (2, 40, 1500)
        assert two["psnr"] > half["psnr"] + 1
        assert Path(f"{seed}/fit.gif").exists()
        differences.append(two["psnr"] - one["psnr"])
    assert fmean(differences) > -0.3


@pytest.mark.slow
def test_ranks_stop_together_and_resume_to_the_same_bits():
    write_capture()
    flags = ["fit", "capture", "--device", "cpu", "--steps", 500, "--count", 700, "--json"]
    summary_of(torchrun(*flags, "-o", "whole"))
    process, log = torchrun(*flags, "-o", "broken"), Path("broken/log.jsonl")
    while process.poll() is None and not (log.exists() and log.read_text()):
        time.sleep(0.01)
    process.terminate()
    assert json.loads(process.communicate(timeout=600)[0])["stopped"] == "interrupted"
    with pytest.raises(ValueError, match="was begun with ranks 2, not 1"):
        renderkit.fit("capture", "broken", resume=True)
    summary_of(torchrun(*flags, "-o", "broken", "--resume"))
    assert same_files("whole", "broken", "splats.ply")


@pytest.mark.slow
def test_targets_are_shared_out(cli):
    write_capture()
    targets = ["capture/images/000.png", "capture", "capture/images/001.png"]
    flags = ["fit", *targets, "--device", "cpu", "--steps", 20, "--count", 500, "--json"]
    shared, alone = summary_of(torchrun(*flags, "-o", "two")), cli(*flags, "-o", "one").json
    assert [run["output"] for run in shared["runs"]] == ["two/000", "two/capture", "two/001"]
    assert [run["psnr"] for run in shared["runs"]] == [run["psnr"] for run in alone["runs"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["%d.png", "turn.gif"])
def test_frames_are_shared_out(cli, root, name):
    flags = [
        "render",
        root / "configs/caffeine.yaml",
        "--device",
        "cpu",
        "--orbit",
        1,
        "--fps",
        5,
        "--size",
        "40x30",
    ]
    assert summary_of(torchrun(*flags, "-o", f"two/{name}", "--json"))["frames"] == 5
    assert cli(*flags, "-o", f"one/{name}").code == 0
    assert names_in("two") == names_in("one")
    assert same_files("one", "two", *names_in("one"))
