"""`tileseek serve` as a process: startup, logging and shutdown."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.archives import write_image
from tests.support.processes import TILESEEK_COMMAND, find_free_port, get_status, run_tileseek
from tests.support.service import wait_until
from tileseek import Index, update_index
from tileseek.encoders.runtime import find_cuda_problem
from tileseek_service import server as server_module
from tileseek_service.settings import Settings

HEALTHCHECK_SCRIPT = Path(__file__).parents[2] / "docker/healthcheck.py"


def test_server_waits_for_index_logs_no_secret_and_shuts_down_gracefully(tmp_path, tiny_bundle):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    environment = os.environ | {"TILESEEK_API_KEY": "sesame", "TILESEEK_PORT": str(port)}
    command = [*TILESEEK_COMMAND, "serve", "--wait", "--index", tmp_path / "index", "--device", "cpu"]

    def is_healthy():
        return (
            subprocess.run(
                [sys.executable, HEALTHCHECK_SCRIPT], env=environment, capture_output=True
            ).returncode
            == 0
        )

    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as server:
        try:
            wait_until(lambda: get_status(f"{url}/healthz") == 200)
            assert not is_healthy()
            update_index(tmp_path / "index", write_image(tmp_path / "imagery/a.png", 0), bundle=tiny_bundle)
            wait_until(is_healthy)
            assert get_status(f"{url}/tiles/sesame?key=sesame") == 401
            body = b'{"query": "a private matter"}'
            with socket.create_connection(("127.0.0.1", port), timeout=120) as connection:
                connection.sendall(
                    b"POST /search/text HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame\r\n"
                    b"Content-Type: application/json\r\nExpect: 100-continue\r\n"
                    b"Content-Length: %d\r\n\r\n" % len(body)
                )
                assert b"100 Continue" in connection.recv(100)
                server.terminate()
                wait_until(lambda: get_status(f"{url}/healthz") is None)
                connection.sendall(body)
                assert connection.recv(100).startswith(b"HTTP/1.1 200")
            log = server.communicate(timeout=120)[1].decode()
        finally:
            server.kill()
    assert server.returncode == 0
    assert "sesame" not in log
    assert "private" not in log
    entries = list(map(json.loads, log.splitlines()))
    assert [(entry["route"], entry["status"]) for entry in entries if "route" in entry] == [
        ("other", 401),
        ("/search/text", 200),
    ]
    assert [
        (entry["tiles"], entry["encoder_device"], entry["faiss_device"])
        for entry in entries
        if "tiles" in entry
    ] == [(1, "cpu", "cpu")]


def test_waiting_server_opens_an_empty_index_once(tmp_path, tiny_bundle, monkeypatch):
    (tmp_path / "imagery").mkdir()
    open_index, opened_indexes = Index.open, []
    monkeypatch.setattr(server_module, "_POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(
        Index,
        "open",
        lambda *arguments, **options: (
            opened_indexes.append(open_index(*arguments, **options)) or opened_indexes[-1]
        ),
    )
    poll_numbers = iter(range(10))

    def advance_indexer():
        poll_number = next(poll_numbers)
        if poll_number == 6:
            write_image(tmp_path / "imagery/a.png", 0)
        if poll_number in (2, 6):
            update_index(tmp_path / "index", tmp_path / "imagery", bundle=tiny_bundle)
        return False

    with server_module._wait_for_tiles(Settings(index=tmp_path / "index"), advance_indexer) as index:
        assert (opened_indexes, index.get_info().tiles, next(poll_numbers)) == ([index], 1, 7)


def run_failing_server(*arguments):
    return run_tileseek("serve", *arguments, expected_status=1).stderr


def test_port_in_use_and_missing_index_are_errors(index_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "--port" in run_failing_server("--index", index_directory, "--port", listener.getsockname()[1])
    assert "There is no index" in run_failing_server("--index", tmp_path, "--port", 0)


@pytest.mark.skipif(find_cuda_problem() is None, reason="this machine has a GPU")
def test_cuda_without_gpu_stops_a_waiting_server(index_directory):
    assert "set to cuda" in run_failing_server(
        "--index", index_directory, "--port", 0, "--device", "cuda", "--wait"
    )
