"""A virtual file system through which GDAL reads remote files with tileseek's storage backends.

GDAL's own HTTP client reports a failed request as a short read. Its drivers then call the file damaged or, for
JPEG 2000, return blank blocks without an error. Here each request is retried, and a failure is raised with its cause.
"""

import atexit
import io
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import Context
from typing import Any, Self
from urllib.parse import quote

from rasterio import _vsiopener
from rasterio.abc import MultiByteRangeResourceContainer

from tileseek.errors import ImageError
from tileseek.imagery.raster import vrt
from tileseek.storage import backend, locations
from tileseek.storage.range_reader import RangeReader
from tileseek.storage.redaction import format_error
from tileseek.storage.retry import RemoteError

_MAX_CACHED_READERS = 16


class _MemoryReader:
    def __init__(self, content: bytes) -> None:
        self._content, self.size = content, len(content)

    def read(self, offset: int, size: int) -> bytes:
        return self._content[offset : offset + size]

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return [self.read(*span) for span in ranges]

    def close(self) -> None:
        self._content = b""


class RemoteFiles(MultiByteRangeResourceContainer):  # type: ignore[misc]
    """The remote files of one raster, for one thread at a time. GDAL's paths contain no URL or credential.

    Sidecar files are requested only if `probe_sidecars`. The methods without a docstring implement rasterio's opener.
    """

    def __init__(self, *, probe_sidecars: bool = False) -> None:
        self._probe_sidecars = probe_sidecars
        self._locations: dict[str, str] = {}
        self._directory_names: dict[str, str] = {}
        self._readers: dict[str, RangeReader | _MemoryReader] = {}
        self._absent_paths: set[str] = set()
        self._exit_stacks: dict[Any, ExitStack] = {}
        self._failure: BaseException | None = None

    def get_gdal_path(self, location: str) -> str:
        """The path at which GDAL can open `location`. Local files other than VRTs are opened directly."""
        if not locations.is_url(location) and not vrt.is_vrt(location):
            return location
        directory_name = self._directory_names.setdefault(location, uuid.uuid4().hex)
        self._locations[directory_name] = location
        path = f"{_GDAL_PREFIX}{directory_name}/{locations.get_name(location) or 'file'}"
        # rasterio's opener inverts the end-of-file flag, which GDAL's readers of text sidecars depend on.
        return f"/vsicached?file={quote(path)}" if self._probe_sidecars else path

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Serve GDAL's calls in this thread, and on exit raise the first failure that GDAL could not be told of."""
        registry = _vsiopener._OPENER_REGISTRY
        with (
            registry.set(registry.get({}) | {_REGISTRY_KEY: self}),
            _vsiopener._OPEN_FILE_EXIT_STACKS.set(self._exit_stacks),
        ):
            try:
                yield
            finally:
                failure, self._failure = self._failure, None
                if failure:
                    raise failure from None

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def call_guarded[Result](self, path: str, function: Callable[[], Result], default: Result) -> Result:
        """Call `function`, and return `default` if it fails: an exception cannot pass through GDAL's callbacks."""
        if self._failure is None:
            try:
                return function()
            except OSError as error:
                self._failure = ImageError(f"cannot read {locations.get_name(path)}: {format_error(error)}")
            except BaseException as error:  # noqa: BLE001 - Raised by `activate`.
                self._failure = error
        return default

    def open(self, path: str, mode: str = "rb", **_: Any) -> _File:
        return _File(self, path, self._get_reader(path))

    def isfile(self, path: str) -> bool:
        return self.size(path) >= 0

    def size(self, path: str) -> int:
        return self._get_reader(path).size

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        raise FileNotFoundError(path)

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise FileNotFoundError(path)

    def _get_reader(self, path: str) -> RangeReader | _MemoryReader:
        reader = self._readers.pop(path, None) or self.call_guarded(
            path, lambda: self._open_reader(path), None
        )
        if reader is None:
            raise FileNotFoundError(path)
        if len(self._readers) >= _MAX_CACHED_READERS:
            del self._readers[next(iter(self._readers))]
        self._readers[path] = reader
        return reader

    def _open_reader(self, path: str) -> RangeReader | _MemoryReader | None:
        directory_name, _, name = path.partition("/")
        location = self._locations.get(directory_name)
        if location is None or not name or path in self._absent_paths:
            return None
        if name != (locations.get_name(location) or "file"):
            return self._open_sidecar(path, f"{locations.split_location(location)[0]}/{name}")
        if vrt.is_vrt(location):
            return _MemoryReader(
                vrt.rewrite_references(location, backend.read_bytes(location), self.get_gdal_path)
            )
        return RangeReader(location)

    def _open_sidecar(self, path: str, location: str) -> RangeReader | None:
        try:
            return RangeReader(location) if self._probe_sidecars and locations.is_url(location) else None
        except RemoteError as error:
            if error.is_transient:  # Many servers answer 403 for a missing file.
                raise
            self._absent_paths.add(path)
            return None


class _File:
    """A file object with its own position. After a failure, every read is empty."""

    def __init__(self, files: RemoteFiles, path: str, reader: RangeReader | _MemoryReader) -> None:
        self._files, self._path, self._reader, self._position = files, path, reader, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The reader is shared, and `RemoteFiles` closes it."""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        self._position = offset + (0, self._position, self._reader.size)[whence]

    def read(self, size: int) -> bytes:
        data = self._files.call_guarded(self._path, lambda: self._reader.read(self._position, size), b"")
        self._position += len(data)
        return data

    def get_byte_ranges(self, offsets: list[int], sizes: list[int]) -> list[bytes]:
        def read_ranges() -> list[bytes]:
            ranges = list(zip(offsets, sizes, strict=True))
            if any(offset + size > self._reader.size for offset, size in ranges):
                raise OSError("the file is damaged or incomplete: a block lies past its end")
            return self._reader.read_ranges(ranges)

        return self._files.call_guarded(self._path, read_ranges, [b""] * len(sizes))


def _install_handler() -> tuple[str, Any]:
    """Install one GDAL handler for the process, and return its path prefix and its key in rasterio's registry.

    `rasterio.open(opener=...)` would install one for each dataset, which is not safe while other threads use GDAL.
    """
    context, registration = Context(), ExitStack()
    prefix = context.run(registration.enter_context, _vsiopener._opener_registration("", RemoteFiles()))
    atexit.register(context.run, registration.close)
    (key,) = context[_vsiopener._OPENER_REGISTRY]
    return prefix, key


_GDAL_PREFIX, _REGISTRY_KEY = _install_handler()
