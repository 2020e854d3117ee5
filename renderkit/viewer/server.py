"""The viewer's main loop, which reloads the scene and refreshes each client."""

import threading
import time
from multiprocessing.pool import ThreadPool

import torch
import viser

from renderkit.ops.native import on_device
from renderkit.scene.build import build_scene
from renderkit.scene.module import rig_of
from renderkit.viewer.feed import Feed, News
from renderkit.viewer.stage import BROWSER_FOV, Stage
from renderkit.viewer.window import FAULTS, SETTLE_SECONDS, Showing, Window, described

_POLL_SECONDS = 0.25
# How long Ctrl-C waits for the image that is being rendered.
_STOP_SECONDS = 0.5
# How many clients can refine their images at once.
_REFINE_THREADS = 8
_WAITING = "Waiting for the fit."


class Viewer:
    """Holds the current scene, and a session for each connected client."""

    def __init__(self, feed: Feed, first: News | None, device: torch.device) -> None:
        """An error in the first scene is raised. Later ones are shown, and the last good scene stays."""
        self.feed, self.device = feed, device
        self.showing = self._built(first) if first else Showing(progress=_WAITING)
        self.problem = ""
        self._windows: dict[int, Window] = {}
        self._woken = threading.Event()

    def introduce(self, server: viser.ViserServer) -> None:
        """Sets the server's initial camera, and wakes the loop whenever a client connects."""
        start = server.initial_camera
        start.position, start.look_at = self.showing.home.position, self.showing.home.look_at
        start.fov = BROWSER_FOV
        server.on_client_connect(lambda _: self._woken.set())

    def run(self, server: viser.ViserServer, stop: threading.Event) -> None:
        """Runs until `stop` is set. Another thread renders, since a kernel cannot be interrupted."""
        # This pool's threads are daemons. A ThreadPoolExecutor's are joined at exit, so Ctrl-C would wait.
        with ThreadPool(1 + _REFINE_THREADS) as pool:
            loop = pool.apply_async(self._loop, (server, stop, pool))
            # The signal's handler sets `stop` on this thread, which therefore must not wait on it.
            while not (loop.ready() or stop.is_set()):
                loop.wait(0.05)
            loop.wait(_STOP_SECONDS)
            if loop.ready():
                loop.get()

    @torch.no_grad()
    def _loop(self, server: viser.ViserServer, stop: threading.Event, pool: ThreadPool) -> None:
        due = 0.0
        while not stop.is_set():
            self._woken.wait(SETTLE_SECONDS / 2)
            self._woken.clear()
            self._windows = {
                key: self._windows.get(key) or Window(client, self.device, pool, self._woken.set)
                for key, client in server.get_clients().items()
            }
            windows = self._windows.values()
            # Reloading waits for the cameras to rest, and for a fit's last snapshot to be fully shown.
            busy = any(
                window.is_moving or (window.is_refining and self.showing.progress) for window in windows
            )
            if windows and not busy and time.monotonic() >= due:  # no clients, no snapshots
                self._reload()
                due = time.monotonic() + _POLL_SECONDS
            for window in windows:
                window.refresh(self.showing)
                window.panel.show_problem(self.problem or window.problem)

    def _reload(self) -> None:
        try:
            if news := self.feed.news():
                self.showing, self.problem = self._built(news), ""
            self.feed.ask()
        except FAULTS as error:
            self.problem = described(error)

    def _built(self, news: News) -> Showing:
        if news.source is None:
            return Showing(progress=news.progress)
        with on_device(self.device):
            scene = build_scene(news.source, self.device)
            rig = rig_of(scene)
            return Showing(scene, Stage.of(rig) if rig else None, news.progress)
