"""Limits on headers, idle connections and unread responses."""

import logging
import resource
import socket
import time
from contextlib import suppress

import pytest

from tests.support.service import (
    encode_request,
    get_results,
    is_readable,
    read_status,
    trickle_until_readable,
    wait_until,
)
from tileseek.search.searcher import Searcher
from tileseek_service.api import protocol, transfer_deadline

HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGE_BATCH = {"searches": [{"query": "a road", "k": 38}] * 30}


@pytest.fixture
def client(start_server, monkeypatch, caplog):
    """A new server with a small send buffer and frequent deadline checks. It must log no errors."""
    monkeypatch.setattr(protocol, "_CHECK_INTERVAL_SECONDS", 0.02)
    client = start_server()
    client.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16_384)
    yield client
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def short_header_timeout(monkeypatch):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_SECONDS", 0.5)


def is_closed(connection):
    with suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


@pytest.mark.usefixtures("short_header_timeout")
@pytest.mark.parametrize("is_reused", [False, True], ids=["first request", "second request"])
@pytest.mark.parametrize("chunk", [b"", b"a"], ids=["stalled", "trickled"])
def test_incomplete_headers_time_out(client, connect, is_reused, chunk):
    connection = connect(client)
    if is_reused:
        connection.sendall(HEALTH_REQUEST)
        assert read_status(connection) == 200
    connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nX-Padding: ")
    trickle_until_readable(connection, chunk)
    assert read_status(connection) == 408
    assert is_closed(connection)


@pytest.mark.usefixtures("short_header_timeout")
@pytest.mark.parametrize("chunk", [b"", b"\r\n"], ids=["silent", "blank lines"])
def test_connection_without_request_is_closed(client, connect, chunk):
    connection = connect(client)
    trickle_until_readable(connection, chunk)
    assert is_closed(connection)


@pytest.mark.usefixtures("short_header_timeout")
def test_header_timeout_does_not_limit_search_duration(client, connect, blocker):
    blocker.block(Searcher, "encode_texts")
    connection = connect(
        client, b"".join(encode_request(client, "POST", "/search/text", json={"query": "a"}))
    )
    assert is_closed(connect(client))
    blocker.release()
    assert read_status(connection) == 200
    connection.sendall(HEALTH_REQUEST)
    assert read_status(connection) == 200


@pytest.mark.parametrize(
    ("method", "path", "size", "status"),
    [
        ("GET", "/healthz", 100_000, 200),
        ("POST", "/missing", 100_000, 404),
        ("POST", "/search/text", 6_000_000, 413),
    ],
)
def test_trickled_unread_body_is_closed(client, connect, monkeypatch, method, path, size, status):
    monkeypatch.setattr(protocol, "DISCARD_TIMEOUT_SECONDS", 0.2)
    connection = connect(client, encode_request(client, method, path, content=bytes(size))[0])
    assert read_status(connection) == status
    trickle_until_readable(connection, b" ")
    assert is_closed(connection)


def test_connection_is_reusable_after_unread_body(client, connect):
    connection = connect(
        client, b"".join(encode_request(client, "GET", "/healthz", content=bytes(1_000_000)))
    )
    assert read_status(connection) == 200
    connection.sendall(HEALTH_REQUEST)
    assert read_status(connection) == 200


def test_oversized_headers_are_rejected(client, connect):
    assert client.get("/healthz", headers={"Cookie": "a" * 60_000}).status_code == 200
    assert read_status(connect(client, b"GET / HTTP/1.1\r\nCookie: ".ljust(64_001, b"a"))) == 431


def test_oversized_trailers_close_the_connection(client, connect):
    headers, _ = encode_request(client, "POST", "/search/text", content=iter([]))
    connection = connect(client, headers + b"0\r\nX-Padding: ")
    trickle_until_readable(connection, b"a" * 10_000)
    assert is_closed(connection)


def test_pipelining_is_bounded(client, connect):
    with connect(client, HEALTH_REQUEST * 9 + HEALTH_REQUEST[:-2] + b"Connection: close\r\n\r\n").makefile(
        "rb"
    ) as stream:
        assert stream.read().count(b"HTTP/1.1 200") == 10
    assert read_status(connect(client, HEALTH_REQUEST * 100)) == 400


def test_connection_limit_evicts_idle_connections_only(client, connect, blocker, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_CONNECTIONS", 4)
    blocker.block(Searcher, "encode_texts")
    busy = connect(client, b"".join(encode_request(client, "POST", "/search/text", json={"query": "a"})))
    wait_until(lambda: blocker.calls)
    idle_connections = [connect(client) for _ in range(10)]
    wait_until(lambda: sum(map(is_readable, idle_connections)) >= 7)
    assert client.get("/readyz").status_code == 200
    assert len(client.connections) <= 4
    blocker.release()
    assert read_status(busy) == 200


@pytest.mark.parametrize(
    ("hard_limit", "soft_limit", "connection_count"), [(9999, 4352, 2048), (1024, 1024, 384)]
)
def test_connection_limit_fits_the_open_file_limit(monkeypatch, hard_limit, soft_limit, connection_count):
    calls = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, hard_limit))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: calls.append(limits))
    assert protocol.reserve_file_descriptors.__wrapped__(2048) == connection_count
    assert calls == [(soft_limit, hard_limit)]


@pytest.fixture(params=["file", "search", "search then close"])
def large_response_request(request, client):
    if request.param == "file":
        return b"".join(encode_request(client, "GET", "/assets/basemap.jpg"))
    headers = {"Connection": "close"} if request.param == "search then close" else {}
    return b"".join(encode_request(client, "POST", "/search/batch", json=LARGE_BATCH, headers=headers))


def test_unread_response_is_dropped(client, connect, monkeypatch, large_response_request):
    monkeypatch.setattr(transfer_deadline, "TRANSFER_TIMEOUT_SECONDS", 0.2)
    connection = connect(client, large_response_request, receive_buffer_bytes=4096)
    wait_until(lambda: is_readable(connection))
    wait_until(lambda: not client.connections, timeout_seconds=30)


def test_steady_reader_outlasts_the_timeout(client, connect, monkeypatch, large_response_request):
    monkeypatch.setattr(transfer_deadline, "TRANSFER_TIMEOUT_SECONDS", 0.8)
    with connect(client, large_response_request, receive_buffer_bytes=4096).makefile("rb") as stream:
        headers = dict(line.split(b": ") for line in iter(stream.readline, b"\r\n") if b": " in line)
        remaining_bytes = int(headers[b"content-length"])
        for _ in range(30):
            remaining_bytes -= len(stream.read(4096))
            time.sleep(0.05)
        assert remaining_bytes > 200_000
        assert len(stream.read(remaining_bytes)) == remaining_bytes


def test_unread_responses_are_bounded_in_total(client, connect, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_UNSENT_BYTES", 1000)
    request = b"".join(encode_request(client, "POST", "/search/batch", json=LARGE_BATCH))
    for _ in range(3):
        connection = connect(client, request, receive_buffer_bytes=4096)
        wait_until(lambda connection=connection: is_readable(connection))
    wait_until(lambda: len(client.connections) == 1, timeout_seconds=20)
    assert get_results(client.post("/search/text", json={"query": "a road"}))
    assert read_status(connection) == 200
