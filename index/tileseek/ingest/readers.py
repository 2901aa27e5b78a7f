"""Reading several sources concurrently, through a bounded queue in front of the encoder."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tileseek.encoders.encoder import Encoder
from tileseek.errors import ImageError
from tileseek.hardware import get_cpu_count
from tileseek.imagery.tiling.grid import Tile
from tileseek.ingest.reader_process import ReaderProcess
from tileseek.storage.credentials import Credentials
from tileseek.storage.locations import is_url
from tileseek.store.sources import SourceMetadata, SourceVersion

Message = list[Tile] | SourceMetadata | ImageError | None
"""A source's tiles, followed by its metadata or its error. A skipped source has only None."""
ReadEvent = tuple[SourceVersion, Message] | None
"""None if no message arrived within the queue timeout."""
SkipPredicate = Callable[[SourceVersion], bool]

_MAX_QUEUED_MESSAGES = 64
_QUEUE_TIMEOUT_SECONDS = 0.2
_MIN_REMOTE_READERS = 4


def read_sources(
    versions: Sequence[SourceVersion], credentials: Credentials, encoder: Encoder, should_skip: SkipPredicate
) -> Generator[ReadEvent]:
    """Yield the interleaved messages of all sources. `should_skip` is called just before a source is read."""
    # On a CPU, one reader supplies several encoding cores; a GPU needs all cores. Remote reads mostly wait.
    reader_count = max(1, get_cpu_count() - 1 if encoder.cuda else encoder.worker_count // 4)
    if any(is_url(version.path.root.location) or "://" in version.spec for version in versions):
        reader_count = max(reader_count, _MIN_REMOTE_READERS)
    image_size, pending, stop_event = encoder.manifest.image_size, deque(versions), threading.Event()
    messages: queue.Queue[tuple[SourceVersion, Message]] = queue.Queue(_MAX_QUEUED_MESSAGES)

    def run_reader(reader: ReaderProcess) -> None:
        while not stop_event.is_set():
            try:
                version = pending.popleft()
            except IndexError:
                return
            try:
                for message in (
                    [None] if should_skip(version) else reader.read_source(version, credentials, image_size)
                ):
                    messages.put((version, message))
            except ImageError as error:
                messages.put((version, error))

    readers = [ReaderProcess() for _ in range(min(reader_count, len(versions)))]
    with ThreadPoolExecutor(reader_count, "tileseek-reader") as pool:
        workers = [pool.submit(run_reader, reader) for reader in readers]
        try:
            unfinished_count = len(versions)
            while unfinished_count:
                try:
                    version, message = messages.get(timeout=_QUEUE_TIMEOUT_SECONDS)
                except queue.Empty:
                    for worker in filter(lambda worker: worker.done(), workers):
                        worker.result()
                    yield None
                else:
                    unfinished_count -= not isinstance(message, list)
                    yield version, message
        finally:
            stop_event.set()
            while not all(worker.done() for worker in workers):
                for reader in readers:
                    reader.kill()
                with suppress(queue.Empty):
                    messages.get(timeout=0.01)
            for reader in readers:
                reader.close()
