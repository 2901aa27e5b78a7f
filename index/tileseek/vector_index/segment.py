"""A segment: a range of a gallery's rows, as a vector index with filter columns."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tileseek.checksums import CacheMode, get_checksums
from tileseek.encoders.bundle import Manifest
from tileseek.store.embeddings import unpack_embeddings
from tileseek.store.galleries import GalleryChunk
from tileseek.store.layout import SEGMENTS
from tileseek.store.segments import SegmentRecord
from tileseek.types import Floats, Mask, RowIds
from tileseek.vector_index.base import VectorIndex
from tileseek.vector_index.faiss_index import FlatIndex, get_index_class
from tileseek.vector_index.filter_columns import FilterColumns

NAME_PATTERN = "(tiles|captions)-[0-9a-f]{12}"


class Candidates(NamedTuple):
    row_ids: RowIds
    upper_bound: float
    """Of the inner product of any matching row that is not among them; -inf if there is none."""


class Segment(NamedTuple):
    """Immutable, so it may contain rows that the store has deleted since."""

    vectors: VectorIndex
    columns: FilterColumns

    @classmethod
    def create_empty(cls, manifest: Manifest) -> Segment:
        return cls(FlatIndex.create(get_index_dimension(manifest)), FilterColumns.concatenate([]))

    @classmethod
    def load(cls, directory: Path, record: SegmentRecord, *, memory_mapped: bool = True) -> Segment:
        segment = cls(
            get_index_class(record.kind).load(directory, memory_mapped=memory_mapped),
            FilterColumns.load(directory),
        )
        segment.vectors.verify(segment.row_count)
        return segment

    @property
    def row_count(self) -> int:
        return len(self.columns.row_ids)

    def count_matches(self, mask: Mask | None) -> int:
        return self.row_count if mask is None else int(np.count_nonzero(mask))

    def save(self, directory: Path, chunks: Iterable[GalleryChunk], manifest: Manifest) -> int:
        """Write the segment with `chunks` appended, and return its row count. It is unusable afterwards."""
        directory.mkdir()
        columns = [self.columns]
        self.vectors.save(directory, _split_chunks(chunks, manifest, columns))
        FilterColumns.save_concatenated(directory, columns)
        return len(self.vectors)

    def copy_with(self, chunks: Iterable[GalleryChunk], manifest: Manifest) -> Segment:
        """A copy of a flat segment, in memory, with `chunks` appended."""
        assert isinstance(self.vectors, FlatIndex)
        columns = [self.columns]
        vectors = self.vectors.copy_with(_split_chunks(chunks, manifest, columns))
        return Segment(vectors, FilterColumns.concatenate(columns))

    def find_candidates(
        self, query: Floats, count: int, mask: Mask | None, nprobe_multiplier: int = 1
    ) -> Candidates:
        """The `count` rows of `mask` that are nearest to `query` (D,), approximately for a compressed index."""
        row_ids = self.columns.row_ids
        if self.count_matches(mask) <= count:
            return Candidates(row_ids if mask is None else row_ids[mask], -math.inf)
        ((positions, scores),) = self.vectors.search(query[None], count, mask, nprobe_multiplier)
        return Candidates(row_ids[positions], float(scores[-1]) if len(scores) == count else 1.0)


def get_index_dimension(manifest: Manifest) -> int:
    """With hubness correction, the bias is a further dimension, padded to a pair for product quantization."""
    return manifest.dimension + 2 * manifest.hubness


def build_index_vectors(global_vectors: Floats, biases: Floats | float, manifest: Manifest) -> Floats:
    """(N, index dimension). For a query, `biases` is the weight of a row's bias relative to its global score."""
    vectors = np.zeros((len(global_vectors), get_index_dimension(manifest)), np.float32)
    vectors[:, : manifest.dimension] = global_vectors
    if manifest.hubness:
        vectors[:, manifest.dimension] = biases
    return vectors


def get_segment_directory(index_directory: Path, name: str) -> Path:
    return index_directory / SEGMENTS / name


def compute_segment_checksum(directory: Path, cache_mode: CacheMode) -> str:
    names = sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))
    return hashlib.sha256("".join(get_checksums(directory, names, cache_mode).values()).encode()).hexdigest()


def is_segment_intact(index_directory: Path, record: SegmentRecord, cache_mode: CacheMode) -> bool:
    try:
        return (
            compute_segment_checksum(get_segment_directory(index_directory, record.name), cache_mode)
            == record.checksum
        )
    except FileNotFoundError, NotADirectoryError:
        return False


def _split_chunks(
    chunks: Iterable[GalleryChunk], manifest: Manifest, columns: list[FilterColumns]
) -> Iterator[Floats]:
    """Yield each chunk's index vectors, and append its filter columns to `columns`."""
    for chunk in chunks:
        columns.append(FilterColumns.from_chunk(chunk))
        embeddings = unpack_embeddings(chunk.embeddings, manifest)
        yield build_index_vectors(embeddings.global_vectors, embeddings.biases, manifest)
