"""Comparing the archive with the index. Nothing here writes."""

import json
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from tileseek.ingest.deletions import DeletionCheck
from tileseek.ingest.moves import (
    Move,
    find_moved_selections,
    find_moves,
    find_moves_by_signature,
    get_name_features,
)
from tileseek.ingest.report import FailedSource
from tileseek.ingest.scan import DiscoveredSource, combine_listings
from tileseek.sources.discovery import discover_sources
from tileseek.sources.listing import Listing, Source, compute_signature
from tileseek.sources.spec import SourceSpec
from tileseek.storage import locations
from tileseek.storage.local import find_mount_point
from tileseek.storage.redaction import strip_credentials
from tileseek.store.database import Store
from tileseek.store.embeddings import unpack_embeddings
from tileseek.store.generations import Generation
from tileseek.store.sources import SourceVersion, StoredSource

_MAX_EMBEDDING_DIFFERENCE = 0.005
_COMPARED_TILES = 4


class SourceChange(NamedTuple):
    """A discovered source that is new, or differs from its stored version."""

    source: Source
    options: str
    catalogs: tuple[str, ...]
    mount: str | None
    stored: StoredSource | None
    """The version whose key it keeps."""
    replaces: list[str]
    """The keys of stored sources that are duplicates or parts of it."""
    digests: str | None = None
    """If it needs no encoding: the digests to store."""

    @property
    def is_move(self) -> bool:
        return self.stored is not None and self.stored.version.path.location != self.source.location


@dataclass
class ChangeSet:
    to_encode: list[SourceChange] = field(default_factory=list)
    to_update: list[SourceChange] = field(default_factory=list)
    """Their tiles are current, but their location or other stored fields are not."""
    source_count: int = 0
    """All discovered sources, including the unchanged ones."""
    without_digests: list[str] = field(default_factory=list)
    """The keys of sources with current tiles whose digests have not been computed."""
    deleted: list[SourceVersion] = field(default_factory=list)
    unreachable: list[SourceVersion] = field(default_factory=list)
    """Not found, but possibly because of a failed listing or an unmounted drive."""
    missing_flags: dict[str, bool] = field(default_factory=dict)
    """By key, for the sources whose `missing` flag changes."""
    failures: list[FailedSource] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    """The URLs of discovered files whose credentials differ from the stored ones."""
    new_selections: dict[str, str | None] = field(default_factory=dict)
    obsolete_selections: set[str] = field(default_factory=set)
    """With `new_selections`, the effect of renamed directories. After applying them, detect the changes again."""


class ChangeDetector:
    """For one update. Each selection is listed once, however often `detect_changes` is called."""

    def __init__(self, store: Store, generation: Generation) -> None:
        self._store, self._generation = store, generation
        self._listings: dict[str, Listing] = {}
        self._credentials = store.read_credentials()
        self._find_mount_point = cache(find_mount_point)
        # Read before listing, so that a source that another writer adds meanwhile does not appear to have vanished.
        with store.begin_read() as transaction:
            self._stored = transaction.sources.read_by_key(generation.id)

    def detect_changes(self) -> ChangeSet:
        with self._store.begin_read() as transaction:
            registry = transaction.registry
        listings = self._list_selections(
            [location for location, options in registry.selections.items() if options]
        )
        changes = ChangeSet()
        age = {key: rank for rank, key in enumerate(self._stored)}
        unmatched: dict[str, list[StoredSource]] = defaultdict(list)
        for stored in self._stored.values():
            unmatched[stored.version.path.location].append(stored)
        discovered = combine_listings(
            listings, registry, {path: age[group[0].version.key] for path, group in unmatched.items()}
        )
        for location, entry in list(discovered.items()):
            if not is_valid_utf8(location + entry.source.spec):
                changes.failures.append(
                    FailedSource.create(location, "its name is not valid UTF-8; rename it")
                )
                del discovered[location]

        matches = {location: unmatched.pop(location, []) for location in discovered}
        parts: dict[str, list[StoredSource]] = {}
        alias_counts = Counter(alias for entry in discovered.values() for alias in set(entry.aliases))
        for location, entry in discovered.items():
            for alias in entry.aliases:
                # In format 1, items of different collections with one id had the same location.
                if alias in unmatched and (
                    alias_counts[alias] == 1 or _has_same_files(unmatched[alias][0].version, entry.source)
                ):
                    matches[location] += unmatched.pop(alias)
            parts[location] = [stored for part in entry.source.replaces for stored in unmatched.pop(part, ())]
        vanished = {stored.version.key: stored for group in unmatched.values() for stored in group}
        moves = self._find_moves(list(vanished.values()), discovered, matches, age)
        for move in moves.values():
            matches[move.source.location].append(vanished.pop(move.stored.version.key))
        if moves:
            moved_keys = {move.stored.version.key for move in moves.values()}
            unmoved = [stored.version for key, stored in self._stored.items() if key not in moved_keys]
            changes.new_selections, changes.obsolete_selections = find_moved_selections(
                list(moves.values()), registry, unmoved
            )

        for location, entry in discovered.items():
            group = sorted(matches[location], key=lambda stored: age[stored.version.key])
            self._classify_source(entry, group, parts[location], moves.get(location), listings, changes)
        self._classify_vanished(list(vanished.values()), listings, changes)
        return changes

    def _list_selections(self, selections: list[str]) -> dict[str, Listing]:
        for selection in selections:
            if selection not in self._listings:
                self._listings[selection] = discover_sources(self._credentials.authorize(selection or "/"))
        return {selection: self._listings[selection] for selection in selections}

    def _find_moves(
        self,
        vanished: list[StoredSource],
        discovered: dict[str, DiscoveredSource],
        matches: dict[str, list[StoredSource]],
        age: dict[str, int],
    ) -> dict[str, Move]:
        """By new location. Includes the duplicates that format 1 made of moved sources."""
        if not vanished:
            return {}
        moves = find_moves(
            vanished, [entry.source for location, entry in discovered.items() if not matches[location]]
        )
        moved_keys = {move.stored.version.key for move in moves}
        originals = [
            stored
            for stored in vanished
            if stored.metadata.digests is None
            and stored.version.key not in moved_keys
            and (stored.version.mount is None or os.path.ismount(stored.version.mount))
        ]
        indexed = (entry.source for location, entry in discovered.items() if originals and matches[location])
        for move in find_moves_by_signature(originals, indexed):
            original, duplicate = move.stored, matches[move.source.location][0]
            if age[original.version.key] < age[duplicate.version.key] and self._has_same_embeddings(
                original, duplicate
            ):
                moves.append(move._replace(digests={}))
        return {move.source.location: move for move in moves}

    def _has_same_embeddings(self, first: StoredSource, second: StoredSource) -> bool:
        with self._store.begin_read() as transaction:
            first_tiles, second_tiles = (
                list(
                    islice(
                        transaction.tiles.iter_source_tiles(self._generation.id, stored.version.key),
                        _COMPARED_TILES,
                    )
                )
                for stored in (first, second)
            )
        if not first_tiles or [tile[:2] for tile in first_tiles] != [tile[:2] for tile in second_tiles]:
            return False
        manifest = self._store.open_bundle(self._generation.bundle).manifest
        first_vectors, second_vectors = (
            unpack_embeddings([tile.embedding for tile in tiles], manifest).global_vectors
            for tiles in (first_tiles, second_tiles)
        )
        return bool(np.abs(first_vectors - second_vectors).max() <= _MAX_EMBEDDING_DIFFERENCE)

    def _classify_source(
        self,
        entry: DiscoveredSource,
        group: list[StoredSource],
        parts: list[StoredSource],
        move: Move | None,
        listings: dict[str, Listing],
        changes: ChangeSet,
    ) -> None:
        """`group` has the stored versions of the source, oldest first. The oldest keeps its key."""
        source, stored = entry.source, group[0] if group else None
        changes.source_count += 1
        # Writing back the credentials that the listing used would undo a concurrent renewal.
        changes.urls += (
            url for url in source.urls if self._credentials.authorize(strip_credentials(url)) != url
        )
        # A catalog that could not be read to its end may still list the source.
        unread = {
            c
            for member in group
            for c in member.version.catalogs
            if c in listings and not (listings[c].is_complete and listings[c].sources)
        }
        catalogs = tuple(sorted(unread.union(entry.catalogs))) if unread else entry.catalogs
        mount = (
            None
            if locations.is_url(source.location)
            else self._find_mount_point(source.location.rpartition("/")[0])
        )
        change = SourceChange(
            source,
            entry.options,
            catalogs,
            mount,
            stored,
            [other.version.key for other in (*group[1:], *parts)],
        )
        if stored is None:
            changes.to_encode.append(change)
            return
        version = stored.version
        if stored.missing:
            changes.missing_flags[version.key] = False
        if version.options != entry.options or not (
            _can_keep_tiles(move) if move else _has_same_files(version, source)
        ):
            changes.to_encode.append(change)
            return
        digests = (
            json.dumps(move.digests)
            if move and move.digests
            else stored.metadata.digests
            if version.files == source.files
            else None
        )
        if digests is None:
            changes.without_digests.append(version.key)
        current = (source.signature, source.spec, source.files, catalogs, mount)
        if (
            change.is_move
            or change.replaces
            or current != (version.signature, version.spec, version.files, version.catalogs, version.mount)
        ):
            changes.to_update.append(change._replace(digests=digests))

    def _classify_vanished(
        self, vanished: list[StoredSource], listings: dict[str, Listing], changes: ChangeSet
    ) -> None:
        check = DeletionCheck(listings, (stored.version for stored in vanished))
        changes.failures += (
            FailedSource.create(failure.location, failure.reason) for failure in check.failures
        )
        for version, _, is_flagged in vanished:
            is_deleted = check.is_deleted(version)
            (changes.deleted if is_deleted else changes.unreachable).append(version)
            if not is_flagged and (
                is_deleted or check.is_not_found(version) or not locations.is_url(version.path.location)
            ):
                changes.missing_flags[version.key] = True


def is_valid_utf8(text: str) -> bool:
    """False for a file name that Python decoded with surrogate escapes."""
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def _can_keep_tiles(move: Move) -> bool:
    """Without digests, equal modification times in whole seconds are too common to prove equal content."""
    is_verified = move.digests is not None or bool((move.source.modified or 0) % 1)
    return is_verified and get_name_features(move.stored.version.path.location) == get_name_features(
        move.source.location
    )


def _has_same_files(version: SourceVersion, source: Source) -> bool:
    """Whether the same versions of the same files have the same roles, however they are referenced."""
    location = version.path.location
    if version.signature == source.signature and location == source.location:
        return True
    spec = SourceSpec.from_json(version.spec)
    versions = sorted(file_version for _, file_version in source.files)
    if version.files:
        has_same_versions = versions == sorted(file_version for _, file_version in version.files)
    else:  # Format 1 counted a remote item document as a file with an empty version.
        has_same_versions = any(
            compute_signature(location, [*versions, *extra], spec) == version.signature
            for extra in ([], [""])
        )
    return has_same_versions and _resolve_spec(location, spec) == _resolve_spec(
        source.location, SourceSpec.from_json(source.spec)
    )


def _resolve_spec(location: str, spec: SourceSpec) -> str:
    resolved = spec.map_references(
        lambda reference: locations.resolve_reference(location, reference).partition("#")[0]
    )
    return resolved.model_dump_json(exclude={"kind"})
