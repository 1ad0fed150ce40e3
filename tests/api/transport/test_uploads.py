"""Bodies that never finish, on real connections to the test's own server."""

import select
import socket
import time
from contextlib import ExitStack

import pytest

from raysponse.api.transport import uploads
from raysponse.api.transport.uploads import Quota
from support.scripted import scripted_server, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uploads, "TENANT_QUOTA", Quota(stalled_count=2, count=4, size=200_000))
        patch.setattr(uploads, "TOTAL_QUOTA", Quota(stalled_count=6, count=6, size=1_000_000))
        with scripted_server(tmp_path_factory.mktemp("uploads"), keys=["a=a-key", "b=b-key", "c=c-key"]) as running:
            yield running


@pytest.fixture
def begin(server):
    """Opens an upload that sends so many of its bytes."""
    with ExitStack() as connections:

        def begin(tenant, size=1):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
            head = "POST /v1/responses HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 900000\r\n"
            connection.sendall(f"{head}Authorization: Bearer {tenant}-key\r\n\r\n".encode() + b" " * size)
            server.http.get("/models", headers={"authorization": "Bearer c-key"})  # By now the server has read it.
            return connection

        yield begin


def statuses(connections):
    answered = select.select(connections, [], [], 0)[0]
    return [int(one.recv(12, socket.MSG_PEEK)[9:]) if one in answered else None for one in connections]


def ask(server, tenant):
    return server.http.post("/responses", json={"input": "Hi"}, headers={"authorization": f"Bearer {tenant}-key"})


def test_a_tenant_evicts_only_its_own_stalest(server, begin, monkeypatch):
    monkeypatch.setattr(uploads, "STALLED_AFTER_S", 60)
    connections = [begin(tenant) for tenant in "baaaaa"]
    assert ask(server, "a").status_code == 200
    assert statuses(connections) == [None, 408, 408, None, None, None]


def test_at_the_total_the_busiest_tenant_gives_way(server, begin, monkeypatch):
    monkeypatch.setattr(uploads, "STALLED_AFTER_S", 60)
    connections = [begin(tenant) for tenant in "bbaaaa"]
    assert ask(server, "c").status_code == 200
    assert statuses(connections) == [None, None, 408, None, None, None]


def test_fewer_are_kept_once_they_have_stalled(server, begin, monkeypatch):
    monkeypatch.setattr(uploads, "STALLED_AFTER_S", 0)
    connections = [begin("a") for _ in range(4)]
    wait_until(lambda: statuses(connections) == [408, 408, None, None], timeout_s=5)


def test_bytes_are_bounded_too(begin):
    connections = [begin("a", size) for size in (1, 150_000, 60_000)]
    wait_until(lambda: statuses(connections) == [None, 408, None], timeout_s=5)


def test_a_trickle_does_not_keep_an_upload_alive(begin, monkeypatch):
    monkeypatch.setattr(uploads, "GRACE_S", 0.2)
    connection = begin("a")
    for _ in range(100):
        if statuses([connection]) == [408]:
            return
        connection.sendall(b" ")
        time.sleep(0.05)
    pytest.fail("It was never ended.")
