"""Signing Planetary Computer's assets, which are Azure blobs that need a short-lived SAS token.

A blob's URL does not show whether it belongs to Planetary Computer, so a token is requested only after Azure has
refused a request. Tokens are kept in memory only.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tileseek.storage.redaction import UrlParts
from tileseek.storage.retry import RemoteError

_BLOB_ADDRESS = re.compile(r"([a-z0-9]+)\.blob\.core\.windows\.net(?::\d+)?/([^/]+)/.+")
_TOKEN_URL = "https://planetarycomputer.microsoft.com/api/sas/v1/token"
_UNAUTHORIZED_STATUSES = {401, 403, 404, 409}
"""Azure answers 404 or 409 to an anonymous request for a private blob."""
_FAILURE_CACHE_SECONDS = 60

_FetchDocument = Callable[[str, str, Mapping[str, str]], tuple[bytes, str]]


class _Token(NamedTuple):
    query: str
    """Empty if the token service refused."""
    fetch_time: float


_tokens: dict[str, _Token] = {}
_tokens_lock = threading.Lock()


def call_signed[Result](url: str, request: Callable[[str], Result], fetch_document: _FetchDocument) -> Result:
    """Call `request` with `url`, signed if a token is cached. If Azure refuses, retry once with a new token."""
    parts = UrlParts.parse(url) if ".blob.core.windows.net" in url else None
    if parts is None or (match := _BLOB_ADDRESS.fullmatch(parts.address)) is None:
        return request(url)
    # Planetary Computer's own tokens, which may have expired in a saved item, are user delegation SAS with `skoid`.
    if parts.signing_query and not any(pair.startswith("skoid=") for pair in parts.signing_query):
        return request(url)
    container = f"{match[1]}/{match[2]}"

    def sign_url(token: _Token | None) -> str:
        return parts._replace(signing_query=(token.query,)).to_url() if token and token.query else url

    token = _tokens.get(container)
    try:
        return request(sign_url(token))
    except RemoteError as error:
        if error.status not in _UNAUTHORIZED_STATUSES or (token and token.query and error.status == 404):
            raise
        new_token = _renew_token(container, token, fetch_document)
        if not new_token.query:
            raise
    return request(sign_url(new_token))


def _renew_token(container: str, refused_token: _Token | None, fetch_document: _FetchDocument) -> _Token:
    with _tokens_lock:
        token = _tokens.get(container)
        is_renewed = token is not refused_token
        if token and (
            is_renewed or (not token.query and time.monotonic() - token.fetch_time < _FAILURE_CACHE_SECONDS)
        ):
            return token
        _tokens[container] = token = _Token(_fetch_token(container, fetch_document), time.monotonic())
        return token


def _fetch_token(container: str, fetch_document: _FetchDocument) -> str:
    """The variables are those of Planetary Computer's own SDK."""
    key = os.environ.get("PC_SDK_SUBSCRIPTION_KEY")
    url = f"{os.environ.get('PC_SDK_SAS_URL') or _TOKEN_URL}/{container}"
    try:
        content, _ = fetch_document(url, "GET", {"Ocp-Apim-Subscription-Key": key} if key else {})
        return str(json.loads(content)["token"])
    except RemoteError as error:
        if error.status and error.is_transient:
            raise RemoteError(f"cannot get a token from Planetary Computer: {error.strerror}") from None
        return ""
    except ValueError, KeyError, TypeError:
        return ""
