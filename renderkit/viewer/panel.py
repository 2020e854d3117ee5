"""The GUI panel beside the image."""

import html
import json
from collections.abc import Callable

import viser

from renderkit.ops import Frame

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
    """One client's panel: status, error, choice of output, and the camera as YAML."""

    def __init__(
        self, gui: viser.GuiApi, on_change: Callable[[], None], on_reset: Callable[[], None]
    ) -> None:
        self._status = gui.add_html("")
        self._error = gui.add_html("")
        self._output = gui.add_dropdown("Show", Frame._fields)
        self._output.on_update(lambda _: on_change())
        gui.add_button("Back to the scene's camera").on_click(lambda _: on_reset())
        self._camera = gui.add_html("")
        self._copy = gui.add_html(_COPY_BUTTON, visible=False)
        self._controls = gui.add_html("")

    @property
    def output(self) -> str:
        return self._output.value

    def set_controls(self, *, orbit: bool) -> None:
        """Makes a drag orbit, for a 3D scene, or else pan."""
        self._controls.content = _CONTROLS % json.dumps(not orbit)

    def show_status(self, text: str) -> None:
        self._status.content = _preformatted("status", text)

    def show_error(self, text: str) -> None:
        self._error.content = _preformatted("error", text, "color: salmon") if text else ""

    def show_camera(self, text: str) -> None:
        self._camera.content = _preformatted("camera", text) if text else ""
        self._copy.visible = bool(text)


def _preformatted(name: str, text: str, style: str = "") -> str:
    text = html.escape(text.encode(errors="backslashreplace").decode())  # a file's name may not be UTF-8
    return f'<pre id="renderkit-{name}" style="{_TEXT_STYLE}; {style}">{text}</pre>'
