"""Fetching STAC documents: pystac-client builds the request for a link, and the storage backends send it."""

from typing import Any, NamedTuple

import pystac
from pystac_client.stac_api_io import StacApiIO

from tileseek.sources.stac.documents import Link, is_stac, parse_json
from tileseek.storage import backend, http, locations


class Page(NamedTuple):
    content: dict[str, Any]
    base: str
    """The document's location after redirects."""
    parameters: dict[str, Any]
    """The request's parameters, which a `next` link with `merge` extends."""


class _StorageStacIO(StacApiIO):
    """Adds retries, a size limit and the final URL, which `StacApiIO.request` does not provide."""

    def __init__(self) -> None:
        super().__init__(max_retries=None)
        self.page: Page | None = None

    def request(
        self,
        href: str,
        method: str | None = None,
        headers: dict[str, str] | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> str:
        if method not in ("GET", "POST"):
            raise ValueError(f"a link has the unsupported method {method}")
        data, base = http.fetch_document(href, method, headers, parameters if method == "POST" else None)
        self.page = _create_page(data, base, parameters or {})
        return ""


def fetch_page(link: Link, parameters: dict[str, Any]) -> Page:
    """`link.href` is absolute. `parameters` are those of the request that returned the link."""
    assert link.href is not None
    if not locations.is_http(link.href):
        return _create_page(backend.read_bytes(link.href), link.href, {})
    stac_io = _StorageStacIO()
    stac_io.read_text(pystac.Link.from_dict(link.model_dump(exclude_none=True)), parameters=parameters)
    assert stac_io.page is not None
    return stac_io.page


def _create_page(data: bytes, base: str, parameters: dict[str, Any]) -> Page:
    if not is_stac(content := parse_json(data)):
        raise ValueError("not a STAC item, collection or catalog")
    return Page(content, base, parameters)
