"""Who may use an engine's server and an update group's store. The server here has a stand-in for the engine."""

import contextlib
import http.client
import json
import os
import socket
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from samegrad._runtime.wire import free_port
from samegrad.serving import EngineClient, EngineError, UpdateGroup, limits, owners
from samegrad.serving.web import WebServer
from support import eventually

NOBODY = 65534
as_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root, to be another user")


@pytest.fixture(scope="module")
def server():
    with WebServer(0) as server:
        server.engine = types.SimpleNamespace(server_info=dict, generate=lambda text: len(text))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def connect(port, user=None, family=socket.AF_INET):
    """A socket's user is its owner, which root can change."""
    client = socket.socket(family)
    if user is not None:
        os.fchown(client.fileno(), user, user)
    client.connect(("127.0.0.1" if family == socket.AF_INET else "::ffff:127.0.0.1", port))
    return client


def get(server, headers=None, **client):
    with contextlib.closing(http.client.HTTPConnection(*server.server_address)) as connection:
        connection.sock = connect(server.server_address[1], **client)
        connection.request("GET", "/server_info", headers=headers or {})
        response = connection.getresponse()
        return response.status, json.load(response).get("message", "")


@as_root
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_only_the_owner_is_served(server, family):
    if family == socket.AF_INET6 and not os.path.exists("/proc/net/tcp6"):
        pytest.skip("needs IPv6")
    assert get(server, family=family)[0] == 200
    assert get(server, family=family, user=NOBODY) == (403, "This engine serves only the user who started it.")


def test_a_client_is_found_without_linuxs_table_and_one_that_has_gone_is_nobodys(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with connect(listener.getsockname()[1]) as client, monkeypatch.context() as patch:
            ends = client.getsockname(), client.getpeername()
            patch.setattr(owners, "_sockets", list)
            assert owners.is_own_client(*ends)
        assert not owners.is_own_client(*ends)


def test_a_page_in_the_owners_browser_is_refused(server):
    for headers in ({"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "rebound.example:30000"}):
        assert get(server, headers)[0] == 403
    for headers in ({"Host": "localhost:1"}, {"Host": "[::1]:1"}, {"Host": "0.0.0.0"}, {"Sec-Fetch-Site": "none"}):
        assert get(server, headers)[0] == 200


def test_an_oversized_body_gets_its_reason(server):
    with pytest.raises(EngineError, match=r"too large: it has 32,000,0\d\d bytes"):
        EngineClient(server.url).generate(text="a" * limits.BODY_BYTES)
    assert get(server, {"Content-Length": str(10**12), "Expect": "100-continue"})[0] == 413
    assert EngineClient(server.url).generate(text="abc") == 3


def test_a_groups_store_takes_nobody_once_all_have_come():
    port = free_port()
    with ThreadPoolExecutor(1) as threads:
        sender = threads.submit(UpdateGroup, "127.0.0.1", port, 0, 2)
        eventually(lambda: is_open(port))
        with UpdateGroup("127.0.0.1", port, 1, 2), sender.result():
            eventually(lambda: not is_open(port))


@as_root
def test_a_group_is_not_formed_with_another_user_connected():
    port = free_port()
    with ThreadPoolExecutor(1) as threads:
        sender = threads.submit(UpdateGroup, "127.0.0.1", port, 0, 2)
        eventually(lambda: is_open(port))
        with connect(port, NOBODY):
            with contextlib.suppress(RuntimeError):  # the sender may have given up before this member has finished
                UpdateGroup("127.0.0.1", port, 1, 2, timeout=10).close()
            assert f"uid {NOBODY}" in str(sender.exception())


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
