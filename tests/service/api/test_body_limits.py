"""Limits on the size, the transfer rate and the total size of request bodies."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.service import (
    encode_request,
    get_queue_length,
    get_results,
    is_readable,
    read_status,
    trickle_until_readable,
    wait_until,
)
from tileseek.search.searcher import Searcher
from tileseek_service.api import transfer_deadline
from tileseek_service.api.middleware import body_limits

JSON_HEADERS = {"Content-Type": "application/json"}
SEARCH = b'{"query": "a road"}'


@pytest.fixture
def allocated_bytes(monkeypatch):
    """A function that returns the total of all budgets, so that a test can wait for the server to read."""
    budgets = []
    initialize = body_limits._ByteBudget.__init__

    def initialize_and_record(budget, *arguments):
        initialize(budget, *arguments)
        budgets.append(budget)

    monkeypatch.setattr(body_limits._ByteBudget, "__init__", initialize_and_record)
    return lambda: sum(budget._bytes_in_flight for budget in budgets)


@pytest.fixture
def make_request(imagery_directory):
    """A function that returns the `client.request` options of a valid search with a body of about `size` bytes."""

    def make_request(kind, size):
        if kind == "json":
            return {"url": "/search/text", "content": SEARCH.ljust(size), "headers": JSON_HEADERS}
        image = (imagery_directory / "plain.png").read_bytes()
        return {"url": "/search/image", "files": {"file": image.ljust(size - 500, b"\0")}}

    return make_request


@pytest.fixture
def small_limits_client(start_server, allocated_bytes, monkeypatch):
    """Both kinds of body have a limit of 1 MB, and bodies of up to 50 kB share a budget of 500 kB."""
    monkeypatch.setattr(body_limits, "MAX_JSON_BYTES", 1_000_000)
    for kind in ("JSON", "UPLOAD"):
        monkeypatch.setattr(body_limits, f"SMALL_{kind}_BYTES", 50_000)
        monkeypatch.setattr(body_limits, f"SMALL_{kind}_BUDGET_BYTES", 500_000)
    return start_server(max_upload_mb=1)


def test_oversized_body_is_rejected_before_its_end(start_server, connect, make_request):
    client = start_server(max_upload_mb=1)
    headers, _ = encode_request(client, "POST", **make_request("upload", 1_001_000))
    assert read_status(connect(client, headers)) == 413
    headers, _ = encode_request(client, "POST", "/search/text", content=iter([]), headers=JSON_HEADERS)
    assert read_status(connect(client, headers + b"%x\r\n%s\r\n" % (5_000_001, b" " * 5_000_001))) == 413


@pytest.mark.parametrize("kind", ["json", "upload"])
def test_incomplete_bodies_exclude_no_other_request(
    small_limits_client, connect, make_request, allocated_bytes, kind
):
    client = small_limits_client
    headers, body = encode_request(client, "POST", **make_request(kind, 1_000_000))
    connections = []
    for count in range(1, 5):
        connections.append(connect(client, headers + body[:-10]))
        wait_until(lambda count=count: allocated_bytes() == count * (len(body) - 10))

    assert get_results(client.post(**make_request(kind, 40_000)))
    assert not any(map(is_readable, connections))

    assert get_results(client.post(**make_request(kind, 1_000_000)))
    assert read_status(connections[0]) == 503
    for connection in connections[1:]:
        connection.sendall(body[-10:])
        assert read_status(connection) == 200
    wait_until(lambda: allocated_bytes() == 0)


@pytest.mark.parametrize("kind", ["json", "upload"])
def test_many_small_incomplete_bodies_are_bounded(
    small_limits_client, connect, make_request, allocated_bytes, kind
):
    client = small_limits_client
    headers, body = encode_request(client, "POST", **make_request(kind, 50_000))
    connections = [connect(client, headers + body[:-10]) for _ in range(30)]
    capacity = 500_000 // (len(body) - 10)
    wait_until(lambda: sum(map(is_readable, connections)) == 30 - capacity)
    assert allocated_bytes() == capacity * (len(body) - 10)
    assert get_results(client.post(**make_request(kind, 50_000)))
    for connection in connections:
        connection.close()
    wait_until(lambda: allocated_bytes() == 0)


@pytest.mark.parametrize("kind", ["json", "upload"])
def test_large_bodies_never_evict_a_small_one(
    small_limits_client, connect, make_request, allocated_bytes, kind
):
    client = small_limits_client
    headers, small_body = encode_request(client, "POST", **make_request(kind, 40_000))
    small_connection = connect(client, headers + small_body[:-10])
    wait_until(allocated_bytes)
    headers, body = encode_request(client, "POST", **make_request(kind, 1_000_000))
    connections = [connect(client, headers + body[:-10]) for _ in range(6)]
    wait_until(lambda: sum(map(is_readable, connections)) >= 2)
    small_connection.sendall(small_body[-10:])
    assert read_status(small_connection) == 200


def test_chunked_body_may_outgrow_the_small_budget(small_limits_client, allocated_bytes):
    chunks = iter([SEARCH, *[b" " * 10_000] * 90])
    assert get_results(small_limits_client.post("/search/text", content=chunks, headers=JSON_HEADERS))
    wait_until(lambda: allocated_bytes() == 0)


@pytest.mark.parametrize("kind", ["json", "upload"])
def test_queued_large_bodies_exclude_large_requests_only(small_limits_client, make_request, blocker, kind):
    client, queue_name = small_limits_client, "text" if kind == "json" else "image"
    blocker.block(Searcher, f"encode_{queue_name}s")
    with ThreadPoolExecutor(5) as executor:

        def submit(size):
            futures.append(executor.submit(client.post, **make_request(kind, size)))
            wait_until(lambda: get_queue_length(client, queue_name) + len(blocker.calls) == len(futures))

        futures = []
        for _ in range(4):
            submit(1_000_000)
        rejected = client.post(**make_request(kind, 60_000))
        submit(40_000)
        blocker.release()
    assert (rejected.status_code, rejected.headers["Retry-After"]) == (503, "1")
    assert [future.result().status_code for future in futures] == [200] * 5


@pytest.mark.parametrize("kind", ["json", "upload"])
@pytest.mark.parametrize("initial_bytes", [1000, 900_000])
@pytest.mark.parametrize("chunk", [b"", b" "], ids=["stalled", "trickled"])
def test_slow_body_times_out(client, connect, make_request, monkeypatch, kind, initial_bytes, chunk):
    monkeypatch.setattr(transfer_deadline, "TRANSFER_TIMEOUT_SECONDS", 0.2)
    headers, body = encode_request(client, "POST", **make_request(kind, 1_000_000))
    connection = connect(client, headers + body[:initial_bytes])
    trickle_until_readable(connection, chunk)
    assert read_status(connection) == 408


def test_steady_upload_outlasts_all_timeouts(client, connect, make_request, monkeypatch):
    monkeypatch.setattr(transfer_deadline, "TRANSFER_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("tileseek_service.api.protocol.HEADER_TIMEOUT_SECONDS", 1)
    headers, body = encode_request(client, "POST", **make_request("upload", 50_000))
    connection = connect(client, headers)
    for start in range(0, len(body), 1000):
        connection.sendall(body[start : start + 1000])
        time.sleep(0.05)
    assert read_status(connection) == 200
