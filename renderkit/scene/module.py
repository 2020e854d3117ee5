"""`Scene`, a torch module, and functions for the state that it keeps out of its public interface."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.splines import monotone_cubic
from renderkit.io.images.buffer import ImageBuffer
from renderkit.limits import check_image_size, check_time
from renderkit.ops import Camera, Frame, GeometryFrame
from renderkit.ops.checks import check_image_side
from renderkit.primitives.base import Primitive, RenderSettings
from renderkit.primitives.base3d import InstanceBatch, Primitive3D
from renderkit.scene import compositing
from renderkit.scene.camera import SceneCamera
from renderkit.scene.camera_paths import keyframe_path
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.schema import ImageKeyframe, keyframe_times
from renderkit.scene.source import Provenance
from renderkit.scene.srgb_transform import SrgbTransform


class Objects(nn.Module):
    """The scene's objects by name. Unlike `nn.ModuleDict`, it takes names such as `train` and `type`."""

    def __init__(self, objects: Mapping[str, Primitive]) -> None:
        super().__init__()
        self._modules.update(objects)

    def __getitem__(self, name: str) -> Primitive:
        found = self._modules[name]
        assert isinstance(found, Primitive)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def items(self) -> list[tuple[str, Primitive]]:
        return [(name, self[name]) for name in self]


@dataclass
class SceneColorSpace:
    """A scene's colour space."""

    profile: bytes | None = None
    """The ICC profile of the image that the scene was fitted to. None is sRGB."""
    transforms: dict[str, SrgbTransform] = field(default_factory=dict)
    """Conversions to sRGB, by name, for 2D objects with a profile of their own. The scene is then sRGB."""
    emissive: bool = False
    """As `Image.emissive`."""


@dataclass(frozen=True)
class RenderRequest:
    """All the inputs of one render. A fit varies a copy, and leaves the scene itself unchanged."""

    objects: Objects
    batches: Sequence[InstanceBatch]
    """The 3D objects, grouped by render call. Empty for a 2D scene."""
    settings: RenderSettings
    background: Tensor | None
    """The background colour, or None for black and for transparent."""
    device: torch.device
    transforms: Mapping[str, SrgbTransform]

    def render(self) -> Frame:
        """Renders the objects, and composites them with each other and over the background."""
        settings = self.settings
        if self.batches:
            frame = compositing.composite_by_depth(self.batches, settings)
        elif len(self.objects):
            frame = compositing.composite_over(map(self._render_layer, self.objects))
        else:
            empty = torch.zeros(settings.height, settings.width, dtype=torch.float32, device=self.device)
            frame = Frame(empty[..., None], empty, empty)
        return self._over_background(frame)

    def render_geometry(self) -> GeometryFrame:
        """The same with the surface, which 2D objects lack."""
        if not self.batches:
            frame = self.render()
            return GeometryFrame(*frame, frame.depth.new_zeros(*frame.depth.shape, 3), frame.depth)
        geometry = compositing.composite_geometry(self.batches, self.settings)
        return geometry._replace(color=self._over_background(geometry.frame).color)

    def _over_background(self, frame: Frame) -> Frame:
        if self.background is None:
            return frame
        return frame._replace(color=frame.color + (1 - frame.alpha)[..., None] * self.background)

    def _render_layer(self, name: str) -> Frame:
        """Renders one 2D object, in the scene's colour space."""
        frame = self.objects[name].render(self.settings)
        return self.transforms[name](frame) if name in self.transforms else frame


class Scene(nn.Module):
    """Objects, a camera and a background. Parameters have their YAML paths, such as `objects.dots.means`."""

    _background: Tensor | None
    _device_anchor: Tensor
    """A dummy buffer that follows `.to()`, so that a scene with no parameters has a device."""

    def __init__(
        self,
        objects: Mapping[str, Primitive],
        size: tuple[int, int],
        background: list[float] | None,
        camera: CameraSpec | None = None,
        image_keyframes: Sequence[ImageKeyframe] | None = None,
    ) -> None:
        super().__init__()
        self.objects = Objects(objects)
        self.size = size
        """(width, height) in pixels."""
        self._background_color, self._image_keyframes = background, image_keyframes
        color = None if background is None else torch.tensor(background, dtype=torch.float32)
        self.register_buffer("_background", color, persistent=False)
        self.register_buffer("_device_anchor", torch.zeros(()), persistent=False)
        self._color_space = SceneColorSpace()
        self._to_capture: Similarity | None = None
        self._provenance = Provenance()
        self._rebuild(camera)

    @property
    def scene_to_capture(self) -> Float64Array | None:
        """The `(4, 4)` similarity from the scene's coordinates to its capture's, if it has one."""
        return None if self._to_capture is None else self._to_capture.matrix()

    @scene_to_capture.setter
    def scene_to_capture(self, matrix: ArrayLike | Tensor | None) -> None:
        values = matrix.tolist() if isinstance(matrix, Tensor) else matrix
        try:
            self._to_capture = None if values is None else Similarity.from_matrix(values)
        except ValueError as error:
            raise InputError(f"scene_to_capture: {error}") from None

    @property
    def duration(self) -> float:
        """The time of the last keyframe in seconds, or 0 if nothing moves."""
        return max(get_keyframe_times(self), default=0.0)

    def _rebuild(self, camera: CameraSpec | None) -> None:
        """Batches the 3D objects and frames the camera, from the objects' present transforms."""
        models_3d = [model for _, model in self.objects.items() if isinstance(model, Primitive3D)]
        self._batches = compositing.batch_objects(models_3d)
        self._camera = (
            SceneCamera(camera or CameraSpec(), models_3d, self.size) if models_3d or camera else None
        )

    @overload
    def render(
        self,
        *,
        size: tuple[int, int] | None = ...,
        scale: float | None = ...,
        camera: Camera | None = ...,
        at: float | None = ...,
        geometry: Literal[False] = ...,
    ) -> Frame: ...
    @overload
    def render(
        self,
        *,
        size: tuple[int, int] | None = ...,
        scale: float | None = ...,
        camera: Camera | None = ...,
        at: float | None = ...,
        geometry: Literal[True],
    ) -> GeometryFrame: ...
    @overload
    def render(
        self,
        *,
        size: tuple[int, int] | None = ...,
        scale: float | None = ...,
        camera: Camera | None = ...,
        at: float | None = ...,
        geometry: bool,
    ) -> Frame | GeometryFrame: ...
    def render(
        self,
        *,
        size: tuple[int, int] | None = None,
        scale: float | None = None,
        camera: Camera | None = None,
        at: float | None = None,
        geometry: bool = False,
    ) -> Frame | GeometryFrame:
        """Renders the scene at its own size, at `size` as (width, height), or at `scale` times its size.

        A `camera` replaces the scene's, and brings its own size. The scene's near and far still hold.
        `at` is a time in seconds along the keyframes, of which the first ones are rendered by default.
        With `geometry`, the result also has `normal` and `surface_depth`.
        """
        if at is not None and camera is None and self._camera and self._camera.spec.keyframes:
            path = keyframe_path(self._camera, resolve_size(self.size, size, scale), get_device(self))
            camera, size, scale = path(check_time(at)), None, None
        settings = (
            self._settings(size, scale) if camera is None else self._settings_for_camera(camera, size, scale)
        )
        request = self._request(settings, at)
        return request.render_geometry() if geometry else request.render()

    def save(self, path: str | os.PathLike[str], *, frame: str = "scene", overwrite: bool = False) -> None:
        """Writes the scene in the format that the suffix names. The scene itself is not changed.

        Values that an optimiser has pushed out of range are saved as valid ones that render the same. Where
        there are none, a warning counts what was clamped or left out.

        Args:
            path: a model (.safetensors); a scene (.yaml), whose arrays go in a model of the same name beside
                it; splats (.ply, .compressed.ply, .splat, .spz, .sog, .glb); a web page (.html); or a point
                cloud (.ply, .xyz, .csv).
            frame: `capture` writes splats in the coordinates of the scene's capture, and not upright.
            overwrite: whether to replace any file, and not only an earlier save that is unchanged.

        Raises:
            ValueError: for an unknown suffix, a type that the format cannot hold, or a file in the way.
        """
        from renderkit.scene.saving import save  # which imports this module

        save(self, Path(path), frame=frame, overwrite=overwrite)

    def _request(self, settings: RenderSettings, time: float | None = None) -> RenderRequest:
        objects, batches = self.objects, self._batches
        background = None if self._background_color == [0] else self._background
        if time is not None:
            time = check_time(time)
            if any(model.animation for _, model in objects.items()):
                objects = Objects({name: model.at(time) for name, model in objects.items()})
                batches = compositing.batch_objects(
                    model for _, model in objects.items() if isinstance(model, Primitive3D)
                )
            if self._image_keyframes and self._background_color:
                color = _background_at(self._background_color, self._image_keyframes, time)
                background = self._device_anchor.new_tensor(color, dtype=torch.float32)
        return RenderRequest(
            objects, batches, settings, background, self._device_anchor.device, self._color_space.transforms
        )

    def _settings(self, size: tuple[int, int] | None, scale: float | None) -> RenderSettings:
        """The render settings for the scene's own camera."""
        size = resolve_size(self.size, size, scale)
        if not self._camera:
            return RenderSettings(*size)
        settings = self._camera.render_settings(size, self._device_anchor.device)
        return settings if size == self.size else replace(settings, resolution_scale=size[1] / self.size[1])

    def _settings_for_camera(
        self, camera: Camera, size: tuple[int, int] | None, scale: float | None
    ) -> RenderSettings:
        """The render settings for a caller's camera, which is validated here."""
        if not isinstance(camera, Camera):
            raise TypeError(f"camera: expected a renderkit.ops.Camera, got {type(camera).__name__}")
        if size is not None or scale is not None:
            raise InputError("camera: has its own width and height, so give no size or scale with it")
        if len(self.objects) and not self._batches:
            raise InputError("camera: is for 3D objects, and these are 2D")
        width, height = resolve_size(self.size, (camera.width, camera.height), None)
        viewmat, intrinsics = (
            torch.as_tensor(matrix, device=self._device_anchor.device) for matrix in camera[:2]
        )
        for name, matrix, length in (("viewmat", viewmat, 4), ("K", intrinsics, 3)):
            if matrix.shape[-2:] != (length, length) or matrix.ndim > 3:
                shapes = f"({length}, {length}) or (B, {length}, {length})"
                raise InputError(f"camera.{name}: expected shape {shapes}, got {tuple(matrix.shape)}")
        camera = camera._replace(viewmat=viewmat, K=intrinsics)
        settings = self._settings(None, None)
        if self._camera:
            settings = self._camera.with_camera(settings, camera)
        return replace(settings, width=width, height=height, resolution_scale=height / self.size[1])

    def forward(self, **options: Any) -> Any:
        return self.render(**options)

    def get_submodule(self, target: str) -> nn.Module:
        # nn.Module looks by attribute, and would find a method for an object named `train`.
        return dict(self.named_modules()).get(target) or super().get_submodule(target)


def _background_at(first: list[float], keyframes: Sequence[ImageKeyframe], time: float) -> Float64Array:
    colors = [np.array(first)]
    for keyframe in keyframes[1:]:
        colors.append(np.array(keyframe.background or colors[-1]))
    return monotone_cubic([keyframe.time for keyframe in keyframes], np.broadcast_arrays(*colors), time)


def resolve_size(
    scene_size: tuple[int, int], size: tuple[int, int] | None, scale: float | None
) -> tuple[int, int]:
    """The validated output size: `size`, or `scale` times the scene's, or else the scene's own."""
    if size is not None and (not isinstance(size, Sequence) or len(size) != 2):
        raise InputError(f"size: expected (width, height), got {size!r}")
    if scale is None:
        width, height = (
            scene_size
            if size is None
            else (check_image_side("width", size[0]), check_image_side("height", size[1]))
        )
    elif size is not None:
        raise InputError("give a size or a scale, not both")
    elif not 0 < scale < 1e9:
        raise InputError(f"scale: expected a positive number, got {scale}")
    else:
        width, height = (max(round(pixels * scale), 1) for pixels in scene_size)
    check_image_size(width, height, "the size")
    return width, height


def resize(scene: Scene, size: tuple[int, int]) -> None:
    """Makes `size` the scene's own, so that `render()` gives what `render(size=size)` gave."""
    for _, model in scene.objects.items():
        model.scale_pixel_sizes(size[1] / scene.size[1])
    scene.size = size


def render_request(scene: Scene, camera: Camera | None = None) -> RenderRequest:
    """The inputs of `scene.render(camera=camera)`."""
    settings = (
        scene._settings(None, None) if camera is None else scene._settings_for_camera(camera, None, None)
    )
    return scene._request(settings)


def rebuild(scene: Scene, camera: CameraSpec | None, background: list[float] | None) -> None:
    """Sets the camera and the background, and batches and frames the objects anew, as loading would."""
    scene._rebuild(camera)
    set_background(scene, background)


def with_camera_keys(scene: Scene, keys: Mapping[str, Any]) -> Scene:
    """A scene that shares this one's objects, and whose camera has these values."""
    changed = copy.copy(scene)
    changed._camera = scene._camera and scene._camera.with_keys(keys)
    return changed


def set_background(scene: Scene, background: list[float] | None) -> None:
    scene._background_color = background
    scene._background = None if background is None else scene._device_anchor.new_tensor(background)


def get_device(scene: Scene) -> torch.device:
    return scene._device_anchor.device


def get_camera(scene: Scene) -> SceneCamera | None:
    """The scene's camera, or None for a 2D scene."""
    return scene._camera


def get_background(scene: Scene) -> list[float] | None:
    """The background colour, or None if it is transparent."""
    return scene._background_color


def get_image_keyframes(scene: Scene) -> Sequence[ImageKeyframe] | None:
    """The keyframes of the background, which a transparent one does not follow."""
    return scene._image_keyframes if scene._background_color else None


def get_keyframe_times(scene: Scene, *, camera: bool = True) -> list[float]:
    """The times of the keyframes of the objects, the background and perhaps the camera, in order."""
    blocks = [get_image_keyframes(scene), *(model.spec.keyframes for _, model in scene.objects.items())]
    return keyframe_times([*blocks, scene._camera.spec.keyframes] if camera and scene._camera else blocks)


def get_color_space(scene: Scene) -> SceneColorSpace:
    return scene._color_space


def get_to_capture(scene: Scene) -> Similarity | None:
    """The transform from the scene's coordinates to its capture's, if it has one."""
    return scene._to_capture


def set_to_capture(scene: Scene, similarity: Similarity | None) -> None:
    scene._to_capture = similarity


def get_provenance(scene: Scene) -> Provenance:
    return scene._provenance


def set_provenance(scene: Scene, provenance: Provenance) -> None:
    scene._provenance = provenance


def object_settings(scene: Scene) -> dict[str, dict[str, Any]]:
    """Each object's keys other than its arrays, by object name."""
    return {name: model.spec.settings() for name, model in scene.objects.items()}


def primitive_count(scene: Scene) -> int:
    return sum(model.count for _, model in scene.objects.items())


def frame_pixels(scene: Scene, frame: Frame) -> Tensor:
    """The frame's pixels `(H, W, C)`, premultiplied, with alpha last if the background is transparent."""
    if get_background(scene) is not None:
        return frame.color
    return torch.cat([frame.color, frame.alpha[..., None]], 2)


def render_image(scene: Scene, **options: Any) -> ImageBuffer:
    """Renders an image for saving, without gradients. `options` are those of `Scene.render`."""
    with torch.no_grad():
        return frame_to_image(scene, scene.render(**options))


def frame_to_image(scene: Scene, frame: Frame) -> ImageBuffer:
    """The frame's colour as an image in the scene's colour space."""
    pixels = frame_pixels(scene, frame).contiguous().cpu().numpy()
    image = ImageBuffer.from_premultiplied(pixels, is_float=True)
    return replace(image, profile=scene._color_space.profile, emissive=scene._color_space.emissive)
