"""The interface of a storage backend. Every failure is an `OSError` whose message has no credentials."""

import os
from typing import IO, NamedTuple, Protocol

MAX_DOCUMENT_BYTES = 64 << 20
"""The limit of a remote file that is read into memory."""


class FileInfo(NamedTuple):
    location: str
    version: str
    """`SIZE-MTIME` or `SIZE-ETAG`, so it changes when the content does."""
    modified: float | None
    """Unix seconds."""

    @classmethod
    def from_stat(cls, path: str, stat: os.stat_result) -> FileInfo:
        return cls(path, f"{stat.st_size}-{stat.st_mtime_ns}", stat.st_mtime)


class ByteRange(NamedTuple):
    data: bytes
    file: FileInfo
    """The version that `data` belongs to."""


class RangesUnsupportedError(OSError):
    """The server answers a range request with the whole file."""


class RemoteBackend(Protocol):
    """Implemented by the modules `http` and `s3`. Each call retries transient failures."""

    def stat_file(self, url: str) -> FileInfo: ...

    def read_range(self, url: str, start: int, end: int) -> ByteRange:
        """Bytes `start` to `end`, exclusive; fewer at the end of the file."""

    def download_file(self, url: str, output: IO[bytes], max_bytes: int) -> None:
        """Raises `errno.EFBIG` past `max_bytes`."""


def get_size(version: str) -> str:
    """The size in a `FileInfo.version`. It is empty if the server did not report one."""
    return version.partition("-")[0]
