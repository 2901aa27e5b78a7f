"""Applying the detected changes to an index."""

import json
import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import batched

from tileseek.captions.builtin import read_scene_descriptions
from tileseek.encoders.encoder import Encoder
from tileseek.errors import StoreError
from tileseek.hardware import Device
from tileseek.ingest.batching import encode_sources
from tileseek.ingest.captions import replace_captions
from tileseek.ingest.change_detection import ChangeDetector, ChangeSet, SourceChange
from tileseek.ingest.debouncer import ChangeDebouncer
from tileseek.ingest.pipeline import EncodeFunction, Pipeline, ReadySource
from tileseek.ingest.report import FailedSource, OnProgress, Report
from tileseek.sources.digests import compute_digests
from tileseek.storage import backend, locations
from tileseek.store.database import Store
from tileseek.store.generations import Generation
from tileseek.store.sources import SourceVersion
from tileseek.store.transaction import Transaction
from tileseek.vector_index.builder import refresh_segments

_log = logging.getLogger(__name__)

_MAX_NAMES_IN_WARNING = 5
_DIGESTS_PER_COMMIT = 500


class _GenerationChangedError(StoreError):
    """A migration made another generation live, or the index was replaced."""


class Updater:
    """Updates an index any number of times, and loads its model once."""

    def __init__(
        self,
        store: Store,
        device: Device = "auto",
        on_progress: OnProgress | None = None,
        encode: EncodeFunction = encode_sources,
    ) -> None:
        self._store, self._on_progress, self._encode = store, on_progress, encode
        self._device: Device = device
        self._encoder: Encoder | None = None
        self._previous_warnings: list[str] = []

    def run(
        self,
        *,
        prune: bool = False,
        captions: list[str] | None = None,
        debouncer: ChangeDebouncer | None = None,
    ) -> Report:
        """`debouncer` selects which of the new and changed sources are encoded in this run."""
        report = Report()
        while True:
            with self._store.begin_read() as transaction:
                live = transaction.generations.get_live()
                has_captions = transaction.get_gallery("captions").count_rows(live.id) > 0
            bundle = self._store.open_bundle(live.bundle)
            if self._encoder is None or self._encoder.bundle != bundle:
                self._encoder = Encoder(bundle, self._device, bulk=True)
            if captions or not has_captions:
                replace_captions(
                    self._store, live, self._encoder, captions or read_scene_descriptions(), self._on_progress
                )
            try:
                self._update_generation(live, self._encoder, report, prune, debouncer)
            except _GenerationChangedError:
                _log.info("The index has changed to another model; continuing with that")
            else:
                return report

    def _update_generation(
        self,
        live: Generation,
        encoder: Encoder,
        report: Report,
        prune: bool,
        debouncer: ChangeDebouncer | None,
    ) -> None:
        changes = self._detect_changes(live)
        self._store.update_credentials(changes.urls)
        to_encode = debouncer.select_ready(changes.to_encode) if debouncer else changes.to_encode
        with self._store.begin_write() as transaction:
            _check_live(transaction, live)
            _update_sources(transaction, live, changes)
            pending = _create_versions(transaction, to_encode)
        report.moved += sum(change.is_move for change in changes.to_update)

        pipeline = Pipeline(self._store, live, encoder, self._on_progress, self._encode)
        with closing(pipeline.iter_batches(list(pending))) as batches:
            for batch in batches:
                with self._store.begin_write() as transaction:
                    _check_live(transaction, live)
                    _write_batch(transaction, live, batch, pending, report)
        if debouncer:
            debouncer.record_failures(pending[version] for version in pipeline.failures)
        # A source that another run encoded meanwhile counts as unchanged.
        current_count = (
            changes.source_count - len(changes.to_encode) + len(to_encode) - len(pipeline.failures)
        )
        report.unchanged = max(0, current_count - report.added - report.updated - report.moved)
        report.failed = changes.failures + [
            FailedSource.create(version.path.name, error) for version, error in pipeline.failures.items()
        ]

        with self._store.begin_write() as transaction:
            _check_live(transaction, live)
            pruned = _prune_sources(transaction, live, changes.deleted) if prune else []
            report.tiles = transaction.sources.count_totals(live.id).tiles
        delete_unused_credentials(self._store, {url for version in pruned for url in version.list_urls()})
        report.removed, report.missing = (
            len(pruned),
            len(changes.deleted) + len(changes.unreachable) - len(pruned),
        )
        self._warn_of_missing(changes, prune)
        refresh_segments(self._store, live)
        self._store_missing_digests(live, changes.without_digests)
        self._store.reclaim_space()

    def _detect_changes(self, live: Generation) -> ChangeSet:
        detector = ChangeDetector(self._store, live)
        changes = detector.detect_changes()
        if not (changes.new_selections or changes.obsolete_selections):
            return changes
        with self._store.begin_write() as transaction:
            _check_live(transaction, live)
            for location in changes.obsolete_selections:
                transaction.registry.delete_selection(location)
            for location, options in changes.new_selections.items():
                transaction.registry.set_selection(location, options)
        return detector.detect_changes()

    def _store_missing_digests(self, live: Generation, keys: list[str]) -> None:
        """Hash the sources that were encoded without digests, so that later moves are recognized by content."""
        for chunk in batched(keys, _DIGESTS_PER_COMMIT, strict=False):
            with self._store.begin_read() as transaction:
                versions = [
                    stored.version for stored in transaction.sources.read_by_key(live.id, chunk).values()
                ]
            digests = {version: _compute_current_digests(version) for version in versions}
            with self._store.begin_write() as transaction:
                for version, text in digests.items():
                    if text is not None:
                        transaction.sources.update_version(version, version, text)

    def _warn_of_missing(self, changes: ChangeSet, prune: bool) -> None:
        cases = [
            ([] if prune else changes.deleted, "Deleted, and kept until --prune is given"),
            (changes.unreachable, "Unreachable, and kept; if permanently gone, use `tileseek remove`"),
        ]
        warnings = [f"{advice}: {_format_names(versions)}" for versions, advice in cases if versions]
        for warning in warnings:
            if warning not in self._previous_warnings:
                _log.warning("%s", warning)
        self._previous_warnings = warnings


def delete_unused_credentials(store: Store, urls: set[str]) -> None:
    """Delete the credentials of those `urls` that no source or selection needs any more."""
    if urls and store.read_credentials():
        with store.begin_read() as transaction:
            in_use = {
                url
                for stored in transaction.sources.read_all_generations()
                for url in stored.version.list_urls()
            }
            in_use.update(
                location for location, options in transaction.registry.selections.items() if options
            )
        store.update_credentials(urls - in_use)


def _check_live(transaction: Transaction, generation: Generation) -> None:
    if transaction.generations.get_live() != generation:
        raise _GenerationChangedError


def _create_versions(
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
        key, source = change.stored.version.key if change.stored else next(new_keys), change.source
        versions[
            SourceVersion(
                key,
                path,
                source.signature,
                source.spec,
                change.options,
                source.files,
                change.catalogs,
                change.mount,
            )
        ] = change
    return versions


def _update_sources(transaction: Transaction, live: Generation, changes: ChangeSet) -> None:
    """Apply the changes that need no encoding."""
    for version, change in _create_versions(transaction, changes.to_update).items():
        assert change.stored is not None
        transaction.sources.update_version(change.stored.version, version, change.digests)
        # Another writer may have changed or removed the source since it was read.
        if change.replaces and version.is_stored_in(transaction.sources.read_by_key(live.id, [version.key])):
            transaction.sources.delete(change.replaces)
    for missing in (True, False):
        transaction.sources.set_missing(
            (key for key, flag in changes.missing_flags.items() if flag == missing), missing
        )


def _write_batch(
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


def _prune_sources(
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


def _compute_current_digests(version: SourceVersion) -> str | None:
    """None if a local file is no longer the version that was encoded."""
    location = version.path.location
    paths = {
        locations.resolve_reference(location, reference): expected for reference, expected in version.files
    }
    with suppress(OSError):
        digests = compute_digests(location, version.files)
        if all(
            locations.is_url(path) or backend.stat_file(path).version == expected
            for path, expected in paths.items()
        ):
            return json.dumps(digests)
    return None


def _format_names(versions: Sequence[SourceVersion]) -> str:
    names = ", ".join(version.path.name for version in versions[:_MAX_NAMES_IN_WARNING])
    omitted_count = len(versions) - _MAX_NAMES_IN_WARNING
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names
