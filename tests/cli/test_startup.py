"""What the command does to its own process, and leaves alone in another's."""

import gc
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

from renderkit.cli import startup

DOT = "image: {size: 8x8}\nobjects: {dot: {type: gaussians2d, means: [4, 4]}}"


@pytest.mark.slow
def test_only_its_own_process_is_frozen_and_the_collector_still_runs(cli, scene_file):
    frozen = gc.get_freeze_count()
    assert cli("render", scene_file(DOT)).code == 0
    assert gc.get_freeze_count() <= frozen
    program = (
        "import gc; from renderkit.cli import program\n"
        "print(program(), gc.isenabled(), gc.get_freeze_count() > 0)"
    )
    command = [sys.executable, "-c", program, "render", "scene.yaml", "-q"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "0 True True\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "code", "last_line"),
    [("", 0, ""), ("--mask scene.yaml", 2, "error: "), ("--mask scene.yaml --debug", 1, "renderkit.errors")],
)
def test_the_process_ends_with_its_code_and_prints_nothing_more(target, scene_file, options, code, last_line):
    scene_file(DOT)
    command = [sys.executable, "-m", "renderkit", "fit", target, "--steps", "1", "-q", *options.split()]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == code
    assert outcome.stderr.splitlines()[-1].startswith(last_line) if code else not outcome.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("diff a.png b.png", 1),
        ("fit a.png b.png --steps 2", 0),
        ("fit c.png", 2),
        ("schema", 0),
        ("fit --help", 0),
        ("--version", 0),
        ("fit --zoom", 2),
        ("", 2),
    ],
)
def test_a_closed_pipe_changes_neither_the_work_nor_the_code(cwd, line, code):
    for name, color in {"a": "red", "b": "blue"}.items():
        Image.new("RGB", (8, 8), color).save(f"{name}.png")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run([sys.executable, "-m", "renderkit", *line.split()], stdout=pipe, stderr=pipe)
    assert done.returncode == code
    assert Path("runs/b/summary.json").exists() == ("--steps" in line)


@pytest.fixture
def cdll(monkeypatch):
    """Stands in for `ctypes.CDLL`, in a process that is yet to import a CUDA build of torch."""
    for name in ("gc", "importlib", "sys"):
        monkeypatch.setattr(startup, name, mock.MagicMock())
    monkeypatch.setattr(startup, "owns_process", True)
    monkeypatch.setattr(startup, "_torch_has_cuda", lambda: True)
    monkeypatch.setenv("CUDA_MODULE_LOADING", "LAZY")
    cdll = mock.Mock()
    cdll.return_value.cuInit.return_value = cdll.return_value.cuDeviceGet.return_value = 0
    monkeypatch.setattr(startup.ctypes, "CDLL", cdll)
    return cdll


def driver_calls(cdll, device):
    startup.load_torch(device)
    for thread in threading.enumerate():
        if thread.name == "renderkit-cuda":
            thread.join()
    return [call[0] for call in cdll.return_value.method_calls]


@pytest.mark.parametrize(("device", "index"), [("auto", 0), ("cuda", 0), ("CUDA:3", 3)])
def test_the_context_is_started_on_the_gpu_that_will_be_used(cdll, device, index):
    assert driver_calls(cdll, device) == ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain"]
    assert cdll.return_value.cuDeviceGet.call_args.args[1] == index


def test_the_cpu_starts_nothing(cdll):
    assert driver_calls(cdll, "cpu") == []


def test_a_rank_starts_only_the_driver(cdll, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "1", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert driver_calls(cdll, "auto") == ["cuInit"]


@pytest.mark.filterwarnings("error")
def test_a_missing_or_failing_driver_is_left_for_torch(cdll):
    cdll.return_value.cuInit.return_value = 100
    assert driver_calls(cdll, "auto") == ["cuInit"]
    cdll.side_effect = OSError("libcuda.so.1: cannot open shared object file")
    assert driver_calls(cdll, "auto") == ["cuInit"]


def test_a_target_that_an_earlier_run_rewrites_is_not_prefetched(cli):
    Image.new("RGB", (8, 8), "red").save("first.png")
    assert cli("fit", "first.png", "--steps", 1).code == 0
    Image.new("RGB", (12, 12), "blue").save("first.png")
    runs = cli("fit", "first.png", "runs/first/render.png", "--steps", 1, "--overwrite", "--json").json[
        "runs"
    ]
    assert [run["size"] for run in runs] == [[12, 12], [12, 12]]
