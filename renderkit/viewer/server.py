"""The viewer's main loop, which reloads the scene and refreshes each client."""

import threading
import time
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool

import torch
import viser

from renderkit.ops.native import on_device
from renderkit.reconstruct.run_cameras import read_run_cameras
from renderkit.scene.build import build_scene
from renderkit.scene.export import gaussian_models
from renderkit.scene.module import get_camera, get_keyframe_times
from renderkit.viewer.export import Exporter
from renderkit.viewer.panel import RECOVERABLE_ERRORS, format_error
from renderkit.viewer.session import SETTLE_SECONDS, ClientSession, ViewerState
from renderkit.viewer.transform import BROWSER_FOV, BrowserPose, ViewerTransform
from renderkit.viewer.watcher import SceneUpdate, SceneWatcher

_POLL_SECONDS = 0.25
# How long Ctrl-C waits for the image that is being rendered.
_STOP_SECONDS = 0.5
# How many clients can refine their images, or export, at once.
_REFINE_THREADS = 8
_WAITING = "Waiting for the fit."


class Viewer:
    """Holds the current scene, and a session for each connected client."""

    def __init__(
        self,
        watcher: SceneWatcher,
        first: SceneUpdate | None,
        device: torch.device,
        assignments: Sequence[str] = (),
    ) -> None:
        """An error in the first scene is raised. Later ones are shown, and the last good scene stays.

        `assignments` are the watcher's overrides as they were typed, for an export.
        """
        self._exporter = Exporter(watcher.path, assignments, str(device))
        self.watcher, self.device = watcher, device
        self.state = self._build_state(first) if first else ViewerState(progress=_WAITING)
        self.error = ""
        self._sessions: dict[int, ClientSession] = {}
        self._wake = threading.Event()

    def attach(self, server: viser.ViserServer) -> None:
        """Sets the server's initial camera, and wakes the loop whenever a client connects."""
        start, transform = server.initial_camera, self.state.transform
        home, fov = (
            (transform.home, transform.browser_fov) if transform else (BrowserPose.home(), BROWSER_FOV)
        )
        start.position, start.look_at, start.fov = home.position, home.look_at, fov
        server.on_client_connect(lambda _: self._wake.set())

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
        next_poll = 0.0
        while not stop.is_set():
            self._wake.wait(SETTLE_SECONDS / 2)
            self._wake.clear()
            self._sessions = {
                key: self._sessions.get(key) or ClientSession(client, self.device, pool, self._wake.set)
                for key, client in server.get_clients().items()
            }
            sessions = self._sessions.values()
            # Reloading waits for the cameras to rest, and for a fit's last snapshot to be fully shown.
            busy = any(
                session.is_moving or (session.is_refining and self.state.progress) for session in sessions
            )
            if sessions and not busy and time.monotonic() >= next_poll:  # no clients, no snapshots
                self._reload()
                next_poll = time.monotonic() + _POLL_SECONDS
            for session in sessions:
                session.refresh(self.state)
                session.panel.show_error(self.error or session.error)

    def _reload(self) -> None:
        try:
            if update := self.watcher.poll():
                self.state, self.error = self._build_state(update), ""
            self.watcher.request_snapshot()
        except RECOVERABLE_ERRORS as error:
            self.error = format_error(error)

    def _build_state(self, update: SceneUpdate) -> ViewerState:
        if update.source is None:
            return ViewerState(progress=update.progress)
        with on_device(self.device):
            scene = build_scene(update.source, self.device)
            scene_camera = get_camera(scene)
            transform = ViewerTransform.from_camera(scene_camera) if scene_camera else None
            if update.progress:  # a snapshot is not yet a run, with cameras and a model to convert
                return ViewerState(scene, transform, update.progress)
            photos = read_run_cameras(update.source, scene)
            splats = {} if get_keyframe_times(scene, camera=False) else gaussian_models(scene)
            return ViewerState(scene, transform, photos=photos, splats=splats, exporter=self._exporter)
