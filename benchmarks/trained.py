"""Times the op and its rasteriser on trained scenes: runs of `renderkit fit`, which the caller supplies."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import renderkit
from benchmarks.measure import Benchmarker, Call, make_passes
from benchmarks.tables import Row, format_count, format_figures
from renderkit import ops
from renderkit.ops import gaussians3d_pipeline as pipeline
from renderkit.ops.gaussians3d import Gaussians, ProjectedGaussians, render_split_sh
from renderkit.ops.native import maybe_to_dlpack, workspace
from renderkit.scene.source import CAMERAS_FILE, SPLATS_FILE

_CAMERAS, _PROFILED_CALLS = 8, 40


@dataclass(frozen=True)
class Result:
    """Milliseconds, forward and then forward + backward. On a GPU they are those of the kernels."""

    name: str
    size: str
    op_ms: list[float]
    rasterize_ms: list[float]


def run(path: Path, bench: Benchmarker) -> Result:
    """Renders a run's splats from some of its cameras, with a loss on the colour."""
    ((_, model),) = renderkit.load(path / SPLATS_FILE, device=bench.device).objects.items()
    arrays, cameras = [*model.arrays().values()], _cameras(path, bench.device)
    gaussians = Gaussians(*arrays)  # type: ignore[arg-type]
    renders = (lambda camera=camera: render_split_sh(gaussians, camera).color for camera in cameras)
    forwards, boths = zip(*(_rasterizer_calls(gaussians, camera) for camera in cameras), strict=True)
    op_ms, rasterize_ms = (
        bench.kernel_ms(passes, _PROFILED_CALLS) if bench.on_gpu else bench.time_ms(passes)
        for passes in (make_passes(arrays, *renders), [forwards, boths])
    )
    size = f"{format_count(model.count)}, {cameras[0].width}x{cameras[0].height}"
    return Result(path.name, size, op_ms, rasterize_ms)


def table(results: Iterable[Result], device_name: str) -> list[Row]:
    return [
        {
            "Run": result.name,
            "Size": result.size,
            f"Op on the {device_name}, ms": format_figures(result.op_ms),
            "Rasteriser, ms": format_figures(result.rasterize_ms),
        }
        for result in results
    ]


def _cameras(path: Path, device: torch.device) -> list[ops.Camera]:
    document = json.loads((path / CAMERAS_FILE).read_bytes())
    records, cameras = document["cameras"], []
    for record in records[:: -(-len(records) // _CAMERAS)]:
        viewmat = torch.tensor(record["viewmat"], dtype=torch.float64)
        viewmat[:3, 3] += viewmat[:3, :3] @ viewmat.new_tensor(document.get("splats_origin", [0, 0, 0]))
        (width, height), intrinsics = record["size"], torch.tensor(record["K"], device=device)
        cameras.append(ops.Camera(viewmat.to(intrinsics), intrinsics, width, height, record["model"]))
    return cameras


@torch.no_grad()
def _rasterizer_calls(gaussians: Gaussians, camera: ops.Camera) -> tuple[Call, Call]:
    """The rasteriser's forward pass, and both its passes, over tile lists that are already there."""
    projected = ProjectedGaussians([gaussians], camera, 0.01, 1e10)
    splats, colors, lists = projected.geometry, projected.colors, projected.tile_lists
    native = pipeline.native_rasterizer(splats, colors, None, None, *projected.size)
    *frame, states = pipeline.allocate_frame(splats, colors, *projected.size)
    segments = workspace(native.segment_bytes(), splats.device)
    grad_color = torch.randn_like(frame[0])

    def forward(saved: Tensor | None = None) -> None:
        native.forward(*map(maybe_to_dlpack, (lists, *frame, states, saved)))

    def both() -> None:
        forward(segments if len(segments) else None)
        pipeline.rasterize_backward(
            (True, True, False), grad_color, None, None, None, states, segments, lists,
            splats, colors, None, *projected.size,
        )  # fmt: skip

    return forward, both
