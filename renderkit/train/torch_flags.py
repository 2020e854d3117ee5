"""The global flags of torch that training runs under, whatever the caller's are."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from renderkit.ops.native import on_device

# The deterministic flag belongs to the process, so fits that set it run one at a time.
_DETERMINISTIC_LOCK = threading.RLock()


@contextmanager
def torch_flags(device: torch.device, *, deterministic: bool = False) -> Iterator[None]:
    """Selects the device, and turns off inference mode and autocast.

    Without `deterministic`, the caller's own choice of algorithms holds.
    """
    with (
        on_device(device),
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        # Handing a backward pass over to autograd's thread for a GPU costs 0.4 ms.
        torch.autograd.set_multithreading_enabled(False),
        _deterministic_algorithms(device) if deterministic else nullcontext(),
    ):
        yield


@contextmanager
def _deterministic_algorithms(device: torch.device) -> Iterator[None]:
    """Sets the flag that our CUDA kernels heed too.

    `torch.use_deterministic_algorithms` would import inductor.
    """
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or older torch refuses cuBLAS
    flags: Any = torch.utils.deterministic
    with _DETERMINISTIC_LOCK:
        mode, fills = torch.get_deterministic_debug_mode(), flags.fill_uninitialized_memory
        try:
            torch.set_deterministic_debug_mode("error")
            flags.fill_uninitialized_memory = False  # a pass over each new tensor, which nothing reads
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)
            flags.fill_uninitialized_memory = fills
