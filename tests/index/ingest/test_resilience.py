"""Recovery from killed updates and full disks, with the tiny model."""

import resource
import subprocess

from tests.support.archives import write_image
from tests.support.resilience import create_kill_fault, has_failed_cleanly, run_fault_trial


def create_file_size_fault(max_bytes):
    """Simulate a full disk by limiting the size of every file to `max_bytes`."""

    def inject_fault(command, _):
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
            stderr = process.communicate()[1]
        assert has_failed_cleanly(process.returncode, stderr)
        return True

    return inject_fault


def test_next_update_recovers_from_a_fault_while_a_client_searches(tmp_path, tiny_bundle):
    images = [write_image(tmp_path / f"{seed}.png", seed, (600, 600)) for seed in range(24)]
    faults = [
        create_kill_fault(0.1),
        create_kill_fault(0.7),
        create_kill_fault(0.85),
        create_file_size_fault(40_000),
        create_file_size_fault(120_000),
    ]
    counts = run_fault_trial(images, tiny_bundle.directory, tmp_path / "index", faults)
    assert counts["interrupted"] >= 2
    assert counts["recovered by the next update"] == len(faults)
    assert counts["searches"] > 0
    assert counts["searches with fewer than k hits"] == 0
