"""One browser client: tracks its camera, and renders and sends its images."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import AsyncResult, ThreadPool

import numpy as np
import torch
import viser
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.io.profiles import levels_to_srgb
from renderkit.ops.native import on_device
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.module import Scene, count_of
from renderkit.scene.outputs import depth_range, pictures_of
from renderkit.scene.rig import camera_of
from renderkit.viewer.panel import Panel
from renderkit.viewer.stage import HOME_DISTANCE, SPREAD, Pose, Stage, as_yaml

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
_CARD_FILL = 0.9
_CARD_WXYZ = (math.sqrt(0.5), -math.sqrt(0.5), 0.0, 0.0)

# Errors that the panel shows while the viewer goes on. RuntimeError covers a missing extra and torch's OOM.
FAULTS = (InputError, OSError, MemoryError, RuntimeError)

_Levels = NDArray[np.unsignedinteger]
_Rendered = tuple[_Levels, float]


@dataclass(frozen=True)
class Showing:
    """What all the clients are shown. There is no scene before a fit's first snapshot."""

    scene: Scene | None = None
    stage: Stage | None = None
    """The transform from the browser's space, or None for a 2D scene."""
    progress: str = ""

    @property
    def home(self) -> Pose:
        return self.stage.home if self.stage else Pose.home()


class Window:
    """Renders progressively for one client: small while its camera moves, and refined at rest.

    Viser's threads only set flags here. All sending is on the thread that calls `refresh`.
    """

    def __init__(
        self, client: viser.ClientHandle, device: torch.device, pool: ThreadPool, wake: Callable[[], None]
    ) -> None:
        self.client, self.device, self.pool, self.wake = client, device, pool, wake
        self.panel = Panel(client.gui, wake, self._reset)
        self.problem = ""
        """Why the last image could not be rendered."""
        self._showing = Showing()
        self._stage: Stage | None = None
        """The transform as it was when the camera left its home pose."""
        self._wants_home = True
        self._is_update = False
        """Whether the scene is a fit's new snapshot, which replaces its last."""
        self._drawn: object = None
        """Identifies the camera, motion state and output that are being rendered. None if out of date."""
        self._sight: object = None
        """The camera's pose and the viewport at the last refresh, to detect motion."""
        self._moved_at = -math.inf
        self._scale = 0.0
        """The last image's resolution as a fraction of the full one; 0 if it is out of date."""
        self._seconds_per_pixel = math.inf
        self._refinement: tuple[object, AsyncResult[_Rendered]] | None = None
        self._card: viser.ImageHandle | None = None
        client.camera.on_update(lambda _: wake())

    @property
    def is_moving(self) -> bool:
        return time.monotonic() - self._moved_at < SETTLE_SECONDS

    @property
    def is_refining(self) -> bool:
        """Whether a sharper image of the present view has been begun, and not yet sent."""
        return self._refinement is not None and self._refinement[0] is self._drawn

    def refresh(self, showing: Showing) -> None:
        """Sends an image if the last one is out of date or can be refined."""
        self._follow(showing)
        camera, scene = self.client.camera, showing.scene
        pose = Pose(camera.position, camera.look_at, camera.wxyz)
        window = camera.image_width, camera.image_height
        if scene is None or min(window) < 1 or not 0 < pose.distance < math.inf:
            self.panel.show_status(showing.progress)
            self._drawn = None
            return
        sight = (*pose.position, *pose.look_at, *window)
        if self._sight not in (None, sight):
            self._moved_at = time.monotonic()
        self._sight, moving = sight, self.is_moving
        if moving and not self._stage:
            return  # the browser moves the billboard by itself
        full = _scaled(window, 1) if self._stage else _card_size(scene, pose, window)
        if self._drawn != (wanted := (sight if self._stage else (full, window), moving, self.panel.output)):
            # Where the browser has an image from this camera already, previews would only make it flicker.
            skip_previews = self._is_update or (self._card is not None and not self._stage)
            self._drawn, self._scale = wanted, _MAX_MOVING_SCALE * (skip_previews and not moving)
        elif moving or self._scale == 1:
            return
        scale = next_scale(self._scale, self._seconds_per_pixel * math.prod(full), moving=moving)
        width, height = size = _scaled(full, scale)
        spec = self._stage.camera(pose) if self._stage else None
        render = partial(_render, scene, spec, size, self.panel.output, self.device)
        try:
            if not (result := self._refine(render) if self._scale else render()):
                return
        except FAULTS as error:
            self.problem, self._scale = described(error), 1.0
            return
        levels, seconds = result
        if spec:
            self._send_background(levels, spec, moving)
        else:
            self._send_card(levels, scene, window)
        self._scale, self._is_update, self.problem = scale, False, ""
        self._seconds_per_pixel = seconds / (width * height)
        if moving:
            self._moved_at = time.monotonic()  # a slow render is no sign that the camera has come to rest
        facts = (
            f"{count_of(scene):,} primitives\n{width}x{height} in {1000 * seconds:.0f} ms on {self.device}"
        )
        self.panel.show_status(f"{showing.progress}\n{facts}".strip())
        self.client.flush()

    def _refine(self, render: Callable[[], _Rendered]) -> _Rendered | None:
        """Renders on another thread, so that the camera can move meanwhile. None until that is done."""
        if self._refinement is None:
            job = self.pool.apply_async(
                render, callback=lambda _: self.wake(), error_callback=lambda _: self.wake()
            )
            self._refinement = self._drawn, job
        view, job = self._refinement
        if not job.ready():
            return None
        self._refinement = None
        return job.get() if view is self._drawn else None

    def _reset(self) -> None:
        self._wants_home = True
        self.wake()

    def _follow(self, showing: Showing) -> None:
        """Adopts a new state. A camera at home follows the scene's own; one that has left stays put."""
        camera, stage = self.client.camera, self._stage
        if showing is not self._showing:
            pose = Pose(camera.position, camera.look_at)
            if stage and showing.stage and not pose.is_near(stage.home):
                self._stage = stage.with_lens_of(showing.stage, pose)
            elif stage or showing.stage or not self._showing.scene:
                self._wants_home = True
            self._is_update = bool(self._showing.scene and self._showing.progress)
            self._showing, self._drawn = showing, None
        if self._wants_home:
            self._wants_home, self._stage, self._sight, self._drawn = False, showing.stage, None, None
            self.panel.set_controls(orbit=showing.stage is not None)
            with self.client.atomic():
                camera.position, camera.look_at = showing.home.position, showing.home.look_at

    def _send_background(self, levels: _Levels, spec: CameraSpec, moving: bool) -> None:
        """Sends a 3D scene's image, which fills the viewport."""
        quality = _JPEG_QUALITY["moving" if moving else "still"]
        self.client.scene.set_background_image(levels, "jpeg", jpeg_quality=quality)
        self.panel.show_camera(as_yaml(spec))
        if self._card:
            self._card.remove()
            self._card = None

    def _send_card(self, levels: _Levels, scene: Scene, window: tuple[int, int]) -> None:
        """Sends a 2D scene's image as a billboard, which the browser pans and zooms by itself."""
        pixel = _home_zoom(scene, window) * SPREAD * HOME_DISTANCE / window[1]
        width, height = np.multiply(scene.size, pixel).tolist()
        self._card = self.client.scene.add_image(
            "/image", levels, width, height, format="jpeg", jpeg_quality=_JPEG_QUALITY["still"],
            wxyz=_CARD_WXYZ, cast_shadow=False, receive_shadow=False,
        )  # fmt: skip
        self.client.scene.set_background_image(None)
        self.panel.show_camera("")


def _render(
    scene: Scene, spec: CameraSpec | None, size: tuple[int, int], output: str, device: torch.device
) -> _Rendered:
    """Renders one output as 8-bit sRGB, and returns it with the seconds taken. A 2D scene has no `spec`."""
    began = time.perf_counter()
    with torch.no_grad(), on_device(device):
        frame = scene.render(camera=camera_of(spec, size, device)) if spec else scene.render(size=size)
        depths = depth_range([frame]) if output == "depth" else None
        picture = pictures_of(scene, frame, [output], depths)[output]
    return levels_to_srgb(picture.on_checks().levels(), picture.profile), time.perf_counter() - began


def described(fault: Exception) -> str:
    return "out of memory" if isinstance(fault, MemoryError) else str(fault)


def next_scale(last: float, full_seconds: float, *, moving: bool) -> float:
    """The next image's resolution as a fraction of the full one, which should take `full_seconds`.

    `last` is the fraction at which this same view has been rendered, or 0. At rest it at least doubles.
    """
    if moving:
        return min(max(math.sqrt(_MOVING_SECONDS / full_seconds), _MIN_SCALE), _MAX_MOVING_SCALE)
    scale = max(math.sqrt(_PREVIEW_SECONDS / full_seconds), _MIN_SCALE, 2 * last)
    return scale if scale <= _MAX_MOVING_SCALE else 1.0


def _home_zoom(scene: Scene, window: tuple[int, int]) -> float:
    """Viewport pixels per pixel of a 2D scene, at the home pose."""
    return _CARD_FILL * float(min(np.divide(window, scene.size)))


def _card_size(scene: Scene, pose: Pose, window: tuple[int, int]) -> tuple[int, int]:
    """The size that gives a 2D scene one pixel per viewport pixel. Its billboard lies in the plane y = 0."""
    return _scaled(scene.size, _home_zoom(scene, window) * HOME_DISTANCE / (abs(pose.position[1]) or 1))


def _scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    """The size times `scale`, with sides from 1 to `MAX_SIDE`."""
    scale = min(scale, MAX_SIDE / max(size))
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
