"""Decoding in a subprocess, so that a decoder that crashes or hangs fails only its source.

Run as a module, this is that subprocess. `multiprocessing` is not used, as it would import the user's script again.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from multiprocessing.connection import Connection

from tileseek.errors import ImageError, TileseekError
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.tiling.grid import Tile
from tileseek.processes import exit_with_parent
from tileseek.sources.digests import iter_digest_steps
from tileseek.sources.listing import FileVersions
from tileseek.sources.providers import open_source
from tileseek.sources.spec import SourceSpec
from tileseek.storage.credentials import Credentials
from tileseek.storage.redaction import format_error, redact
from tileseek.store.sources import SourceMetadata, SourceVersion

DECODE_TIMEOUT_SECONDS = 300.0
"""A decoder that sends no message for this long is killed."""

_TILES_PER_MESSAGE = 8


class ReaderProcess:
    """For one thread at a time, except `kill`. The subprocess never outlives this process."""

    def __init__(self) -> None:
        self._start_process()

    def read_source(
        self, version: SourceVersion, credentials: Credentials, image_size: int
    ) -> Iterator[list[Tile] | SourceMetadata]:
        """Yield the source's tiles in small lists, and then its metadata."""
        if self._process.poll() is not None:
            self.close()
            self._start_process()
        try:
            # Only built-in types, which pickle several times faster.
            signed_urls = list(credentials.select(version.list_urls())) if credentials else []
            self._connection.send(
                (version.path.location, version.spec, version.options, version.files, signed_urls, image_size)
            )
            while self._connection.poll(DECODE_TIMEOUT_SECONDS):
                message = self._connection.recv()
                if isinstance(message, str):
                    raise ImageError(message)
                yield message
                if isinstance(message, SourceMetadata):
                    return
        except EOFError, OSError:
            raise ImageError(f"the decoder crashed (exit status {self._process.wait()})") from None
        self.kill()
        raise ImageError(f"decoding timed out after {DECODE_TIMEOUT_SECONDS:g} s without a tile")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        if self._process.stdin:
            self._process.stdin.close()

    def _start_process(self) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_socket.fileno())],
                stdin=subprocess.PIPE,  # For `exit_with_parent`.
                stdout=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # The parent handles Ctrl-C.
            )
        self._connection = Connection(parent_socket.detach())


def _read_source(
    location: str, spec: str, options_json: str, files: FileVersions, signed_urls: list[str], image_size: int
) -> Iterator[list[Tile] | SourceMetadata | str]:
    """The last message is the metadata, or the reason for a failure."""
    options = ReadOptions.model_validate_json(options_json)
    try:
        # Before reading, so that a digest never describes newer content than the tiles.
        digests = json.dumps((yield from iter_digest_steps(location, files))) if files else None
        with open_source(location, spec, options, Credentials(signed_urls)) as scene:
            tile_count = 0
            for tiles in batched(scene.tiles(image_size), _TILES_PER_MESSAGE, strict=False):
                tile_count += len(tiles)
                yield list(tiles)
            times = (scene.acquired, *(SourceSpec.from_json(spec).time_range or (None, None)))
            timestamp, start, end = (time.timestamp() if time else None for time in times)
            rendering = scene.rendering.model_dump_json(exclude_defaults=True)
            yield SourceMetadata(
                rendering, scene.width, scene.height, timestamp, tile_count, start, end, digests
            )
    except TileseekError as error:
        yield redact(str(error))
    except Exception as error:  # noqa: BLE001 - No file may stop the other sources.
        yield f"{type(error).__name__}: {format_error(error)}"


def _serve_requests(connection: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            for message in _read_source(*connection.recv()):
                connection.send(message)


if __name__ == "__main__":
    exit_with_parent(sys.stdin.fileno())
    _serve_requests(Connection(int(sys.argv[1])))
