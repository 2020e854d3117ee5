"""Replays a step's forward and backward pass from a CUDA graph, to spare the host its many launches."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor

from renderkit.geometry.tensor_math import device_constant
from renderkit.ops.capacity import IntersectionCapacity
from renderkit.train.backend import Problem
from renderkit.train.data import Dataset, TrainView
from renderkit.train.optim import Adam

ForwardBackward = Callable[[TrainView, int | Tensor, Tensor, Tensor, int], None]

# With more floats than this in an image and the optimiser, the kernels outlast their launches, and a graph
# would only hold memory.
_MAX_FLOATS = 2**27
# Each layout of view needs a graph of its own, captured anew at each densification.
_MAX_LAYOUTS = 8
# Fits on several threads use the side stream in turn, or one's launches would be captured in another's graph.
_SIDE_STREAM_LOCK = threading.Lock()


class CudaGraphRunner:
    """Has the effect of calling a forward and backward pass, which must not wait for the device.

    The tile lists of 3D Gaussians then have a fixed capacity. A view that overflows it sets Adam's `skip`.
    """

    def __init__(self, data: Dataset, capacity: IntersectionCapacity) -> None:
        self._capacity, self._stream = capacity, _side_stream(data.device)
        self._max_pixels = max(view.image.numel() for view in data.train.stored)
        self._indices = torch.arange(len(data.train), device=data.device).unbind()
        self._losses = torch.zeros(2, dtype=torch.int64, device=data.device)
        self._cache_misses = 0
        self._warm: set[object] = set()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, int, list[Tensor]]] = {}
        self._newest: torch.cuda.CUDAGraph | None = None  # keeps the memory pool that all the graphs share

    @classmethod
    def create(cls, problem: Problem, capacity: IntersectionCapacity) -> Self | None:
        """A runner, unless a step depends on more than its view's photo and camera.

        A caller's loss may run any Python, surface terms change with the step, and anomaly detection reads
        gradients back.
        """
        data = problem.data
        if (
            data.device.type != "cuda"
            or problem.loss.custom
            or problem.loss.surface.terms
            or torch.is_anomaly_enabled()
        ):
            return None
        return cls(data, capacity) if len({*map(_layout, data.train.stored)}) <= _MAX_LAYOUTS else None

    def attach(self, optimizer: Adam) -> None:
        """Drops the graphs, as the parameters have moved to this optimiser's buffer."""
        self._skip = optimizer.skip
        self.is_worthwhile = (
            optimizer.state.numel() + optimizer.grad.numel() + self._max_pixels <= _MAX_FLOATS
        )
        self._warm.clear()
        self._graphs.clear()

    def run(
        self,
        function: ForwardBackward,
        view: TrainView,
        index: int,
        background: Tensor,
        losses: Tensor,
        sh_degree: int,
    ) -> None:
        """Calls the function the first time, to fill caches and load kernels; later, replays its graph."""
        cache = device_constant.cache_info()
        if cache.currsize == cache.maxsize and cache.misses != self._cache_misses:
            self._cache_misses = cache.misses  # a constant that a graph reads may have been evicted
            self._warm.clear()
            self._graphs.clear()
        key, inputs = (_layout(view), sh_degree, function.__name__), []
        if camera := view.camera:  # an image's one view never changes
            inputs = [view.image, camera.viewmat, camera.K, self._indices[index], background]
            inputs += [] if view.mask is None else [view.mask]

        def call(inputs: list[Tensor]) -> None:
            if camera:
                image, viewmat, intrinsics, index, color, *mask = inputs
                static = TrainView(
                    image, next(iter(mask), None), camera._replace(viewmat=viewmat, K=intrinsics)
                )
                function(static, index, color, self._losses, sh_degree)
            else:
                function(view, 0, background, self._losses, sh_degree)
            self._skip += self._capacity.max_intersections > self._capacity.capacity

        if key not in self._warm:
            self._warm.add(key)
            with self._on_side_stream():
                call(inputs)
        else:
            if key not in self._graphs or self._graphs[key][1] != self._capacity.capacity:
                static_inputs = [tensor.clone() for tensor in inputs]
                self._graphs[key] = (
                    self._capture(lambda: call(static_inputs)),
                    self._capacity.capacity,
                    static_inputs,
                )
            graph, _, static_inputs = self._graphs[key]
            for static, tensor in zip(static_inputs, inputs, strict=True):
                static.copy_(tensor)
            graph.replay()
        if camera:
            losses.copy_(self._losses)

    def _capture(self, call: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Captures a graph. `torch.cuda.graph` would also collect garbage, in a hundred steps' time."""
        if not self._newest:
            torch.cuda.empty_cache()  # the memory of earlier fits' graphs, which a capture cannot reclaim
        graph = torch.cuda.CUDAGraph()
        with self._on_side_stream():
            graph.capture_begin(
                self._newest.pool() if self._newest else None, capture_error_mode="thread_local"
            )
            try:
                call()
            finally:
                graph.capture_end()
        self._newest = graph
        return graph

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        caller = torch.cuda.current_stream(self._stream.device)
        with _SIDE_STREAM_LOCK, torch.cuda.stream(self._stream), self._capacity.activate():
            self._stream.wait_stream(caller)
            try:
                yield
            finally:
                caller.wait_stream(self._stream)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream to capture on, as the default one cannot be. One serves all: torch keeps memory for each."""
    return torch.cuda.Stream(device)


def _layout(view: TrainView) -> object:
    return view.image.shape, view.image.dtype, view.mask is None, view.camera and view.camera.model
