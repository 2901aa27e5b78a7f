"""The contents of the service tests' index, and helpers for HTTP requests."""

import select
import socket
import time
from http.client import HTTPResponse

SCENE_ORIGINS = {
    "alps_20210305_101500.png": (10, 50),
    "balkans_20230820_093000.png": (20, 45),
    "fiji.png": (177.5, -16),
}
"""The longitude and latitude of each scene's north-west corner. The last scene crosses the antimeridian."""
MARKUP_FILE_NAME = "<img src=x onerror=document.title='owned'>.png"
CAPTIONS = ["a harbour", "a forest", "=1+1", "<b>a road</b>"]
TILE_COUNT = 12 * len(SCENE_ORIGINS) + 2
TIMEOUT_SECONDS = 120


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} s."
        time.sleep(0.02)
    return value


def get_results(response):
    assert response.status_code == 200, response.text
    return response.json()["results"]


def get_ids(hits):
    return [hit["id"] if isinstance(hit, dict) else hit.id for hit in hits]


def get_queue_length(client, queue_name):
    return client.service.metrics.registry.get_sample_value("tileseek_queue_waiting", {"queue": queue_name})


def count_responses(client, route, status):
    labels = {"route": route, "status": str(status)}
    return client.service.metrics.registry.get_sample_value("tileseek_requests_total", labels) or 0


def open_connection(client, data=b"", receive_buffer_bytes=None):
    """Connect a raw socket to the server of `client`, and send `data`."""
    connection = socket.socket()
    if receive_buffer_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
    connection.settimeout(TIMEOUT_SECONDS)
    connection.connect(("127.0.0.1", client.base_url.port))
    connection.sendall(data)
    return connection


def encode_request(client, method, url, **options):
    """Return the header block and the body of the request that `client.request` would send."""
    request = client.build_request(method, url, **options)
    lines = [f"{method} {url} HTTP/1.1".encode(), *(b"%s: %s" % header for header in request.headers.raw)]
    return b"\r\n".join(lines) + b"\r\n\r\n", request.read()


def read_status(connection):
    """Read one whole response from a raw socket, and return its status."""
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def is_readable(connection):
    """Whether the server has sent a response or closed the connection."""
    return bool(select.select([connection], [], [], 0)[0])


def trickle_until_readable(connection, chunk):
    """Send `chunk` about 50 times a second until the server responds or closes the connection."""

    def send_chunk():
        try:
            return is_readable(connection) or connection.sendall(chunk)
        except ConnectionError:
            return True

    wait_until(send_chunk, timeout_seconds=30)
