"""Look around a scene in a browser, or watch a fit as it runs."""

import argparse
import errno
import socket
from pathlib import Path

from renderkit.cli.common import DONE, add_set_option, conclude
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError
from renderkit.extras import optional_module
from renderkit.interrupts import deferred_interrupt

_LOOPBACK, _DEFAULT_PORT, _LAST_PORT = "127.0.0.1", 8080, 65_535


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "scene",
        type=Path,
        metavar="SCENE",
        help="anything that `render` takes, or a run that is being fitted",
    )
    add("--host", default=_LOOPBACK, metavar="ADDRESS", help=f"where to listen; default: {_LOOPBACK}, this "
        "machine alone. On any other, such as 0.0.0.0, the printed URL has a secret")  # fmt: skip
    add("--port", type=int, metavar="N", help=f"0 for any; default: the first free one from {_DEFAULT_PORT}")
    add_set_option(parser, "image.background=white")


def run(options: argparse.Namespace) -> int:
    from renderkit.scene.source import parse_overrides
    from renderkit.viewer.access import AccessPolicy
    from renderkit.viewer.feed import Feed

    feed = Feed(options.scene, parse_overrides(options.set))
    first = feed.news()
    host = _usable_host(options.host, options.port or 0)
    optional_module("viser", "the viewer")

    load_torch(options)
    from renderkit.ops.native import choose_device
    from renderkit.viewer.server import Viewer
    from renderkit.viewer.transport import serving

    viewer = Viewer(feed, first, choose_device(options.device))
    port = _DEFAULT_PORT if options.port is None else options.port
    access = AccessPolicy.for_address(host, options.host)
    with deferred_interrupt() as stop, serving(access, port, "renderkit") as server:
        viewer.introduce(server)
        url = access.url(server.get_port())
        summary = {"url": url, "host": host, "port": server.get_port(), "device": str(viewer.device)}
        conclude(options, summary, f"{options.scene}: open {url} (Ctrl-C ends it)")
        viewer.run(server, stop)
    return DONE


def _usable_host(host: str, port: int) -> str:
    """Its numeric address. Viser would pass over a taken port, and hang on a host that is not ours."""
    if not 0 <= port <= _LAST_PORT:
        raise InputError(f"--port: expected 0 to {_LAST_PORT}, got {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            raise InputError(f"--port: {port} is in use or reserved; give another, or 0 for any") from error
        raise InputError(f"--host: {host!r} is not an address of this machine") from error
    return str(address[0])
