"""The files that a render reads, or that its scene was trained on, and so must not replace."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from renderkit.io.captures.formats import is_capture
from renderkit.io.captures.own_files import CaptureFiles, list_capture_files
from renderkit.rendering.config import RenderConfig
from renderkit.scene.source import SceneSource
from renderkit.train.run.stored import StoredRun


def scene_inputs(source: SceneSource, config: RenderConfig) -> list[Path]:
    """The files and captures that a scene names, and its run if it has one.

    What it is fitted to may itself be an earlier render, so only `overwrite` gives that up.
    """
    run = [source.folder] if StoredRun(source.folder).settings else []
    return [*source.object_files(), *(() if config.overwrite else (*source.fit_files(), *run))]


def input_captures(inputs: Iterable[Path], output: Path) -> Iterator[CaptureFiles]:
    """The files of the captures among the inputs, and of those that the runs among them were trained on."""
    folders = *output.absolute().parents, *output.resolve().parents
    for path in dict.fromkeys(inputs):
        if is_capture(path):
            yield list_capture_files(path)
        elif path.is_dir():
            yield from map(list_capture_files, StoredRun(path).find_captures(folders))
