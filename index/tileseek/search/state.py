"""What a reader keeps in memory for one revision of an index."""

import logging
from dataclasses import dataclass

from tileseek.encoders.encoder import Encoder
from tileseek.store.database import Store
from tileseek.store.embeddings import Gallery
from tileseek.store.generations import Generation
from tileseek.store.segments import SegmentRecord
from tileseek.store.sources import Totals
from tileseek.store.transaction import Transaction
from tileseek.vector_index.segment import Segment, get_segment_directory, is_segment_intact

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GalleryState:
    record: SegmentRecord | None
    base: Segment
    """Memory-mapped from disk."""
    tail: Segment
    """The rows after the base's watermark, up to `last_row_id`."""
    last_row_id: int


@dataclass(frozen=True)
class IndexState:
    file_id: tuple[int, int]
    revision: tuple[str, int]
    generation: Generation
    encoder: Encoder
    totals: Totals
    galleries: dict[Gallery, GalleryState]


def load_gallery(
    store: Store,
    transaction: Transaction,
    generation: Generation,
    gallery: Gallery,
    encoder: Encoder,
    previous: GalleryState | None,
) -> GalleryState:
    """The gallery as `transaction` sees it. It reuses `previous`, from an earlier revision of the database."""
    record = transaction.segments.read_record(generation.id, gallery)
    if previous is None or previous.record != record:
        empty = Segment.create_empty(encoder.manifest)
        previous = GalleryState(record, empty, empty, 0)
        if record and (base := _load_segment(store, record, gallery)):
            if encoder.cuda:
                base.vectors.copy_to_gpu()
            previous = GalleryState(record, base, empty, record.watermark)
    table = transaction.get_gallery(gallery)
    last_row_id = table.get_last_row_id()
    if last_row_id <= previous.last_row_id:
        return previous
    tail = previous.tail.copy_with(table.iter_chunks(generation.id, previous.last_row_id), encoder.manifest)
    return GalleryState(record, previous.base, tail, last_row_id)


def _load_segment(store: Store, record: SegmentRecord, gallery: Gallery) -> Segment | None:
    """None if it is damaged, or a writer has just replaced it. Its rows are then read from the database."""
    try:
        if is_segment_intact(store.directory, record, store.checksum_cache_mode):
            return Segment.load(get_segment_directory(store.directory, record.name), record)
        reason = "it is missing or its checksum differs"
    except (RuntimeError, OSError, ValueError, EOFError) as error:
        reason = str(error)
    _log.warning(
        "Reading the %s from the database instead of the FAISS index %s: %s", gallery, record.name, reason
    )
    return None
