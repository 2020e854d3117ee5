"""Access control: the viewer answers its own page only. Nothing here imports torch or viser.

A browser lets any site open a websocket to any address, and DNS rebinding gives a site's own name to this
machine. The `Origin` and `Host` headers show both. Where other machines can connect, they can send any
headers, so every path also begins with a secret.
"""

import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import parse_qs

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]{1,5})?", re.ASCII)
_SECRET_BYTES = 16


class AccessDeniedError(Exception):
    """A refused request. The message is sent to the client."""


@dataclass(frozen=True)
class AccessPolicy:
    """Decides which HTTP and websocket requests the viewer answers."""

    address: str
    """The numeric address that the server listens on."""
    name: str
    """That address as the user gave it."""
    secret: str
    """The token that every path must begin with. Empty on loopback."""

    @classmethod
    def for_address(cls, address: str, name: str) -> "AccessPolicy":
        is_loopback = ipaddress.ip_address(address).is_loopback
        return cls(address, name.lower(), "" if is_loopback else secrets.token_hex(_SECRET_BYTES))

    @property
    def _prefix(self) -> str:
        # Viser's page opens its websocket under its own path, so a secret there needs no cookie.
        return f"/{self.secret}" if self.secret else ""

    def url(self, port: int) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.address, self.address)
        return f"http://{f'[{host}]' if ':' in host else host}:{port}{self._prefix}"

    def authorize(self, target: str, hosts: Sequence[str], origins: Sequence[str]) -> str:
        """Returns a request's path without the secret, or raises `AccessDeniedError`.

        `target` is the path and the query; `hosts` and `origins` are all the values of those headers.
        """
        if len(hosts) != 1 or not self._is_own_host(host := hosts[0].lower()):
            raise AccessDeniedError("The Host header does not name this machine; open it by its address.")
        if any(origin.lower() not in (f"http://{host}", f"https://{host}") for origin in origins):
            raise AccessDeniedError(
                "The viewer answers only its own page, and this request is another site's."
            )
        path, _, query = target.partition("?")
        given = f"{path}/"[: len(self._prefix) + 1]
        if not (given.isascii() and secrets.compare_digest(given, f"{self._prefix}/")):
            raise AccessDeniedError("Open the whole address that `renderkit view` printed, with its secret.")
        # With these, a link would have the page run another server's HTML under our origin.
        options = parse_qs(query, keep_blank_values=True)
        own = (f"ws://{host}/", f"wss://{host}/")
        if "playbackPath" in options or not all(
            f"{url}/".startswith(own) for url in options.get("websocket", ())
        ):
            raise AccessDeniedError(
                "The viewer's page connects to this viewer only; remove the address's query."
            )
        return path.removeprefix(self._prefix) or "/"

    def _is_own_host(self, header: str) -> bool:
        """Whether the header names this machine. The port is free, as a tunnel changes it."""
        if not (match := _HOST_HEADER.fullmatch(header)):
            return False
        name = match[1] or match[2]
        try:
            return ipaddress.ip_address(name).is_loopback or bool(self.secret)  # NAT may change an address
        except ValueError:
            is_hostname = name.partition(".")[0] == socket.gethostname().lower().partition(".")[0]
            return name in ("localhost", self.name) or (bool(self.secret) and is_hostname)
