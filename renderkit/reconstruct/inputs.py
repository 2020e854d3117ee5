"""The inputs of `convert` that hold splats: files, which are read with no torch, and scenes and runs."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from renderkit.geometry.sim3 import Similarity
from renderkit.io.captures.discovery import is_video_file
from renderkit.io.images.buffer import Floats
from renderkit.io.splats import Splats, detect_format, is_splat_path, read_splats
from renderkit.primitives.schema3d import Object3DSpec
from renderkit.reconstruct.options import ConvertOptions
from renderkit.scene.source import SCENE_FILE, Overrides, SceneSource, is_scene, read_source

if TYPE_CHECKING:
    from renderkit.scene.module import Scene


class SplatSource(NamedTuple):
    """An input that has been recognised, and not yet read."""

    path: Path
    format: str
    """A splat format's name, or `scene`."""
    scene: SceneSource | None = None


@dataclass(frozen=True)
class SplatInput:
    """An input that has been read."""

    source: SplatSource
    splats: Splats
    """A file's as they are, and a scene's with -y up."""
    crop_means: Floats
    """The means in the coordinates that `info` shows, and that a crop is given in."""
    scene: "Scene | None" = None

    @property
    def to_upright(self) -> Similarity:
        """The rotation to y up from the axes that a transform is given in: a file's own, or a scene's."""
        if not self.scene:
            return Similarity.upright(self.splats.up)
        spec = next((model.spec for _, model in self.scene.objects.items()), None)
        if is_splat_path(self.source.path) and isinstance(spec, Object3DSpec):  # `--set` made it a scene
            return Similarity.upright(spec.up)
        return Similarity()


def check_splat_input(path: Path, overrides: Overrides) -> SplatSource:
    """Recognises a splat file, or validates a scene. With `overrides`, a file is opened as a scene too."""
    is_file = is_splat_path(path) or not (is_scene(path) or is_video_file(path))  # `read_source` explains one
    if is_file and not overrides and not (path / SCENE_FILE).is_file():
        return SplatSource(path, detect_format(path))
    source = read_source(path, overrides)
    for name, spec in source.spec.objects.items():
        if spec.type != "gaussians3d":
            problem = f"has the type {spec.type}, and a splat file holds only gaussians3d"
            raise source.error(("objects", name), problem)
    return SplatSource(path, "scene", source)


def read_input(source: SplatSource, options: ConvertOptions) -> SplatInput:
    if source.scene:
        return _read_scene(source, source.scene)
    axes = options.spz_axes_in if source.format == "spz" else None
    splats = read_splats(source.path, spz_axes=axes)
    if not (axes and (options.crop or options.crop_sphere)):
        return SplatInput(source, splats, splats.means)
    with warnings.catch_warnings(action="ignore"):  # the first read gave the same warnings
        return SplatInput(source, splats, read_splats(source.path).means)


def _read_scene(source: SplatSource, scene_source: SceneSource) -> SplatInput:
    import torch

    from renderkit.scene.build import build_scene
    from renderkit.scene.color import convert_to_srgb
    from renderkit.scene.export import gaussian_models, merge_splats

    scene = build_scene(scene_source, torch.device("cpu")).requires_grad_(False)
    convert_to_srgb(scene)
    if not (models := gaussian_models(scene)):
        return SplatInput(source, empty := Splats.empty(0, 0), empty.means)
    crop_means = torch.cat([model.means for model in models.values()]).numpy()
    return SplatInput(source, merge_splats(models), crop_means, scene)
