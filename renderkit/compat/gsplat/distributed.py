"""The launcher of gsplat's trainers, for one process."""

import warnings
from collections.abc import Callable
from typing import Any

import torch


def cli(fn: Callable[[int, int, int, Any], object], args: Any, verbose: bool = False) -> bool:
    """Calls `fn(local_rank, world_rank, world_size, args)` in this process, as rank 0 of 1.

    gsplat starts a process for each GPU. Those would need `rasterization(distributed=True)`, which we lack.
    """
    if (gpus := torch.cuda.device_count()) > 1:
        warnings.warn(
            f"renderkit's gsplat.distributed.cli runs one process, on the first of {gpus} GPUs", stacklevel=2
        )
    fn(0, 0, 1, args)
    return True
