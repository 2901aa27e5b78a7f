"""Writing synthetic sources directly to a store."""

from tileseek.store.sources import SourceMetadata, SourceVersion, StoredSource
from tileseek.vector_index.builder import refresh_segments


def write_synthetic_source(transaction, location, tiles, timestamp=None):
    path, tiles = transaction.registry.register(location), list(tiles)
    (key,) = transaction.sources.allocate_keys([path])
    source = StoredSource(
        SourceVersion(key, path, "", "", "{}"), SourceMetadata("{}", 1, 1, timestamp, len(tiles))
    )
    transaction.write_source(transaction.generations.get_live().id, source, tiles)


def delete_sources_at(store, locations):
    with store.begin_write() as transaction:
        sources = transaction.sources.read_all_generations()
        transaction.sources.delete(
            version.key for version, *_ in sources if version.path.location in locations
        )


def refresh_live_segments(store):
    """Return the record of the tiles' segment."""
    with store.begin_read() as transaction:
        live = transaction.generations.get_live()
    refresh_segments(store, live)
    with store.begin_read() as transaction:
        return transaction.segments.read_record(live.id, "tiles")
