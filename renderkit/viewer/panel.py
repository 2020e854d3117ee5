"""The GUI panel beside the image."""

import html
import json
import math
from collections.abc import Callable, Sequence

import viser

from renderkit.errors import InputError
from renderkit.ops import GeometryFrame
from renderkit.reconstruct.run_cameras import RunCamera

# Errors that the panel shows while the viewer goes on. RuntimeError covers a missing extra and torch's OOM.
RECOVERABLE_ERRORS = (InputError, OSError, MemoryError, RuntimeError)

_ORBIT_HELP = "Drag to orbit, right-drag to pan, scroll to zoom. W, A, S, D, Q and E move; the arrows turn."
_PAN_HELP = "Drag to pan, scroll to zoom."
_TEXT_STYLE = "margin: 0 0.75em 0.6em; font-size: 0.8em; white-space: pre-wrap; overflow-wrap: anywhere"
# `navigator.clipboard` is missing from a page that comes from another machine without TLS.
_COPY_BUTTON = """<button style="margin: 0 0.75em 0.6em; font-size: 0.8em; cursor: pointer" onclick="
getSelection().selectAllChildren(document.getElementById('renderkit-camera'));
document.execCommand('copy')">Copy camera as YAML</button>"""
# Viser's server cannot set the browser's camera controls, and its HTML runs scripts only as event handlers.
_CONTROLS = """<img hidden src="data:," onerror="
const controls = window.__viserMutable.cameraControl, action = controls.constructor.ACTION, is2d = %s;
controls.mouseButtons.left = is2d ? action.TRUCK : action.ROTATE;
controls.touches.one = is2d ? action.TOUCH_TRUCK : action.TOUCH_ROTATE;
controls.dollyToCursor = is2d;
if (is2d) controls.rotateTo = async () => {}; else delete controls.rotateTo">"""


class Panel:
    """One client's panel: status, error, help, choices of output, photo and time, and the camera as YAML."""

    def __init__(
        self, gui: viser.GuiApi, on_change: Callable[[], None], on_reset: Callable[[], None]
    ) -> None:
        self._status = gui.add_html("")
        self._error = gui.add_html("")
        self._help = gui.add_html("")
        self._output = gui.add_dropdown("Show", GeometryFrame._fields)
        self._output.on_update(lambda _: on_change())
        gui.add_button("Back to the scene's camera").on_click(lambda _: on_reset())
        self._photo = gui.add_slider(
            "Photo",
            0,
            1,
            1,
            0,
            marks=(),
            visible=False,
            hint="Jumps to the camera of one of the run's photos",
        )
        self._photo.on_update(lambda _: on_change())
        self._photo_name = gui.add_html("")
        self._time = gui.add_slider(
            "Time", 0.0, 1.0, 0.01, 0.0, marks=(), visible=False, hint="Seconds along the objects' keyframes"
        )
        self._time.on_update(lambda _: on_change())
        self._camera = gui.add_html("")
        self._copy = gui.add_html(_COPY_BUTTON, visible=False)
        self._controls = gui.add_html("")

    @property
    def output(self) -> str:
        return self._output.value

    def chosen_photo(self, photos: Sequence[RunCamera]) -> int | None:
        """Offers these photos, and returns the index of the chosen one. None is the scene's own camera."""
        self._photo.visible, self._photo.max = bool(photos), max(len(photos), 1)
        index = int(self._photo.value) - 1 if photos and 1 <= self._photo.value <= len(photos) else None
        text = "" if index is None else photos[index].name + " (held out)" * photos[index].held_out
        self._photo_name.content = text and preformatted("photo", text)
        return index

    def chosen_time(self, duration: float) -> float | None:
        """Offers the times up to this one, and returns the chosen one. None if there is no motion."""
        self._time.visible, self._time.max = bool(duration), duration or 1.0
        return self._time.value if duration and 0 <= self._time.value < math.inf else None

    def clear_photo(self) -> None:
        self._photo.value = 0  # type: ignore[misc]

    def set_controls(self, *, orbit: bool) -> None:
        """Makes a drag orbit, for a 3D scene, or else pan."""
        self._controls.content = _CONTROLS % json.dumps(not orbit)
        self._help.content = preformatted("help", _ORBIT_HELP if orbit else _PAN_HELP)

    def show_status(self, text: str) -> None:
        self._status.content = preformatted("status", text)

    def show_error(self, text: str) -> None:
        self._error.content = preformatted("error", text, is_error=True) if text else ""

    def show_camera(self, text: str) -> None:
        self._camera.content = preformatted("camera", text) if text else ""
        self._copy.visible = bool(text)


def format_error(error: Exception) -> str:
    return "out of memory" if isinstance(error, MemoryError) else str(error)


def preformatted(name: str, text: str, *, is_error: bool = False) -> str:
    """The text as HTML, in an element whose id ends with `name`."""
    style = "color: salmon" * is_error
    text = html.escape(text.encode(errors="backslashreplace").decode())  # a file's name may not be UTF-8
    return f'<pre id="renderkit-{name}" style="{_TEXT_STYLE}; {style}">{text}</pre>'
