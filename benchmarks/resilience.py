"""Kill index updates, or fill their disk, while a client searches. Check that the next update recovers."""

import argparse
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import print_table
from tests.support.resilience import Fault, create_kill_fault, has_failed_cleanly, run_fault_trial
from tileseek_train.export.cache import get_or_export_bundle

_FREE_KILOBYTES = (0, 64, 128, 256, 512, 768)


def create_disk_full_fault(directory: Path, free_bytes: int) -> Fault:
    """Fill the file system of `directory` during the update, except for `free_bytes`."""

    def inject_fault(command: list[str], _: float) -> bool:
        with tempfile.TemporaryFile(dir=directory) as filler_file:
            os.posix_fallocate(filler_file.fileno(), 0, shutil.disk_usage(directory).free - free_bytes)
            process = subprocess.run(command, capture_output=True, text=True)
            return has_failed_cleanly(process.returncode, process.stderr)

    return inject_fault


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+", help="image files, for at most 1,000 tiles")
    parser.add_argument("--model", default="clip")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--small-disk", type=Path, help="a file system of about 1 GB, which may be filled")
    arguments = parser.parse_args()
    bundle_directory, rng = get_or_export_bundle(arguments.model).directory, random.Random(0)
    cases = {"Killed": (None, [create_kill_fault(rng.random()) for _ in range(arguments.kills)])}
    if disk := arguments.small_disk:
        cases["Disk full"] = (disk, [create_disk_full_fault(disk, size << 10) for size in _FREE_KILOBYTES])
    results = {}
    for name, (parent_directory, faults) in cases.items():
        with tempfile.TemporaryDirectory(dir=parent_directory) as temporary_directory:
            index_directory = Path(temporary_directory, "index")
            results[name] = run_fault_trial(arguments.images, bundle_directory, index_directory, faults)
    rows = [[metric, *(counts[metric] for counts in results.values())] for metric in results["Killed"]]
    print_table(["", *results], rows)


if __name__ == "__main__":
    main()
