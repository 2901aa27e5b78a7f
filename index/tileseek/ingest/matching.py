"""Matching discovered sources with stored ones: by location, by alias, and then by content."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tileseek.ingest.moves import Move, find_moves, find_moves_by_signature, get_name_features
from tileseek.ingest.scan import DiscoveredSource
from tileseek.sources.listing import Source, compute_signature
from tileseek.sources.spec import SourceSpec
from tileseek.storage.locations import resolve_reference
from tileseek.store.sources import SourceVersion, StoredSource


@dataclass(slots=True)
class Match:
    discovered: DiscoveredSource
    stored: list[StoredSource]
    """Its stored versions, oldest first. The oldest keeps its key, and the others are duplicates."""
    parts: list[StoredSource] = field(default_factory=list)
    """Stored sources whose files now belong to it."""
    move: Move | None = None

    def has_current_tiles(self) -> bool:
        """Whether the oldest stored version needs no encoding."""
        if not self.stored or self.stored[0].version.options != self.discovered.options:
            return False
        version, source = self.stored[0].version, self.discovered.source
        if self.move is None:
            return _has_same_files(version, source)
        # Without digests, equal modification times in whole seconds are too common to prove equal content.
        is_verified = self.move.digests is not None or bool((source.modified or 0) % 1)
        return is_verified and get_name_features(version.path.location) == get_name_features(source.location)


def match_sources(
    discovered: Mapping[str, DiscoveredSource],
    stored_sources: Sequence[StoredSource],
    has_same_embeddings: Callable[[StoredSource, StoredSource], bool],
) -> tuple[list[Match], list[StoredSource]]:
    """Return a match for each discovered source, and the `stored_sources` (oldest first) that have none."""
    unmatched: dict[str, list[StoredSource]] = defaultdict(list)
    for stored in stored_sources:
        unmatched[stored.version.path.location].append(stored)
    matches = {location: Match(entry, unmatched.pop(location, [])) for location, entry in discovered.items()}
    if not unmatched:
        return list(matches.values()), []
    _match_aliases_and_parts(list(matches.values()), unmatched)

    ranks = {stored.version.key: rank for rank, stored in enumerate(stored_sources)}
    vanished = {stored.version.key: stored for group in unmatched.values() for stored in group}
    new_sources = [match.discovered.source for match in matches.values() if not match.stored]
    for move in find_moves(vanished.values(), new_sources):
        matches[move.source.location].move = move
        del vanished[move.stored.version.key]
    # In format 1, a move left the original next to a newer duplicate.
    originals = list(filter(_may_have_duplicate, vanished.values()))
    indexed_sources = (match.discovered.source for match in matches.values() if match.stored)
    for move in find_moves_by_signature(originals, indexed_sources) if originals else ():
        match = matches[move.source.location]
        is_older = ranks[move.stored.version.key] < ranks[match.stored[0].version.key]
        if is_older and has_same_embeddings(move.stored, match.stored[0]):
            match.move = move._replace(digests={})
            del vanished[move.stored.version.key]
    for match in matches.values():
        match.stored += [match.move.stored] if match.move else []
        match.stored.sort(key=lambda stored: ranks[stored.version.key])
    return list(matches.values()), list(vanished.values())


def _match_aliases_and_parts(matches: list[Match], unmatched: dict[str, list[StoredSource]]) -> None:
    """Move the stored sources at each match's other locations from `unmatched` to the match."""
    alias_counts = Counter(alias for match in matches for alias in set(match.discovered.aliases))
    for match in matches:
        source = match.discovered.source
        for alias in filter(unmatched.__contains__, match.discovered.aliases):
            # In format 1, items of different collections with one id had the same location.
            if alias_counts[alias] == 1 or _has_same_files(unmatched[alias][0].version, source):
                match.stored += unmatched.pop(alias)
        match.parts += (stored for part in source.replaces for stored in unmatched.pop(part, ()))


def _may_have_duplicate(stored: StoredSource) -> bool:
    mount = stored.version.mount
    return stored.metadata.digests is None and (mount is None or os.path.ismount(mount))


def _has_same_files(version: SourceVersion, source: Source) -> bool:
    """Whether the same versions of the same files have the same roles, however they are referenced."""
    location = version.path.location
    if version.signature == source.signature and location == source.location:
        return True
    file_versions = sorted(file_version for _, file_version in source.files)
    if version.files:
        has_same_versions = file_versions == sorted(file_version for _, file_version in version.files)
    else:  # Format 1 counted a remote item document as a file with an empty version.
        spec = SourceSpec.from_json(version.spec)
        signatures = (compute_signature(location, file_versions + extra, spec) for extra in ([], [""]))
        has_same_versions = version.signature in signatures
    return has_same_versions and _resolve_spec(location, version.spec) == _resolve_spec(
        source.location, source.spec
    )


def _resolve_spec(location: str, spec_json: str) -> str:
    def resolve_without_fragment(reference: str) -> str:
        return resolve_reference(location, reference).partition("#")[0]

    return (
        SourceSpec.from_json(spec_json)
        .map_references(resolve_without_fragment)
        .model_dump_json(exclude={"kind"})
    )
