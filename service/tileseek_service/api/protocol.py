"""uvicorn's HTTP protocol, with limits on what ASGI middleware cannot see: headers, sockets and write buffers."""

import asyncio
import fcntl
import resource
import sys
import termios
import time
from collections import deque
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from tileseek_service.api.errors import create_error_response
from tileseek_service.api.middleware.disconnect import DISCONNECT_SCOPE_KEY
from tileseek_service.api.transfer_deadline import TransferDeadline

HEADER_TIMEOUT_SECONDS = 10.0
"""From the start of the connection, or from the previous response, to the end of a request's headers."""
DISCARD_TIMEOUT_SECONDS = 30.0
"""For the rest of a body whose request already has its response. Many clients read only after sending it all."""
MAX_HEADER_BYTES = 64_000
MAX_PIPELINED_REQUESTS = 64
MAX_CONNECTIONS = 2048
MAX_UNSENT_BYTES = 200_000_000
"""The total size of all connections' write buffers."""

_CHECK_INTERVAL_SECONDS = 1.0
_FILES_PER_CONNECTION = 2  # The socket, and the temporary file of an upload.
_RESERVED_FILE_COUNT = 256


@cache
def reserve_file_descriptors(connection_count: int) -> int:
    """Raise the soft limit on open files for `connection_count` connections. Return how many of them fit."""
    required = _FILES_PER_CONNECTION * connection_count + _RESERVED_FILE_COUNT
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= required:
        return connection_count
    soft_limit = required if hard_limit == resource.RLIM_INFINITY else min(required, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    return max(soft_limit - _RESERVED_FILE_COUNT, soft_limit // 2) // _FILES_PER_CONNECTION


class LimitedHttpProtocol(HttpToolsProtocol):
    """Closes connections that are too slow or too many, and reports disconnects to `DisconnectMiddleware`.

    `BodyLimitMiddleware` limits the bodies that the application reads.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._open_requests: deque[tuple[RequestResponseCycle, asyncio.Future[None]]] = deque()
        self._is_receiving_headers = self._is_receiving_body = False
        self._header_bytes = 0
        self._last_read_time = time.monotonic()
        self._header_deadline = self._last_read_time + HEADER_TIMEOUT_SECONDS
        self._write_deadline: TransferDeadline | None = None
        self._undelivered_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_deadlines)
        if len(self.connections) > reserve_file_descriptors(MAX_CONNECTIONS):
            # Refusing the new connection instead would let idle clients lock out all others.
            candidates = (peer for peer in self._list_connections() if peer._is_waiting_for_client())
            min(candidates, key=lambda peer: peer._last_read_time)._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._cancel_requests()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._last_read_time = time.monotonic()
        # The parser's callbacks reset the count, so it covers only headers, trailers and chunk framing.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            detail = f"The request's headers exceed the limit of {MAX_HEADER_BYTES:,} bytes."
            self._close_with_error(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, detail)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving_headers = True

    def on_headers_complete(self) -> None:
        if len(self._open_requests) >= MAX_PIPELINED_REQUESTS:
            # uvicorn handles an exception in a parser callback with a 400, and closes the connection.
            raise ValueError(f"More than {MAX_PIPELINED_REQUESTS} requests are pipelined.")
        disconnected = self.loop.create_future()
        cast(dict[str, Any], self.scope)[DISCONNECT_SCOPE_KEY] = disconnected
        super().on_headers_complete()
        self._open_requests.append((self.cycle, disconnected))
        self._is_receiving_headers, self._is_receiving_body, self._header_bytes = False, True, 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving_body, self._header_bytes = False, 0
        if not self._open_requests:
            self._header_deadline = time.monotonic() + HEADER_TIMEOUT_SECONDS
        elif not self.pipeline:
            self.flow.resume_reading()  # A large body pauses reading, which would hide a disconnect.

    def on_response_complete(self) -> None:
        if self._open_requests:
            self._open_requests.popleft()
        timeout = DISCARD_TIMEOUT_SECONDS if self._is_receiving_body else HEADER_TIMEOUT_SECONDS
        self._header_deadline = time.monotonic() + timeout
        super().on_response_complete()
        if self.transport.get_write_buffer_size():
            self._limit_unsent_bytes()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_deadline = None  # A streamed response refills the buffer, which would hide the progress.

    def _list_connections(self) -> list[LimitedHttpProtocol]:
        return cast(list[LimitedHttpProtocol], list(self.connections))

    def _is_waiting_for_client(self) -> bool:
        return (
            not self._open_requests or self._is_receiving_body or self.transport.get_write_buffer_size() > 0
        )

    def _check_deadlines(self) -> None:
        self._timer = self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_deadlines)
        if self.transport.get_write_buffer_size():
            self._check_write_deadline()
            return
        self._write_deadline = None
        if self._open_requests or time.monotonic() < self._header_deadline:
            return
        if self._is_receiving_headers:
            detail = f"The request's headers did not arrive within {HEADER_TIMEOUT_SECONDS:g} seconds."
            self._close_with_error(HTTPStatus.REQUEST_TIMEOUT, detail)
        else:
            self.transport.close()

    def _check_write_deadline(self) -> None:
        previous_bytes, self._undelivered_bytes = self._undelivered_bytes, self._count_undelivered_bytes()
        if self._write_deadline is None:
            self._write_deadline = TransferDeadline()
            return
        self._write_deadline.record_progress(max(0, previous_bytes - self._undelivered_bytes))
        if self._write_deadline.remaining_seconds <= 0:
            self._abort()

    def _count_undelivered_bytes(self) -> int:
        """Include the kernel's send queue: it holds megabytes, so the write buffer alone drains in large steps."""
        byte_count = self.transport.get_write_buffer_size()
        with suppress(OSError):  # Only Linux supports this request on sockets.
            descriptor = self.transport.get_extra_info("socket").fileno()
            byte_count += int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return byte_count

    def _limit_unsent_bytes(self) -> None:
        """Abort the slowest readers until the write buffers total at most `MAX_UNSENT_BYTES`."""
        sizes = {peer: peer.transport.get_write_buffer_size() for peer in self._list_connections()}
        excess_bytes = sum(sizes.values()) - MAX_UNSENT_BYTES
        readers = [peer for peer, size in sizes.items() if size and peer is not self]
        for peer in sorted(readers, key=lambda peer: (peer._write_deadline or TransferDeadline()).expires_at):
            if excess_bytes <= 0:
                break
            excess_bytes -= sizes[peer]
            peer._abort()

    def _close_with_error(self, status: HTTPStatus, detail: str) -> None:
        if self._open_requests or self._is_receiving_body or self.transport.is_closing():
            self._abort()  # The client would take the error for the response to an earlier request.
            return
        response = create_error_response(status, detail, {"Connection": "close"})
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(STATUS_LINE[status] + headers + b"\r\n" + response.body)
        self.transport.close()

    def _abort(self) -> None:
        """Drop the connection at once. `transport.close` would wait for the client to read the write buffer."""
        self.connections.discard(self)
        self._cancel_requests()
        self.transport.abort()

    def _cancel_requests(self) -> None:
        while self._open_requests:
            cycle, disconnected = self._open_requests.popleft()
            cycle.disconnected = True  # uvicorn marks only the last of several pipelined requests.
            disconnected.set_result(None)
