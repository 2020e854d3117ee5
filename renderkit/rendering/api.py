"""`renderkit.render`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from renderkit.errors import InputError
from renderkit.ops.native import choose_device, on_device
from renderkit.ranks import Ranks
from renderkit.rendering.cameras import read_cameras
from renderkit.rendering.config import CamerasOption, RenderConfig
from renderkit.rendering.inputs import RenderInputs
from renderkit.rendering.plan import SceneOutline, outline, output_path, plan_render, scene_names
from renderkit.rendering.writers import write_render
from renderkit.scene.build import build_scene
from renderkit.scene.dict_source import source_from_dict
from renderkit.scene.module import Scene, get_camera, get_device, get_provenance, resolve_size
from renderkit.scene.source import overrides_from_values, read_source


def render(
    scene: str | os.PathLike[str] | Mapping[str, Any] | Scene,
    output: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    scale: float | None = None,
    outputs: str | Sequence[str] = "color",
    at: float | None = None,
    cameras: "CamerasOption | None" = None,
    orbit: float | None = None,
    swing: float | str | None = None,
    elevation: float | None = None,
    fps: float | None = None,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    overrides: Mapping[str, Any] | None = None,
    progress: Callable[[float, str], None] | None = None,
) -> dict[str, Any]:
    """Writes an image, a video or a data set, as `renderkit render` does, with its options.

    Args:
        scene: anything that `load` opens, or a scene, which is rendered on its own device.
        output: the file, whose suffix picks the format, or a folder.
        cameras: a capture, a run, `sphere:N` or `hemisphere:N`; or `ops.Camera`s in the scene's coordinates.
        overrides: values of the scene by dotted name, as `--set` takes them.
        progress: called after each frame of a sequence, with the fraction that is done and a status.

    Returns:
        The summary that `--json` prints.

    Raises:
        ValueError: for a wrong scene or option, or a file in the way.
    """
    resolve_size((1, 1), size, scale)  # which checks them
    names = [name.strip() for name in outputs.split(",")] if isinstance(outputs, str) else list(outputs)
    config = RenderConfig(names, size, scale, at, cameras, orbit, swing, elevation, fps, overwrite)
    paths = [Path(scene)] if isinstance(scene, str | os.PathLike) else []
    file = output_path(os.fspath(output), next(iter(scene_names(paths).values()), "scene"), config)
    listed = read_cameras(config)
    inputs = RenderInputs(listed, [file], overwrite=overwrite)
    if isinstance(scene, Scene):
        if overrides:
            raise InputError("overrides: are for a scene that is still to be loaded")
        inputs.add_provenance(get_provenance(scene))
        known = SceneOutline(get_camera(scene) is not None, scene.duration)
        plan = plan_render(known, file, config, listed, inputs)
    else:
        nodes = overrides_from_values(overrides)
        source = (
            source_from_dict(scene, nodes) if isinstance(scene, Mapping) else read_source(paths[0], nodes)
        )
        inputs.paths += paths
        inputs.add_source(source)
        plan = plan_render(outline(source), file, config, listed, inputs)
        scene = build_scene(source, choose_device(device))
    with on_device(get_device(scene)):
        return write_render(scene, plan, Ranks(), progress or (lambda done, status: None))
