"""Steps that are replayed from a CUDA graph, and the room that lets 3D Gaussians be part of one."""

from pathlib import Path

import pytest
import torch

import renderkit
from renderkit.fitting import autograd, replay
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from renderkit.ops import capacity
from renderkit.primitives import TYPES
from tests import sample_images
from tests.cli.test_golden import EXAMPLES
from tests.fitting.test_runs import same_parameters
from tests.ops.test_gaussians3d import outputs_and_grads
from tests.random_gaussians import random_gaussians, to_device


def test_a_picture_that_lacks_the_room_is_empty_and_then_drawn_whole(device, deterministic_mode):
    tensors = to_device(random_gaussians(200, 70, 40), device)
    want, given = outputs_and_grads(tensors, 70, 40), capacity.IntersectionCapacity(tensors["means"].device)
    given.capacity = 100
    with given.activate():
        assert not outputs_and_grads(tensors, 70, 40)["alpha"].any()
        assert not given.check_and_grow()
        got = outputs_and_grads(tensors, 70, 40)
        assert given.check_and_grow()
    assert all(torch.equal(got[name], want[name]) for name in want)


def fitted(kind):
    options = {"type": kind, "steps": 60, "loss": "l1=0.8,ssim=0.2", "deterministic": True, "device": "cuda"}
    return renderkit.fit(sample_images.photo(), **options).scene


@pytest.mark.cuda
@pytest.mark.parametrize("kind", TYPES)
def test_cuda_replays_end_as_the_plain_steps_do(kind, monkeypatch):
    replayed = fitted(kind)

    def run_plainly(self, step, gains, changed):
        for gain in gains:
            step(torch.tensor(gain, device="cuda"))

    monkeypatch.setattr(replay.Replay, "run", run_plainly)
    assert same_parameters(replayed, fitted(kind))


@pytest.mark.cuda
def test_cuda_replays_that_outgrow_their_room_are_taken_again(monkeypatch):
    roomy, review, verdicts = fitted("gaussians3d"), capacity.IntersectionCapacity.check_and_grow, []
    monkeypatch.setattr(capacity, "_MIN_CAPACITY", 1)
    monkeypatch.setattr(capacity, "_HEADROOM", 1)
    monkeypatch.setattr(
        capacity.IntersectionCapacity,
        "check_and_grow",
        lambda self: verdicts.append(review(self)) or verdicts[-1],
    )
    assert same_parameters(roomy, fitted("gaussians3d"))
    assert verdicts.count(False) > 5


@pytest.mark.cuda
def test_cuda_fits_that_are_too_large_for_a_graph_do_as_well(monkeypatch):
    def score():
        return renderkit.fit(sample_images.photo(), type="spheres", steps=60, device="cuda").summary["psnr"]

    replayed = score()
    monkeypatch.setattr(autograd, "_MOST_REPLAYED", 0)
    monkeypatch.delattr(replay.Replay, "run")
    assert score() == pytest.approx(replayed, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_no_examples_step_waits_for_the_device_at_another_size(cli, root, device, name):
    """An upload or a read in a step cannot be captured."""
    write_image(Path("small.png"), ImageBuffer(sample_images.photo(24, 24)))
    options = "--set", "fit.target=small.png", "--steps", 3, "--device", device
    assert cli("fit", root / f"configs/{name}.yaml", "-o", "run", *options, "--json").json["steps"] == 3


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_caller_may_detect_anomalies(device):
    with torch.autograd.detect_anomaly():
        assert renderkit.fit(sample_images.photo(), loss="l1", steps=20, device=device).summary["psnr"] > 15
