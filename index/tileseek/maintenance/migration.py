"""Changing an index's bundle: encoding a second generation next to the live one, and then switching to it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import Timeout
from pydantic import BaseModel

from tileseek.encoders.bundle import ID_PATTERN
from tileseek.encoders.encoder import Encoder, select_precision
from tileseek.errors import InvalidRequestError, ModelError, StoreError
from tileseek.files import delete_unused
from tileseek.hardware import Device
from tileseek.ingest.captions import replace_captions
from tileseek.ingest.pipeline import Pipeline
from tileseek.ingest.preparation import BundleArgument, open_bundle
from tileseek.ingest.report import FailedSource, OnProgress
from tileseek.store.bundles import install_bundle
from tileseek.store.database import Store
from tileseek.store.generations import Generation
from tileseek.store.layout import BUNDLES, translate_storage_errors
from tileseek.store.sources import StoredSource
from tileseek.store.transaction import Transaction
from tileseek.vector_index.builder import refresh_segments

_TILES_PER_TRANSACTION = 20_000


class Migration(BaseModel):
    model: str
    """The model that the index searches with afterwards."""
    switched: bool
    encoded: int = 0
    tiles: int
    failed: list[FailedSource] = []


def migrate_index(
    directory: Path | str,
    bundle: BundleArgument,
    *,
    force: bool = False,
    device: Device = "auto",
    on_progress: OnProgress | None = None,
) -> Migration:
    """Encode every source with `bundle` and switch to it. After an interruption, the same call resumes.

    If a source is unreadable, there is no switch unless `force` is set, which drops that source from the results.
    """
    with _lock_for_migration(directory) as store:
        new_bundle = open_bundle(bundle)
        with translate_storage_errors(store.directory):
            name = install_bundle(store.directory, new_bundle)
        with store.begin_write() as transaction:
            existing = {
                generation.bundle: generation for generation in transaction.generations.get_by_role().values()
            }
            target = existing.get(name) or transaction.generations.create("next", name)
        return _switch_generation(store, target, force, device, on_progress)


def roll_back(
    directory: Path | str,
    *,
    force: bool = False,
    device: Device = "auto",
    on_progress: OnProgress | None = None,
) -> Migration:
    """Switch to the previous generation, after encoding with its model the sources that have changed since."""
    with _lock_for_migration(directory) as store:
        with store.begin_read() as transaction:
            previous = transaction.generations.get_by_role().get("previous")
        if previous is None:
            raise InvalidRequestError("The index has no previous generation to return to.")
        return _switch_generation(store, previous, force, device, on_progress)


def discard_generations(directory: Path | str) -> Migration:
    """Delete the previous generation, and that of an unfinished migration."""
    with _lock_for_migration(directory) as store:
        with store.begin_write() as transaction:
            transaction.generations.retire("previous")
            transaction.generations.retire("next")
        return _finish_migration(store, switched=False)


@contextmanager
def _lock_for_migration(directory: Path | str) -> Iterator[Store]:
    with Store(directory) as store:
        try:
            lock = store.create_lock("bundles").acquire(blocking=False)
        except Timeout:
            raise StoreError(f"Another migration of {directory} is running.") from None
        with lock:
            yield store


def _switch_generation(
    store: Store, target: Generation, force: bool, device: Device, on_progress: OnProgress | None
) -> Migration:
    with store.begin_read() as transaction:
        live = transaction.generations.get_live()
    if live == target:
        return _finish_migration(store, switched=False)
    encoder = Encoder(store.open_bundle(target.bundle), device, bulk=True)
    pipeline, encoded_count = Pipeline(store, target, encoder, on_progress), 0
    can_copy = _uses_same_graphs(store, live, encoder)
    while True:  # Other writers continue meanwhile, so catch up until a transaction finds nothing to do.
        with store.begin_read() as transaction:
            outdated = [
                source
                for source in _list_outdated(transaction, live, target)
                if source.version not in pipeline.failures
            ]
            captions = sorted(transaction.captions.read_texts(live.id))
        if can_copy:
            _copy_sources(store, outdated, live, target)
        else:
            encoded_count += _encode_sources(pipeline, outdated, live)
        replace_captions(store, target, encoder, captions, on_progress)
        refresh_segments(store, target)
        with store.begin_write() as transaction:
            if transaction.generations.get_live() != live:
                raise StoreError(f"The index {store.directory} was replaced during the migration.")
            remaining = [source.version for source in _list_outdated(transaction, live, target)]
            has_all_captions = transaction.captions.read_texts(live.id) == transaction.captions.read_texts(
                target.id
            )
            if pipeline.failures.keys() >= set(remaining) and has_all_captions:
                if switched := force or not remaining:
                    transaction.generations.promote(target)
                break
    failed = [FailedSource.create(version.path.name, pipeline.failures[version]) for version in remaining]
    return _finish_migration(store, switched=switched, encoded=encoded_count, failed=failed)


def _uses_same_graphs(store: Store, live: Generation, encoder: Encoder) -> bool:
    """Whether `encoder` has the live generation's weights and precision, so that its embeddings can be copied."""
    with suppress(ModelError):
        manifest = store.open_bundle(live.bundle).manifest
        return (
            manifest.id == encoder.manifest.id
            and select_precision(manifest.precisions, cuda=encoder.cuda) == encoder.precision
        )
    return False


def _list_outdated(transaction: Transaction, live: Generation, target: Generation) -> list[StoredSource]:
    """The live sources whose current version `target` does not have."""
    in_target = transaction.sources.read_by_key(target.id)
    return [
        source
        for source in transaction.sources.read_by_key(live.id).values()
        if not source.version.is_stored_in(in_target)
    ]


def _encode_sources(pipeline: Pipeline, sources: list[StoredSource], live: Generation) -> int:
    """Return the number of sources written. Those that another writer has changed meanwhile are skipped."""
    written_count = 0
    with closing(pipeline.iter_batches([source.version for source in sources])) as batches:
        for batch in batches:
            with pipeline.store.begin_write() as transaction:
                is_same_index = transaction.generations.get_live() == live
                current = transaction.sources.read_by_key(live.id, (source.version.key for source in batch))
                for source in batch:
                    if is_same_index and source.version.is_stored_in(current):
                        source.write(transaction, pipeline.generation)
                        written_count += 1
    return written_count


def _copy_sources(store: Store, sources: list[StoredSource], live: Generation, target: Generation) -> None:
    for keys in _iter_key_batches(sources):
        with store.begin_write() as transaction:
            for key, source in transaction.sources.read_by_key(live.id, keys).items():
                transaction.write_source(target.id, source, transaction.tiles.iter_source_tiles(live.id, key))


def _iter_key_batches(sources: Iterable[StoredSource]) -> Iterator[list[str]]:
    """Batches small enough that a transaction on one does not block other writers for long."""
    keys, tile_count = [], 0
    for source in sources:
        keys.append(source.version.key)
        if (tile_count := tile_count + source.metadata.tile_count) >= _TILES_PER_TRANSACTION:
            yield keys
            keys, tile_count = [], 0
    yield keys


def _delete_retired_generations(store: Store) -> None:
    with store.begin_read() as transaction:
        retired = {
            row_id: transaction.sources.read_by_key(row_id)
            for row_id in transaction.generations.list_retired_ids()
        }
    for generation_id, sources in retired.items():
        for keys in _iter_key_batches(sources.values()):
            with store.begin_write() as transaction:
                transaction.sources.delete(keys, generation_id)
        with store.begin_write() as transaction:
            transaction.generations.delete(generation_id)
    with store.begin_read() as transaction:
        bundles_in_use = {generation.bundle for generation in transaction.generations.get_by_role().values()}
    delete_unused(store.directory / BUNDLES, ID_PATTERN, bundles_in_use)


def _finish_migration(
    store: Store, *, switched: bool, encoded: int = 0, failed: Sequence[FailedSource] = ()
) -> Migration:
    _delete_retired_generations(store)
    with store.begin_read() as transaction:
        live = transaction.generations.get_live()
        tile_count = transaction.sources.count_totals(live.id).tiles
    refresh_segments(store, live)
    store.reclaim_space()
    model = store.open_bundle(live.bundle).manifest.model
    return Migration(model=model, switched=switched, encoded=encoded, tiles=tile_count, failed=list(failed))
