"""Search latency and recall in a large synthetic index and a small real one, with real captions as queries."""

import random
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.accuracy import compute_overlap_percent
from benchmarks.harness import (
    TILESEEK_COMMAND,
    Client,
    get_memory_megabytes,
    print_table,
    run_command,
    start_index_server,
)
from benchmarks.rsicd import Split, create_argument_parser
from benchmarks.synthetic import add_synthetic_tiles, compute_exact_top_ids
from tileseek import Index, update_index
from tileseek_train.export.cache import get_or_export_bundle

_ROUNDS, _WARMUP_ROUNDS, _QUERIES_PER_ROUND = 35, 5, 10


def measure_search(
    small_directory: Path,
    large_directory: Path,
    device: str,
    texts: list[str],
    recall_query_count: int,
    fractions: list[float],
) -> None:
    """The cases are interleaved in rounds of distinct queries, so that load changes affect them equally."""
    recall_texts, timing_texts = texts[:recall_query_count], iter(texts[recall_query_count:])
    longitude_limits = [None, *(180 * fraction for fraction in fractions)]
    expected_by_case = [
        *compute_exact_top_ids(small_directory, recall_texts, [None]),
        *compute_exact_top_ids(large_directory, recall_texts, longitude_limits),
    ]
    with (
        start_index_server(small_directory, device) as small_client,
        start_index_server(large_directory, device) as large_client,
    ):
        cases: dict[str, tuple[Client, dict[str, Any]]] = {
            f"{_count_tiles(small_directory):,} real": (small_client, {}),
            f"{_count_tiles(large_directory):,}, synthetic": (large_client, {}),
        }
        for fraction in fractions:
            cases[f"with a bbox that matches {fraction:.1%}"] = (
                large_client,
                {"bbox": (-180 * fraction, -90, 180 * fraction, 90)},
            )
        seconds: dict[str, list[float]] = {name: [] for name in cases}
        for _, (name, (client, options)) in product(range(_ROUNDS), cases.items()):
            for text in islice(timing_texts, _QUERIES_PER_ROUND):
                started = time.perf_counter()
                client.search_text(text, **options)
                seconds[name].append(time.perf_counter() - started)
        rows = []
        for (name, (client, options)), expected_ids in zip(cases.items(), expected_by_case, strict=True):
            median = 1000 * statistics.median(seconds[name][_WARMUP_ROUNDS * _QUERIES_PER_ROUND :])
            actual_ids = [[hit["id"] for hit in client.search_text(text, **options)] for text in recall_texts]
            heap_megabytes = get_memory_megabytes(client.server_pid, "RssAnon")
            rows.append(
                (
                    name,
                    f"{median:.1f}",
                    f"{heap_megabytes:.0f}",
                    f"{compute_overlap_percent(actual_ids, expected_ids):.1f}",
                )
            )
    print_table(["Tiles", "Text query over HTTP, median, ms", "Heap, MB", "Recall@10, %"], rows)


def _count_tiles(index_directory: Path) -> int:
    with Index.open(index_directory, device="cpu") as index:
        return index.get_info().tiles


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--tiles", type=int, default=1_000_000)
    parser.add_argument(
        "--recall-queries", type=int, default=100, help="the number of queries for brute-force recall"
    )
    parser.add_argument(
        "--shares",
        type=float,
        nargs="*",
        default=[0.001, 0.1, 0.9],
        help="the fractions of the tiles that the bbox filters match",
    )
    parser.add_argument("--keep", type=Path, help="a directory for the large index; reused if it exists")
    arguments = parser.parse_args()
    split, device, bundle = Split.read(arguments.rsicd), arguments.device, get_or_export_bundle("clip")
    texts = random.Random(0).sample(split.distinct_captions, len(split.distinct_captions))
    with tempfile.TemporaryDirectory() as temporary_directory:
        small_directory, added_directory = (
            Path(temporary_directory, "small"),
            Path(temporary_directory, "more"),
        )
        large_directory = arguments.keep or Path(temporary_directory, "large")
        update_index(small_directory, split.image_directory, bundle=bundle)
        if not large_directory.exists():
            shutil.copytree(small_directory, large_directory)
            started = time.perf_counter()
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                peak_megabytes = pool.submit(add_synthetic_tiles, large_directory, arguments.tiles).result()
            seconds = time.perf_counter() - started
            print(
                f"Filling the index and building FAISS: {seconds:.0f} s, with a peak of {peak_megabytes:,.0f} MB"
            )
        size_bytes = sum(
            path.stat().st_size for path in large_directory.rglob("*") if "bundles" not in path.parts
        )
        print(
            f"On disk, without the bundle: {size_bytes / _count_tiles(large_directory):,.0f} bytes per tile\n",
            flush=True,
        )
        measure_search(
            small_directory, large_directory, device, texts, arguments.recall_queries, arguments.shares
        )
        added_directory.mkdir()
        for name in sorted(split.captions)[:1000]:
            shutil.copy(split.image_directory / name, added_directory)
        ingest_seconds = [
            run_command(
                [
                    *TILESEEK_COMMAND,
                    "index",
                    added_directory,
                    "--index",
                    index_directory,
                    "--model",
                    bundle.directory,
                    "--device",
                    device,
                ]
            )
            for index_directory in (large_directory, Path(temporary_directory, "empty"))
        ]
        run_command([*TILESEEK_COMMAND, "remove", added_directory, "--index", large_directory])
    print("\nAdding 1,000 images: {:.1f} s, and to an empty index {:.1f} s".format(*ingest_seconds))


if __name__ == "__main__":
    main()
