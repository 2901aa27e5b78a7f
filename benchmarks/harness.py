"""Subprocess, HTTP and timing helpers for all benchmarked systems. This module uses only the standard library."""

import http.client
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TILESEEK_COMMAND = [sys.executable, "-m", "tileseek_service"]
Command = Sequence[str | Path | int]

_WARMUP_CALLS = 10


def run_command(command: Command) -> float:
    """Run `command`, and return its wall time in seconds."""
    started = time.perf_counter()
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stdout[-2000:]}{process.stderr[-4000:]}")
    return time.perf_counter() - started


def time_best_batch_size(batch_sizes: list[int], build_command: Callable[[int], Command]) -> float:
    """Return the shortest time over `batch_sizes`, and reduce that list in place to the best size."""
    seconds = {size: run_command(build_command(size)) for size in batch_sizes}
    batch_sizes[:] = [min(seconds, key=seconds.__getitem__)]
    return min(seconds.values())


def measure_median_ms(function: Callable[[Any], object], inputs: Iterable[Any]) -> float:
    """Return the median latency of `function`. The first `_WARMUP_CALLS` of `inputs` are not counted."""
    seconds = []
    for value in inputs:
        started = time.perf_counter()
        function(value)
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[_WARMUP_CALLS:])


def get_memory_megabytes(pid: int, field: str) -> float:
    """`field` is VmRSS for resident memory, RssAnon for the heap, or VmHWM for the peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Client:
    """A keep-alive connection to a server on loopback."""

    def __init__(self, port: int, server_pid: int = 0) -> None:
        self.port, self.server_pid = port, server_pid
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def get(self, path: str) -> bytes:
        self._connection.request("GET", path)
        return self._read_response(path)

    def post(self, path: str, body: bytes, content_type: str) -> Any:
        self._connection.request("POST", path, body, {"Content-Type": content_type})
        return json.loads(self._read_response(path))

    def _read_response(self, path: str) -> bytes:
        response = self._connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} returned {response.status}: {body[:300]!r}")
        return body

    def post_json(self, path: str, **fields: Any) -> Any:
        return self.post(path, json.dumps(fields).encode(), "application/json")

    def search_text(self, query: str, **options: Any) -> list[dict[str, Any]]:
        return list(self.post_json("/search/text", query=query, **options)["results"])

    def search_image(self, image: bytes, **options: Any) -> list[dict[str, Any]]:
        boundary = b"--tileseek-benchmark-boundary"
        parts = [(f'name="{name}"', str(value).encode()) for name, value in options.items()]
        parts.append(('name="file"; filename="image"', image))
        body = b"".join(
            b"%s\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % (boundary, header.encode(), value)
            for header, value in parts
        )
        content_type = f"multipart/form-data; boundary={boundary[2:].decode()}"
        return list(self.post("/search/image", body + boundary + b"--\r\n", content_type)["results"])


@contextmanager
def start_server(command: Command, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command`, and yield its process once `port` accepts connections."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(6000):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                        break
                time.sleep(0.05)
            if server.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"{command} exited:\n{log.read().decode()[-4000:]}")
            yield server
        finally:
            server.terminate()


@contextmanager
def start_index_server(index_directory: Path, device: str = "auto") -> Iterator[Client]:
    port = find_free_port()
    with start_server(
        [*TILESEEK_COMMAND, "serve", "--index", index_directory, "--port", port, "--device", device], port
    ) as server:
        yield Client(port, server.pid)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
