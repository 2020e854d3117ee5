"""A faster import of torch, which is most of a short command's time."""

import ctypes
import gc
import importlib.util
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from renderkit.device_names import parse_device
from renderkit.ranks import Ranks

owns_process = False
"""Whether the process exists to run one command. Within another program it is left alone."""


def load_torch(device: str) -> None:
    """Imports torch while the CUDA driver starts on another thread. Call it once the input is validated."""
    if not owns_process or "torch" in sys.modules:
        return
    kind, index = parse_device(device)
    if kind != "cpu" and _torch_has_cuda():
        os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # as torch does before it starts the driver
        index = (index or 0) if Ranks.from_env().world_size == 1 else None  # a rank picks its GPU later
        # Not a daemon: a process must not exit while the driver is starting.
        threading.Thread(target=_start_cuda, args=(index,), name="renderkit-cuda").start()
    # The garbage collector would scan torch's objects many times and free none: a quarter of this import.
    gc.disable()
    try:
        importlib.import_module("torch")
    finally:
        gc.freeze()
        gc.enable()


def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists())


def _start_cuda(index: int | None) -> None:
    """Starts the driver, and the context that torch will use on that GPU. Any failure is left for torch."""
    with suppress(OSError, AttributeError):
        driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        if (
            driver.cuInit(0) == 0
            and index is not None
            and driver.cuDeviceGet(ctypes.byref(device), index) == 0
        ):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
