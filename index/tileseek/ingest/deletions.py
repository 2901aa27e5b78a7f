"""Deciding whether a source that was not found has been deleted, or is only unreachable."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from tileseek.sources.listing import Failure, Listing
from tileseek.storage.locations import is_url, iter_parents, split_location
from tileseek.store.sources import SourceVersion


class DeletionCheck:
    """`listings` has one entry for each selection; `vanished` are the stored sources that none of them has."""

    def __init__(self, listings: Mapping[str, Listing], vanished: Iterable[SourceVersion]) -> None:
        vanished_locations = {version.path.location for version in vanished}
        deleted_files = set(filter(_is_deleted_file, vanished_locations.intersection(listings)))
        self._selections = set(listings)
        listings = {
            selection: listing for selection, listing in listings.items() if selection not in deleted_files
        }
        self.failures = [failure for listing in listings.values() for failure in listing.failures]
        self._failures_by_location: dict[str, Failure] = {
            location: failure
            for failure in self.failures
            for location in (failure.location, *failure.aliases)
        }
        # An unmounted drive leaves an empty directory, so an empty listing proves nothing.
        self._empty = {selection for selection, listing in listings.items() if not listing.sources}
        self._incomplete = self._empty | {
            selection for selection, listing in listings.items() if not listing.is_complete
        }
        self._is_mounted = cache(os.path.ismount)
        self._is_dangling_link = cache(
            lambda directory: Path(directory).is_symlink() and not Path(directory).exists()
        )

    def is_deleted(self, version: SourceVersion) -> bool:
        location = version.path.location
        parents = list(iter_parents(location))
        if self._find_failure(location) or not self._incomplete.isdisjoint(version.catalogs):
            return False
        if not version.catalogs and not self._empty.isdisjoint(parents):
            return False
        # A catalog that is no longer a selection may have become any of the incomplete ones.
        if self._incomplete and not self._selections.issuperset(version.catalogs):
            return False
        if is_url(location):
            return (
                bool(version.catalogs) or location.startswith("s3://") or self._incomplete.isdisjoint(parents)
            )
        is_unmounted = version.mount is not None and not self._is_mounted(version.mount)
        return (
            self._empty.isdisjoint(parents)
            and not is_unmounted
            and not any(map(self._is_dangling_link, parents[1:]))
        )

    def is_not_found(self, version: SourceVersion) -> bool:
        """Whether a server has answered that the source does not exist."""
        failure = self._find_failure(version.path.location)
        return failure is not None and failure.not_found

    def _find_failure(self, location: str) -> Failure | None:
        """An item of a document has the location `DOCUMENT#ID`."""
        candidates = (location, location.rpartition("#")[0] or location, *iter_parents(location))
        return next(filter(None, map(self._failures_by_location.get, candidates)), None)


def _is_deleted_file(location: str) -> bool:
    """Whether a local file is absent from a directory that is still there and has other entries."""
    if is_url(location):
        return False
    directory, name = split_location(location)
    try:
        names = {entry.name for entry in Path(directory or "/").iterdir()}
    except OSError:
        return False
    return bool(names) and name not in names
