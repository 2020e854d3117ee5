"""Choosing a device. The GPUs here are mocks, so these tests run anywhere."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from renderkit.errors import MachineError
from renderkit.ops import native
from renderkit.ranks import Ranks
from renderkit.train.torch_flags import torch_flags

DOT = "image: {size: 8x8}\nobjects: {dot: {type: gaussians2d, means: [4, 4]}}"
NO_IMAGE = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs. `tried` lists those that got a kernel, `broken` those that fail, and `current` is a stack."""
    state = SimpleNamespace(tried=[], broken=set(), current=[0])

    def try_kernels(device):
        state.tried.append(device.index)
        if device.index in state.broken:
            raise RuntimeError(f"{NO_IMAGE}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    @contextmanager
    def current(device):
        state.current.append(device.index)
        yield
        state.current.pop()

    monkeypatch.setattr(native, "why_no_cuda", lambda: None)
    monkeypatch.setattr(native, "_probe_kernels", try_kernels)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current[-1])
    monkeypatch.setattr(torch.cuda, "device", current)
    return state


@pytest.mark.parametrize(
    "command",
    ["render a", "fit a", "view a", "test a", "diff a b", "info a", "convert a b", "schema", "doctor"],
)
@pytest.mark.parametrize("name", ["banana", "cuda:", "cuda:-1", "cpu:0", "cuda:٣"])
def test_every_command_refuses_an_unknown_device(cli, command, name):
    outcome = cli(*command.split(), "--device", name)
    assert (outcome.code, outcome.out) == (2, "")
    assert f"expected auto, cpu, cuda or cuda:N, got {name!r}" in outcome.err


def test_the_trial_launches_a_real_kernel(device):
    device = native.choose_device(device)
    with mock.patch.object(native, "kernels", wraps=native.kernels) as kernels:
        native._probe_kernels.__wrapped__(device)
    kernels.gaussians2d.storage_keys.assert_called_once()


def test_auto_takes_the_cpu_if_the_gpu_cannot_run_the_build(cli, scene_file, gpus):
    gpus.broken.add(0)
    outcome = cli("render", scene_file(DOT), "--json")
    assert (outcome.code, outcome.json["device"]) == (0, "cpu")
    assert f"warning: using the CPU, as renderkit cannot run on cuda:0 ({NO_IMAGE}); " in outcome.err
    with pytest.raises(MachineError, match="cannot run on cuda:0"):
        native.choose_device("cuda")


def test_only_the_chosen_gpu_is_touched_and_it_is_current_while_it_works(gpus):
    with Ranks().process_group("cuda:1") as device:
        assert (device, gpus.current[-1]) == (torch.device("cuda", 1), 1)
    with torch_flags(device, deterministic=False):
        assert gpus.current[-1] == 1
    assert (gpus.tried, gpus.current) == ([1], [0])


@pytest.mark.filterwarnings("ignore:using the CPU")
@pytest.mark.parametrize(
    ("broken", "other", "expected"), [((), "cuda", "cuda:1"), ((1,), "cuda", "cpu"), ((), "cpu", "cpu")]
)
def test_a_rank_touches_only_its_own_gpu_and_ranks_fall_back_together(
    gpus, monkeypatch, broken, other, expected
):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch, "distributed", distributed := mock.Mock())
    monkeypatch.setattr(Ranks, "all_gather", lambda _, value: [other, value])
    gpus.broken.update(broken)
    with Ranks(1, 2).process_group("auto") as device:
        assert (str(device), gpus.tried) == (expected, [1])
    assert distributed.init_process_group.call_args.args == ("cpu:gloo,cuda:nccl",)


def test_doctor_tries_only_the_gpu_that_is_named(cli, gpus, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="A", major=9, minor=0)
    )
    monkeypatch.setattr("renderkit.cli.doctor._smoke_test", lambda _: None)
    assert list(cli("doctor", "--device", "cuda:1", "--json").json["devices"]) == ["cpu", "cuda:1"]
    assert list(cli("doctor", "--json").json["devices"]) == ["cpu", "cuda:0", "cuda:1"]
    assert "there is no cuda:2" in cli("doctor", "--device", "cuda:2").err
