"""The writes of an update. Each runs in one transaction, and allows for other writers since change detection."""

from tileseek.ingest.change_detection import ChangeSet, SourceChange
from tileseek.ingest.pipeline import ReadySource
from tileseek.ingest.report import Report
from tileseek.store.generations import Generation
from tileseek.store.sources import SourceVersion
from tileseek.store.transaction import Transaction


def create_versions(
    transaction: Transaction, changes: list[SourceChange]
) -> dict[SourceVersion, SourceChange]:
    """Register any new root, and give each new source a key."""
    paths = [transaction.registry.register(change.source.location) for change in changes]
    new_keys = iter(
        transaction.sources.allocate_keys(
            [path for path, change in zip(paths, changes, strict=True) if not change.stored]
        )
    )
    versions = {}
    for path, change in zip(paths, changes, strict=True):
        version = SourceVersion(
            change.stored.version.key if change.stored else next(new_keys),
            path,
            change.source.signature,
            change.source.spec,
            change.options,
            change.source.files,
            change.catalogs,
            change.mount,
        )
        versions[version] = change
    return versions


def update_sources(transaction: Transaction, live: Generation, changes: ChangeSet) -> None:
    """Apply the changes that need no encoding."""
    for version, change in create_versions(transaction, changes.to_update).items():
        assert change.stored is not None
        transaction.sources.update_version(change.stored.version, version, change.digests)
        # Another writer may have changed or removed the source since it was read.
        if change.replaces and version.is_stored_in(transaction.sources.read_by_key(live.id, [version.key])):
            transaction.sources.delete(change.replaces)
    for missing in (True, False):
        transaction.sources.set_missing(
            (key for key, flag in changes.missing_flags.items() if flag == missing), missing
        )


def write_batch(
    transaction: Transaction,
    live: Generation,
    batch: list[ReadySource],
    pending: dict[SourceVersion, SourceChange],
    report: Report,
) -> None:
    """Skip the sources that another writer has removed, moved or stored since they were discovered."""
    stored_sources = transaction.sources.read_by_key(live.id, (source.version.key for source in batch))
    for source in batch:
        version, change = source.version, pending[source.version]
        stored = stored_sources.get(version.key)
        expected_names = (version.path.name, change.stored and change.stored.version.path.name)
        if (
            transaction.registry.is_removed(version.path.location, version.catalogs)
            or version.is_stored_in(stored_sources)
            or (stored and stored.version.path.name not in expected_names)
        ):
            continue
        if change.replaces:
            transaction.sources.delete(change.replaces)
        source.write(transaction, live)
        if change.is_move:
            report.moved += 1
        elif stored or change.replaces:
            report.updated += 1
        else:
            report.added += 1


def prune_sources(
    transaction: Transaction, live: Generation, deleted: list[SourceVersion]
) -> list[SourceVersion]:
    """Delete those that no other writer has moved or updated since they were found missing, and return them."""
    stored_sources = transaction.sources.read_by_key(live.id, (version.key for version in deleted))
    pruned = [version for version in deleted if version.is_stored_in(stored_sources)]
    transaction.sources.delete(version.key for version in pruned)
    for version in pruned:
        if transaction.registry.selections.get(version.path.location):
            transaction.registry.delete_selection(version.path.location)
    return pruned
