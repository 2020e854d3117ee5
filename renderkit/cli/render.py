"""Draw a scene to a picture or a video."""

import argparse
import math
import time
import warnings
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from renderkit.cli.common import DONE, add_set_option, conclude
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError, suggestion
from renderkit.io.writing import RENDER_KIND, OutputPolicy
from renderkit.ranks import Ranks

if TYPE_CHECKING:
    import torch

    from renderkit.scene.module import Scene
    from renderkit.scene.schema import SceneSpec
    from renderkit.scene.source import Source

_OUTPUTS = ("color", "alpha", "depth")
_DEFAULT_FPS = 30.0
# A video's depth range is taken from about this many of its frames.
_DEPTH_PROBES = 8


@dataclass(frozen=True)
class _Timeline:
    frames: int
    fps: float
    orbits: bool
    swing: float | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scene", type=Path, metavar="SCENE", help="a YAML file, run, model, splat file, cloud or volume")
    add("-o", "--output", type=Path, metavar="FILE", help="a .png, .jpg, .webp, .tif (16-bit) or .exr "
        "(float) picture; for a camera path a .mp4, a .gif, or numbered pictures such as frames/%%04d.png; "
        "default: out.png, or out.mp4 with --orbit")  # fmt: skip
    sizing = parser.add_mutually_exclusive_group()
    sizing.add_argument("--size", metavar="WxH", help="draw the same scene at this size")
    sizing.add_argument("--scale", type=float, metavar="F", help="draw it at F times its size")
    add("--outputs", default="color", metavar="LIST", help="any of color (default), alpha and depth, with "
        "commas; the last two go beside FILE, as in out.depth.png")  # fmt: skip
    add("--orbit", type=float, metavar="SECONDS", help="a video of one turn about the subject")
    add("--swing", type=float, metavar="DEGREES", help="with --orbit, go to and fro over this angle instead "
        "of round")  # fmt: skip
    add("--fps", type=float, metavar="N", help=f"a video's frames a second; default: {_DEFAULT_FPS:g}")
    add("--overwrite", action="store_true", help="replace a file that is not an earlier render")
    add_set_option(parser, "image.background=white")


def run(options: argparse.Namespace) -> int:
    from renderkit.scene.source import parse_overrides, read_source

    output = _output(options)
    files, asked_size = _files(output, options.outputs), _size(options.size)
    source = read_source(options.scene, parse_overrides(options.set))
    source.require_values()
    timeline = _timeline(options, output, source.spec)
    policy = _checked_policy(options, source, files, timeline)

    load_torch(options)
    import torch

    from renderkit.scene.build import build_scene
    from renderkit.scene.module import picture_size

    ranks = Ranks.launched()
    options.quiet |= not ranks.leads
    with ranks.joined(options.device) as device, torch.no_grad():
        scene = build_scene(source, device)
        size = picture_size(scene.size, asked_size, options.scale)
        if timeline:
            facts = _write_video(scene, size, device, files, policy, timeline, ranks, options.quiet)
        elif ranks.leads:
            facts = _write_still(scene, size, files, policy)
    if not ranks.leads:
        return DONE
    names = {name: str(path) for name, path in files.items()}
    summary = {"output": next(iter(names.values())), "outputs": names, "size": size, "device": str(device)}
    length = f"{timeline.frames:,} frames of " if timeline else ""
    text = f"{', '.join(names.values())}: {length}{size[0]}x{size[1]} on {device}"
    conclude(options, {**summary, **facts}, text)
    return DONE


def _output(options: argparse.Namespace) -> Path:
    from renderkit.io.image_writer import check_writable
    from renderkit.io.video import VIDEO_SUFFIXES, is_numbered, is_video

    output: Path = options.output or Path("out.png" if options.orbit is None else "out.mp4")
    check_writable(output, VIDEO_SUFFIXES)
    if options.orbit is None or is_video(output) or is_numbered(output):
        return output
    return output.with_stem(f"{output.stem}.%04d")


def _files(output: Path, listed: str) -> dict[str, Path]:
    names = [name.strip().lower() for name in listed.split(",")]
    for name in names:
        if name not in _OUTPUTS:
            raise InputError(f"--outputs: unknown output {name!r}{suggestion(name, _OUTPUTS)}")
    beside = {name: output.with_stem(f"{output.stem}.{name}") for name in _OUTPUTS if name in names}
    return {name: output if name == "color" else path for name, path in beside.items()}


def _size(text: str | None) -> tuple[int, int] | None:
    from renderkit.limits import check_size
    from renderkit.primitives.fields import split_size

    try:
        size: tuple[int, int] | None = split_size(text)
    except ValueError as error:
        raise InputError(f"--size: {error}") from None
    if size:
        check_size(*size, "--size")
    return size


def _timeline(options: argparse.Namespace, output: Path, spec: "SceneSpec") -> _Timeline | None:
    """None for a still picture."""
    from renderkit.io import video

    if options.swing is not None:
        if options.orbit is None:
            raise InputError("--swing: needs --orbit SECONDS, the time to go there and back")
        if not 0 < options.swing <= 360:
            raise InputError(f"--swing: expected more than 0 and at most 360 degrees, got {options.swing:g}")
    if not (
        options.orbit is not None or video.is_video(output) or (spec.in_space and video.is_numbered(output))
    ):
        if options.fps is not None:
            raise InputError(
                "--fps: is for a video; write a .mp4, a .gif, or pictures named like frames/%04d.png"
            )
        return None
    if not spec.in_space:
        raise InputError(f"{output}: a video moves the camera, and this scene has no objects in space")
    fps = _DEFAULT_FPS if options.fps is None else options.fps
    if not video.MIN_FPS <= fps <= video.MAX_FPS:
        raise InputError(f"--fps: expected {video.MIN_FPS} to {video.MAX_FPS}, got {fps:g}")
    if options.orbit is not None:
        if not 0 < options.orbit < math.inf:
            raise InputError(f"--orbit: expected a positive number of seconds, got {options.orbit:g}")
        frames = max(options.orbit * fps, 1)
    elif spec.camera and spec.camera.keyframes:
        frames = spec.camera.keyframes[-1].time * fps + 1
    else:
        raise InputError(
            f"{output}: a video needs a camera path; give --orbit SECONDS, or `camera.keyframes`"
        )
    if frames > video.MAX_FRAMES:
        raise InputError(f"{output}: a video has at most {video.MAX_FRAMES:,} frames, not {frames:,.10g}")
    video.check_video(output, fps)
    return _Timeline(round(frames), fps, options.orbit is not None, options.swing)


def _checked_policy(
    options: argparse.Namespace, source: "Source", files: dict[str, Path], timeline: _Timeline | None
) -> OutputPolicy:
    """Refuses the command if any of its files, or of their numbered frames, may not be written."""
    from renderkit.io.video import is_video, with_number

    inputs = source.object_files()
    if not options.overwrite:  # a scene's target may well be an earlier render
        inputs += source.fit_files()
    policy = OutputPolicy(RENDER_KIND, options.overwrite, (options.scene, *inputs))
    for path in files.values():
        if timeline and not is_video(path):
            for number in range(timeline.frames):
                policy.check(with_number(path, number))
        else:
            policy.check(path)
    return policy


def _depth_is_grey(files: dict[str, Path]) -> bool:
    return "depth" in files and files["depth"].suffix.lower() != ".exr"


def _write_still(
    scene: "Scene", size: tuple[int, int], files: dict[str, Path], policy: OutputPolicy
) -> dict[str, Any]:
    from renderkit.io.image_writer import write_picture
    from renderkit.scene.module import rig_of
    from renderkit.scene.outputs import depth_range, pictures_of

    began = time.perf_counter()
    frame = scene.render(size=size)
    if rig_of(scene) and not frame.alpha.cpu().numpy().any():  # loading a CUDA kernel would take longer
        warnings.warn("nothing is in view, so the picture is only the background", stacklevel=2)
    depths = depth_range([frame]) if _depth_is_grey(files) else None
    pictures = pictures_of(scene, frame, files, depths)
    seconds = time.perf_counter() - began
    for name, picture in pictures.items():
        write_picture(files[name], picture, policy)
    return {"render_seconds": seconds, "depth_range": depths}


def _write_video(
    scene: "Scene",
    size: tuple[int, int],
    device: "torch.device",
    files: dict[str, Path],
    policy: OutputPolicy,
    timeline: _Timeline,
    ranks: Ranks,
    quiet: bool,
) -> dict[str, Any]:
    """The ranks take the frames in turn. Each writes its own pictures, but a video's go to the first."""
    from renderkit.cli.progress import reporting
    from renderkit.interrupts import deferred_interrupt
    from renderkit.io.video import is_video, recording
    from renderkit.scene import paths
    from renderkit.scene.module import rig_of
    from renderkit.scene.outputs import depth_range, pictures_of

    rig, count, fps = rig_of(scene), timeline.frames, timeline.fps
    assert rig
    if timeline.orbits:  # in a whole number of frames, so that it loops
        path = paths.orbit(rig, size, device, count / fps, timeline.swing)
    else:
        path = paths.flight(rig, size, device)
    began = time.perf_counter()
    probes = (
        scene.render(camera=path(index / fps)) for index in range(0, count, count // _DEPTH_PROBES or 1)
    )
    depths = depth_range(probes) if _depth_is_grey(files) else None
    output = next(iter(files.values()))
    pooled = is_video(output)
    writer = recording(files if ranks.leads or not pooled else {}, fps, ranks.share(range(count)), policy)
    with deferred_interrupt() as interrupted, reporting(output.name, quiet) as report, writer as add:
        for first in range(0, count, ranks.size):
            if interrupted.is_set():
                raise KeyboardInterrupt
            done = min(first + ranks.size, count)
            frames = [
                pictures_of(scene, scene.render(camera=path(index / fps)), files, depths)
                for index in ranks.share(range(first, done))
            ]
            for pictures in chain(*ranks.hand_in(frames)) if pooled else frames:
                add(pictures)
            report(done / count, f"frame {done:,} of {count:,}")
    ranks.gather(None)  # until all have written theirs
    return {"render_seconds": time.perf_counter() - began, "depth_range": depths, "frames": count, "fps": fps}
