"""Steps that are replayed from a CUDA graph, and the capacity that lets 3D Gaussians be part of one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import renderkit
from renderkit.geometry.tensor_math import device_constant
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from renderkit.ops import capacity
from renderkit.primitives import TYPES
from renderkit.train import cuda_graph
from tests import sample_images
from tests.captures import photo_name, write_capture, write_photo
from tests.cli.test_golden import EXAMPLES
from tests.ops.test_gaussians3d import outputs_and_grads
from tests.random_gaussians import random_gaussians, to_device
from tests.train.test_runs import same_parameters


def test_an_image_that_overflows_is_empty_and_then_rendered_whole(device, deterministic_mode):
    tensors = to_device(random_gaussians(200, 70, 40), device)
    want, given = outputs_and_grads(tensors, 70, 40), capacity.IntersectionCapacity(tensors["means"].device)
    given.capacity = 100
    with given.activate():
        assert not outputs_and_grads(tensors, 70, 40)["alpha"].any()
        assert not given.check_and_grow()
        got = outputs_and_grads(tensors, 70, 40)
        assert given.check_and_grow()
    assert all(torch.equal(got[name], want[name]) for name in want)


def fitted(kind, target=None, **options):
    options |= {"type": kind, "steps": 60, "loss": "l1=0.8,ssim=0.2", "deterministic": True, "device": "cuda"}
    return renderkit.fit(target or sample_images.photo(), **options).scene


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one for each replay of a graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@pytest.mark.cuda
@pytest.mark.parametrize("kind", TYPES)
def test_cuda_replays_end_as_the_plain_steps_do(kind, monkeypatch, replays):
    replayed = fitted(kind)
    assert len(replays) > 45
    monkeypatch.setattr(cuda_graph, "_MAX_FLOATS", 0)
    replays.clear()
    assert same_parameters(replayed, fitted(kind)) and not replays


@pytest.mark.cuda
@pytest.mark.parametrize("variant", ["plain", "alpha", "masks and two sizes"])
@pytest.mark.parametrize(
    ("kind", "refine"),
    [
        ("spheres", None),
        ("points", None),
        ("mvp", None),
        ("points", "poses"),
        ("gaussians3d", "poses,exposure"),
    ],
)
def test_cuda_captures_are_replayed_and_end_as_the_plain_steps_do(
    cwd, kind, refine, variant, monkeypatch, replays
):
    capture = write_capture(alpha=variant == "alpha")
    for index in range(0, 17, 3) if variant.startswith("masks") else ():
        path = capture / "images" / photo_name(index)
        Image.open(path).resize((32, 24)).save(path)
        write_photo(capture / "masks" / photo_name(index + 1), np.tri(48, 64, index))
    replayed = fitted(kind, capture, count=300, refine=refine)
    assert len(replays) > 25
    monkeypatch.setattr(cuda_graph, "_MAX_FLOATS", 0)
    assert same_parameters(replayed, fitted(kind, capture, count=300, refine=refine))


@pytest.mark.cuda
def test_cuda_replays_that_overflow_are_taken_again(monkeypatch):
    plain, review, verdicts = fitted("gaussians3d"), capacity.IntersectionCapacity.check_and_grow, []
    monkeypatch.setattr(capacity.IntersectionCapacity.__init__, "__defaults__", (1,))
    monkeypatch.setattr(capacity, "_HEADROOM", 1)
    monkeypatch.setattr(
        capacity.IntersectionCapacity,
        "check_and_grow",
        lambda self: verdicts.append(review(self)) or verdicts[-1],
    )
    assert same_parameters(plain, fitted("gaussians3d"))
    assert verdicts.count(False) > 5


@pytest.mark.cuda
def test_cuda_replays_outlive_the_constants_that_a_callback_evicts(cwd):
    def evict(trainer, progress):
        for key in range(device_constant.cache_info().maxsize + 1):
            device_constant(lambda key: np.full(16, np.nan), key, trainer.data.device, torch.float32)

    options = {"count": 300, "refine": "poses", "strategy": {"densifications": 0}}
    plain = fitted("points", write_capture(), **options)
    assert same_parameters(plain, fitted("points", Path("capture"), callbacks=[evict], **options))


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
