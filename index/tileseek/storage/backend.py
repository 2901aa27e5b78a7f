"""File access by location, dispatched to the local file system or a remote backend."""

import errno
import io
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import copy_context
from pathlib import Path

from tileseek.imports import import_lock
from tileseek.storage.base import MAX_DOCUMENT_BYTES, FileInfo, RemoteBackend
from tileseek.storage.locations import is_url

_MAX_CONCURRENT_REQUESTS = 8


def get_backend(url: str) -> RemoteBackend:
    with import_lock:
        if url.startswith("s3://"):
            from tileseek.storage import s3

            return s3
        from tileseek.storage import http

        return http


def stat_file(location: str) -> FileInfo:
    if is_url(location):
        return get_backend(location).stat_file(location)
    return FileInfo.from_stat(location, Path(location).stat())


def stat_if_exists(location: str) -> FileInfo | None:
    """None only if the file is known not to exist; any other failure is raised."""
    try:
        return stat_file(location)
    except OSError as error:
        if is_not_found(error):
            return None
        raise


def is_not_found(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.ENOTDIR)


def read_bytes(location: str) -> bytes:
    """The whole file. A remote file larger than `MAX_DOCUMENT_BYTES` raises `errno.EFBIG`."""
    if not is_url(location):
        return Path(location).read_bytes()
    buffer = io.BytesIO()
    get_backend(location).download_file(location, buffer, MAX_DOCUMENT_BYTES)
    return buffer.getvalue()


def map_concurrently[In, Out](
    function: Callable[[In], Out], items: Iterable[In], *, remote: bool = True
) -> list[Out]:
    """`map` on several threads if `remote`. They are daemons, so that Ctrl-C does not wait for their retries."""
    pending = deque(enumerate(items))
    if not remote or len(pending) < 2:
        return [function(item) for _, item in pending]
    results: dict[int, Out] = {}
    errors: list[Exception] = []

    def process_items() -> None:
        while not errors:
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except Exception as error:  # noqa: BLE001 - Raised below, in the calling thread.
                errors.append(error)

    thread_count = min(len(pending), _MAX_CONCURRENT_REQUESTS)
    threads = [
        threading.Thread(target=process_items, daemon=True, context=copy_context())
        for _ in range(thread_count)
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        pending.clear()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(results))]
