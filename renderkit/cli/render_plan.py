"""The files and frames that `renderkit render` will write, validated before torch is imported."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from renderkit.errors import InputError

if TYPE_CHECKING:
    from renderkit.io.writing import OutputPolicy
    from renderkit.scene.schema import SceneSpec
    from renderkit.scene.source import SceneSource

OUTPUTS = ("color", "alpha", "depth", "surface_depth", "normal")
DEFAULT_FPS = 30.0
FULL_TURN = "full"


@dataclass(frozen=True)
class RenderConfig:
    """What to render, and where to. None stands for an option that was not given."""

    scene: Path
    assignments: list[str]
    """The `KEY=VALUE` of each `--set`."""
    output: Path | None
    outputs: list[str]
    overwrite: bool
    orbit_seconds: float | None
    swing: str | None
    """A number of degrees, or `FULL_TURN`."""
    elevation_degrees: float | None
    fps: float | None


@dataclass(frozen=True)
class Timeline:
    """A video's frames, along an orbit or else through the camera's keyframes."""

    frames: int
    fps: float
    is_orbit: bool


@dataclass(frozen=True)
class RenderPlan:
    """A scene that has been read, and outputs that may be written."""

    source: "SceneSource"
    files: dict[str, Path]
    """By output, in the order of `OUTPUTS`."""
    timeline: Timeline | None
    """None for a still image."""
    policy: "OutputPolicy"


def plan_render(config: RenderConfig) -> RenderPlan:
    """Reads the scene, and refuses options that do not suit it and files that may not be written."""
    from renderkit.scene.source import parse_overrides, read_source

    output = _output_path(config)
    files = {
        name: output if name == "color" else output.with_stem(f"{output.stem}.{name}")
        for name in OUTPUTS
        if name in config.outputs
    }
    source = read_source(config.scene, parse_overrides(config.assignments))
    source.require_values()
    timeline = _plan_timeline(config, output, source.spec)
    source = replace(source, spec=_with_camera_options(config, source.spec))
    return RenderPlan(source, files, timeline, _check_outputs(config, source, files, timeline))


def _with_camera_options(config: RenderConfig, spec: "SceneSpec") -> "SceneSpec":
    """The scene with `--elevation` and `--swing` in place of its camera's keys of those names."""
    from renderkit.scene.camera_schema import CameraSpec

    keys: dict[str, float | None] = {}
    if config.elevation_degrees is not None:
        if not spec.is_3d:
            raise InputError("--elevation: moves the camera, and this scene has no 3D objects")
        keys["elevation"] = config.elevation_degrees
    if config.swing is not None:
        keys["swing"] = None if config.swing == FULL_TURN else float(config.swing)
    if not keys:
        return spec
    return spec.model_copy(update={"camera": (spec.camera or CameraSpec()).model_copy(update=keys)})


def _output_path(config: RenderConfig) -> Path:
    """The colour's file. For an orbit, a plain image name gains a frame number."""
    from renderkit.io.images.formats import check_writable
    from renderkit.io.video import VIDEO_SUFFIXES, is_numbered, is_video

    output = config.output or Path("out.png" if config.orbit_seconds is None else "out.mp4")
    check_writable(output, VIDEO_SUFFIXES)
    if config.orbit_seconds is None or is_video(output) or is_numbered(output):
        return output
    return output.with_stem(f"{output.stem}.%04d")


def _plan_timeline(config: RenderConfig, output: Path, spec: "SceneSpec") -> Timeline | None:
    """The video's timeline, or None for a still image."""
    from renderkit.io import video

    is_orbit = config.orbit_seconds is not None
    if config.swing is not None and not is_orbit:
        raise InputError("--swing: needs --orbit SECONDS, the time to go there and back")
    if not (is_orbit or video.is_video(output) or (spec.is_3d and video.is_numbered(output))):
        if config.fps is not None:
            raise InputError(
                "--fps: is for a video; write a .mp4, a .gif, or images named like frames/%04d.png"
            )
        return None
    if not spec.is_3d:
        raise InputError(f"{output}: a video moves the camera, and this scene has no 3D objects")
    fps = DEFAULT_FPS if config.fps is None else config.fps
    if not video.MIN_FPS <= fps <= video.MAX_FPS:
        raise InputError(f"--fps: expected {video.MIN_FPS} to {video.MAX_FPS}, got {fps:g}")
    if config.orbit_seconds is not None:
        frames = max(config.orbit_seconds * fps, 1)
    elif spec.camera and spec.camera.keyframes:
        frames = spec.camera.keyframes[-1].time * fps + 1
    else:
        raise InputError(
            f"{output}: a video needs a camera path; give --orbit SECONDS, or `camera.keyframes`"
        )
    if frames > video.MAX_FRAMES:
        raise InputError(f"{output}: a video has at most {video.MAX_FRAMES:,} frames, not {frames:,.10g}")
    video.check_video(output, fps)
    return Timeline(round(frames), fps, is_orbit)


def _check_outputs(
    config: RenderConfig, source: "SceneSource", files: dict[str, Path], timeline: Timeline | None
) -> "OutputPolicy":
    """Refuses any file or numbered frame that may not be written. Returns the policy to write them under."""
    from renderkit.io.video import is_video, numbered_path
    from renderkit.io.writing import RENDER_KIND, OutputPolicy

    inputs = source.object_files()
    if not config.overwrite:  # a scene's target may well be an earlier render
        inputs += source.fit_files()
    policy = OutputPolicy(RENDER_KIND, config.overwrite, (config.scene, *inputs))
    for path in files.values():
        if timeline and not is_video(path):
            for number in range(timeline.frames):
                policy.check(numbered_path(path, number))
        else:
            policy.check(path)
    return policy
