"""Renders a planned still or sequence, and writes its files."""

import time
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from renderkit.interrupts import deferred_interrupt
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from renderkit.io.video import is_video, open_frame_writer
from renderkit.ops import Frame, GeometryFrame
from renderkit.ranks import Ranks
from renderkit.rendering.data_set import DataSetWriter
from renderkit.rendering.plan import METRIC_DEPTH, RenderPlan
from renderkit.rendering.views import View, plan_views
from renderkit.scene.module import Scene, get_camera, get_device, resolve_size, with_camera_keys
from renderkit.scene.outputs import DEPTH_OUTPUTS, depth_range, needs_geometry, output_images

# A sequence's depth range is taken from about this many of its frames.
_DEPTH_RANGE_SAMPLES = 8

# Takes the fraction that is done, from 0 to 1, and a short status text.
_Progress = Callable[[float, str], None]


@torch.no_grad()
def write_render(scene: Scene, plan: RenderPlan, ranks: Ranks, progress: _Progress) -> dict[str, Any]:
    """Writes all the plan's files, and returns the summary. A still is left to the first rank."""
    if keys := plan.config.camera_keys():
        scene = with_camera_keys(scene, keys)
    size, start = resolve_size(scene.size, plan.config.size, plan.config.scale), time.perf_counter()
    if plan.timeline:
        views = plan_views(scene, size, plan)
        stats, size = _write_sequence(scene, views, plan, ranks, progress), views[0].size
        stats |= {
            "render_seconds": time.perf_counter() - start,
            "frames": len(views),
            "fps": plan.timeline.fps,
        }
    else:
        stats = _write_still(scene, size, plan) if ranks.is_main else {}
    names = {name: str(path) for name, path in plan.files.items()}
    summary = {"output": next(iter(names.values())), "outputs": names, "size": list(size)}
    summary |= {"transforms": str(plan.transforms)} if plan.transforms else {}
    return {**summary, "device": str(get_device(scene)), **stats}


def _needs_depth_range(plan: RenderPlan) -> bool:
    """Whether a depth is written as normalised grey."""
    return any(name in plan.files for name in DEPTH_OUTPUTS) and not plan.is_raw


def _is_empty(frame: Frame | GeometryFrame) -> bool:
    return not frame.alpha.cpu().numpy().any()  # loading a CUDA kernel would take longer


def _write_still(scene: Scene, size: tuple[int, int], plan: RenderPlan) -> dict[str, Any]:
    """Renders one frame, and writes an image for each output."""
    start = time.perf_counter()
    frame = scene.render(size=size, at=plan.config.at, geometry=needs_geometry(plan.files))
    if get_camera(scene) and _is_empty(frame):
        warnings.warn("nothing is in view, so the image is only the background", stacklevel=2)
    depths = depth_range([frame]) if _needs_depth_range(plan) else None
    images = output_images(scene, frame, plan.files, depths, raw=plan.is_raw)
    seconds = time.perf_counter() - start
    for name, image in images.items():
        write_image(plan.files[name], image, plan.policy)
    return {"render_seconds": seconds, "depth_range": depths}


def _write_sequence(
    scene: Scene, views: list[View], plan: RenderPlan, ranks: Ranks, progress: _Progress
) -> dict[str, Any]:
    """Renders the views, which are dealt round-robin to the ranks.

    Each rank writes its own numbered images, but the frames of a video file are gathered on the first.
    """
    assert plan.timeline
    count, outputs = len(views), [name for name in plan.files if name != METRIC_DEPTH]
    samples = (view.render(scene) for view in views[:: count // _DEPTH_RANGE_SAMPLES or 1])
    depths = depth_range(samples) if _needs_depth_range(plan) else None
    data_set = DataSetWriter(scene, views, plan, depths) if plan.transforms else None
    if data_set:
        data_set.check_earlier()
    all_empty = True

    def render(view: View) -> dict[str, ImageBuffer]:
        nonlocal all_empty
        frame = view.render(scene, geometry=needs_geometry(outputs))
        all_empty = all_empty and _is_empty(frame)
        images = output_images(scene, frame, outputs, depths, raw=plan.is_raw)
        return images | data_set.images(view, frame) if data_set else images

    gathered = is_video(plan.output)
    own_files = plan.files if ranks.is_main or not gathered else {}
    writer = open_frame_writer(own_files, plan.timeline.fps, ranks.shard(range(count)), plan.policy)
    ranks.all_gather(None)  # a barrier, until all have checked the files
    with deferred_interrupt() as interrupted, writer as add_frame:
        for first in range(0, count, ranks.world_size):
            if interrupted.is_set():
                raise KeyboardInterrupt
            done = min(first + ranks.world_size, count)
            frames = [*map(render, ranks.shard(views[first:done]))]
            if data_set and ranks.is_main and not first:
                data_set.remove_earlier(frames[0])
            for images in chain(*ranks.gather(frames)) if gathered else frames:
                add_frame(images)
            progress(done / count, f"frame {done:,} of {count:,}")
    empties, overflowed = zip(
        *ranks.all_gather((all_empty, data_set.overflowed if data_set else 0)), strict=True
    )
    if get_camera(scene) and all(empties):
        warnings.warn("nothing is in view in any frame, so they are only the background", stacklevel=2)
    if data_set and ranks.is_main:
        data_set.write(sum(overflowed))
    return {"depth_range": depths}
