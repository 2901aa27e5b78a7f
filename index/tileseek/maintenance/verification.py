"""Checking the integrity of an index."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from tileseek.encoders.bundle import Manifest
from tileseek.encoders.encoder import Encoder
from tileseek.encoders.tokenizer import pad_token_ids
from tileseek.errors import TileseekError
from tileseek.store.database import Store
from tileseek.store.embeddings import GALLERIES, Gallery, is_valid_size, pack_embeddings, unpack_embeddings
from tileseek.store.generations import Generation
from tileseek.store.transaction import Transaction
from tileseek.vector_index.builder import refresh_segments
from tileseek.vector_index.segment import Segment, get_segment_directory, is_segment_intact

_REBUILD_HINT = "Run `tileseek verify --rebuild`."
_MAX_NORM_ERROR = 0.01


def verify_index(directory: Path | str, *, rebuild: bool = False) -> list[str]:
    """Return a message for each problem. With `rebuild`, the FAISS indexes are first rebuilt from the database."""
    with Store(directory) as store:
        with store.begin_read() as transaction:
            if corruption := transaction.list_corrupt_pages():
                return [f"The database is damaged: {text}" for text in corruption]
            generations = transaction.generations.get_by_role()
        for generation in generations.values() if rebuild else ():
            refresh_segments(store, generation, "rebuild")
        with _lock_segments(store), store.begin_read() as transaction:
            problems = list(transaction.iter_inconsistencies())
            for role, generation in transaction.generations.get_by_role().items():
                try:
                    problems += (
                        f"In the {role} generation, {text}"
                        for text in _check_generation(store, transaction, generation)
                    )
                except TileseekError as error:
                    problems.append(str(error))
            return problems


def verify_checksums(directory: Path | str) -> list[str]:
    """The part of `verify_index` that hashes the live bundle and FAISS files; it does not scan the database."""
    with Store(directory) as store, _lock_segments(store), store.begin_read() as transaction:
        live = transaction.generations.get_live()
        try:
            store.open_bundle(live.bundle).verify(use_cache=False)
        except TileseekError as error:
            return [str(error)]
        problems = (_check_segment_checksum(store, transaction, live, gallery) for gallery in GALLERIES)
        return [f"In the live generation, {problem}" for problem in problems if problem]


def _lock_segments(store: Store) -> AbstractContextManager[object]:
    """Keep a segment from being replaced while it is checked."""
    is_writable = os.access(store.directory, os.W_OK) and not store.is_published
    return store.create_lock("faiss") if is_writable else nullcontext()


def _check_generation(store: Store, transaction: Transaction, generation: Generation) -> Iterator[str]:
    bundle = store.open_bundle(generation.bundle)
    bundle.verify(use_cache=False)
    encoder, size = Encoder(bundle), bundle.manifest.image_size
    pack_embeddings(
        encoder.encode_images(np.zeros((1, size, size, 3), np.uint8)),
        bundle.manifest.local,
        "tiles",
        encoder.hubness,
    )
    encoder.encode_tokens(pad_token_ids([encoder.tokenizer("harbour").ids]))
    for gallery in GALLERIES:
        yield from _check_gallery(store, transaction, generation, gallery, bundle.manifest)


def _check_gallery(
    store: Store, transaction: Transaction, generation: Generation, gallery: Gallery, manifest: Manifest
) -> Iterator[str]:
    table = transaction.get_gallery(gallery)
    sizes = table.list_embedding_sizes(generation.id)
    if len(sizes) > 1 or not all(is_valid_size(size, manifest) for size in sizes):
        yield f"some {gallery} have vectors of the wrong size."
        return
    invalid_norm_count = 0
    for chunk in table.iter_chunks(generation.id):
        norms = np.linalg.norm(unpack_embeddings(chunk.embeddings, manifest).global_vectors, axis=1)
        invalid_norm_count += int(np.count_nonzero(np.abs(norms - 1) > _MAX_NORM_ERROR))
    if invalid_norm_count:
        yield f"{invalid_norm_count} {gallery} have damaged vectors."
    if problem := _check_segment_checksum(store, transaction, generation, gallery):
        yield problem
    # Without a record, searches read every row from the database until an update builds the segment.
    elif record := transaction.segments.read_record(generation.id, gallery):
        row_ids = table.list_row_ids(generation.id)
        segment = Segment.load(get_segment_directory(store.directory, record.name), record)
        if not np.isin(row_ids[row_ids <= record.watermark], segment.columns.row_ids).all():
            yield f"the FAISS index lacks some {gallery}. {_REBUILD_HINT}"


def _check_segment_checksum(
    store: Store, transaction: Transaction, generation: Generation, gallery: Gallery
) -> str | None:
    record = transaction.segments.read_record(generation.id, gallery)
    if record is None or is_segment_intact(store.directory, record, "off"):
        return None
    hint = "Publish the index again." if store.is_published else _REBUILD_HINT
    return f"the FAISS index {record.name} is missing or damaged (checksum mismatch). {hint}"
