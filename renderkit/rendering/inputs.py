"""The files that a render reads, or that its scene was trained on, and so must not replace."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from renderkit.io.captures.formats import is_capture
from renderkit.io.captures.own_files import CaptureFiles, list_capture_files
from renderkit.rendering.cameras import ListedCameras, SphereCameras
from renderkit.scene.source import Provenance, SceneSource
from renderkit.train.run.stored import StoredRun


class RenderInputs:
    """The inputs of all a command's scenes. A run's capture is also sought above each of the `outputs`."""

    def __init__(
        self, cameras: SphereCameras | ListedCameras | None, outputs: Iterable[Path], *, overwrite: bool
    ) -> None:
        self._overwrite, self._outputs = overwrite, list(outputs)
        self.paths: list[Path] = []
        """Files and captures."""
        self._folders: list[Path] = []
        """Those that may be runs."""
        if isinstance(cameras, ListedCameras) and cameras.path:
            self.paths.append(cameras.path)
            self._folders += [] if is_capture(cameras.path) else [cameras.path.parent]

    def add_source(self, source: SceneSource) -> None:
        self.paths += source.object_files()
        self.add_provenance(source.provenance())

    def add_provenance(self, provenance: Provenance) -> None:
        """What a scene is fitted to may itself be an earlier render, so only `overwrite` gives that up."""
        if not self._overwrite:
            self.paths += provenance.fit_files
            self._folders += [provenance.folder] if provenance.folder else []

    @cached_property
    def captures(self) -> list[CaptureFiles]:
        """The files of the captures among the paths, and of those that the runs were trained on."""
        above = {one for path in self._outputs for one in (*path.absolute().parents, *path.resolve().parents)}
        captures = list(filter(is_capture, self.paths))
        for folder in dict.fromkeys(self._folders):
            captures += StoredRun(folder).find_captures(above)
        return [list_capture_files(path) for path in dict.fromkeys(captures)]
