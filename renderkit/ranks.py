"""Collectives over the processes that `torchrun` starts. torch is imported on first use."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar, cast

from renderkit.device_names import parse_device

if TYPE_CHECKING:
    import torch

_T = TypeVar("_T")
_Items = TypeVar("_Items", bound=Sequence[Any])

# A rank may wait for the whole of another's shard of the work. If one dies, torchrun ends the rest.
_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """This process's rank and the world size. All ranks must make the same calls.

    By default there is one rank, and the collectives do nothing.
    """

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_env(cls) -> "Ranks":
        """The ranks that torchrun set. RANK alone is ignored: others set it for independent programs."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: _Items) -> _Items:
        """This rank's part of the items, round-robin."""
        return cast(_Items, items[self.rank :: self.world_size])

    @contextmanager
    def process_group(self, device_name: str) -> Iterator["torch.device"]:
        """Opens the process group, and yields this rank's device.

        The ranks of a machine get a GPU each, unless one was named. If any has to take the CPU, they all do.
        """
        import torch
        from torch import distributed

        from renderkit.ops.native import choose_device, on_device, why_no_cuda

        device = choose_device(
            device_name, rank=int(os.environ["LOCAL_RANK"]) if self.world_size > 1 else None
        )
        with on_device(device):
            if self.world_size == 1:
                yield device
                return
            # Gloo also serves ranks that share a GPU, as NCCL does not. A rank that fell back to the CPU
            # must name the same backend as the others.
            device_type, index = parse_device(device_name)
            use_nccl = device_type != "cpu" and index is None and not why_no_cuda()
            use_nccl = use_nccl and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo", timeout=_TIMEOUT)
            yield torch.device("cpu") if "cpu" in self.all_gather(device.type) else device
            distributed.destroy_process_group()

    def all_gather(self, value: _T) -> list[_T]:
        """Every rank's value, in rank order."""
        if self.world_size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, in rank order, on the main rank. The others get an empty list."""
        if self.world_size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.world_size if self.is_main else []
        distributed.gather_object(value, values or None, 0)
        return values

    def all_reduce(self, tensor: "torch.Tensor") -> None:
        """Sums the tensor over the ranks, in place."""
        if self.world_size > 1:
            from torch import distributed

            distributed.all_reduce(tensor)

    def broadcast(self, tensor: "torch.Tensor") -> None:
        """Overwrites the tensor with the main rank's."""
        if self.world_size > 1:
            from torch import distributed

            distributed.broadcast(tensor, 0)
