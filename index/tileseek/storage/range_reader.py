"""Random access to a remote file through range requests, with a block cache and read-ahead."""

import errno
from collections import OrderedDict
from collections.abc import Sequence
from itertools import batched, groupby
from tempfile import TemporaryFile
from typing import IO

from tileseek.storage.backend import get_backend, map_concurrently
from tileseek.storage.base import RangesUnsupportedError, get_size
from tileseek.storage.retry import RemoteError

MAX_DOWNLOAD_BYTES = 4 << 30

_BLOCK_BYTES = 16 << 10
_HEADER_BLOCKS = 2
_MAX_REQUEST_BLOCKS = 256
_MAX_CACHED_BLOCKS = 512


class RangeReader:
    """One version of a remote file. If the server does not support ranges, the file is downloaded."""

    def __init__(self, url: str) -> None:
        self._url, self._backend = url, get_backend(url)
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._download: IO[bytes] | None = None
        self._next_block, self._read_ahead_blocks = _HEADER_BLOCKS, 1
        try:
            header, file = self._backend.read_range(url, 0, _HEADER_BLOCKS * _BLOCK_BYTES)
        except RangesUnsupportedError:
            self._download = TemporaryFile()  # noqa: SIM115
            self._backend.download_file(url, self._download, MAX_DOWNLOAD_BYTES)
            self.size = self._download.tell()
        else:
            self._version, self.size = file.version, int(get_size(file.version))
            if len(header) == min(self.size, _HEADER_BLOCKS * _BLOCK_BYTES):
                self._cache_blocks(0, header)

    def close(self) -> None:
        self._blocks.clear()
        if self._download:
            self._download.close()

    def read(self, offset: int, size: int) -> bytes:
        """Each sequential cache miss doubles the read-ahead."""
        missing = [] if self._download else self._list_missing_blocks([(offset, size)])
        if missing:
            is_sequential = missing[0] == self._next_block
            self._read_ahead_blocks = (
                min(2 * self._read_ahead_blocks, _MAX_REQUEST_BLOCKS) if is_sequential else 1
            )
            self._next_block = max(missing[-1] + 1, missing[0] + self._read_ahead_blocks)
            self._fetch_blocks(
                self._list_missing_blocks([(offset, self._next_block * _BLOCK_BYTES - offset)])
            )
        return self.read_ranges([(offset, size)])[0]

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes of each (offset, size). Adjacent ranges share a request, and requests run concurrently."""
        if self._download is None:
            self._fetch_blocks(self._list_missing_blocks(ranges))
        data = [self._read_cached(offset, size) for offset, size in ranges]
        while len(self._blocks) > _MAX_CACHED_BLOCKS:
            self._blocks.popitem(last=False)
        return data

    def _get_block_indices(self, offset: int, size: int) -> range:
        end = min(offset + size, self.size)
        return range(offset // _BLOCK_BYTES, (end - 1) // _BLOCK_BYTES + 1) if end > offset else range(0)

    def _list_missing_blocks(self, ranges: Sequence[tuple[int, int]]) -> list[int]:
        return sorted({i for span in ranges for i in self._get_block_indices(*span) if i not in self._blocks})

    def _fetch_blocks(self, indices: list[int]) -> None:
        runs = groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
        requests = [
            (batch[0][1] * _BLOCK_BYTES, min((batch[-1][1] + 1) * _BLOCK_BYTES, self.size))
            for _, run in runs
            for batch in batched(run, _MAX_REQUEST_BLOCKS, strict=False)
        ]
        for (start, _), data in zip(requests, map_concurrently(self._fetch_range, requests), strict=True):
            self._cache_blocks(start, data)

    def _fetch_range(self, span: tuple[int, int]) -> bytes:
        start, end = span
        parts = []
        while start < end:  # A server may limit the length of a range.
            data, file = self._backend.read_range(self._url, start, end)
            if file.version != self._version:
                raise OSError(errno.ESTALE, "the file changed while it was being read")
            if not data:
                raise RemoteError(f"the server sent no data for offset {start}")
            parts.append(data)
            start += len(data)
        return b"".join(parts)

    def _cache_blocks(self, start: int, data: bytes) -> None:
        for offset in range(0, len(data), _BLOCK_BYTES):
            self._blocks[(start + offset) // _BLOCK_BYTES] = data[offset : offset + _BLOCK_BYTES]

    def _read_cached(self, offset: int, size: int) -> bytes:
        if self._download:
            self._download.seek(offset)
            return self._download.read(size)
        indices = self._get_block_indices(offset, size)
        for index in indices:
            self._blocks.move_to_end(index)
        start = offset % _BLOCK_BYTES
        return b"".join(self._blocks[index] for index in indices)[start : start + size]
