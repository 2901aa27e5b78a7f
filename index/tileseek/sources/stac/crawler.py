"""Listing every item at or below a STAC document."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from tileseek.sources.inventory import Inventory
from tileseek.sources.listing import Failure, Listing, Source
from tileseek.sources.stac.client import Page, fetch_page
from tileseek.sources.stac.documents import Document, Link, validate_stac
from tileseek.sources.stac.items import ItemReader
from tileseek.storage import locations
from tileseek.storage.backend import is_not_found, map_concurrently
from tileseek.storage.redaction import format_error, redact, strip_credentials

MAX_ITEMS = 1_000_000

_MAX_PAGES_WITHOUT_PROGRESS = 100
_log = logging.getLogger(__name__)


class _Request(NamedTuple):
    link: Link
    """With an absolute `href`."""
    parameters: dict[str, Any]
    first_page: str
    entry_ids: set[str]
    """Those of the earlier pages; shared by all requests of one pagination."""
    pages_without_progress: int = 0

    @classmethod
    def for_document(cls, location: str) -> _Request:
        return cls(Link(href=location), _parse_search_parameters(location), location, set())

    @property
    def key(self) -> str:
        return json.dumps(
            [self.link.model_dump(include={"href", "method", "headers", "body"})], sort_keys=True
        )


class _Visit(NamedTuple):
    items: list[tuple[ItemReader, Any]]
    requests: list[_Request]
    error: Exception | None = None
    truncated: bool = False


def crawl_catalog(root: str) -> Listing:
    """A document that cannot be read is a failure of `root`, since its items could be anywhere."""
    listing, sources = Listing(), dict[str, Source]()
    frontier = [_Request.for_document(root)]
    visited, item_count = {frontier[0].key}, 0
    while frontier:
        is_remote = any(locations.is_url(request.first_page) for request in frontier)
        visits = map_concurrently(partial(_visit_document, root), frontier, remote=is_remote)
        items = [item for visit in visits for item in visit.items]
        item_count += len(items)
        if max(item_count, len(visited)) > MAX_ITEMS:
            return Listing([], [Failure.from_error(root, _create_limit_error())])
        next_frontier = []
        for request, visit in zip(frontier, visits, strict=True):
            listing.truncated |= visit.truncated
            if visit.error:
                listing.failures.append(_create_failure(root, request, visit.error))
            for child in visit.requests:
                if child.key not in visited:
                    visited.add(child.key)
                    next_frontier.append(child)
                elif child.link.rel == "next":
                    listing.failures.append(
                        _create_failure(root, child, ValueError("the `next` links form a cycle"))
                    )
        for result in map_concurrently(lambda item: item[0].read_item(item[1], require_image=True), items):
            if isinstance(result, Failure):
                listing.failures.append(result)
            elif result:
                _add_source(result, sources, listing.failures)
        frontier = next_frontier
    listing.sources += sources.values()
    return listing


def locate_item(location: str) -> list[str]:
    """The locations of the source if `location` is a readable item document, and otherwise none."""
    visit = _visit_document(location, _Request.for_document(location))
    for reader, content in visit.items:
        if reader.is_item_document and isinstance(
            source := reader.read_item(content, require_image=False), Source
        ):
            return [source.location, *source.aliases]
    return []


def _visit_document(root: str, request: _Request) -> _Visit:
    try:
        page = fetch_page(request.link, request.parameters)
        document = validate_stac(Document, page.content)
    except (OSError, ValueError) as error:
        return _Visit([], [], error)
    reader = ItemReader(request.first_page, page.base, document.type == "Feature", Inventory(), {}, root)
    if reader.is_item_document:
        return _Visit([(reader, page.content)], [])
    if (document.matched_count or 0) > MAX_ITEMS:
        return _Visit([], [], _create_limit_error())

    visit = _Visit([(reader, feature) for feature in document.features], [])
    try:
        for href in _iter_child_hrefs(document):
            visit.requests.append(_Request.for_document(_resolve_link(page, href)))
        if next_request := _create_next_request(request, page, document):
            visit.requests.append(next_request)
        elif len(request.entry_ids) < (document.matched_count or 0):
            _log.warning(
                "%s returned %d of %d matches, so none of its sources is pruned",
                *(redact(request.first_page), len(request.entry_ids), document.matched_count),
            )
            return visit._replace(truncated=True)
    except ValueError as error:
        return visit._replace(error=error)
    return visit


def _iter_child_hrefs(document: Document) -> Iterator[str | None]:
    links = [link for link in document.links if link.method == "GET" and "html" not in (link.type or "")]
    relations = {link.rel for link in links}
    # An API's landing page may link only some of its collections as children, and all of them through `data`.
    followed = {"child", "item", "items", "data"}
    if relations.isdisjoint(followed) and document.type == "Catalog" and not document.collections:
        followed = {"search"}
    yield from (link.href for link in links if link.rel in followed)
    for collection in document.collections:
        self_links = (link.href for link in collection.links if link.rel == "self")
        yield from list(_iter_child_hrefs(collection)) or self_links


def _create_next_request(request: _Request, page: Page, document: Document) -> _Request | None:
    """Also adds the page's entries to `request.entry_ids`. An empty page does not end the pagination."""
    previous_count = len(request.entry_ids)
    entries = page.content.get("features") or page.content.get("collections") or ()
    request.entry_ids.update(
        f"{entry.get('collection')}/{entry.get('id')}" for entry in entries if isinstance(entry, dict)
    )
    link = next((link for link in document.links if link.rel == "next"), None)
    if link is None:
        return None
    has_progress = len(request.entry_ids) > previous_count or any(
        link.rel in ("item", "child") for link in document.links
    )
    pages_without_progress = 0 if has_progress else request.pages_without_progress + 1
    if pages_without_progress > _MAX_PAGES_WITHOUT_PROGRESS:
        raise ValueError(f"{_MAX_PAGES_WITHOUT_PROGRESS} consecutive pages had no new item")
    parameters = page.parameters or request.parameters
    link = link.model_copy(update={"href": _resolve_link(page, link.href)})
    return request._replace(link=link, parameters=parameters, pages_without_progress=pages_without_progress)


def _resolve_link(page: Page, href: str | None) -> str:
    if not href or not locations.can_follow(page.base, href):
        raise ValueError(f"cannot follow the link {href!r}")
    return locations.resolve_reference(page.base, href)


def _parse_search_parameters(location: str) -> dict[str, Any]:
    """The query of a GET search as the body of the same POST search, for `next` links with `merge`."""
    parameters: dict[str, Any] = dict(parse_qsl(urlsplit(strip_credentials(location)).query))
    for name, value in parameters.items():
        try:
            parameters[name] = _parse_search_parameter(name, value, parameters.get("filter-lang", ""))
        except ValueError:
            continue  # The server rejects the value in the first request.
    if "filter" in parameters:
        parameters.setdefault("filter-lang", "cql2-text")
    return parameters


def _parse_search_parameter(name: str, value: str, filter_language: str) -> Any:
    parts = [part.strip() for part in value.split(",")]
    match name:
        case "collections" | "ids":
            return parts
        case "bbox":
            return list(map(float, parts))
        case "limit" | "intersects" | "query":
            return json.loads(value)
        case "filter" if filter_language.endswith("json"):
            return json.loads(value)
        case "sortby":
            return [
                {"field": part.lstrip("+-"), "direction": "desc" if part[:1] == "-" else "asc"}
                for part in parts
            ]
        case "fields":
            return {
                "include": [part.lstrip("+") for part in parts if part[:1] != "-"],
                "exclude": [part[1:] for part in parts if part[:1] == "-"],
            }
    return value


def _add_source(source: Source, sources: dict[str, Source], failures: list[Failure]) -> None:
    """An item can be listed twice. Two different remote items with one identity are reported, not merged."""
    previous = sources.setdefault(source.location, source)
    if previous.files == source.files and previous.spec == source.spec:
        sources[source.location] = replace(
            source, aliases=tuple(sorted({*previous.aliases, *source.aliases}))
        )
    elif locations.is_url(source.location):
        reason = "two items with different assets have this collection and id; one of them is not indexed"
        failures.append(Failure(source.location, reason))
    else:  # Two local items share an asset.
        sources[source.location] = max(previous, source, key=lambda candidate: candidate.spec)


def _create_failure(root: str, request: _Request, error: Exception) -> Failure:
    is_root = request.link.href == root and request.link.rel != "next"
    prefix = "" if is_root else f"{redact(request.link.href or '')}: "
    return Failure(strip_credentials(root), prefix + format_error(error), is_root and is_not_found(error))


def _create_limit_error() -> ValueError:
    return ValueError(
        f"more than {MAX_ITEMS:,} items match; narrow the search by collection, bbox or datetime"
    )
