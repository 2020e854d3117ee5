"""Rendering a planned still or video, and writing its files. Each writer returns its keys of the summary."""

import time
import warnings
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from renderkit.cli.render_plan import RenderPlan
from renderkit.interrupts import deferred_interrupt
from renderkit.io.images.writer import write_image
from renderkit.io.video import is_video, open_frame_writer
from renderkit.ranks import Ranks
from renderkit.scene import camera_paths
from renderkit.scene.module import Scene, get_camera
from renderkit.scene.outputs import DEPTH_OUTPUTS, depth_range, needs_geometry, output_images

# A video's depth range is taken from about this many of its frames.
_DEPTH_RANGE_SAMPLES = 8


def _is_raw(files: dict[str, Path]) -> bool:
    """Whether the files are EXRs, which alone hold depth in world units and normals with their signs."""
    return next(iter(files.values())).suffix.lower() == ".exr"


def _needs_depth_range(files: dict[str, Path]) -> bool:
    """Whether a depth is written as normalised grey."""
    return any(name in files for name in DEPTH_OUTPUTS) and not _is_raw(files)


def write_still(scene: Scene, size: tuple[int, int], plan: RenderPlan) -> dict[str, Any]:
    """Renders one frame, and writes an image for each output."""
    start = time.perf_counter()
    frame = scene.render(size=size, geometry=needs_geometry(plan.files))
    if get_camera(scene) and not frame.alpha.cpu().numpy().any():  # loading a CUDA kernel would take longer
        warnings.warn("nothing is in view, so the image is only the background", stacklevel=2)
    depths = depth_range([frame]) if _needs_depth_range(plan.files) else None
    images = output_images(scene, frame, plan.files, depths, raw=_is_raw(plan.files))
    seconds = time.perf_counter() - start
    for name, image in images.items():
        write_image(plan.files[name], image, plan.policy)
    return {"render_seconds": seconds, "depth_range": depths}


def write_video(
    scene: Scene, size: tuple[int, int], device: torch.device, plan: RenderPlan, ranks: Ranks, quiet: bool
) -> dict[str, Any]:
    """Renders the timeline, with its frames dealt round-robin to the ranks.

    Each rank writes its own numbered images, but the frames of a video file are gathered on the first.
    """
    from renderkit.cli.progress import show_progress

    camera, timeline, files = get_camera(scene), plan.timeline, plan.files
    assert camera and timeline
    count, fps = timeline.frames, timeline.fps
    if timeline.is_orbit:  # in a whole number of frames, so that it loops
        camera_at = camera_paths.orbit_path(camera, size, device, count / fps)
    else:
        camera_at = camera_paths.keyframe_path(camera, size, device)
    start = time.perf_counter()
    sampled = range(0, count, count // _DEPTH_RANGE_SAMPLES or 1)
    samples = (scene.render(camera=camera_at(index / fps)) for index in sampled)
    depths = depth_range(samples) if _needs_depth_range(files) else None
    output = next(iter(files.values()))
    gathered = is_video(output)
    own_files = files if ranks.is_main or not gathered else {}
    writer = open_frame_writer(own_files, fps, ranks.shard(range(count)), plan.policy)
    with (
        deferred_interrupt() as interrupted,
        show_progress(output.name, quiet) as report,
        writer as add_frame,
    ):
        for first in range(0, count, ranks.world_size):
            if interrupted.is_set():
                raise KeyboardInterrupt
            done = min(first + ranks.world_size, count)
            rendered = (
                scene.render(camera=camera_at(index / fps), geometry=needs_geometry(files))
                for index in ranks.shard(range(first, done))
            )
            frames = [output_images(scene, frame, files, depths, raw=_is_raw(files)) for frame in rendered]
            for images in chain(*ranks.gather(frames)) if gathered else frames:
                add_frame(images)
            report(done / count, f"frame {done:,} of {count:,}")
    ranks.all_gather(None)  # a barrier, until all have written their frames
    return {"render_seconds": time.perf_counter() - start, "depth_range": depths, "frames": count, "fps": fps}
