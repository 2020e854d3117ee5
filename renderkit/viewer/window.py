"""One browser window: its camera, and the pictures that it is sent."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import viser
from numpy.typing import NDArray

from renderkit.errors import InputError
from renderkit.ops import Frame
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.module import Scene, count_of
from renderkit.scene.outputs import depth_range, pictures_of
from renderkit.scene.rig import camera_of
from renderkit.viewer.panel import Panel
from renderkit.viewer.stage import HOME_DISTANCE, SPREAD, Pose, Stage, as_yaml

MAX_SIDE = 4096
# A camera that has not moved for this long gets a sharp picture.
SETTLE_SECONDS = 0.15
# While it moves, the picture shrinks until it takes this long, within these shares of the window's sides.
_MOVING_SECONDS = 1 / 30
_MOVING_SCALES = (0.125, 0.5)
_JPEG_QUALITY = {"moving": 80, "still": 95}

# A plane scene is a card that faces the home camera, and takes up this much of the window.
_CARD_FILL = 0.9
_CARD_WXYZ = (math.sqrt(0.5), -math.sqrt(0.5), 0.0, 0.0)

# What the panel shows while the viewer goes on. A missing extra and torch's lack of memory are RuntimeErrors.
FAULTS = (InputError, OSError, MemoryError, RuntimeError)


@dataclass(frozen=True)
class Showing:
    """What all the windows show. Before a fit's first answer there is no scene."""

    scene: Scene | None = None
    stage: Stage | None = None
    """None for a scene in the picture's plane."""
    progress: str = ""

    @property
    def home(self) -> Pose:
        return self.stage.home if self.stage else Pose.home()


class Window:
    """Viser's threads only set flags here. All drawing is on the thread that calls `refresh`."""

    def __init__(self, client: viser.ClientHandle, device: torch.device, wake: Callable[[], None]) -> None:
        self.client, self.device, self.wake = client, device, wake
        self.panel = Panel(client.gui, wake, self._reset)
        self.problem = ""
        """Why the last picture could not be drawn."""
        self._showing = Showing()
        self._stage: Stage | None = None
        """The one from whose home the camera set out."""
        self._wants_home = True
        self._drawn: object = None
        self._sight: object = None
        self._moved_at = -math.inf
        self._moving_scale = _MOVING_SCALES[1]
        self._card: viser.ImageHandle | None = None
        client.camera.on_update(lambda _: wake())

    @property
    def is_moving(self) -> bool:
        return time.monotonic() - self._moved_at < SETTLE_SECONDS

    def refresh(self, showing: Showing) -> None:
        """Sends a picture if the last one is out of date."""
        self._follow(showing)
        camera, scene = self.client.camera, showing.scene
        pose, window = Pose(camera.position, camera.look_at), (camera.image_width, camera.image_height)
        if scene is None or min(window) < 1 or not 0 < pose.distance < math.inf:
            self.panel.show_status(showing.progress)
            return
        sight = (*pose.position, *pose.look_at, *window)
        if self._sight not in (None, sight):
            self._moved_at = time.monotonic()
        self._sight, moving = sight, self.is_moving
        if self._drawn == (wanted := (sight, moving, self.panel.output)):
            return
        self._drawn, self.problem = wanted, ""
        began = time.perf_counter()
        try:
            if self._stage:
                width, height = self._draw_space(scene, self._stage.camera(pose), window, moving)
            elif moving:
                return  # the browser moves the card by itself
            else:
                width, height = self._draw_card(scene, pose, window)
        except FAULTS as error:
            self.problem = described(error)
            return
        seconds = time.perf_counter() - began
        if moving:
            self._moving_scale = next_scale(self._moving_scale, seconds)
            self._moved_at = time.monotonic()  # a slow picture is no sign that the camera has come to rest
        facts = f"{count_of(scene):,} items\n{width}x{height} in {1000 * seconds:.0f} ms on {self.device}"
        self.panel.show_status(f"{showing.progress}\n{facts}".strip())
        self.client.flush()

    def _reset(self) -> None:
        self._wants_home = True
        self.wake()

    def _follow(self, showing: Showing) -> None:
        """A camera that is at home goes with the scene's own. One that has left stays where it is."""
        camera, stage = self.client.camera, self._stage
        if showing is not self._showing:
            if stage and showing.stage and not Pose(camera.position, camera.look_at).is_near(stage.home):
                self._stage = stage.with_range_of(showing.stage)
            elif stage or showing.stage or not self._showing.scene:
                self._wants_home = True
            self._showing, self._drawn = showing, None
        if self._wants_home:
            self._wants_home, self._stage, self._sight, self._drawn = False, showing.stage, None, None
            with self.client.atomic():
                camera.position, camera.look_at = showing.home.position, showing.home.look_at

    def _draw_space(
        self, scene: Scene, spec: CameraSpec, window: tuple[int, int], moving: bool
    ) -> tuple[int, int]:
        size = _scaled(window, self._moving_scale if moving else 1.0)
        levels = self._levels(scene, scene.render(camera=camera_of(spec, size, self.device)))
        quality = _JPEG_QUALITY["moving" if moving else "still"]
        self.client.scene.set_background_image(levels, "jpeg", jpeg_quality=quality)
        self.panel.show_camera(as_yaml(spec))
        if self._card:
            self._card.remove()
            self._card = None
        return size

    def _draw_card(self, scene: Scene, pose: Pose, window: tuple[int, int]) -> tuple[int, int]:
        """With a pixel for each of the window's, at the distance that the camera looks to."""
        fitted = _CARD_FILL * min(np.divide(window, scene.size))
        size = _scaled(scene.size, fitted * HOME_DISTANCE / pose.distance)
        width, height = np.multiply(scene.size, fitted * SPREAD * HOME_DISTANCE / window[1]).tolist()
        levels = self._levels(scene, scene.render(size=size))
        self._card = self.client.scene.add_image(
            "/picture", levels, width, height, format="jpeg", jpeg_quality=_JPEG_QUALITY["still"],
            wxyz=_CARD_WXYZ, cast_shadow=False, receive_shadow=False,
        )  # fmt: skip
        self.client.scene.set_background_image(None)
        self.panel.show_camera("")
        return size

    def _levels(self, scene: Scene, frame: Frame) -> NDArray[np.unsignedinteger]:
        output = self.panel.output
        pictures = pictures_of(scene, frame, [output], depth_range([frame]) if output == "depth" else None)
        return pictures[output].on_checks().levels()


def described(fault: Exception) -> str:
    return "out of memory" if isinstance(fault, MemoryError) else str(fault)


def next_scale(scale: float, seconds: float) -> float:
    """For a moving camera, after a picture at `scale` took `seconds`."""
    return min(max(scale * math.sqrt(_MOVING_SECONDS / seconds), _MOVING_SCALES[0]), _MOVING_SCALES[1])


def _scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    scale = min(scale, MAX_SIDE / max(size))
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
