"""`index --ray`, on a cluster of two workers on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.archives import assert_same_tiles, write_archive, write_image
from tests.support.processes import TILESEEK_COMMAND, find_free_port
from tests.support.service import wait_until
from tileseek import update_index

# Runs in every cluster process as `sitecustomize`. The first reader to open fatal.png kills its worker.
FAULT_INJECTION_SCRIPT = """
import os, signal, sys

def inject_fault(event, arguments):
    if event == "open" and str(arguments[0]).endswith("fatal.png") and not os.path.exists({marker!r}):
        os.mkdir({marker!r})
        os.kill(os.getppid(), signal.SIGKILL)

sys.addaudithook(inject_fault)
"""
RAY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Otherwise Ray reports that usage statistics are disabled.
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@pytest.fixture(scope="module")
def ray_home():
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as directory:  # Ray's socket paths must be short.
        yield Path(directory)


@pytest.fixture(scope="module")
def ray_address(ray_home):
    # Without this file, Ray queries the cloud metadata services even with usage statistics disabled.
    (ray_home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    (ray_home / "sitecustomize.py").write_text(FAULT_INJECTION_SCRIPT.format(marker=str(ray_home / "killed")))
    port, settings = find_free_port(), RAY_SETTINGS | {"HOME": ray_home, "PYTHONPATH": ray_home}
    command = [
        *("env", *(f"{name}={value}" for name, value in settings.items())),
        *(Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--port", port),
        *("--node-ip-address=127.0.0.1", "--include-dashboard=false", "--temp-dir", ray_home / "ray"),
        *("--num-cpus=2", "--num-gpus=0", "--object-store-memory=500000000"),
    ]
    log_file = ray_home / "ray-start.log"
    with (
        log_file.open("wb") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as cluster,
    ):
        try:
            wait_until(lambda: cluster.poll() is not None or is_port_open(port))
            assert cluster.poll() is None, log_file.read_text()
            yield f"127.0.0.1:{port}"
        finally:
            cluster.terminate()


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_index_command(*arguments):
    command = [*TILESEEK_COMMAND, "index", *map(str, arguments), "--json"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | RAY_SETTINGS, timeout=300)


def test_cluster_output_equals_a_local_run_despite_a_killed_worker(
    ray_address, ray_home, tiny_bundle, tmp_path
):
    archive = tmp_path / "archive"
    write_archive(archive, 40)
    write_image(archive / "fatal.png", 50, (900, 700))
    (archive / "broken.png").write_text("not an image")
    local_report = update_index(tmp_path / "local", archive, bundle=tiny_bundle)

    process = run_index_command(
        archive, "--index", tmp_path / "index", "--model", tiny_bundle.directory, "--ray", ray_address
    )
    assert process.returncode == 3, process.stderr
    assert (ray_home / "killed").exists()
    assert json.loads(process.stdout) == local_report.model_dump()
    assert_same_tiles(tmp_path / "index", tmp_path / "local")


@pytest.mark.parametrize(
    ("invalid_address", "status", "message"),
    [
        (None, 1, "Cannot join the Ray cluster"),
        ("local", 2, "not a Ray address"),
        ("ray://a:1", 2, "HOST:PORT"),
    ],
)
def test_invalid_address_is_rejected_before_the_index_is_created(
    invalid_address, status, message, archive, tmp_path
):
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        ray_address = invalid_address or f"127.0.0.1:{unlistened_socket.getsockname()[1]}"
        process = run_index_command(archive, "--index", tmp_path / "index", "--ray", ray_address)
    assert (process.returncode, message in process.stderr, (tmp_path / "index").exists()) == (
        status,
        True,
        False,
    )
