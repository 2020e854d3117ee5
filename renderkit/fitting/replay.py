"""Steps on a GPU as replays of a CUDA graph, which spares the host the hundreds of launches in each."""

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from renderkit.ops.capacity import IntersectionCapacity

# Fits on several threads take turns, or one's launches would be captured in another's graph.
_TURN = threading.Lock()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. One serves all, as torch keeps memory apart for each."""
    return torch.cuda.Stream(device)


class Replay:
    """The result is that of calling `step` for each gain. That must not wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._room = _side_stream(device), IntersectionCapacity(device)
        self._gain = torch.zeros((), dtype=torch.float32, device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self.forget()

    def forget(self) -> None:
        """For when the step's tensors have been replaced. The graph stays, to hand on its memory."""
        self._rehearsed = self._captured = False

    def run(self, step: Callable[[Tensor], None], gains: Sequence[float], changed: Sequence[Tensor]) -> None:
        """`changed` is all that a step writes to."""
        caller = torch.cuda.current_stream(self._gain.device)
        with _TURN, torch.cuda.stream(self._stream), self._room.activate():
            self._stream.wait_stream(caller)
            try:
                while gains:
                    gains = gains[self._attempt(step, gains, changed) :]
            finally:
                caller.wait_stream(self._stream)

    def _attempt(
        self, step: Callable[[Tensor], None], gains: Sequence[float], changed: Sequence[Tensor]
    ) -> int:
        """Returns how many steps it took: none, if their pictures outgrew the room and they were undone."""
        before, capacity = [tensor.clone() for tensor in changed], self._room.capacity
        if not self._rehearsed:  # a plain step fills the caches and loads the kernels
            gains, self._rehearsed = gains[:1], True
            step(self._gain.fill_(gains[0]))
        else:
            graph = self._graph if self._graph and self._captured else self._capture(step)
            for gain in gains:
                self._gain.fill_(gain)
                graph.replay()
        fitted = self._room.check_and_grow()
        self._captured &= self._room.capacity == capacity
        if fitted:
            return len(gains)
        for tensor, old in zip(changed, before, strict=True):
            tensor.copy_(old)
        return 0

    def _capture(self, step: Callable[[Tensor], None]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would also collect garbage, which takes longer than a hundred steps."""
        if not self._graph:
            torch.cuda.empty_cache()  # the memory of earlier fits' graphs, which a capture cannot reclaim
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
        try:
            step(self._gain)
        finally:
            graph.capture_end()
        self._graph, self._captured = graph, True
        return graph
