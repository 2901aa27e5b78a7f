"""Running the `tileseek` command in a subprocess."""

import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

import httpx2

from tests.support.service import TIMEOUT_SECONDS, wait_until

TILESEEK_COMMAND = [sys.executable, "-m", "tileseek_service"]


def run_tileseek(*arguments, expected_status=0):
    """Run the command, and assert that it exits with `expected_status` and without a traceback."""
    process = subprocess.run(
        [*TILESEEK_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == expected_status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_status(url):
    """Return the status of a GET request, or None if the connection fails."""
    with suppress(httpx2.TransportError):
        return httpx2.get(url, trust_env=False).status_code


@contextmanager
def start_server_process(index_directory):
    """Run `tileseek serve` on loopback, and yield an HTTP client once it is ready."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*TILESEEK_COMMAND, "serve", "--index", index_directory, "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            wait_until(lambda: server.poll() is not None or get_status(f"{url}/readyz") == 200)
            if server.poll() is not None:
                log.seek(0)
                raise AssertionError(f"The server exited with {server.returncode}: {log.read().decode()}")
            with httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
                yield client
        finally:
            server.terminate()
