"""`renderkit.mesh`: checks its input, finds a run's cameras and masks, and writes the mesh.

reconstruct/mesh has the stages. torch is imported only once the input has been checked.
"""

import math
import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from renderkit.device_names import parse_device
from renderkit.errors import InputError
from renderkit.extras import require_optional
from renderkit.io.captures.formats import is_capture, needs_poses, not_a_capture_error
from renderkit.io.meshes import TEXTURED_SUFFIXES, Mesh, mesh_files, write_mesh
from renderkit.io.writing import OutputPolicy
from renderkit.primitives.fields import warn_of_keyframes
from renderkit.reconstruct.mesh.options import MeshOptions, Progress
from renderkit.scene.source import (
    MODEL_FILE,
    SPLATS_FILE,
    Overrides,
    SceneSource,
    overrides_from_values,
    read_source,
)
from renderkit.train.run.stored import StoredRun

if TYPE_CHECKING:
    import torch

    from renderkit.scene.module import Scene

_PathLike = str | os.PathLike[str]

_MIN_TEXTURE_SIZE = 64
# A capture whose origin is further than this many voxels from its subject loses detail in float32.
_MAX_OFFSET_VOXELS = 2**19


def mesh(
    run: _PathLike,
    output: _PathLike,
    *,
    faces: int | str | None = None,
    frame: str = "scene",
    crop: list[float] | tuple[float, ...] | None = None,
    keep_backdrop: bool = False,
    voxel_size: float | None = None,
    texture_size: int | None = None,
    capture: _PathLike | None = None,
    overwrite: bool = False,
    device: "str | torch.device" = "auto",
    overrides: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Writes a run's surface as a mesh, as `renderkit mesh` does, with its options.

    Args:
        run: a run, or any other 3D scene or model that `load` opens.
        output: a .glb, .ply or .obj file.
        crop: a box in the scene's coordinates, as its lowest corner and then its highest.
        capture: the run's capture, for its masks, if it has moved.
        overrides: values of the scene by dotted name, as `--set` takes them.
        progress: called with the fraction of a stage that is done, and the stage's name.

    Returns:
        The summary that `--json` prints.

    Raises:
        ValueError: for a wrong input or option, a file in the way, or a scene with no surface.
    """
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"run: expected a path, got a {type(run).__name__}; save a scene first")
    options = MeshOptions.parse(
        faces=faces,
        frame=frame,
        crop=crop,
        keep_backdrop=keep_backdrop,
        voxel_size=voxel_size,
        texture_size=texture_size,
        overwrite=overwrite,
    )
    parse_device(device)
    moved = None if capture is None else Path(capture)
    meshing = Meshing.check(Path(run), Path(output), moved, options, overrides_from_values(overrides))
    return meshing.run(str(device), progress or (lambda done, stage: None))


@dataclass(frozen=True)
class Meshing:
    """A scene that has been read, and a mesh that may be written."""

    path: Path
    source: SceneSource
    output: Path
    capture: Path | None
    options: MeshOptions
    policy: OutputPolicy
    textured: bool

    @classmethod
    def check(
        cls, path: Path, output: Path, capture: Path | None, options: MeshOptions, overrides: Overrides
    ) -> "Meshing":
        """Raises an `InputError` for whatever can be known to be wrong without reading any arrays."""
        textured = output.suffix.lower() in TEXTURED_SUFFIXES and options.texture_size != 0
        files, label = mesh_files(output, textured=textured), options.label("texture_size")
        if options.texture_size and not textured:
            raise InputError(f"{label}: is for a .glb or an .obj; a .ply has vertex colours")
        if 0 < (options.texture_size or 0) < _MIN_TEXTURE_SIZE:
            raise InputError(
                f"{label}: expected at least {_MIN_TEXTURE_SIZE} pixels, or 0 for vertex colours"
            )
        if is_capture(path) or needs_poses(path):
            raise InputError(
                f"{path}: has not been trained; run `renderkit fit` on it with --geometry, and name the run"
            )
        source = read_source(path, overrides)
        source.require_values()
        if not source.spec.is_3d:
            raise InputError(f"{path}: is 2D, so it has no surface; a mesh is made from a fit of a capture")
        if capture and not is_capture(capture):
            raise (
                not_a_capture_error(capture)
                if capture.is_dir()
                else InputError(f"{capture}: is not a capture")
            )
        inputs = path, *source.object_files()
        splats = (file.with_name(SPLATS_FILE) for file in inputs if file.name == MODEL_FILE)  # a run's own
        policy = OutputPolicy(overwrite=options.overwrite, inputs=(*inputs, *splats))
        for file in files:
            policy.check(file)
        for module in ("skimage", "scipy", "fast_simplification", "trimesh", *["xatlas"] * textured):
            require_optional(module, "a mesh", "mesh")
        warn_of_keyframes(source.spec.objects, "a mesh")
        return cls(path, source, output, capture, options, policy, textured)

    def run(self, device_name: str, progress: Progress) -> dict[str, Any]:
        from renderkit.ops.native import choose_device, on_device
        from renderkit.reconstruct.mesh.depth_maps import DepthMaps
        from renderkit.reconstruct.mesh.pipeline import extract_mesh
        from renderkit.reconstruct.run_cameras import read_run_cameras, surrounding_cameras
        from renderkit.scene.build import build_scene
        from renderkit.scene.color import convert_to_srgb
        from renderkit.scene.module import get_to_capture
        from renderkit.train.run.masks import read_run_masks

        began, device, label = time.perf_counter(), choose_device(device_name), self.options.label
        stored = StoredRun(next(iter(self.source.object_files()), self.path))
        with on_device(device):
            convert_to_srgb(scene := build_scene(self.source, device))
            if self.options.frame == "capture" and not get_to_capture(scene):
                raise InputError(
                    f"{self.path}: {label('frame')} capture needs a scene that has a `scene_to_capture`"
                )
            cameras = [camera for camera in read_run_cameras(self.source, scene) if not camera.held_out]
            names = {camera.name for camera in cameras}
            if self.capture and not names:
                raise InputError(f"{label('capture')}: is for a run, and {self.path} has no cameras of one")
            masks = read_run_masks(stored, names, self.capture, label("capture")) if names else {}
            drop = bool(cameras) and not (self.options.keep_backdrop or masks or stored.has_outline)
            depth_maps = DepthMaps(
                scene, cameras or surrounding_cameras(scene), masks, progress, drop_backdrop=drop
            )
            surface, figures = extract_mesh(
                depth_maps, self.options, self.path, progress, textured=self.textured
            )
        surface, origin = self._in_frame(surface, scene, figures["voxel_size"])
        progress(0, "writing")
        files = write_mesh(self.output, surface, self.policy)
        progress(1, "writing")
        return {
            "output": str(self.output),
            "files": [*map(str, files)],
            **figures,
            "frame": self.options.frame,
            "origin": origin,
            "views": len(depth_maps.cameras),
            "masks": len(masks),
            "backdrop": None
            if depth_maps.backdrop is None
            else f"#{bytes(depth_maps.backdrop.tolist()).hex()}",
            "from_photos": bool(cameras),
            "geometry": bool(stored.settings.get("geometry")),
            "device": str(device),
            "seconds": time.perf_counter() - began,
        }

    def _in_frame(self, surface: Mesh, scene: "Scene", voxel_size: float) -> tuple[Mesh, list[float]]:
        """The mesh in the output's coordinates, and the point of those that its positions count from."""
        from renderkit.scene.module import get_to_capture

        to_capture, origin = get_to_capture(scene), [0.0] * 3
        if self.options.frame == "scene" or not to_capture:
            return surface, origin
        if max(map(abs, to_capture.translation)) > _MAX_OFFSET_VOXELS * voxel_size * to_capture.scale:
            origin = [
                round(value, -math.floor(math.log10(to_capture.scale))) for value in to_capture.translation
            ]
            problem = "the capture lies too far from its origin for 32 bits"
            warnings.warn(f"{self.output}: {problem}, so positions count from {tuple(origin)}", stacklevel=2)
        translation = tuple(
            value - offset for value, offset in zip(to_capture.translation, origin, strict=True)
        )
        return surface.transformed(replace(to_capture, translation=translation)), origin
