"""Listing the sources at a location, so that no pixels are indexed twice."""

import errno
from pathlib import Path

from tileseek.imports import import_lock
from tileseek.sources.inventory import Inventory, is_relevant_file
from tileseek.sources.listing import Failure, Listing, Source
from tileseek.sources.providers import PROVIDERS
from tileseek.storage import backend, local, locations
from tileseek.storage.base import FileInfo
from tileseek.storage.retry import RemoteError


def discover_sources(location: str) -> Listing:
    """The sources in a directory, file, STAC document, URL or S3 prefix, sorted by location.

    `location` is normalized, and may have credentials. The sources of a STAC document need not be below it.
    """
    try:
        listing = _discover_sources(location)
    except OSError as error:
        return Listing([], [Failure.from_error(location, error)])
    sources = sorted(listing.sources, key=lambda source: (source.location, source.spec))
    unique_sources = {
        source.location: source for source in sources
    }  # Two STAC items can share a local asset.
    failures = sorted(set(listing.failures), key=lambda failure: (failure.location, failure.reason))
    return Listing(list(unique_sources.values()), failures, listing.truncated)


def _discover_sources(location: str) -> Listing:
    if location.startswith("s3://"):
        file = _stat_s3_object(location)
        return _discover_file(file) if file else _discover_tree(_list_s3_files(location), [])
    if locations.is_url(location) or not Path(location).is_dir():
        return _discover_file(backend.stat_file(location))
    files, errors = local.list_files(location, is_relevant_file)
    return _discover_tree(files, [Failure.from_error(*item) for item in errors.items()])


def _discover_file(file: FileInfo) -> Listing:
    return next(filter(None, (provider.discover_file(file) for provider in PROVIDERS.values())))


def _discover_tree(files: list[FileInfo], failures: list[Failure]) -> Listing:
    inventory = Inventory(files)
    sources: dict[str, Source] = {}
    claimed: dict[str, str] = {}
    truncated = False
    for provider in PROVIDERS.values():
        listing = provider.discover(inventory, claimed)
        failures += listing.failures
        truncated |= listing.truncated
        replaced = {location for source in listing.sources for location in source.replaces}
        sources = {location: source for location, source in sources.items() if location not in replaced}
        for source in sorted(listing.sources, key=lambda source: source.spec):
            sources[source.location] = source
            claimed |= dict.fromkeys((source.location, *source.replaces), source.location)
    return Listing(list(sources.values()), failures, truncated)


def _stat_s3_object(url: str) -> FileInfo | None:
    """None if `url` should be listed as a prefix."""
    if "." not in url.removeprefix("s3://").partition("/")[2]:
        return None
    try:
        return backend.stat_file(url)
    except RemoteError as error:
        if error.is_transient or (error.status != 404 and is_relevant_file(url)):
            raise
        return None


def _list_s3_files(prefix: str) -> list[FileInfo]:
    """As `local.list_files`, this omits hidden files and index directories."""
    with import_lock:
        from tileseek.storage import s3

    files = s3.list_prefix(prefix)
    if not files:
        raise OSError(errno.ENOENT, "No such object or prefix")
    marker = f"/{local.INDEX_MARKER}"
    indexes = tuple(
        file.location.removesuffix(marker) + "/" for file in files if file.location.endswith(marker)
    )
    return [
        file
        for file in files
        if is_relevant_file(file.location)
        and not file.location.startswith(indexes)
        and not any(map(local.is_hidden, file.location.removeprefix(prefix).split("/")))
    ]
