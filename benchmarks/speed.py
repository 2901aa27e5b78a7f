"""Compare tileseek with the baselines in one run, with the same weights, images and distinct queries."""

import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.clip_retrieval import ClipRetrieval
from benchmarks.harness import (
    TILESEEK_COMMAND,
    Client,
    Command,
    find_free_port,
    get_memory_megabytes,
    measure_median_ms,
    print_table,
    run_command,
    start_index_server,
    start_server,
)
from benchmarks.plain_onnx import PlainOnnx
from benchmarks.rsicd import Split, create_argument_parser
from benchmarks.scene import write_scene
from tileseek import Index
from tileseek_train.export.cache import get_or_export_bundle

_BASELINE_DIRECTORY = Path(__file__).with_name(".work")
_CLIENT_COUNT, _ROUNDS = 16, 10
_SEQUENTIAL_QUERY_COUNT, _CONCURRENT_QUERY_COUNT = 320, 480
_SCENE_SIDE = 48


class Tileseek:
    name = "tileseek"

    def __init__(self, device: str) -> None:
        self._device = ["--device", device]
        get_or_export_bundle("clip")  # The one-time download and export are not timed.

    def ingest(self, source: Path, work_directory: Path) -> float:
        baseline_options = ["--model", "clip", "--tile-size", 224, "--overlap", 0, "--scales", 1]
        return run_command(
            [*TILESEEK_COMMAND, "index", source, "--index", work_directory, *baseline_options, *self._device]
        )

    def get_server_command(self, work_directory: Path, port: int) -> Command:
        return [*TILESEEK_COMMAND, "serve", "--index", work_directory, "--port", port, *self._device]

    @staticmethod
    def search(client: Client, query: str | bytes) -> Any:
        return (
            client.search_text(query)
            if isinstance(query, str)
            else client.search_image(query, target="tiles")
        )


System = Tileseek | ClipRetrieval | PlainOnnx
Measurements = dict[str, dict[System, list[float]]]


def time_query(system: System, client: Client, query: str | bytes) -> float:
    """Return the latency in milliseconds."""
    started = time.perf_counter()
    if len(hits := system.search(client, query)) != 10:
        raise RuntimeError(f"Expected 10 hits, got {hits}")
    return 1000 * (time.perf_counter() - started)


def time_concurrent_queries(system: System, port: int, queries: list[str]) -> float:
    """Return the wall time per query in milliseconds, with `_CLIENT_COUNT` concurrent clients."""

    def run_client(client_queries: list[str]) -> None:
        client = Client(port)
        for query in client_queries:
            time_query(system, client, query)

    started = time.perf_counter()
    with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
        list(pool.map(run_client, (queries[offset::_CLIENT_COUNT] for offset in range(_CLIENT_COUNT))))
    return 1000 * (time.perf_counter() - started) / len(queries)


def measure_servers(
    work_directories: dict[System, Path], texts: list[str], images: list[bytes]
) -> Measurements:
    """All servers run at once and are queried in interleaved rounds, so that load changes affect them equally."""
    measurements: Measurements = defaultdict(lambda: defaultdict(list))
    sequential_texts, concurrent_texts = texts[:_SEQUENTIAL_QUERY_COUNT], texts[_SEQUENTIAL_QUERY_COUNT:]
    with ExitStack() as stack:
        servers = {}
        for system, work_directory in work_directories.items():
            port, started = find_free_port(), time.perf_counter()
            server = stack.enter_context(start_server(system.get_server_command(work_directory, port), port))
            servers[system] = port, server.pid
            time_query(system, Client(port), "the first query")
            measurements["Server start to first response, s"][system] = [time.perf_counter() - started]
        for round_index, (system, (port, pid)) in product(range(_ROUNDS), servers.items()):
            client = Client(port)
            for kind, queries in {"Text": sequential_texts, "Image": images}.items():
                latencies = [time_query(system, client, query) for query in queries[round_index::_ROUNDS]]
                measurements[f"{kind} query over HTTP, median, ms"][system] += latencies[1:]
            if round_index % 2:
                batch = concurrent_texts[round_index // 2 :: _ROUNDS // 2]
                label = f"Text queries from {_CLIENT_COUNT} clients, ms each"
                measurements[label][system].append(time_concurrent_queries(system, port, batch))
            measurements["Server's resident memory, MB"][system] = [get_memory_megabytes(pid, "VmRSS")]
    return measurements


def measure_tileseek_operations(work_directory: Path, device: str, texts: list[str]) -> dict[str, float]:
    """Time the operations that the baselines do not have."""
    search = [*TILESEEK_COMMAND, "search", "--index", work_directory / "files", "--device", device]
    cold_start_seconds = statistics.median(run_command([*search, text]) for text in texts[:5])
    help_seconds = statistics.median(run_command([*TILESEEK_COMMAND, "--help"]) for _ in range(5))
    measurements = {
        "`tileseek search` from a cold start": 1000 * cold_start_seconds,
        "`tileseek --help`": 1000 * help_seconds,
    }
    with Index.open(work_directory / "files", device=device) as index:
        measurements["Text query from Python"] = measure_median_ms(index.search_text, texts)
    for name, label in {"files": "a JPEG", "scene": "a window of the COG"}.items():
        with start_index_server(work_directory / name, device) as client:
            paths = [f"/tiles/{hit['id']}/thumbnail" for hit in client.search_text("an aerial image", k=100)]
            measurements[f"Thumbnail of {label}"] = measure_median_ms(client.get, paths)
    return measurements


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[16, 64], help="each baseline uses its fastest"
    )
    arguments = parser.parse_args()
    split, device, rng = Split.read(arguments.rsicd), arguments.device, random.Random(0)
    files = [split.image_directory / name for name in sorted(split.captions)]
    texts, images = (
        rng.sample(split.distinct_captions, _SEQUENTIAL_QUERY_COUNT + _CONCURRENT_QUERY_COUNT),
        [file.read_bytes() for file in rng.sample(files, 110)],
    )
    systems: list[System] = [
        Tileseek(device),
        PlainOnnx(_BASELINE_DIRECTORY / "plain-onnx", device, arguments.batch_sizes),
        ClipRetrieval(_BASELINE_DIRECTORY / "clip-retrieval", device, arguments.batch_sizes),
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_scene(scene := Path(temporary_directory, "scene.tif"), files, _SCENE_SIDE)
        work_directories = {
            system: Path(temporary_directory, system.name.replace(" ", "-")) for system in systems
        }
        ingest_measurements: Measurements = defaultdict(dict)
        sources = {
            "files": (split.image_directory, f"{len(files):,} JPEGs"),
            "scene": (scene, f"a COG of {_SCENE_SIDE**2:,} tiles"),
        }
        for (name, (source, label)), (system, work_directory) in product(
            sources.items(), work_directories.items()
        ):
            work_directory.mkdir(exist_ok=True)
            seconds = system.ingest(source, work_directory / name)
            ingest_measurements[f"Ingest of {label}, s"][system] = [seconds]
            print(system.name, name, seconds, file=sys.stderr, flush=True)
        index_directories = {system: directory / "files" for system, directory in work_directories.items()}
        measurements = measure_servers(index_directories, texts, images) | ingest_measurements
        operation_latencies = measure_tileseek_operations(
            Path(temporary_directory, Tileseek.name), device, texts
        )

    rows = []
    for name, by_system in measurements.items():
        tileseek_value, *baseline_values = (statistics.median(by_system[system]) for system in systems)
        baseline_cells = [f"{value:.1f} ({value / tileseek_value:.1f}×)" for value in baseline_values]
        rows.append((name, f"{tileseek_value:.1f}", *baseline_cells))
    print_table(["", *(system.name for system in systems)], rows)
    print()
    print_table(
        ["tileseek only", "Median, ms"],
        [(name, f"{value:.1f}") for name, value in operation_latencies.items()],
    )


if __name__ == "__main__":
    main()
