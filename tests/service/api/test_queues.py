"""Batching and queue limits. Blocked workers simulate load."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tests.support.service import get_queue_length, get_results, wait_until
from tileseek import Index
from tileseek.search.searcher import Searcher


def test_queued_searches_are_batched_and_overflow_is_rejected(start_server, index, blocker, monkeypatch):
    monkeypatch.setattr("tileseek_service.api.search_service.get_cpu_count", lambda: 2)
    searches = [{"query": "ship " * (1 + number // 2) + str(number), "k": number + 1} for number in range(7)]
    expected = [index.search_text(**search) for search in searches]
    client = start_server(max_queue=6)
    blocker.block(Searcher, "encode_texts")
    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(client.post, "/search/text", json=search) for search in searches]
        wait_until(lambda: get_queue_length(client, "text") == 5 and len(blocker.calls) == 2)
        invalid_future = executor.submit(
            client.post, "/search/text", json={"query": "a", "like": ["nowhere"]}
        )
        wait_until(lambda: get_queue_length(client, "text") == 6)
        rejected = client.post("/search/text", json={"query": "one more"})
        assert client.get("/readyz").status_code == 200
        blocker.release()
    assert (rejected.status_code, rejected.headers["Retry-After"]) == (503, "1")
    assert [len(texts) for texts in blocker.calls] == [1, 1, 6]
    assert invalid_future.result().status_code == 404
    for future, hits in zip(futures, expected, strict=True):
        scores = [hit["score"] for hit in get_results(future.result())]
        assert scores == pytest.approx([hit.score for hit in hits], abs=0.005)


def test_queued_images_are_batched(start_server, index, imagery_directory, blocker):
    client, image_paths = start_server(), sorted(imagery_directory.glob("*.png"))
    expected = [index.search_image(image_path, target="tiles")[0].score for image_path in image_paths]
    blocker.block(Searcher, "encode_images")
    with ThreadPoolExecutor(len(image_paths)) as executor:
        futures = [
            executor.submit(
                client.post,
                "/search/image",
                files={"file": image_path.read_bytes()},
                data={"target": "tiles"},
            )
            for image_path in image_paths
        ]
        wait_until(lambda: get_queue_length(client, "image") == 3 and len(blocker.calls) == 2)
        blocker.release()
    assert list(map(len, blocker.calls)) == [1, 1, 3]
    assert [get_results(future.result())[0]["score"] for future in futures] == pytest.approx(
        expected, abs=0.002
    )


def test_blocked_thumbnails_do_not_block_searches(start_server, index, blocker):
    client, hits = start_server(), index.search_text("a road", 38)
    blocker.block(Index, "thumbnail")
    with ThreadPoolExecutor(len(hits)) as executor:
        futures = [executor.submit(client.get, hit.thumbnail) for hit in hits]
        wait_until(lambda: get_queue_length(client, "picture") + len(blocker.calls) == len(hits))
        assert len(get_results(client.post("/search/text", json={"query": "a road"}))) == 10
        assert not any(future.done() for future in futures)
        blocker.release()
    assert {future.result().status_code for future in futures} == {200}


@pytest.mark.parametrize(("error", "status"), [(KeyError, 500), (MemoryError, 503)])
def test_failure_hides_details_and_queue_keeps_working(start_server, monkeypatch, error, status):
    client = start_server()
    with monkeypatch.context() as patch:
        patch.setattr(Searcher, "encode_texts", Mock(side_effect=error("secret")))
        for _ in range(3):
            response = client.post("/search/text", json={"query": "a road"}, headers={"Connection": "close"})
            assert (response.status_code, "secret" in response.json()["detail"]) == (status, False)
    assert len(get_results(client.post("/search/text", json={"query": "a road"}))) == 10
