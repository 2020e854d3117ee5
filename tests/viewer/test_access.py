"""The viewer's access control. Each server here is the test's own, and is reached over loopback."""

import http.client
import socket
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from renderkit.viewer.access import AccessDeniedError, AccessPolicy

PAGE, WEBSOCKET, REFUSED = 200, 101, 403


@contextmanager
def server_on(address):
    """Gives the printed URL's path, and a function for the statuses of a page and of a websocket."""
    viser = pytest.importorskip("viser")
    from renderkit.viewer.transport import run_server

    access = AccessPolicy.for_address(address, address)
    upgrade = {
        "Upgrade": "websocket",
        "Connection": "Upgrade",
        "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Protocol": f"viser-v{viser.__version__}",
    }
    with run_server(access, 0, "test") as server:
        url = urlsplit(access.url(server.get_port()))

        def status(path, headers):
            with closing(http.client.HTTPConnection(url.hostname, url.port, timeout=30)) as connection:
                connection.request("GET", path, headers=headers)
                return connection.getresponse().status

        def statuses(path, host=url.netloc, origin=None):
            headers = {"Host": host} | ({"Origin": origin} if origin else {})
            return status(path, headers), status(path, headers | upgrade)

        yield url.path, statuses


@pytest.fixture(scope="module")
def loopback():
    with server_on("127.0.0.1") as (path, statuses):
        assert path == ""
        yield statuses


@pytest.mark.parametrize(
    "host", ["127.0.0.1:8080", "localhost:8080", "[::1]:8080", "LocalHost:9999", "localhost"]
)
def test_its_own_page_is_answered_under_any_local_name_and_port(loopback, host):
    assert loopback("/", host, f"http://{host}") == loopback("/", host) == (PAGE, WEBSOCKET)


@pytest.mark.parametrize(
    "origin", ["https://example.com", "null", "http://localhost:3000", "http://localhost:8080.example.com"]
)
def test_another_sites_origin_is_refused(loopback, origin):
    assert loopback("/", "localhost:8080", origin) == (REFUSED, REFUSED)


@pytest.mark.parametrize(
    "host",
    ["example.com:8080", "localhost.example.com", "127.0.0.1.example.com", "a@localhost", "192.0.2.1", ""],
)
def test_a_foreign_host_is_refused_even_as_its_own_origin(loopback, host):
    assert loopback("/", host, f"http://{host}") == loopback("/", host) == (REFUSED, REFUSED)


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("websocket=ws://localhost:1&darkMode", PAGE),
        ("websocket=ws://example.com", REFUSED),
        ("%77ebsocket=ws://example.com&websocket=ws://localhost:1", REFUSED),
        ("playbackPath=data:,", REFUSED),
    ],
)
def test_a_link_cannot_point_the_page_at_another_server(loopback, query, status):
    assert loopback(f"/?{query}", "localhost:1")[0] == status


def test_beyond_loopback_nothing_is_served_without_the_secret():
    with server_on("0.0.0.0") as (secret, statuses):
        assert len(secret) > 32
        for path in (secret, f"{secret}/", f"{secret}/index.html?darkMode"):
            assert statuses(path) == (PAGE, WEBSOCKET)
        for path in ("/", "/index.html", secret[:-1], f"{secret}0", f"/?{secret}", f"/a{secret}"):
            assert statuses(path) == (REFUSED, REFUSED)
        for host in ("192.0.2.1:8080", socket.gethostname()):
            assert statuses(secret, host, f"http://{host}") == (PAGE, WEBSOCKET)
        assert statuses(secret, "example.com") == (REFUSED, REFUSED)
        assert statuses(secret, origin="https://example.com") == (REFUSED, REFUSED)


def test_each_viewer_beyond_loopback_has_a_secret_of_its_own():
    first, second, local = (AccessPolicy.for_address(address, address) for address in ("::", "::", "::1"))
    assert first.secret != second.secret and first.url(80) == f"http://[::1]:80/{first.secret}"
    assert local.url(80) == "http://[::1]:80"


@given(st.text(), st.lists(st.text() | st.just("localhost"), max_size=2), st.lists(st.text(), max_size=1))
def test_any_request_without_the_secret_is_refused(target, hosts, origins):
    with pytest.raises(AccessDeniedError):
        AccessPolicy.for_address("0.0.0.0", "0.0.0.0").authorize(target, hosts, origins)
