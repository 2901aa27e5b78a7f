"""Reading and encoding on a Ray cluster. Workers run `batching.encode_sources`, and only the driver writes."""

import logging
import math
import pickle
import socket
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from tileseek.encoders.bundle import Bundle
from tileseek.encoders.encoder import Encoder, select_precision
from tileseek.errors import ClusterError, InvalidRequestError
from tileseek.hardware import Device
from tileseek.ingest.batching import EncodedSource, EncodeProgress, encode_sources
from tileseek.ingest.readers import SkipPredicate
from tileseek.storage.credentials import Credentials
from tileseek.store.sources import SourceVersion

_BATCHES_PER_WORKER = 8
_MAX_BATCH_SOURCES = 256
_CONNECT_TIMEOUT_SECONDS = 10


class RayBackend:
    """A connection to a running cluster. The address `auto` is the cluster that this machine belongs to."""

    def __init__(self, address: str, device: Device) -> None:
        self._device: Device = device
        self._bundle_references: dict[tuple[str, bool], Any] = {}
        if ray.is_initialized():
            return
        try:
            if address != "auto":  # Ray itself would retry for many minutes.
                socket.create_connection(_parse_address(address), _CONNECT_TIMEOUT_SECONDS).close()
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError) as error:
            raise ClusterError(f"Cannot join the Ray cluster at {address}: {error}") from error

    def encode_sources(
        self,
        versions: Sequence[SourceVersion],
        credentials: Credentials,
        encoder: Encoder,
        temporary_directory: Path,
        should_skip: SkipPredicate,
    ) -> Generator[EncodeProgress]:
        """Yield each source once. Ray repeats the task of a dead worker, which may omit or duplicate a result."""
        pending = dict.fromkeys(versions)
        while pending:
            skipped = [
                EncodedSource(version, temporary_directory) for version in pending if should_skip(version)
            ]
            for source in skipped:
                del pending[source.version]
            yield EncodeProgress(0, skipped)
            for row in self._run_dataset(list(pending), credentials, encoder.bundle) if pending else ():
                version, outcome, tiles = pickle.loads(row["source"])
                if version in pending:
                    del pending[version]
                    source = EncodedSource(version, temporary_directory)
                    source.outcome = outcome
                    for tile in tiles:
                        source.add_tile(tile)
                    yield EncodeProgress(len(tiles), [source])

    def _run_dataset(
        self, versions: list[SourceVersion], credentials: Credentials, bundle: Bundle
    ) -> Iterator[dict[str, bytes]]:
        """Use one worker for each of the cluster's GPUs or, without any, for each core."""
        resources = ray.cluster_resources()
        gpu_count = 0 if self._device == "cpu" else int(resources.get("GPU", 0))
        if self._device == "cuda" and not gpu_count:
            raise ClusterError("The device is set to cuda, but the Ray cluster has no GPU.")
        worker_count = min(gpu_count or max(1, int(resources.get("CPU", 0))), len(versions))
        batch_count = max(
            min(len(versions), _BATCHES_PER_WORKER * worker_count),
            math.ceil(len(versions) / _MAX_BATCH_SOURCES),
        )
        batches = [versions[start::batch_count] for start in range(batch_count)]
        rows = [
            {
                "batch": pickle.dumps(
                    (batch, credentials.select(url for version in batch for url in version.list_urls()))
                )
            }
            for batch in batches
        ]

        if (key := (bundle.manifest.variant_id, bool(gpu_count))) not in self._bundle_references:
            self._bundle_references = {key: ray.put(_read_bundle_files(bundle, cuda=bool(gpu_count)))}
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        results = ray.data.from_items(rows, override_num_blocks=batch_count).flat_map(
            _Worker,
            fn_constructor_args=(self._bundle_references[key], self._device if gpu_count else "cpu"),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=worker_count, initial_size=worker_count),
            num_cpus=1,
            num_gpus=min(gpu_count, 1),
        )
        try:
            for table in results.iter_batches(batch_size=None, batch_format="pyarrow"):
                yield from table.to_pylist()
        except (ray.exceptions.RayError, ray.data.exceptions.SystemException) as error:
            raise ClusterError(f"The Ray cluster failed: {str(error).strip().splitlines()[-1]}") from error


class _Worker:
    def __init__(self, bundle_reference: Any, device: Device) -> None:
        with (
            tempfile.TemporaryDirectory() as directory
        ):  # Deleted once loaded, so a killed worker leaves no files.
            for name, content in ray.get(bundle_reference).items():
                Path(directory, name).write_bytes(content)
            self._encoder = Encoder(Bundle.open(directory), device, bulk=True, cpu_worker_count=1)
            _ = self._encoder.get_session("image"), self._encoder.hubness

    def __call__(self, row: dict[str, bytes]) -> Iterator[dict[str, bytes]]:
        versions, credentials = pickle.loads(row["batch"])
        for event in encode_sources(
            versions, credentials, self._encoder, Path(tempfile.gettempdir()), lambda _: False
        ):
            for source in event.finished:
                with closing(source):
                    yield {
                        "source": pickle.dumps((source.version, source.outcome, list(source.iter_tiles())))
                    }


def _read_bundle_files(bundle: Bundle, *, cuda: bool) -> dict[str, bytes]:
    """The files of the one precision that the workers use, so that they need no access to the index directory."""
    with tempfile.TemporaryDirectory() as directory:
        copy = bundle.copy_to(
            Path(directory, "bundle"), [select_precision(bundle.manifest.precisions, cuda=cuda)]
        )
        return {name: (copy.directory / name).read_bytes() for name in copy.files}


def _parse_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InvalidRequestError(
        f"{address!r} is not a Ray address. Give `auto` or the head's HOST:PORT, on a machine of the cluster."
    )
