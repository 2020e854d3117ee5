"""One browser client: tracks its camera, and renders and sends its images."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.pool import AsyncResult, ThreadPool

import numpy as np
import torch
import viser
from numpy.typing import NDArray

from renderkit.io.images.profiles import uint8_to_srgb
from renderkit.ops.native import on_device
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.reconstruct.run_cameras import RunCamera
from renderkit.scene.camera import make_camera
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.compositing import batch_objects
from renderkit.scene.module import Scene, get_camera, get_keyframe_times, primitive_count, render_request
from renderkit.scene.outputs import DEPTH_OUTPUTS, depth_range, needs_geometry, output_images
from renderkit.viewer.cleaning import CleaningTools, Models
from renderkit.viewer.export import Exporter
from renderkit.viewer.panel import RECOVERABLE_ERRORS, Panel, format_error
from renderkit.viewer.transform import (
    BROWSER_FOV,
    BROWSER_SPAN,
    HOME_DISTANCE,
    BrowserPose,
    ViewerTransform,
    camera_yaml,
)

MAX_SIDE = 4096
# A camera that has not moved for this long gets a full-resolution image.
SETTLE_SECONDS = 0.15
# While it moves, the image shrinks until it takes this long, within these fractions of the viewport.
_MOVING_SECONDS = 1 / 30
_MIN_SCALE, _MAX_MOVING_SCALE = 0.125, 0.5
# At rest, an image that would take longer than this is preceded by smaller ones.
_PREVIEW_SECONDS = 0.5
_JPEG_QUALITY = {"moving": 80, "still": 95}

# A 2D scene is a billboard that faces the home camera, and fills this fraction of the viewport.
_BILLBOARD_FILL = 0.9
_BILLBOARD_WXYZ = (math.sqrt(0.5), -math.sqrt(0.5), 0.0, 0.0)

_Pixels = NDArray[np.unsignedinteger]
_RenderResult = tuple[_Pixels, float]


@dataclass(frozen=True)
class ViewerState:
    """What all the clients are shown. There is no scene before a fit's first snapshot."""

    scene: Scene | None = None
    transform: ViewerTransform | None = None
    """The transform from the browser's space, or None for a 2D scene."""
    progress: str = ""
    photos: Sequence[RunCamera] = ()
    splats: Models = field(default_factory=dict)
    """The objects, if `exporter` can convert them."""
    exporter: Exporter | None = None

    def transform_at(self, photo: int | None) -> ViewerTransform | None:
        """The transform whose home is a photo's camera, or for None the scene's own."""
        camera = get_camera(self.scene) if self.scene else None
        if photo is None or not (camera and self.transform):
            return self.transform
        return self.transform.at_photo(camera, self.photos[photo])


class ClientSession:
    """Renders progressively for one client: small while its camera moves, and refined at rest.

    Viser's threads only set flags here. All sending is on the thread that calls `refresh`.
    """

    def __init__(
        self, client: viser.ClientHandle, device: torch.device, pool: ThreadPool, wake: Callable[[], None]
    ) -> None:
        self.client, self.device, self.pool, self.wake = client, device, pool, wake
        self.panel = Panel(client.gui, wake, self._reset)
        self.error = ""
        """Why the last image could not be rendered."""
        self._state = ViewerState()
        self._transform: ViewerTransform | None = None
        """The transform as it was when the camera left its home pose."""
        self._wants_home = True
        self._wants_reset = False
        self._photo: int | None = None
        """The index of the photo whose camera is the home pose."""
        self._fov = 0.0
        self._tools: CleaningTools | None = None
        self._is_update = False
        """Whether the scene is a fit's new snapshot, which replaces its last."""
        self._render_key: object = None
        """Identifies the camera, motion state and output that are being rendered. None if out of date."""
        self._view_key: object = None
        """The camera's pose, viewport, splat filter and time at the last refresh, to detect motion."""
        self._moved_at = -math.inf
        self._scale = 0.0
        """The last image's resolution as a fraction of the full one; 0 if it is out of date."""
        self._seconds_per_pixel = math.inf
        self._refinement: tuple[object, AsyncResult[_RenderResult]] | None = None
        self._billboard: viser.ImageHandle | None = None
        client.camera.on_update(lambda _: wake())

    @property
    def is_moving(self) -> bool:
        return time.monotonic() - self._moved_at < SETTLE_SECONDS

    @property
    def is_refining(self) -> bool:
        """Whether a sharper image of the present view has been begun, and not yet sent."""
        return self._refinement is not None and self._refinement[0] is self._render_key

    def refresh(self, state: ViewerState) -> None:
        """Sends an image if the last one is out of date or can be refined."""
        self._sync_camera(state)
        tools = self._sync_tools(state)
        camera, scene = self.client.camera, state.scene
        pose = BrowserPose(camera.position, camera.look_at, camera.wxyz)
        viewport = camera.image_width, camera.image_height
        if scene is None or min(viewport) < 1 or not 0 < pose.distance < math.inf:
            self.panel.show_status(state.progress)
            self._render_key = None
            return
        at = self.panel.chosen_time(max(get_keyframe_times(scene, camera=False), default=0))
        view_key = (*pose.position, *pose.look_at, *viewport, tools and tools.filter, at)
        if self._view_key not in (None, view_key):
            self._moved_at = time.monotonic()
        self._view_key, moving = view_key, self.is_moving
        if moving and not self._transform:
            return  # the browser moves the billboard by itself
        full_size = _scale_size(viewport, 1) if self._transform else _billboard_size(scene, pose, viewport)
        key = (view_key if self._transform else (full_size, viewport, at), moving, self.panel.output)
        if key != self._render_key:
            # Where the browser has an image from this camera already, previews would only make it flicker.
            skip_previews = self._is_update or (self._billboard is not None and not self._transform)
            self._render_key, self._scale = key, _MAX_MOVING_SCALE * (skip_previews and not moving)
        elif moving or self._scale == 1:
            return
        scale = next_scale(self._scale, self._seconds_per_pixel * math.prod(full_size), moving=moving)
        width, height = size = _scale_size(full_size, scale)
        spec = self._transform.camera(pose) if self._transform else None
        render = partial(
            _render, scene, spec, size, at, self.panel.output, self.device, tools.filtered if tools else None
        )
        try:
            if not (result := self._refine(render) if self._scale else render()):
                return
        except RECOVERABLE_ERRORS as error:
            self.error, self._scale = format_error(error), 1.0
            return
        pixels, seconds = result
        if spec:
            self._send_background(pixels, spec, moving)
        else:
            self._send_billboard(pixels, scene, viewport)
        self._scale, self._is_update, self.error = scale, False, ""
        self._seconds_per_pixel = seconds / (width * height)
        if moving:
            self._moved_at = time.monotonic()  # a slow render is no sign that the camera has come to rest
        timing = f"{width}x{height} in {1000 * seconds:.0f} ms on {self.device}"
        self.panel.show_status(f"{state.progress}\n{primitive_count(scene):,} primitives\n{timing}".strip())
        self.client.flush()

    def _refine(self, render: Callable[[], _RenderResult]) -> _RenderResult | None:
        """Renders on another thread, so that the camera can move meanwhile. None until that is done."""
        if self._refinement is None:
            job = self.pool.apply_async(
                render, callback=lambda _: self.wake(), error_callback=lambda _: self.wake()
            )
            self._refinement = self._render_key, job
        key, job = self._refinement
        if not job.ready():
            return None
        self._refinement = None
        return job.get() if key is self._render_key else None

    def _reset(self) -> None:
        self._wants_reset = True
        self.wake()

    def _sync_tools(self, state: ViewerState) -> CleaningTools | None:
        """Updates the cleaning tools, which come and go with a scene that can be exported."""
        if state.splats and state.exporter and (transform := self._transform):
            self._tools = self._tools or CleaningTools(
                self.client, state.exporter, self.pool, self.wake, state.splats, transform
            )
            self._tools.update(state.splats, transform)
        elif self._tools:
            self._tools.remove()
            self._tools = None
        return self._tools

    def _sync_camera(self, state: ViewerState) -> None:
        """Adopts a new state. A camera at home follows the scene's own; one that has left stays put."""
        camera, transform = self.client.camera, self._transform
        if self._wants_reset:
            self._wants_reset, self._wants_home = False, True
            self.panel.clear_photo()
        if (photo := self.panel.chosen_photo(state.photos)) != self._photo:
            self._photo, self._wants_home = photo, True
        if state is not self._state:
            pose, new = BrowserPose(camera.position, camera.look_at), state.transform_at(photo)
            if transform and new and not pose.is_close(transform.home):
                self._transform = transform.with_intrinsics(new, pose)
            elif transform or state.transform or not self._state.scene:
                self._wants_home = True
            self._is_update = bool(self._state.scene and self._state.progress)
            self._state, self._render_key = state, None
        if self._wants_home:
            self._wants_home, self._transform = False, state.transform_at(photo)
            self._view_key = self._render_key = None
            self.panel.set_controls(orbit=state.transform is not None)
            home = self._transform.home if self._transform else BrowserPose.home()
            with self.client.atomic():
                camera.position, camera.look_at = home.position, home.look_at
        if (fov := self._transform.browser_fov if self._transform else BROWSER_FOV) != self._fov:
            camera.fov = self._fov = fov

    def _send_background(self, pixels: _Pixels, spec: CameraSpec, moving: bool) -> None:
        """Sends a 3D scene's image, which fills the viewport."""
        quality = _JPEG_QUALITY["moving" if moving else "still"]
        self.client.scene.set_background_image(pixels, "jpeg", jpeg_quality=quality)
        self.panel.show_camera(camera_yaml(spec))
        if self._billboard:
            self._billboard.remove()
            self._billboard = None

    def _send_billboard(self, pixels: _Pixels, scene: Scene, viewport: tuple[int, int]) -> None:
        """Sends a 2D scene's image as a billboard, which the browser pans and zooms by itself."""
        pixel_size = _home_zoom(scene, viewport) * BROWSER_SPAN * HOME_DISTANCE / viewport[1]
        width, height = np.multiply(scene.size, pixel_size).tolist()
        self._billboard = self.client.scene.add_image(
            "/image", pixels, width, height, format="jpeg", jpeg_quality=_JPEG_QUALITY["still"],
            wxyz=_BILLBOARD_WXYZ, cast_shadow=False, receive_shadow=False,
        )  # fmt: skip
        self.client.scene.set_background_image(None)
        self.panel.show_camera("")


def _render(
    scene: Scene,
    spec: CameraSpec | None,
    size: tuple[int, int],
    at: float | None,
    output: str,
    device: torch.device,
    filtered: list[Gaussians3D] | None,
) -> _RenderResult:
    """Renders one output as 8-bit sRGB, and returns it with the seconds taken. A 2D scene has no `spec`.

    Any `filtered` objects take the place of the scene's.
    """
    start = time.perf_counter()
    with torch.no_grad(), on_device(device):
        camera = make_camera(spec, size, device) if spec else None
        geometry = needs_geometry([output])
        if filtered:
            request = replace(render_request(scene, camera), batches=batch_objects(filtered))
            frame = request.render_geometry() if geometry else request.render()
        else:
            frame = scene.render(camera=camera, size=None if camera else size, at=at, geometry=geometry)
        depths = depth_range([frame]) if output in DEPTH_OUTPUTS else None
        image = output_images(scene, frame, [output], depths)[output]
    return uint8_to_srgb(image.over_checkerboard().to_uint8(), image.profile), time.perf_counter() - start


def next_scale(last: float, full_seconds: float, *, moving: bool) -> float:
    """The next image's resolution as a fraction of the full one, whose expected time is `full_seconds`.

    `last` is the fraction at which this same view has been rendered, or 0. At rest it at least doubles.
    """
    if moving:
        return min(max(math.sqrt(_MOVING_SECONDS / full_seconds), _MIN_SCALE), _MAX_MOVING_SCALE)
    scale = max(math.sqrt(_PREVIEW_SECONDS / full_seconds), _MIN_SCALE, 2 * last)
    return scale if scale <= _MAX_MOVING_SCALE else 1.0


def _home_zoom(scene: Scene, viewport: tuple[int, int]) -> float:
    """Viewport pixels per pixel of a 2D scene, at the home pose."""
    return _BILLBOARD_FILL * float(min(np.divide(viewport, scene.size)))


def _billboard_size(scene: Scene, pose: BrowserPose, viewport: tuple[int, int]) -> tuple[int, int]:
    """The size that gives a 2D scene one pixel per viewport pixel. Its billboard lies in the plane y = 0."""
    return _scale_size(scene.size, _home_zoom(scene, viewport) * HOME_DISTANCE / (abs(pose.position[1]) or 1))


def _scale_size(size: tuple[int, int], scale: float) -> tuple[int, int]:
    """The size times `scale`, with sides from 1 to `MAX_SIDE`."""
    scale = min(scale, MAX_SIDE / max(size))
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
