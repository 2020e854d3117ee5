"""The compiled extension, and how devices and tensors are handed to it."""

import functools
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch  # before the extension, so that both use torch's OpenMP runtime
from torch import Tensor

from renderkit.device_names import parse_device
from renderkit.errors import MachineError

try:
    import renderkit._native as kernels
except ImportError as error:
    raise MachineError(
        f"renderkit's compiled kernels did not load ({error}). Run `pip install .` in its checkout; "
        "to import it from inside the checkout, `pip install -e .`"
    ) from error

__all__ = [
    "choose_device",
    "kernels",
    "launch_context",
    "maybe_to_dlpack",
    "maybe_workspace",
    "on_device",
    "to_dlpack",
    "why_no_cuda",
    "workspace",
]

# The kernels take tensors as DLPack capsules, each good for one call.
to_dlpack = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]


def maybe_to_dlpack(tensor: Tensor | None) -> Any:
    return None if tensor is None else to_dlpack(tensor)


def launch_context(device: torch.device) -> kernels.Device:
    """A kernel's launch context: device, current stream, thread count and torch's deterministic flag."""
    if device.type == "cuda":
        # The public current_stream() builds an object each time, which shows in a 0.1 ms op.
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        return kernels.Device(device.index, stream, 1, torch.are_deterministic_algorithms_enabled())
    return kernels.Device(-1, 0, torch.get_num_threads(), True)


def workspace(size: int, device: torch.device) -> Tensor:
    """Allocates `size` bytes of uninitialised scratch memory."""
    return torch.empty(size, dtype=torch.uint8, device=device)


def maybe_workspace(size: int, device: torch.device) -> Any:
    """Scratch memory as a DLPack capsule, or None if `size` is zero."""
    return to_dlpack(workspace(size, device)) if size else None


def why_no_cuda() -> str | None:
    """The reason that the CUDA kernels cannot run, with its remedy, or None if they can."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU build; install a CUDA build of torch"
    if not torch.cuda.is_available():
        return "torch sees no GPU; check the driver with `nvidia-smi`, and CUDA_VISIBLE_DEVICES"
    if not kernels.cuda_version:
        return "renderkit was built for the CPU alone; reinstall it with RENDERKIT_CUDA=1"
    return None


def choose_device(name: str | torch.device = "auto", *, rank: int | None = None) -> torch.device:
    """Resolves `auto`, `cpu`, `cuda` or `cuda:N` to a device that works, and touches no other GPU.

    With no index in the name, the GPU is torch's current one, or the local `rank` modulo the GPU count.
    """
    kind, index = parse_device(name)
    if kind == "cpu":
        return torch.device("cpu")
    if reason := why_no_cuda():
        if kind == "auto":
            return torch.device("cpu")
        raise MachineError(f"CUDA is not available: {reason}")
    if index is None:
        index = torch.cuda.current_device() if rank is None else rank % torch.cuda.device_count()
    if index >= torch.cuda.device_count():
        raise MachineError(f"there is no cuda:{index}; torch sees {torch.cuda.device_count()} GPU(s)")
    device = torch.device("cuda", index)
    try:
        _probe_kernels(device)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0].partition(". `")[0]
        problem = f"renderkit cannot run on {device} ({reason}); `renderkit doctor` says how to mend that"
        if kind != "auto":
            raise MachineError(problem) from error
        warnings.warn(f"using the CPU, as {problem}", stacklevel=2)
        return torch.device("cpu")
    return device


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU the thread's current one. Otherwise switching streams makes a context on GPU 0."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@functools.cache
def _probe_kernels(device: torch.device) -> None:
    """Launches one of torch's kernels and one of ours. That fails for a GPU or a driver that is too old."""
    with on_device(device):
        gaussian = torch.ones(1, 6, dtype=torch.float32, device=device)
        key = torch.empty(1, dtype=torch.int32, device=device)
        kernels.gaussians2d.storage_keys(launch_context(device), to_dlpack(gaussian), 3.0, to_dlpack(key))
