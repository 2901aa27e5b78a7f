"""Combining the listings of all selections into one set of sources, in which each scene appears once."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from tileseek.ingest.moves import get_name_features
from tileseek.sources.listing import Listing, Source
from tileseek.storage.locations import is_url, is_within, resolve_reference
from tileseek.store.roots import RootRegistry


@dataclass(slots=True)
class DiscoveredSource:
    source: Source
    options: str
    catalogs: tuple[str, ...]
    """The selections that list it without containing it."""
    aliases: tuple[str, ...]
    """Other locations of the same source, under which the index may have stored it."""


def combine_listings(
    listings: Mapping[str, Listing], registry: RootRegistry, stored_order: Mapping[str, int]
) -> dict[str, DiscoveredSource]:
    """The sources to index, by location. `stored_order` ranks the indexed locations, oldest first."""
    discovered: dict[str, DiscoveredSource] = {}
    for selection in sorted(
        listings, key=len
    ):  # The narrowest selection comes last, and decides the options.
        options = registry.selections[selection]
        assert options is not None
        for source in listings[selection].sources:
            # The remote assets of an item are known only through its document.
            is_contained = is_within(source.location, selection) and not (
                source.aliases or "://" in source.spec
            )
            catalogs: tuple[str, ...] = () if is_contained else (selection,)
            aliases = source.aliases
            if previous := discovered.get(source.location):
                catalogs, aliases = previous.catalogs + catalogs, previous.aliases + aliases
            discovered[source.location] = DiscoveredSource(source, options, tuple(sorted(catalogs)), aliases)

    replaced: set[str] = set()
    for location, entry in discovered.items():
        if location not in replaced:  # Of two sources that replace each other, one stays.
            replaced.update(entry.source.replaces)
    entries = [entry for location, entry in sorted(discovered.items()) if location not in replaced]
    selected = (_select_path(group, registry, stored_order) for group in _group_links(entries))
    return {entry.source.location: entry for entry in selected if entry}


def _group_links(entries: list[DiscoveredSource]) -> list[list[DiscoveredSource]]:
    """Group the local sources that are the same files, reached through symbolic links."""
    by_signature: dict[str, list[DiscoveredSource]] = defaultdict(list)
    for entry in entries:
        by_signature[entry.source.signature].append(entry)
    get_real_path = cache(os.path.realpath)
    groups: dict[object, list[DiscoveredSource]] = defaultdict(list)
    for entry in entries:
        source = entry.source
        identity: object = source.location
        if len(by_signature[source.signature]) > 1 and not is_url(source.location):
            paths = [resolve_reference(source.location, reference) for reference, _ in source.files]
            if not any(map(is_url, paths)):
                real_paths = frozenset(map(get_real_path, paths))
                identity = (source.signature, real_paths, get_name_features(source.location))
        groups[identity].append(entry)
    return list(groups.values())


def _select_path(
    group: list[DiscoveredSource], registry: RootRegistry, stored_order: Mapping[str, int]
) -> DiscoveredSource | None:
    """Of the paths to one source: the oldest indexed one, or else the real one. None if the user removed it."""
    if len(group) == 1:
        return None if _is_removed(group[0], registry) else group[0]
    allowed = [entry for entry in group if not _is_removed(entry, registry)]
    if not allowed:
        return None

    def rank_entry(entry: DiscoveredSource) -> tuple[float, bool]:
        location = entry.source.location
        return stored_order.get(location, float("inf")), os.path.realpath(location) != location

    best = min(allowed, key=rank_entry)
    if len(allowed) < len(group) and best.source.location not in stored_order:
        return None
    best.aliases += tuple(entry.source.location for entry in allowed if entry is not best)
    return best


def _is_removed(entry: DiscoveredSource, registry: RootRegistry) -> bool:
    if not entry.aliases:
        return registry.is_removed(entry.source.location, entry.catalogs)
    alias_options = [registry.selections.get(alias, "") for alias in entry.aliases]
    is_alias_removed = None in alias_options and not any(alias_options)
    return is_alias_removed or registry.is_removed(entry.source.location, entry.catalogs)
