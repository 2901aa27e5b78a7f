"""Queued and running work stops when its client disconnects."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.service import (
    count_responses,
    encode_request,
    get_queue_length,
    get_results,
    read_status,
    wait_until,
)
from tileseek import Index
from tileseek.cancellation import cancel_when, raise_if_cancelled
from tileseek.errors import RequestCancelledError
from tileseek.search import ranking
from tileseek.search.searcher import Searcher
from tileseek_service.api import search_service

SEARCH = {"query": "a road"}


@pytest.fixture
def client(start_server, monkeypatch, caplog):
    """A new server with two workers for each queue but the uploads'. It must log no errors."""
    monkeypatch.setattr(search_service, "get_cpu_count", lambda: 2)
    yield start_server()
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def requests(client, index, imagery_directory):
    """Encoded requests by name, each with its route."""
    tile_path = f"/tiles/{index.search_text('a road')[0].id}"
    files = {"file": (imagery_directory / "plain.png").read_bytes().ljust(300_000, b"\0")}
    posts = {
        "text": ("/search/text", {"json": SEARCH}),
        "exact": ("/search/text", {"json": SEARCH | {"exact": True}}),
        "batch": ("/search/batch", {"json": {"searches": [SEARCH] * 5}}),
        "image": ("/search/image", {"files": files}),
        "exact image": ("/search/image", {"files": files, "data": {"exact": True, "target": "tiles"}}),
    }
    return {
        name: (route, b"".join(encode_request(client, "POST", route, **options)))
        for name, (route, options) in posts.items()
    } | {
        name: (f"/tiles/{{id}}/{name}", b"".join(encode_request(client, "GET", f"{tile_path}/{name}")))
        for name in ("thumbnail", "captions")
    }


@pytest.mark.parametrize(
    ("queue_name", "request_name", "owner", "method", "worker_count"),
    [
        ("text", "text", Searcher, "encode_texts", 2),
        ("long", "exact", Searcher, "encode_texts", 2),
        ("long", "batch", Searcher, "encode_texts", 2),
        ("image", "image", Searcher, "encode_images", 2),
        ("upload", "image", search_service, "decode_upload", 1),
        ("picture", "thumbnail", Index, "thumbnail", 2),
        ("lookup", "captions", Index, "captions", 2),
    ],
)
def test_disconnect_removes_queued_job(
    client, connect, blocker, requests, queue_name, request_name, owner, method, worker_count
):
    route, request = requests[request_name]
    blocker.block(owner, method)
    running = [connect(client, request) for _ in range(worker_count)]
    wait_until(lambda: len(blocker.calls) == worker_count)
    queued = [connect(client, request) for _ in range(3)]
    wait_until(lambda: get_queue_length(client, queue_name) == 3)
    for connection in queued:
        connection.close()
    wait_until(lambda: count_responses(client, route, 499) == 3)
    assert get_queue_length(client, queue_name) == 0
    blocker.release()
    assert [read_status(connection) for connection in running] == [200] * worker_count
    assert len(blocker.calls) == worker_count


@pytest.mark.parametrize("request_name", ["text", "exact", "batch", "image", "exact image", "captions"])
def test_disconnect_stops_running_search(client, connect, blocker, requests, monkeypatch, request_name):
    route, request = requests[request_name]
    errors = []

    def record_cancellation():
        try:
            raise_if_cancelled()
        except RequestCancelledError as error:
            errors.append(error)
            raise

    monkeypatch.setattr(ranking, "raise_if_cancelled", record_cancellation)
    blocker.block(ranking.Ranker, "_score_rows")
    connection = connect(client, request)
    wait_until(lambda: blocker.calls)
    connection.close()
    wait_until(lambda: count_responses(client, route, 499))
    blocker.release()
    wait_until(lambda: errors, timeout_seconds=30)
    assert len(blocker.calls) == 1
    assert read_status(connect(client, request)) == 200


def test_disconnect_does_not_affect_the_rest_of_a_batch(client, connect, blocker, requests, monkeypatch):
    route, request = requests["text"]
    text_blocker = type(blocker)(monkeypatch)
    text_blocker.block(Searcher, "encode_texts")
    connections = [connect(client, request) for _ in range(2)]
    wait_until(lambda: len(text_blocker.calls) == 2)
    cancelled = connect(client, request)
    wait_until(lambda: get_queue_length(client, "text") == 1)
    connections.append(connect(client, request))
    wait_until(lambda: get_queue_length(client, "text") == 2)
    blocker.block(Searcher, "encode_texts")  # The running jobs are past this point, so it blocks the batch.
    text_blocker.release()
    wait_until(lambda: blocker.calls)
    assert len(blocker.calls[0]) == 2
    cancelled.close()
    wait_until(lambda: count_responses(client, route, 499))
    blocker.release()
    assert [read_status(connection) for connection in connections] == [200] * 3


def test_disconnect_within_a_body_is_not_an_error(client, connect, requests):
    route, request = requests["image"]
    connect(client, request[:-10]).close()
    wait_until(lambda: count_responses(client, route, 499))
    assert get_results(client.post("/search/text", json=SEARCH, headers={"Connection": "close"}))
    wait_until(lambda: count_responses(client, "/search/text", 200))


def test_exact_search_stops_between_chunks(index, monkeypatch):
    chunks, score_chunk = [], ranking.compute_local_scores
    monkeypatch.setattr(ranking, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(
        ranking, "compute_local_scores", lambda *arguments: chunks.append(1) or score_chunk(*arguments)
    )
    with cancel_when(lambda: len(chunks) >= 2), pytest.raises(RequestCancelledError):
        index.search_text("a road", exact=True)
    assert len(chunks) == 2
    assert len(index.search_text("a road", exact=True)) == 10


def test_cancellation_covers_nested_blocks_and_no_other_thread():
    with cancel_when(lambda: True), cancel_when(lambda: False), ThreadPoolExecutor(1) as executor:
        executor.submit(raise_if_cancelled).result()
        with pytest.raises(RequestCancelledError):
            raise_if_cancelled()
    raise_if_cancelled()
