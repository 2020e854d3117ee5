"""The files and frames that a render will write, validated before torch is imported."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from renderkit.errors import InputError
from renderkit.io import video
from renderkit.io.captures.transforms_writer import TRANSFORMS_FILE
from renderkit.io.files import distinct_names
from renderkit.io.images.formats import WRITABLE_SUFFIXES, check_writable
from renderkit.io.writing import RENDER_KIND, OutputPolicy, shared_files
from renderkit.rendering.cameras import ListedCameras, SphereCameras
from renderkit.rendering.config import DEFAULT_FPS, NAME_PLACEHOLDER, OUTPUTS, RenderConfig
from renderkit.rendering.inputs import RenderInputs
from renderkit.scene.source import SceneSource

METRIC_DEPTH = "depth16"
"""The output that a data set of images other than EXRs gains with a depth: 16-bit PNGs in a stated unit."""

_DEFAULT_STEM, _FRAME_NUMBER = "out", "%04d"


@dataclass(frozen=True)
class SceneOutline:
    """What a plan needs to know of a scene."""

    is_3d: bool
    duration: float
    """The time of its last keyframe, or 0."""


@dataclass(frozen=True)
class Timeline:
    """The frames of a video or of numbered images."""

    frames: int
    fps: float


@dataclass(frozen=True)
class RenderPlan:
    """Options that suit a scene, and outputs that may be written."""

    config: RenderConfig
    cameras: SphereCameras | ListedCameras | None
    files: dict[str, Path]
    """By output, in the order of `OUTPUTS`."""
    timeline: Timeline | None
    """None for a still image."""
    output: Path
    """The colour's file, even if that is not among the outputs."""
    transforms: Path | None
    """The transforms.json that goes with numbered images of a 3D scene."""
    policy: OutputPolicy

    @property
    def is_raw(self) -> bool:
        """Whether the files are EXRs, which alone hold depth in world units and normals with their signs."""
        return self.output.suffix.lower() == ".exr"


def outline(source: SceneSource) -> SceneOutline:
    source.require_values()
    return SceneOutline(source.spec.is_3d, max(source.spec.keyframe_times, default=0))


def scene_names(scenes: Sequence[Path]) -> dict[Path, str]:
    """A name for each scene's files. It has no dot and no `%`, so it cannot pass for another's output."""
    names = {scene: name.replace("%", "-") for scene, name in distinct_names(scenes).items()}
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise InputError(
                f"{count} scenes would share the name {name!r}; render them in separate commands"
            )
    return names


def output_path(output: str | None, name: str, config: RenderConfig, *, several: bool = False) -> Path:
    """The colour's file for the scene of this name, which may be one of `several`.

    `output` is a file, with or without a placeholder for the name, or a folder. For an orbit or a list of
    cameras, a plain image name gains a frame number.
    """
    suffix = ".png" if config.orbit is None else ".mp4"
    is_list = config.cameras is not None
    text = output or _DEFAULT_STEM + ("/" if several or is_list else suffix)
    path, is_named = Path(text.replace(NAME_PLACEHOLDER, name)), NAME_PLACEHOLDER in text
    is_file = path.suffix.lower() in (*WRITABLE_SUFFIXES, *video.VIDEO_SUFFIXES)
    if text.endswith("/") or (not is_file and path.is_dir()) or (not path.suffix and (several or is_list)):
        if is_list:
            return (path / name if several and not is_named else path) / f"{_FRAME_NUMBER}.png"
        return path / f"{name}{suffix}"
    check_writable(path, video.VIDEO_SUFFIXES)
    if several and not is_named:
        raise InputError(
            f"{text}: is one file for several scenes; give a folder, or a name such as out/{NAME_PLACEHOLDER}"
            f"{path.suffix}"
        )
    if (config.orbit is None and not is_list) or video.is_video(path) or video.is_numbered(path):
        return path
    return path.with_stem(f"{path.stem}.{_FRAME_NUMBER}")


def plan_render(
    scene: SceneOutline,
    output: Path,
    config: RenderConfig,
    cameras: SphereCameras | ListedCameras | None,
    inputs: RenderInputs,
) -> RenderPlan:
    """Refuses options that do not suit the scene, and files that may not be written, such as `inputs`."""
    for option in ("elevation", "cameras"):
        if getattr(config, option) is not None and not scene.is_3d:
            raise config.error(option, "moves the camera, and this scene has no 3D objects")
    timeline = _plan_timeline(scene, output, config, cameras)
    files = {
        name: output if name == "color" else output.with_stem(f"{output.stem}.{name}")
        for name in OUTPUTS
        if name in config.outputs
    }
    is_data_set = timeline and scene.is_3d and not video.is_video(output)
    if is_data_set and files.keys() & {"depth", "surface_depth"} and output.suffix.lower() != ".exr":
        files[METRIC_DEPTH] = output.with_name(f"{output.stem}.{METRIC_DEPTH}.png")
    transforms = output.with_name(TRANSFORMS_FILE) if is_data_set else None
    paths = [transforms] if transforms else []
    for path in files.values():
        if timeline and not video.is_video(path):
            paths += (video.numbered_path(path, number) for number in range(timeline.frames))
        else:
            paths.append(path)
    hint = "give --overwrite to replace it" if config.prefix else "pass overwrite=True to replace it"
    policy = OutputPolicy(RENDER_KIND, config.overwrite, _guard_inputs(inputs, paths, transforms), hint)
    for path in paths:
        policy.check(path)
    return RenderPlan(config, cameras, files, timeline, output, transforms, policy)


def _guard_inputs(inputs: RenderInputs, paths: list[Path], transforms: Path | None) -> tuple[Path, ...]:
    """Those of the inputs, and of their captures' files, that are among the paths to be written.

    It refuses a data set among a capture's photos, where its images could pass for missing ones.
    """
    existing = list(filter(Path.exists, paths))
    if not (existing or (transforms and transforms.parent.exists())):
        return ()
    photos = [photo for capture in inputs.captures for photo in capture.photos]
    others = [file for capture in inputs.captures for file in capture.others]
    replaced = shared_files([*inputs.paths, *photos, *others], existing)
    if transforms and not replaced and shared_files({one.parent for one in photos}, [transforms.parent]):
        raise InputError(
            f"{paths[1]}: would lie among the capture's photos, and could pass for them; give another folder"
        )
    return tuple(replaced)


def _plan_timeline(
    scene: SceneOutline, output: Path, config: RenderConfig, cameras: SphereCameras | ListedCameras | None
) -> Timeline | None:
    """The timeline of a video or of numbered images, or None for a still image."""
    is_video, dash = video.is_video(output), config.prefix
    is_numbered = video.is_numbered(output) and (scene.is_3d or scene.duration)
    if not (config.orbit or is_video or is_numbered):
        if config.fps is not None:
            raise config.error(
                "fps", "is for a video; write a .mp4, a .gif, or images named like frames/%04d.png"
            )
        return None
    if not scene.is_3d and (config.orbit or not scene.duration):
        lacks = "no 3D objects" if config.orbit else "no 3D objects and no `keyframes`"
        raise InputError(f"{output}: a video moves the camera, and this scene has {lacks}")
    fps = DEFAULT_FPS if config.fps is None else config.fps
    if not video.MIN_FPS <= fps <= video.MAX_FPS:
        raise config.error("fps", f"expected {video.MIN_FPS} to {video.MAX_FPS}, got {fps:g}")
    frames: float
    if cameras:
        frames = cameras.count
        if is_video and isinstance(cameras, ListedCameras) and len({one.size for one in cameras.cameras}) > 1:
            raise InputError(
                f"{output}: the cameras differ in size; write numbered images, or give {dash}size"
            )
    elif config.orbit:
        frames = max(config.orbit * fps, 1)
    elif config.at is not None:
        raise config.error(
            "at",
            f"stops the time, so {output} would show no motion; write one image, or add {dash}orbit or "
            f"{dash}cameras",
        )
    elif scene.duration:
        frames = scene.duration * fps + 1
    else:
        raise InputError(
            f"{output}: a video needs a camera path or motion; give {dash}orbit SECONDS, {dash}cameras, "
            "or `keyframes`"
        )
    if frames > video.MAX_FRAMES:
        raise InputError(f"{output}: a video has at most {video.MAX_FRAMES:,} frames, not {frames:,.10g}")
    video.check_video(output, fps)
    return Timeline(round(frames), fps)
