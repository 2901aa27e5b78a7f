"""Invalid and oversized requests."""

import functools
import json
import struct
import threading
import zlib
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.support.archives import write_image
from tests.support.service import get_results
from tileseek import update_index

JSON_HEADERS = {"Content-Type": "application/json"}


def make_line_string(vertex_count):
    return {
        "type": "LineString",
        "coordinates": [[10.5 + step / 3e5, 49.5 - step / 7e6] for step in range(vertex_count)],
    }


def make_png_header(side):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\1IDAT\0"


INVALID_BODIES = {
    "no query": ({}, 422, "query"),
    "blank": ({"query": " \n"}, 422, "blank"),
    "long": ({"query": "a" * 10_001}, 422, "10000"),
    "k": ({"query": "a", "k": 1001}, 422, "1000"),
    "unknown field": ({"query": "a", "url": "x"}, 422, "url"),
    "boolean for a number": ({"query": "a", "k": True}, 422, "numbers"),
    "NaN": ({"query": "a", "alpha": float("nan")}, 422, "alpha"),
    "infinite box": ({"query": "a", "bbox": [0, 0, float("inf"), 1]}, 422, "bbox"),
    "huge number": ({"query": "a", "min_score": 10**400}, 422, "min_score"),
    "surrogate": ({"query": "\ud800"}, 422, "query"),
    "surrogate field": ({"query": "a", "\ud800": 1}, 422, "string"),
    "surrogate date": ({"query": "a", "datetime": "\ud800"}, 422, "datetime"),
    "surrogate type": ({"query": "a", "intersects": {"type": "\ud800"}}, 422, "intersects"),
    "surrogate example": ({"query": "a", "like": ["\ud800"]}, 422, "like"),
    "vertices": ({"query": "a", "intersects": make_line_string(100_001)}, 422, "100,000"),
    "examples": ({"query": "a", "like": ["a"] * 101}, 422, "100"),
    "long box": ({"query": "a", "bbox": [[]] * 100_000}, 422, "100,000 items"),
    "many fields": (dict.fromkeys(range(100_000)), 422, "100,000 items"),
    "unknown example": ({"query": "a", "like": ["nowhere"]}, 404, "nowhere"),
    "nesting": (b"[" * 100_000, 400, "nested"),
    "digits": (b'{"query": "a", "k": ' + b"9" * 10_000 + b"}", 400, "digits"),
    "not JSON": (b"{", 422, "not JSON"),
    "not UTF-8": (b'{"query": "\xff"}', 400, "UTF-8"),
    "size": (b" " * 5_000_001, 413, "5 MB"),
}


@pytest.mark.parametrize("name", INVALID_BODIES)
def test_invalid_body_is_rejected_with_its_cause(client, name):
    body, status, cause = INVALID_BODIES[name]
    response = client.post(
        "/search/text", content=body if isinstance(body, bytes) else json.dumps(body), headers=JSON_HEADERS
    )
    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert len(response.content) < 1000


def test_body_at_the_limits_is_accepted(client):
    assert (
        len(
            get_results(
                client.post(
                    "/search/text", json={"query": "a" * 10_000, "intersects": make_line_string(100_000)}
                )
            )
        )
        == 1
    )


@pytest.mark.parametrize(
    ("searches", "cause"),
    [([{"query": "a"}] * 101, "100"), ([{"query": "a", "k": 1000}] * 11, "10,000"), ([{}], "query")],
)
def test_invalid_batch_is_rejected(client, searches, cause):
    response = client.post("/search/batch", json={"searches": searches})
    assert (response.status_code, cause in response.json()["detail"]) == (422, True)


def test_missing_content_type_is_named_in_the_error(client):
    assert "Content-Type" in client.post("/search/text", content=b'{"query": "a"}').json()["detail"]


@pytest.mark.parametrize(
    ("data", "fields", "status", "cause"),
    [
        (b"", {}, 422, "empty"),
        (b"hello", {}, 422, "not an image"),
        (make_png_header(30_000), {}, 413, "50 megapixels"),
        (make_png_header(64), {}, 422, "damaged"),
        (b"x", {"format": "geojson"}, 422, "target"),
        (b"x", {"intersects": "[" * 100_000}, 422, "nested"),
        (b"x", {"path": "a.png"}, 422, "path"),
    ],
    ids=range(7),
)
def test_invalid_upload_is_rejected(client, data, fields, status, cause):
    response = client.post("/search/image", files={"file": ("a.png", data)}, data=fields)
    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert "vsimem" not in response.text


@pytest.fixture
def file_server(tmp_path):
    """An HTTP server on loopback with one image. It records the requested paths."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            file_server.requested_paths.append(self.path)

    write_image(tmp_path / "site/a.png", 0)
    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "site")) as file_server:
        file_server.requested_paths, file_server.address = [], f"127.0.0.1:{file_server.server_port}"
        threading.Thread(target=file_server.serve_forever, args=(0.05,)).start()
        yield file_server
        file_server.shutdown()


def test_upload_cannot_reference_a_file_or_url(client, file_server, tmp_path):
    for target in (tmp_path / "site/a.png", f"/vsicurl/http://{file_server.address}/a.png"):
        source = f"<SimpleSource><SourceFilename>{target}</SourceFilename></SimpleSource>"
        band = f'<VRTRasterBand band="1">{source}</VRTRasterBand>'
        vrt = f'<VRTDataset rasterXSize="96" rasterYSize="96">{band}</VRTDataset>'
        for data in (vrt, str(target)):
            assert client.post("/search/image", files={"file": (str(target), data)}).status_code == 422
    assert file_server.requested_paths == []


def test_responses_never_contain_source_credentials(start_server, file_server, tmp_path, tiny_bundle):
    update_index(
        tmp_path / "index", f"http://user:hush@{file_server.address}/a.png?token=hush", bundle=tiny_bundle
    )
    client = start_server(index=tmp_path / "index")
    responses = [
        client.post("/search/text", json={"query": "a", "format": output_format})
        for output_format in ("json", "geojson", "csv")
    ]
    (hit,) = get_results(responses[0])
    assert client.get(hit["thumbnail"]).status_code == 200
    (tmp_path / "site/a.png").unlink()
    responses += map(client.get, (hit["thumbnail"], f"/tiles/{hit['id']}", "/info", "/metrics"))
    assert [response.status_code for response in responses] == [200, 200, 200, 404, 200, 200, 200]
    assert not any("hush" in response.text for response in responses)
