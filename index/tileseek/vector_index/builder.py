"""Building the segments on disk from the store, and replacing those that are stale or damaged."""

import logging
import math
import uuid
from itertools import batched
from typing import Literal

import numpy as np

from tileseek.encoders.bundle import Manifest
from tileseek.files import delete_unused, write_atomically
from tileseek.store.database import Store
from tileseek.store.embeddings import GALLERIES, Gallery, unpack_embeddings
from tileseek.store.galleries import GalleryTable
from tileseek.store.generations import Generation
from tileseek.store.layout import SEGMENTS
from tileseek.store.segments import SegmentRecord
from tileseek.store.transaction import Transaction
from tileseek.types import Floats
from tileseek.vector_index.faiss_index import CompressedIndex, get_factory_string
from tileseek.vector_index.filter_columns import FilterColumns
from tileseek.vector_index.segment import (
    NAME_PATTERN,
    Segment,
    build_index_vectors,
    compute_segment_checksum,
    get_index_dimension,
    get_segment_directory,
    is_segment_intact,
)

MAX_FLAT_ROWS = 30_000
"""Up to here, an exact search takes about a millisecond."""

RefreshMode = Literal["stale", "compact", "rebuild"]
"""`stale` replaces a segment that is outdated or damaged. `compact` hashes every file, and also replaces one that
contains any deleted row. `rebuild` replaces and retrains all."""

_log = logging.getLogger(__name__)

_MAX_CHANGED_FRACTION = 0.1
_MAX_TAIL_ROWS = 20_000
_SAMPLES_PER_LIST = 40
_SAMPLE_CHUNK_ROWS = 4096


def compute_nlist(row_count: int) -> int:
    """0 for a flat index; otherwise the power of two nearest to √row_count."""
    return 0 if row_count <= MAX_FLAT_ROWS else int(2 ** round(math.log2(row_count) / 2))


def refresh_segments(store: Store, generation: Generation, mode: RefreshMode = "stale") -> None:
    with store.create_lock("faiss"):
        for gallery in GALLERIES:
            with store.begin_read() as transaction:
                if generation not in transaction.generations.get_by_role().values():
                    return
                old = None if mode == "rebuild" else transaction.segments.read_record(generation.id, gallery)
                if old and not is_segment_intact(
                    store.directory, old, "off" if mode == "compact" else "update"
                ):
                    _log.warning("Rebuilding the FAISS index of the %s, which is missing or damaged", gallery)
                    old = None
                added, deleted = (
                    _count_changes(transaction.get_gallery(gallery), generation, old) if old else (0, 0)
                )
                must_compact = mode == "compact" and deleted > 0
                if (
                    old
                    and not must_compact
                    and added <= _MAX_TAIL_ROWS
                    and added + deleted <= _MAX_CHANGED_FRACTION * old.size
                ):
                    continue
                keep_rows = bool(old and not must_compact and deleted <= _MAX_CHANGED_FRACTION / 2 * old.size)
                record = _build_segment(store, transaction, generation, gallery, old, keep_rows)
            with store.begin_write() as transaction:
                transaction.segments.write_record(generation.uid, gallery, record)
        with store.begin_read() as transaction:
            names_in_use = transaction.segments.list_names()
        delete_unused(store.directory / SEGMENTS, NAME_PATTERN, names_in_use)


def _count_changes(table: GalleryTable, generation: Generation, record: SegmentRecord) -> tuple[int, int]:
    """The numbers of rows added and deleted since the segment was built."""
    added = table.count_rows_after(generation.id, record.watermark)
    return added, record.size + added - table.count_rows(generation.id)


def _build_segment(
    store: Store,
    transaction: Transaction,
    generation: Generation,
    gallery: Gallery,
    old: SegmentRecord | None,
    keep_rows: bool,
) -> SegmentRecord:
    """A compressed segment reuses the training of `old` if that still fits, and with `keep_rows` its rows too."""
    manifest, table = store.open_bundle(generation.bundle).manifest, transaction.get_gallery(gallery)
    row_count = table.count_rows(generation.id)
    nlist = compute_nlist(row_count)
    kind, trained_on, watermark = get_factory_string(nlist, get_index_dimension(manifest)), row_count, 0
    no_columns = FilterColumns.concatenate([])
    if not nlist:
        segment = Segment.create_empty(manifest)
    elif (
        old
        and old.kind == kind
        and row_count < 2 * old.trained_on
        and is_segment_intact(store.directory, old, "off")
    ):
        segment = Segment.load(get_segment_directory(store.directory, old.name), old, memory_mapped=False)
        trained_on = old.trained_on
        if keep_rows:
            watermark = old.watermark
        else:
            assert isinstance(segment.vectors, CompressedIndex)
            segment.vectors.clear()
            segment = Segment(segment.vectors, no_columns)
    else:
        _log.info("Training a FAISS index (%s) for %d %s", kind, row_count, gallery)
        sample = _sample_vectors(table, generation, manifest, _SAMPLES_PER_LIST * nlist)
        segment = Segment(CompressedIndex.train(nlist, sample), no_columns)
    name = f"{gallery}-{uuid.uuid4().hex[:12]}"
    with write_atomically(get_segment_directory(store.directory, name)) as temporary:
        size = segment.save(temporary, table.iter_chunks(generation.id, watermark), manifest)
        checksum = compute_segment_checksum(temporary, "update")
    return SegmentRecord(name, kind, max(table.get_last_row_id(), watermark), size, trained_on, checksum)


def _sample_vectors(table: GalleryTable, generation: Generation, manifest: Manifest, count: int) -> Floats:
    row_ids = np.sort(np.random.default_rng(0).permutation(table.list_row_ids(generation.id))[:count])
    chunks = (
        unpack_embeddings(table.read_embeddings(chunk).values(), manifest)
        for chunk in batched(row_ids.tolist(), _SAMPLE_CHUNK_ROWS, strict=False)
    )
    return np.concatenate(
        [build_index_vectors(chunk.global_vectors, chunk.biases, manifest) for chunk in chunks]
    )
