"""`--deterministic`, and the other modes of torch that a fit sets and puts back."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import renderkit
from renderkit.primitives import TYPES
from tests import sample_images
from tests.train.test_runs import fit_until, same_parameters

pytestmark = pytest.mark.usefixtures("one_thread")


def modes():
    return {
        "deterministic": torch.get_deterministic_debug_mode(),
        "fills": torch.utils.deterministic.fill_uninitialized_memory,
        "threads": torch.autograd.is_multithreading_enabled(),
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_every_type_repeats(device, kind):
    options = {"type": kind, "steps": 30, "loss": "l1=0.8,ssim=0.2", "deterministic": True, "device": device}
    assert same_parameters(*(renderkit.fit(sample_images.photo(), **options).scene for _ in range(2)))


@pytest.mark.parametrize("callers", [0, 1])
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_modes_last_as_long_as_the_fit_though_it_fail(target, callers, deterministic):
    seen = []
    torch.set_deterministic_debug_mode(callers)
    try:
        before = modes()
        with pytest.raises(ZeroDivisionError):
            fit_until(1, lambda: (seen.append(modes()), 1 / 0), target, "cpu", deterministic=deterministic)
        assert modes() == before
    finally:
        torch.set_deterministic_debug_mode(0)
    wanted = {"deterministic": 2, "fills": False} if deterministic else {}
    assert seen == [{**before, **wanted, "threads": False}]


@pytest.mark.parametrize(("given", "wanted"), [(None, ":4096:8"), (":16:8", ":16:8")])
def test_cublas_gets_a_workspace_unless_it_has_one(target, device, monkeypatch, given, wanted):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", given or "")
    if not given:
        monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
    renderkit.fit(target, steps=1, deterministic=True, device=device)
    assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == (given if device == "cpu" else wanted)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_fits_on_several_threads_end_as_they_do_alone(device, deterministic):
    def fit(seed):
        options = {"type": "spheres", "steps": 40, "deterministic": deterministic, "device": device}
        return renderkit.fit(sample_images.photo(), seed=seed, **options).scene

    before = modes()
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(fit, range(3)))
    assert modes() == before
    assert all(same_parameters(scene, fit(seed)) for seed, scene in enumerate(together))


def test_a_resumed_run_keeps_it(cli, device, target):
    options = {"type": "gaussians3d", "steps": 40, "deterministic": True}
    renderkit.fit(target, "whole", device=device, **options)
    fit_until(10, lambda: signal.raise_signal(signal.SIGINT), target, device, **options)
    summary = cli("fit", target, "-o", "broken", "--resume", "--device", device, "--json").json
    assert summary["settings"]["deterministic"]
    assert Path("broken/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_a_time_limit_gets_a_warning(cli, target):
    outcome = cli("fit", target, "--deterministic", "--time", 0.01)
    assert outcome.code == 0
    assert outcome.err.count("is not deterministic") == 1
    assert "warning" not in cli("fit", target, "--deterministic", "--steps", 1, "--overwrite").err
