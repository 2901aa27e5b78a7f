"""Recognizing a source that has moved, by the content of its files."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tileseek.imagery.metadata import parse_time_from_name
from tileseek.imagery.rendering.bands import NameHints
from tileseek.sources.digests import Digests, compute_digests
from tileseek.sources.listing import FileVersions, Source
from tileseek.sources.spec import SourceSpec
from tileseek.storage import backend, locations
from tileseek.storage.base import get_size
from tileseek.store.roots import RootRegistry
from tileseek.store.sources import SourceVersion, StoredSource

_MAX_SUFFIX_LENGTH = 4


class Move(NamedTuple):
    stored: StoredSource
    source: Source
    digests: Digests | None
    """Those of `source`; None if the match rests on sizes and modification times alone."""


def get_name_features(location: str) -> Hashable:
    """Everything in a source's location that affects its tiles."""
    return parse_time_from_name(location), NameHints.parse(locations.get_name(location))


def find_moves(vanished: Iterable[StoredSource], new_sources: Sequence[Source]) -> list[Move]:
    """Pair stored sources that were not found with sources that are not stored.

    Only a new source whose file sizes match a vanished source's is read. HTTP sources never match, because their
    ETags need not depend on content.
    """
    candidates = [stored for stored in vanished if not locations.is_http(stored.version.path.location)]
    if not candidates or not new_sources:
        return []
    by_content: dict[Hashable, list[StoredSource]] = defaultdict(list)
    without_digests, known_sizes = [], set()
    for stored in candidates:
        version, digests = stored.version, stored.metadata.parse_digests()
        if digests is None:
            without_digests.append(stored)
        else:
            known_sizes.add(_list_sizes(version.files))
            by_content[_get_content_key(version.path.location, version.spec, version.files, digests)].append(
                stored
            )

    new_by_content: dict[Hashable, list[Source]] = defaultdict(list)
    new_digests: dict[str, Digests] = {}
    for source in new_sources:
        if _list_sizes(source.files) in known_sizes:
            digests = new_digests[source.location] = compute_digests(source.location, source.files)
            new_by_content[_get_content_key(source.location, source.spec, source.files, digests)].append(
                source
            )
    moves = [
        Move(stored, source, new_digests[source.location])
        for key, sources in new_by_content.items()
        for stored, source in _pair_by_path(by_content.get(key, []), sources, min_suffix_length=0)
    ]
    moved = {move.source.location for move in moves}
    return moves + find_moves_by_signature(
        without_digests, [source for source in new_sources if source.location not in moved]
    )


def find_moves_by_signature(vanished: Iterable[StoredSource], sources: Iterable[Source]) -> list[Move]:
    """Pair sources by sizes and modification times, which a rename keeps. For sources that have no digests."""
    stored_groups, source_groups = (
        _group_by(vanished, lambda stored: stored.version.signature),
        _group_by(sources, lambda source: source.signature),
    )
    moves: list[Move] = []
    for signature in stored_groups.keys() & source_groups.keys():
        stored_group, source_group = stored_groups[signature], source_groups[signature]
        is_unique = len(stored_group) == len(source_group) == 1
        pairs = _pair_by_path(stored_group, source_group, min_suffix_length=0 if is_unique else 1)
        moves += (Move(stored, source, None) for stored, source in pairs)
    return moves


def find_moved_selections(
    moves: Sequence[Move], registry: RootRegistry, unmoved: Sequence[SourceVersion]
) -> tuple[dict[str, str | None], set[str]]:
    """Follow directory renames with the selections in them: the selections to add, and those to delete.

    A named location is deleted only if none of the `unmoved` sources depends on it, so that they are not pruned.
    """
    local_moves = [move for move in moves if not locations.is_url(move.stored.version.path.location)]
    absent = [
        path
        for path in registry.selections
        if local_moves and not locations.is_url(path) and not os.path.lexists(path or "/")
    ]
    renames: dict[tuple[str, str], set[str]] = defaultdict(set)
    for move in local_moves if absent else ():
        version = move.stored.version
        renames[_strip_common_suffix(version.path.location, move.source.location)].update(
            _list_owners(version)
        )
    owners_in_use = {owner for version in unmoved for owner in _list_owners(version)} if renames else set()
    additions: dict[str, str | None] = {}
    deletions = set()
    for selection in absent:
        options = registry.selections[selection]
        for (old_directory, new_directory), owners in renames.items():
            target = locations.replace_prefix(selection, old_directory, new_directory)
            # A removed file follows only if its whole directory has gone.
            has_moved = (
                selection in owners
                if options
                else not os.path.lexists(locations.split_location(selection)[0])
            )
            if (
                has_moved
                and target != selection
                and os.path.lexists(target)
                and (options or target not in owners_in_use)
            ):
                if target not in registry.selections:
                    additions[target] = options
                if options and selection not in owners_in_use:
                    deletions.add(selection)
    return additions, deletions


def _list_owners(version: SourceVersion) -> list[str]:
    return [*locations.iter_parents(version.path.location), *version.catalogs]


def _strip_common_suffix(old: str, new: str) -> tuple[str, str]:
    old_parts, new_parts = old.split("/"), new.split("/")
    while min(len(old_parts), len(new_parts)) > 1 and old_parts[-1] == new_parts[-1]:
        del old_parts[-1], new_parts[-1]
    return "/".join(old_parts), "/".join(new_parts)


def _list_sizes(files: FileVersions) -> tuple[str, ...]:
    return tuple(sorted(get_size(version) for _, version in files))


def _get_content_key(location: str, spec: str, files: FileVersions, digests: Digests) -> Hashable:
    """Equal for sources with the same bytes in the same roles. A remote file's version stands for its content."""
    contents = {}
    for name, version in files:
        path = locations.resolve_reference(location, name)
        contents[path] = (
            version if locations.is_url(path) else digests.get(name, path)
        )  # Unreadable: matches no other.
    roles = SourceSpec.from_json(spec).map_references(
        lambda name: contents.get(locations.resolve_reference(location, name), name)
    )
    return tuple(sorted(contents.values())), contents.get(location), roles.model_dump_json(exclude={"kind"})


def _pair_by_path(
    stored_group: list[StoredSource], sources: list[Source], *, min_suffix_length: int
) -> Iterator[tuple[StoredSource, Source]]:
    """Pair equivalent sources, preferring those whose paths share the most trailing components."""

    @cache
    def list_real_paths() -> set[str]:
        files = (
            path for source in all_sources for path in _list_files(source.location, source.spec, source.files)
        )
        return set(map(os.path.realpath, files))

    all_sources = sources
    remaining = [stored for stored in stored_group if _has_vanished(stored.version, list_real_paths)]
    for length in range(_MAX_SUFFIX_LENGTH, min_suffix_length - 1, -1):
        if not (remaining and sources):
            return

        def get_suffix(location: str, length: int = length) -> tuple[str, ...]:
            return tuple(location.split("/")[::-1][:length])

        groups = _group_by(reversed(remaining), lambda stored: get_suffix(stored.version.path.location))
        unpaired = []
        for source in sources:
            if group := groups.get(get_suffix(source.location)):
                yield group.pop(), source
            else:
                unpaired.append(source)
        remaining, sources = [stored for group in groups.values() for stored in reversed(group)], unpaired


def _has_vanished(version: SourceVersion, list_new_real_paths: Callable[[], set[str]]) -> bool:
    """Whether a file of the source is absent, or all link to the new sources' files, as opposed to only unlisted."""
    paths = _list_files(version.path.location, version.spec, version.files)
    try:
        if any(backend.stat_if_exists(path) is None for path in paths):
            return True
        return list_new_real_paths().issuperset(map(os.path.realpath, paths))
    except OSError:
        return False


def _list_files(location: str, spec: str, files: FileVersions) -> list[str]:
    """The local and S3 files of a source. If `files` are unknown, those that `spec` refers to."""
    references = [reference for reference, _ in files] or SourceSpec.from_json(spec).list_references() or [""]
    paths = (locations.resolve_reference(location, reference) for reference in references)
    return [path for path in paths if not locations.is_http(path)]


def _group_by[Item, Key](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups
