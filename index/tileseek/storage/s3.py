"""The storage backend for s3 URLs, configured like the AWS tools."""

import errno
import os
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import IO, Any

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from tileseek.storage.base import ByteRange, FileInfo
from tileseek.storage.redaction import redact
from tileseek.storage.retry import MAX_CONNECT_RETRIES, MAX_RETRIES, RemoteError, call_with_retries

_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken"}
_client_lock = threading.Lock()


def stat_file(url: str) -> FileInfo:
    """Uses GET, because some gateways refuse HEAD, and a response to HEAD has no error message."""
    try:
        return read_range(url, 0, 1).file
    except RemoteError as error:
        if error.status != 416:
            raise
    return _get_file_info(url, 0, _call(lambda client: client.head_object(**_get_parameters(url))))


def read_range(url: str, start: int, end: int) -> ByteRange:
    def request(client: Any) -> ByteRange:
        response = client.get_object(**_get_parameters(url), Range=f"bytes={start}-{end - 1}")
        size = response.get("ContentRange", "").rpartition("/")[2] or response["ContentLength"]
        with response["Body"]:
            return ByteRange(response["Body"].read(), _get_file_info(url, size, response))

    return _call(request)


def download_file(url: str, output: IO[bytes], max_bytes: int) -> None:
    def request(client: Any) -> None:
        response = client.get_object(**_get_parameters(url))
        with response["Body"]:
            if response["ContentLength"] > max_bytes:
                raise OSError(errno.EFBIG, f"the object is larger than {max_bytes:,} bytes")
            output.seek(0)
            output.truncate()
            output.writelines(response["Body"].iter_chunks(1 << 20))

    _call(request)


def list_prefix(url: str) -> list[FileInfo]:
    """Every object whose key starts with the key of `url` and a slash."""
    parameters = _get_parameters(url)
    key = parameters.pop("Key")
    parameters["Prefix"] = key and f"{key}/"
    files: list[FileInfo] = []
    while True:
        page = _call(lambda client: client.list_objects_v2(**parameters))
        files += (
            _get_file_info(f"s3://{parameters['Bucket']}/{entry['Key']}", entry["Size"], entry)
            for entry in page.get("Contents", ())
        )
        if not page.get("IsTruncated"):
            return files
        if "NextContinuationToken" not in page:
            raise RemoteError("S3 truncated the listing without a continuation token")
        parameters["ContinuationToken"] = page["NextContinuationToken"]


def _get_parameters(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    is_requester_paying = os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester"
    return {"Bucket": bucket, "Key": key} | ({"RequestPayer": "requester"} if is_requester_paying else {})


def _get_file_info(url: str, size: int | str, entry: dict[str, Any]) -> FileInfo:
    modified = entry["LastModified"].timestamp() if "LastModified" in entry else None
    return FileInfo(url, f"{size}-{entry.get('ETag') or modified}", modified)


def _call[Result](request: Callable[[Any], Result]) -> Result:
    def call_once() -> Result:
        try:
            with _client_lock:
                variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
                client = _create_client(os.getpid(), variables)
            return request(client)
        except exceptions.ClientError as error:
            raise _translate_response(error.response) from None
        except (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError) as error:
            raise RemoteError(redact(str(error)), max_retries=MAX_CONNECT_RETRIES) from None
        except exceptions.HTTPClientError, exceptions.IncompleteReadError:
            raise RemoteError("the connection to S3 was lost", max_retries=MAX_RETRIES) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise RemoteError(redact(str(error))) from None

    return call_with_retries(call_once)


def _translate_response(response: dict[str, Any]) -> RemoteError:
    metadata, detail = response["ResponseMetadata"], response["Error"]
    status = metadata["HTTPStatusCode"]
    reason = redact(f"S3 answered {status} {detail.get('Message') or detail.get('Code')}")
    if detail.get("Code") in _EXPIRED_CODES:
        # boto3 refreshes the credentials of a role by itself, but reads a credentials file only once.
        _create_client.cache_clear()
        return RemoteError(reason, status=status, max_retries=1)
    return RemoteError.from_response(reason, status, metadata.get("HTTPHeaders", {}).get("retry-after", ""))


@lru_cache(maxsize=1)
def _create_client(process_id: int, environment: frozenset[tuple[str, str]]) -> Any:
    """One client for each process. It also honours GDAL's variables, which boto3 itself ignores."""
    variables = dict(environment)
    session = boto3.Session(region_name=variables.get("AWS_REGION") or None)
    is_anonymous = variables.get("AWS_NO_SIGN_REQUEST", "").upper() in ("YES", "TRUE", "ON", "1")
    endpoint = variables.get("AWS_S3_ENDPOINT")
    if endpoint and "://" not in endpoint:
        endpoint = ("http://" if variables.get("AWS_HTTPS", "").upper() == "NO" else "https://") + endpoint
    config = Config(
        signature_version=UNSIGNED if is_anonymous or not session.get_credentials() else None,
        connect_timeout=10,
        read_timeout=30,
        max_pool_connections=32,
        retries={"mode": "standard", "total_max_attempts": 1},
    )
    return session.client("s3", endpoint_url=endpoint, config=config)
