"""Fault injection into index updates while a client searches.

The archive alternates between two states that differ by added, changed and deleted files. Each faulty update is
followed by a normal one, after which the tiles must equal those of an index built from scratch.
"""

import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from tests.support.processes import TILESEEK_COMMAND, start_server_process
from tests.support.service import get_results
from tileseek import Index, update_index, verify_index
from tileseek.search.options import MAX_K

Fault = Callable[[list[str], float], bool]
"""Takes an update command and its normal duration in seconds. Runs it, and returns whether it was interrupted."""


def create_kill_fault(duration_fraction: float) -> Fault:
    def inject_fault(command: list[str], duration_seconds: float) -> bool:
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(duration_fraction * duration_seconds)
            process.kill()
        return process.returncode < 0

    return inject_fault


def has_failed_cleanly(exit_status: int, stderr: str) -> bool:
    """Return whether the update failed. Raise `RuntimeError` if it crashed instead of printing an error."""
    if exit_status not in (0, 1) or "Traceback" in stderr:
        raise RuntimeError(f"The update crashed with exit status {exit_status}:\n{stderr}")
    return exit_status == 1


def get_tile_scores(index_directory: Path) -> dict[str, float]:
    """Return the score of every tile for a fixed query, by tile id."""
    with Index.open(index_directory) as index:
        if (tile_count := index.get_info().tiles) > MAX_K:
            raise RuntimeError(
                f"The index has {tile_count} tiles, over {MAX_K}; use fewer or smaller images."
            )
        return {hit.id: hit.score for hit in index.search_text("a harbour", MAX_K, distinct=False)}


def are_scores_close(actual: dict[str, float], expected: dict[str, float]) -> bool:
    return actual.keys() == expected.keys() and all(abs(actual[key] - expected[key]) < 1e-4 for key in actual)


def search_text(client: httpx2.Client, query: str, k: int) -> list[dict]:
    return get_results(client.post("/search/text", json={"query": query, "k": k}))


@contextmanager
def search_in_background(client: httpx2.Client) -> Iterator[list[int]]:
    """Search with k=2 in a thread, and yield the list of hit counts. A failed search raises on exit."""
    hit_counts: list[int] = []
    stop_event = threading.Event()

    def search_until_stopped() -> None:
        while not stop_event.wait(0.05):
            hit_counts.append(len(search_text(client, f"ship {len(hit_counts)}", k=2)))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(search_until_stopped)
        try:
            yield hit_counts
        finally:
            stop_event.set()
        future.result()


def _write_archive_state(archive: Path, images: Sequence[Path], state: int) -> None:
    """Of every four files, one is the same in both states, one changes, and one exists only in each state."""
    shutil.rmtree(archive, ignore_errors=True)
    archive.mkdir()
    for index, image in enumerate(images):
        if index % 4 != 2 + state:
            source = images[index - 1] if index % 4 == 1 and state else image
            shutil.copy2(source, archive / f"{index}{image.suffix}")


def _run_update(command: list[str]) -> float:
    """Return the duration in seconds."""
    started = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - started


def run_fault_trial(
    images: Sequence[Path], bundle_directory: Path, index_directory: Path, faults: Sequence[Fault]
) -> dict[str, int]:
    """Create an index in `index_directory`, run one update per fault, and return counts of the outcomes."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        archive, expected_scores = Path(temporary_directory, "archive"), []
        for state in (0, 1):
            _write_archive_state(archive, images, state)
            reference_directory = Path(temporary_directory, f"reference-{state}")
            update_index(reference_directory, archive, bundle=bundle_directory, captions=["a harbour"])
            expected_scores.append(get_tile_scores(reference_directory))
        update_index(index_directory, archive, bundle=bundle_directory, captions=["a harbour"])
        command = [*TILESEEK_COMMAND, "index", "--index", str(index_directory), "--prune"]
        interrupted_count = partial_count = recovered_count = 0
        with start_server_process(index_directory) as client, search_in_background(client) as hit_counts:
            _write_archive_state(archive, images, 0)
            duration_seconds = _run_update(command)
            for fault_number, inject_fault in enumerate(faults, 1):
                state = fault_number % 2
                _write_archive_state(archive, images, state)
                interrupted_count += inject_fault(command, duration_seconds)
                scores = get_tile_scores(index_directory)
                partial_count += not any(are_scores_close(scores, expected) for expected in expected_scores)
                _run_update(command)
                is_current = are_scores_close(get_tile_scores(index_directory), expected_scores[state])
                recovered_count += is_current and not verify_index(index_directory)
    return {
        "updates": len(faults),
        "interrupted": interrupted_count,
        "partially committed": partial_count,
        "recovered by the next update": recovered_count,
        "searches": len(hit_counts),
        "searches with fewer than k hits": len(hit_counts) - hit_counts.count(2),
    }
