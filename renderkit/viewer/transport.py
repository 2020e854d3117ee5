"""Viser's HTTP and websocket server, behind our access policy."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from http import HTTPStatus
from multiprocessing.pool import ThreadPool
from typing import Any
from unittest.mock import patch

import viser
from websockets.asyncio import server as websockets_server
from websockets.http11 import Request

from renderkit.errors import MachineError
from renderkit.viewer.access import AccessDeniedError, AccessPolicy

# Viser would wait several times as long for a connection that a browser has opened and left idle.
_STOP_SECONDS = 1.0


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Viser would open a public tunnel for any page that asked."""


@contextmanager
def run_server(access: AccessPolicy, port: int, label: str) -> Iterator[viser.ViserServer]:
    """Serves on the first free port from this one. Viser's own announcements are left out."""
    serve = websockets_server.serve

    def guarded_serve(*arguments: Any, process_request: Any, **options: Any) -> websockets_server.serve:
        def check(connection: websockets_server.ServerConnection, request: Request) -> Any:
            hosts, origins = map(request.headers.get_all, ("Host", "Origin"))
            try:
                path = access.authorize(request.path, hosts, origins)
            except AccessDeniedError as error:
                return connection.respond(HTTPStatus.FORBIDDEN, f"{error}\n")
            return process_request(connection, replace(request, path=path))

        return serve(*arguments, process_request=check, **options)

    # Viser has no hook for requests, so ours goes into the call with which it starts to listen.
    with (
        redirect_stdout(io.StringIO()),
        patch.object(websockets_server, "serve", wraps=guarded_serve) as hook,
    ):
        server = _Server(access.address, port, label, verbose=False)
    warnings.filterwarnings(
        "ignore", "Queued a .* on a closed connection"
    )  # a tab closed while being sent to
    try:
        if not hook.called:
            raise MachineError(f"viser {viser.__version__} would answer any site; pip install 'viser==1.1.*'")
        server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
        yield server
    finally:
        with redirect_stdout(io.StringIO()), ThreadPool(1) as pool:  # a daemon thread, not joined at exit
            pool.apply_async(server.stop).wait(_STOP_SECONDS)
