"""What a resumed fit takes from its checkpoint, and what it must share with it. Nothing here imports torch.

A path is stored as it was typed, never made absolute. So that a fit can be resumed from another working
folder, it is also stored relative to the run, unless that would name a folder that the user did not type.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from renderkit.errors import InputError
from renderkit.io.writing import same_file
from renderkit.primitives import TYPES, spec_class
from renderkit.scene.schema import FitSpec
from renderkit.scene.source import Overrides, expand_user, is_path, overrides_from_values
from renderkit.train.run.checkpoint import Checkpoint
from renderkit.train.run.folder import FRAMES, RunFolder

# Those in which a resumed run may differ from its checkpoint. The fingerprint stands for the three paths.
# The maps' weights are free, as a run may have begun before its capture had maps, or before they were read.
_FREE_SETTINGS = (
    "target", "mask", "init", "psnr", "deterministic", "depth_kind", "depth_weight", "normal_weight",
)  # fmt: skip
# The key of the video among `Checkpoint.relative_paths`.
_TIMELAPSE = "timelapse"
# The file among the frames in which renderkit 0.1.0 noted the video's path.
_VIDEO_NOTE = "video"


def resumed_overrides(folder: RunFolder, checkpoint: Checkpoint | None, overrides: Overrides) -> Overrides:
    """The checkpoint's overrides, with paths that lead to its files from here, and then the given ones."""
    if checkpoint is None:
        return overrides
    options, relative = _typed_options(checkpoint), checkpoint.relative_paths or {}
    for name in options.keys() & relative.keys():
        from_run = folder.path / relative[name]
        if from_run.exists() and not same_file(from_run, Path(expand_user(options[name]))):
            options[name] = str(from_run)
    return {**overrides_from_values(options, "the checkpoint"), **overrides}


def resumed_video(folder: RunFolder, checkpoint: Checkpoint | None) -> Path | None:
    """The timelapse that the checkpoint's fit has yet to finish."""
    frames = folder.state_folder / FRAMES
    if checkpoint is None or not frames.is_dir():
        return None
    if checkpoint.written_by_0_1 and (frames / _VIDEO_NOTE).is_file():
        return Path(_shortened(str(folder.path / os.fsdecode((frames / _VIDEO_NOTE).read_bytes()))))
    if checkpoint.timelapse is None:
        return None
    if relative := (checkpoint.relative_paths or {}).get(_TIMELAPSE):
        from_run, within_run = folder.path / relative, Path(relative).parts[0] != os.pardir
        if within_run or (from_run.exists() and not same_file(from_run, Path(checkpoint.timelapse))):
            return from_run
    return Path(checkpoint.timelapse)


def stored_options(checkpoint: Checkpoint | None, overrides: Overrides) -> dict[str, Any]:
    """The checkpoint's overrides and then the given ones, all as they were typed."""
    before = _typed_options(checkpoint) if checkpoint else {}
    return before | {name: node.to_data() for name, node in overrides.items()}


def relative_paths(folder: RunFolder, overrides: Overrides, video: Path | None) -> dict[str, str]:
    """The value of `Checkpoint.relative_paths`."""
    paths = {name: Path(node.value) for name, node in overrides.items() if is_path(name, node.value)}
    if video:
        paths[_TIMELAPSE] = video
    found = {}
    for name, path in paths.items():
        relative = os.path.relpath(path.parent.resolve() / path.name, folder.path.resolve())
        if {*Path(relative).parts} <= {os.pardir, *path.parts}:
            found[name] = relative
    return found


def fixed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a resumed fit must share with its checkpoint."""
    return {key: value for key, value in settings.items() if key not in _FREE_SETTINGS}


def check_same_fit(
    folder: RunFolder, checkpoint: Checkpoint, fingerprint: int, settings: Mapping[str, Any]
) -> None:
    """Refuses to resume with another target or another setting."""
    advice = "give --overwrite to start again, or -o for another folder"
    if checkpoint.finished and not settings["bpp"]:
        advice = f"give --init {folder.path} to extend it, and --overwrite or -o for another folder"
    began, has_init = f"{folder.state_folder}: was begun with", "init" in checkpoint.settings
    if "init" in settings and not has_init:
        raise InputError(
            f"{began}out --init; give --overwrite in place of --resume, or -o for another folder"
        )
    if checkpoint.fingerprint != fingerprint:
        what = "or the model of --init has changed" if has_init else "mask or scene"
        raise InputError(f"{began} another target, {what}; {advice}")
    if own := [key for key in checkpoint.settings["loss"] if key not in settings["loss"]]:
        raise InputError(f"{began} a loss of your own ({own[0]}), which `renderkit.fit` must be given again")
    objects = {name: _with_defaults(block) for name, block in checkpoint.settings["objects"].items()}
    # An option that has been added since has its default.
    stored = {**FitSpec().model_dump(mode="json"), **checkpoint.settings, "objects": objects}
    if "class" in (stored["strategy"] or ()) and "class" in (settings["strategy"] or ()):
        stored["strategy"] = settings["strategy"] | stored["strategy"]  # an instance lists every key it has
    for key, value in fixed_settings(settings).items():
        if (before := stored.get(key)) != value:
            raise InputError(f"{began} {_difference(key, before, value)}; {advice}")


def _with_defaults(block: dict[str, Any]) -> dict[str, Any]:
    """An object's stored settings, with the defaults of the keys that its type has gained since."""
    if block["type"] not in TYPES:
        return block
    return spec_class(block["type"]).model_construct(type=block["type"]).settings() | block


def _difference(name: str, before: Any, now: Any) -> str:
    """Goes down to the first key that differs."""
    if isinstance(before, dict) and isinstance(now, dict):
        key = next(key for key in {**now, **before} if before.get(key, ...) != now.get(key, ...))
        return _difference(f"{name}.{key}", before.get(key), now.get(key))
    return f"{name} {before}, not {now}"


def _typed_options(checkpoint: Checkpoint) -> dict[str, Any]:
    if not checkpoint.written_by_0_1:
        return dict(checkpoint.options)
    return {name: _shortened(one) if is_path(name, one) else one for name, one in checkpoint.options.items()}


def _shortened(path: str) -> str:
    """Takes off the working folder, which renderkit 0.1.0 put before each relative path."""
    return path.removeprefix(f"{Path.cwd()}{os.sep}")
