"""Removing sources from an index."""

from collections import defaultdict
from collections.abc import Container
from pathlib import Path

from tileseek.errors import InvalidRequestError, NotFoundError
from tileseek.ingest.preparation import LocationArguments, to_strings
from tileseek.ingest.report import Report
from tileseek.ingest.update import delete_unused_credentials
from tileseek.storage.locations import is_http, iter_parents, normalize_location, strip_trailing_slash
from tileseek.storage.redaction import strip_credentials
from tileseek.store.database import Store
from tileseek.store.roots import RootRegistry
from tileseek.store.sources import SourceVersion
from tileseek.store.transaction import Transaction
from tileseek.vector_index.builder import refresh_segments


def remove_sources(directory: Path | str, sources: LocationArguments) -> Report:
    """Remove sources, directories or catalogs, and keep them out until they are named again.

    Each is a path, a URL, or a name from the results. If one matches nothing, nothing is removed. An item of a removed
    catalog stays if another catalog lists it.
    """
    with Store(directory) as store:
        with store.begin_write() as transaction:
            live = transaction.generations.get_live()
            count_before = transaction.sources.count_totals(live.id).sources
            urls = set(filter(is_http, transaction.registry.selections))
            removed = _remove_locations(transaction, to_strings(sources))
            totals = transaction.sources.count_totals(live.id)
        delete_unused_credentials(store, urls.union(*(version.list_urls() for version in removed)))
        refresh_segments(store, live)
        store.reclaim_space()
    return Report(removed=count_before - totals.sources, tiles=totals.tiles)


def _remove_locations(transaction: Transaction, arguments: list[str]) -> list[SourceVersion]:
    registry = transaction.registry
    versions = [stored.version for stored in transaction.sources.read_all_generations()]
    versions_below: dict[str, list[SourceVersion]] = defaultdict(list)
    for version in versions:
        for parent in iter_parents(version.path.location):
            versions_below[parent].append(version)
    locations = [_resolve_argument(text, registry, versions_below) for text in arguments]
    removed = [version for location in locations for version in versions_below.get(location, ())]
    # The sources would otherwise return through a symbolic link.
    aliases = registry.list_link_aliases(location for location in locations if location in versions_below)
    selected_before = {location for location, options in registry.selections.items() if options}
    for location in (*locations, *aliases):
        registry.exclude(location)
    removed_catalogs = {location for location in selected_before if not registry.selections.get(location)}
    removed += (
        version
        for version in versions
        if not removed_catalogs.isdisjoint(version.catalogs)
        and not any(map(registry.selections.get, version.catalogs))
    )
    transaction.sources.delete(version.key for version in removed)
    return removed


def _resolve_argument(text: str, registry: RootRegistry, indexed_locations: Container[str]) -> str:
    """The location that `text` names, as a path or URL, or as a source name."""
    location, named_path = strip_credentials(normalize_location(text)), registry.find_by_name(text)
    candidates = {
        strip_trailing_slash(location),
        *([strip_credentials(named_path.location)] if named_path else []),
    }
    matches = sorted(path for path in candidates if path in indexed_locations or path in registry.selections)
    label = location if is_http(location) else text
    if not matches:
        raise NotFoundError(f"The index has no source {label}; `tileseek info` lists those it has.")
    if len(matches) > 1:
        raise InvalidRequestError(f"{label} could mean {' or '.join(matches)}; give the whole path.")
    return matches[0]
