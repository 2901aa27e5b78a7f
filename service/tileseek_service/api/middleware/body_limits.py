"""Limits on request bodies: the size and transfer rate of each, and the total size of all in flight."""

import asyncio
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tileseek_service.api import transfer_deadline
from tileseek_service.api.transfer_deadline import TransferDeadline
from tileseek_service.settings import Settings

MEGABYTE = 1_000_000
MAX_JSON_BYTES = 5 * MEGABYTE
"""Fits a geometry with `MAX_VERTICES` vertices in full precision."""
SMALL_JSON_BYTES = 64_000
SMALL_UPLOAD_BYTES = 5 * MEGABYTE
SMALL_JSON_BUDGET_BYTES = 20 * MEGABYTE
SMALL_UPLOAD_BUDGET_BYTES = 200 * MEGABYTE

_MAX_FULL_SIZE_BODIES = 4


@dataclass(eq=False)
class _Body:
    """The state of one request's body."""

    declared_bytes: int
    received_bytes: int = 0
    is_complete: bool = False
    is_evicted: bool = False
    deadline: TransferDeadline = field(default_factory=TransferDeadline)
    read_timeout: asyncio.Timeout | None = None
    """Set while the request waits for the next chunk."""

    @property
    def min_total_bytes(self) -> int:
        return max(self.declared_bytes, self.received_bytes)


class _ByteBudget:
    """Bounds the total size of bodies, from their first byte until their response.

    When a chunk does not fit, the incomplete bodies that are closest to their deadlines are evicted, so slow
    clients cannot exclude fast ones.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._bytes_in_flight = capacity_bytes, 0
        self._allocations: dict[_Body, int] = {}

    def allocate(self, body: _Body) -> None:
        """Grow the allocation of `body` to its `received_bytes`, or raise a 503."""
        self.release(body)
        if (excess_bytes := self._bytes_in_flight + body.received_bytes - self._capacity_bytes) > 0:
            self._evict_slowest(excess_bytes)
        if body.received_bytes:
            self._allocations[body] = body.received_bytes
            self._bytes_in_flight += body.received_bytes

    def release(self, body: _Body) -> None:
        self._bytes_in_flight -= self._allocations.pop(body, 0)

    def _evict_slowest(self, byte_count: int) -> None:
        incomplete_bodies = [body for body in self._allocations if not body.is_complete]
        if sum(body.received_bytes for body in incomplete_bodies) < byte_count:
            raise _create_overload_error()
        for body in sorted(incomplete_bodies, key=lambda body: body.deadline.expires_at):
            byte_count -= body.received_bytes
            self.release(body)
            body.is_evicted = True
            if body.read_timeout and not body.read_timeout.expired():
                body.read_timeout.reschedule(0)
            if byte_count <= 0:
                break


class _BodyLimiter:
    """The limits for one kind of body. Small bodies have a budget of their own, which large ones never use."""

    def __init__(self, max_bytes: int, small_bytes: int, small_budget_bytes: int) -> None:
        self._max_bytes, self._small_bytes = max_bytes, small_bytes
        self._small_budget = _ByteBudget(small_budget_bytes)
        self._large_budget = _ByteBudget(_MAX_FULL_SIZE_BODIES * max_bytes)

    def check_size(self, body: _Body) -> None:
        if body.min_total_bytes > self._max_bytes:
            raise HTTPException(
                413, f"The request's body exceeds the limit of {self._max_bytes // MEGABYTE} MB."
            )

    def allocate(self, body: _Body) -> None:
        if body.min_total_bytes <= self._small_bytes:
            self._small_budget.allocate(body)
        else:
            self._small_budget.release(body)  # A chunked body counts as small until it exceeds `small_bytes`.
            self._large_budget.allocate(body)

    def release(self, body: _Body) -> None:
        self._small_budget.release(body)
        self._large_budget.release(body)


class BodyLimitMiddleware:
    """Counts bytes as the application reads them, since a chunked body does not declare its length.

    `LimitedHttpProtocol` limits the bodies that the application does not read, such as one on a GET.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._json_limiter = _BodyLimiter(MAX_JSON_BYTES, SMALL_JSON_BYTES, SMALL_JSON_BUDGET_BYTES)
        self._upload_limiter = _BodyLimiter(
            settings.max_upload_mb * MEGABYTE, SMALL_UPLOAD_BYTES, SMALL_UPLOAD_BUDGET_BYTES
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        is_form = headers.get("content-type", "").lower().startswith("multipart/form-data")
        limiter = self._upload_limiter if is_form and scope["path"] == "/search/image" else self._json_limiter
        body = _Body(declared_bytes=int(headers.get("content-length", 0)))

        async def receive_within_limits() -> Message:
            if body.is_complete:
                return await receive()
            limiter.check_size(body)
            message = await _receive_chunk(body, receive)
            byte_count = len(message.get("body", b""))
            body.is_complete = not message.get("more_body", False)
            body.deadline.record_progress(byte_count)
            body.received_bytes += byte_count
            limiter.check_size(body)
            limiter.allocate(body)
            return message

        try:
            return await self._app(scope, receive_within_limits, send)
        finally:
            limiter.release(body)


async def _receive_chunk(body: _Body, receive: Receive) -> Message:
    """Return the next message. Raise a 408 at the deadline of `body`, or a 503 as soon as it is evicted."""
    message = None
    try:
        if not body.is_evicted:
            async with asyncio.timeout(body.deadline.remaining_seconds) as body.read_timeout:
                message = await receive()
    except TimeoutError:
        pass
    finally:
        body.read_timeout = None
    if body.is_evicted:
        raise _create_overload_error()
    if message is None:
        min_rate = transfer_deadline.MIN_BYTES_PER_SECOND
        detail = f"The request's body stalled, or arrived at less than {min_rate:,} bytes a second."
        raise HTTPException(408, detail, {"Connection": "close"})
    return message


def _create_overload_error() -> HTTPException:
    return HTTPException(503, "The service is overloaded with request bodies. Try again.")
