"""The storage backend for http(s) URLs."""

import errno
import io
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import IO, Any, NamedTuple

import requests
from urllib3.exceptions import ConnectTimeoutError

from tileseek.storage import planetary_computer
from tileseek.storage.base import MAX_DOCUMENT_BYTES, ByteRange, FileInfo, RangesUnsupportedError
from tileseek.storage.locations import inherit_userinfo
from tileseek.storage.redaction import redact
from tileseek.storage.retry import (
    MAX_CONNECT_RETRIES,
    MAX_RETRIES,
    RemoteError,
    call_with_retries,
    parse_http_date,
)

_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS = 10, 30
_MAX_IDLE_CONNECTIONS = 32
_CHUNK_BYTES = 1 << 20


class Document(NamedTuple):
    content: bytes
    url: str
    """After redirects."""


def stat_file(url: str) -> FileInfo:
    """Uses GET, because presigned URLs and some gateways refuse HEAD."""
    return _probe(url)[0]


def is_json(url: str) -> bool:
    return "json" in _probe(url)[1]


def read_range(url: str, start: int, end: int) -> ByteRange:
    def read_response(response: requests.Response) -> ByteRange:
        if not re.fullmatch(rf"bytes {start}-\d+/\d+", response.headers.get("Content-Range", "")):
            raise RangesUnsupportedError
        buffer = io.BytesIO()
        _copy_body(response, buffer, end - start)
        return ByteRange(buffer.getvalue(), _get_file_info(url, response))

    return _send(url, read_response, _get_range_headers(start, end))


def download_file(url: str, output: IO[bytes], max_bytes: int) -> None:
    _send(url, lambda response: _copy_body(response, output, max_bytes))


def fetch_document(
    url: str, method: str = "GET", headers: Mapping[str, str] | None = None, body: Any = None
) -> Document:
    """`body` is sent as JSON. The request is retried, so it must be idempotent."""

    def read_response(response: requests.Response) -> Document:
        buffer = io.BytesIO()
        _copy_body(response, buffer, MAX_DOCUMENT_BYTES)
        return Document(buffer.getvalue(), inherit_userinfo(url, response.url) if response.history else url)

    return _send(url, read_response, headers, method, body)


def _probe(url: str) -> tuple[FileInfo, str]:
    """The file's version and content type."""

    def read_response(response: requests.Response) -> tuple[FileInfo, str]:
        if response.headers.get("Content-Length") == "1":
            _copy_body(
                response, io.BytesIO(), 1
            )  # The connection is reused only once its body has been read.
        return _get_file_info(url, response), response.headers.get("Content-Type", "")

    return _send(url, read_response, _get_range_headers(0, 1))


def _get_range_headers(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


def _get_file_info(url: str, response: requests.Response) -> FileInfo:
    headers = response.headers
    size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    modified = parse_http_date(headers.get("Last-Modified", ""))
    return FileInfo(url, f"{size}-{headers.get('ETag') or modified}", modified)


def _copy_body(response: requests.Response, output: IO[bytes], max_bytes: int) -> None:
    """Replace the content of `output`, which may hold part of an earlier attempt."""
    output.seek(0)
    output.truncate()
    declared_size = response.headers.get("Content-Length", "")
    for chunk in response.iter_content(_CHUNK_BYTES):
        output.write(chunk)
        if max(output.tell(), int(declared_size) if declared_size.isdecimal() else 0) > max_bytes:
            raise OSError(errno.EFBIG, f"the response is larger than {max_bytes:,} bytes")


def _send[Result](
    url: str,
    read_response: Callable[[requests.Response], Result],
    headers: Mapping[str, str] | None = None,
    method: str = "GET",
    body: Any = None,
) -> Result:
    """Send a request and read its response, with retries around both."""

    def send_once(signed_url: str) -> Result:
        timeout = (_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS)
        try:
            with _get_session(os.getpid()).request(
                method, signed_url, headers=headers, json=body, stream=True, timeout=timeout
            ) as response:
                if not response.ok:
                    reason = f"the server answered {response.status_code} {response.reason}".strip()
                    raise RemoteError.from_response(
                        reason, response.status_code, response.headers.get("Retry-After", "")
                    )
                return read_response(response)
        except (requests.RequestException, ValueError) as error:
            raise _translate_error(url, error) from None

    return planetary_computer.call_signed(
        url, lambda signed_url: call_with_retries(lambda: send_once(signed_url)), fetch_document
    )


def _translate_error(url: str, error: Exception) -> RemoteError:
    cause = getattr(error.args[0] if error.args else None, "reason", None)
    if isinstance(cause, ConnectTimeoutError):  # urllib3's base class for DNS failures and refusals too.
        return RemoteError(f"cannot connect to {redact(url)}", max_retries=MAX_CONNECT_RETRIES)
    if isinstance(error, requests.Timeout):
        return RemoteError(
            f"the server sent no data for {_READ_TIMEOUT_SECONDS} s", max_retries=MAX_CONNECT_RETRIES
        )
    is_dropped = isinstance(error, requests.ConnectionError | requests.exceptions.ChunkedEncodingError)
    if is_dropped and not isinstance(error, requests.exceptions.SSLError | requests.exceptions.ProxyError):
        return RemoteError(
            "the connection was lost before the response was complete", max_retries=MAX_RETRIES
        )
    return RemoteError(
        f"cannot fetch {redact(url)} ({type(error).__name__})", max_retries=MAX_CONNECT_RETRIES
    )


@lru_cache(maxsize=1)
def _get_session(process_id: int) -> requests.Session:
    """One connection pool for each process; a forked child must not share its parent's sockets."""
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_MAX_IDLE_CONNECTIONS))
    return session
