"""Failures of remote requests, and retries with exponential backoff."""

import errno
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz

MAX_RETRIES = 6
MAX_CONNECT_RETRIES = 2
"""Lower, because a host that is offline would otherwise cost the full backoff for each of its files."""

_INITIAL_DELAY_SECONDS = 0.25
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_retry_timeout = ContextVar("retry_timeout", default=120.0)


class RemoteError(OSError):
    """A failed request. `status` is None if there was no response."""

    def __init__(
        self, reason: str, *, status: int | None = None, max_retries: int = 0, retry_after: float = 0
    ) -> None:
        super().__init__(errno.ENOENT if status in (404, 410) else errno.EIO, reason)
        self.status, self.max_retries, self.retry_after = status, max_retries, retry_after

    @property
    def is_transient(self) -> bool:
        return self.max_retries > 0

    @classmethod
    def from_response(cls, reason: str, status: int, retry_after: str = "") -> RemoteError:
        """`retry_after` is the header's value: seconds, or an HTTP date."""
        retry_time = parse_http_date(retry_after)
        delay = (
            float(retry_after) if retry_after.isdecimal() else retry_time - time.time() if retry_time else 0
        )
        max_retries = MAX_RETRIES if status in _TRANSIENT_STATUSES else 0
        return cls(reason, status=status, max_retries=max_retries, retry_after=delay)


def call_with_retries[Result](request: Callable[[], Result]) -> Result:
    """Retry as often as the `RemoteError` allows, and no later than the retry timeout after the first attempt."""
    deadline, attempts = time.monotonic() + _retry_timeout.get(), itertools.count()
    while True:
        try:
            return request()
        except RemoteError as error:
            attempt = next(attempts)
            delay = max(error.retry_after, _INITIAL_DELAY_SECONDS * 2**attempt)
            if attempt >= error.max_retries or time.monotonic() + delay > deadline:
                raise
        time.sleep(delay)


@contextmanager
def limit_retry_time(seconds: float) -> Iterator[None]:
    """Set the retry timeout of each request in this context."""
    with _retry_timeout.set(seconds):
        yield


def parse_http_date(text: str) -> float | None:
    date = parsedate_tz(text)
    return float(mktime_tz(date)) if date else None
