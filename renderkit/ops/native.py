"""The compiled extension, and how devices and tensors are handed to it."""

from typing import Any

import torch  # before the extension, so that both use torch's OpenMP runtime
from torch import Tensor

from renderkit.errors import InputError, MachineError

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
    "maybe_view",
    "maybe_workspace",
    "place_of",
    "view",
    "why_no_cuda",
    "workspace",
]

# A tensor as the kernels take it: a DLPack capsule, good for one call.
view = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]


def maybe_view(tensor: Tensor | None) -> Any:
    return None if tensor is None else view(tensor)


def place_of(device: torch.device) -> Any:
    """The device, its current stream, the thread count and torch's wish for determinism."""
    if device.type == "cuda":
        # The public current_stream() builds an object each time, which shows in a 0.1 ms op.
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        return kernels.Device(device.index, stream, 1, torch.are_deterministic_algorithms_enabled())
    return kernels.Device(-1, 0, torch.get_num_threads(), True)


def workspace(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def maybe_workspace(size: int, device: torch.device) -> Any:
    """Scratch memory as the kernels take it, or None where they need none."""
    return view(workspace(size, device)) if size else None


def why_no_cuda() -> str | None:
    """What keeps the CUDA kernels from running and how to mend it, or None."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU build; install a CUDA build of torch"
    if not torch.cuda.is_available():
        return "torch sees no GPU; check the driver with `nvidia-smi`, and CUDA_VISIBLE_DEVICES"
    if not kernels.cuda_version:
        return "renderkit was built for the CPU alone; reinstall it with RENDERKIT_CUDA=1"
    return None


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Turns `auto`, `cpu`, `cuda` or `cuda:N` into a device that works."""
    text = str(name).lower()
    kind, colon, index = text.partition(":")
    if text not in ("auto", "cpu") and not (kind == "cuda" and (index.isdecimal() or not colon)):
        raise InputError(f"device: expected auto, cpu, cuda or cuda:N, got {str(name)!r}")
    if text == "cpu":
        return torch.device("cpu")
    if reason := why_no_cuda():
        if text == "auto":
            return torch.device("cpu")
        raise MachineError(f"CUDA is not available: {reason}")
    number = int(index) if index else torch.cuda.current_device()
    if number >= torch.cuda.device_count():
        raise MachineError(f"there is no cuda:{number}; torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", number)
