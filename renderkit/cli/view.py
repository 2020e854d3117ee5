"""`renderkit view`."""

import errno
from pathlib import Path
from typing import Annotated

import typer

from renderkit.cli.console import open_console
from renderkit.cli.options import DebugOption, DeviceOption, JsonOption, QuietOption, SetOption, path_argument
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError
from renderkit.extras import import_optional
from renderkit.interrupts import deferred_interrupt

EXAMPLES = ["renderkit view scan.ply", "renderkit view runs/scan --port 9000"]

_DEFAULT_PORT, _MAX_PORT = 8080, 65_535


def view(
    scene: Annotated[
        Path,
        path_argument(metavar="SCENE", help="Anything that render takes, or a run that is being fitted."),
    ],
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            rich_help_panel="Server",
            help="Where to listen. Loopback is this machine alone; on any other address, such as 0.0.0.0, "
            "the printed URL has a secret.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=_MAX_PORT,
            rich_help_panel="Server",
            help="0 for any.",
            show_default=f"the first free one from {_DEFAULT_PORT}",
        ),
    ] = None,
    assignments: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Look around a scene in a browser, or watch a fit as it runs."""
    with open_console(as_json, quiet, debug) as console:
        from renderkit.scene.source import parse_overrides
        from renderkit.viewer.access import AccessPolicy
        from renderkit.viewer.watcher import SceneWatcher

        watcher = SceneWatcher(scene, parse_overrides(assignments or []))
        first_update = watcher.poll()
        address = _resolve_host(host, port or 0)
        import_optional("viser", "the viewer")

        load_torch(device)
        from renderkit.ops.native import choose_device
        from renderkit.viewer.server import Viewer
        from renderkit.viewer.transport import run_server

        viewer = Viewer(watcher, first_update, choose_device(device), assignments or ())
        access = AccessPolicy.for_address(address, host)
        port = _DEFAULT_PORT if port is None else port
        with deferred_interrupt() as stop, run_server(access, port, "renderkit") as server:
            viewer.attach(server)
            url = access.url(server.get_port())
            summary = {"url": url, "host": address, "port": server.get_port(), "device": str(viewer.device)}
            console.print_result(summary, f"{scene}: open {url} (Ctrl-C ends it)")
            viewer.run(server, stop)


def _resolve_host(host: str, port: int) -> str:
    """Returns the host's numeric address, once the port has been bound there as a trial.

    Viser would skip a port that is taken, and hang on a host that is not this machine.
    """
    import socket

    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            raise InputError(f"--port: {port} is in use or reserved; give another, or 0 for any") from error
        raise InputError(f"--host: {host!r} is not an address of this machine") from error
    return str(address[0])
