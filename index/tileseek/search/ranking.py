"""Top-k ranking: candidates from the vector index by global score and bias, rescored with the fused score."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tileseek.cancellation import raise_if_cancelled
from tileseek.encoders.bundle import Manifest
from tileseek.encoders.similarity import compute_local_scores, fuse_scores
from tileseek.search.options import SearchOptions
from tileseek.store.embeddings import unpack_embeddings
from tileseek.store.galleries import GalleryTable
from tileseek.types import Floats, Mask, RowIds
from tileseek.vector_index.segment import Segment, build_index_vectors

_MIN_CANDIDATES = 48
_MAX_CANDIDATES = 20_000
_CANDIDATE_GROWTH_FACTOR = 4
_MAX_DIRECTLY_SCORED_MATCHES = 500
_CHUNK_ROWS = 2048
_MAX_BIAS_WEIGHT = 2.0


class Query(NamedTuple):
    global_vector: Floats
    """(D,), unit length."""
    factors: Floats
    """(L, D), from `local_factors`."""
    truncated: bool = False
    text_weight: float = 0
    """The weight of a text's vector in `global_vector`. A bias applies only to scores between a text and an image."""


class ScoredRow(NamedTuple):
    row_id: int
    score: float
    global_score: float
    local_score: float
    bias: float


@dataclass(frozen=True)
class Ranker:
    table: GalleryTable
    manifest: Manifest
    segments: Sequence[tuple[Segment, Mask | None]]
    """Each with the mask of the rows that may pass the filters."""
    query: Query
    alpha: float
    bias_weight: float
    options: SearchOptions

    def find_top_k[Hit](
        self, select_hits: Callable[[Iterator[ScoredRow]], list[tuple[ScoredRow, Hit]]]
    ) -> list[tuple[ScoredRow, Hit]]:
        """`select_hits` takes scored rows, best first, and returns the first k that it accepts.

        The candidate count is multiplied by 4 until `alpha * upper_bound + (1 - alpha) * max(local_scores)`, plus any
        bias, is below the k-th fused score. So a low alpha, deleted rows and rejected rows cost time, not hits.
        """
        k, min_score = self.options.k, self.options.min_score
        match_count = sum(segment.count_matches(mask) for segment, mask in self.segments)
        has_few_matches = self.segments[0][1] is not None and match_count <= _MAX_DIRECTLY_SCORED_MATCHES
        count = match_count if self.options.exact or has_few_matches else max(_MIN_CANDIDATES, 3 * k)
        row_ids, scores, nprobe_multiplier = np.empty(0, np.int64), np.empty((3, 0), np.float32), 1
        index_bias_weight = 1 / max(self.alpha, 1 / _MAX_BIAS_WEIGHT)
        (index_query,) = build_index_vectors(
            self.query.global_vector[None], index_bias_weight * self.bias_weight, self.manifest
        )
        while True:
            raise_if_cancelled()
            results = [
                segment.find_candidates(index_query, count, mask, nprobe_multiplier)
                for segment, mask in self.segments
            ]
            candidates = np.concatenate([result.row_ids for result in results])
            new_row_ids, new_scores = self._score_rows(
                np.setdiff1d(candidates, row_ids) if len(row_ids) else candidates
            )
            row_ids, scores = (
                np.concatenate([row_ids, new_row_ids]),
                np.concatenate([scores, new_scores], axis=1),
            )
            hits = select_hits(self._iter_best_first(row_ids, scores))
            upper_bound = max(result.upper_bound for result in results)
            if upper_bound == -math.inf or (
                len(hits) == k and count * _CANDIDATE_GROWTH_FACTOR > _MAX_CANDIDATES
            ):
                return hits
            threshold = hits[-1][0].score if len(hits) == k else -math.inf if min_score is None else min_score
            unindexed_terms = (1 - self.alpha) * scores[1] + (1 - self.alpha * index_bias_weight) * scores[2]
            if len(row_ids) and self.alpha * upper_bound + unindexed_terms.max() < threshold:
                return hits
            count, nprobe_multiplier = count * _CANDIDATE_GROWTH_FACTOR, nprobe_multiplier * 2
            if count > _MAX_CANDIDATES:
                count = match_count

    def _score_rows(self, row_ids: RowIds) -> tuple[RowIds, Floats]:
        """The N rows that still exist, and their global scores, local scores and biases as (3, N)."""
        existing: list[int] = []
        scores = [np.empty((3, 0), np.float32)]
        for start in range(0, len(row_ids), _CHUNK_ROWS):
            raise_if_cancelled()
            if blobs := self.table.read_embeddings(row_ids[start : start + _CHUNK_ROWS].tolist()):
                embeddings = unpack_embeddings(blobs.values(), self.manifest)
                global_scores = np.vecdot(embeddings.global_vectors, self.query.global_vector)
                local = compute_local_scores(
                    self.query.factors, embeddings.local_factors, self.manifest.local
                )
                # Adding zero turns -0.0, from a negative bias with weight 0, into 0.0.
                scores.append(np.stack([global_scores, local, self.bias_weight * embeddings.biases + 0]))
                existing += blobs
        return np.array(existing, np.int64), np.concatenate(scores, axis=1)

    def _iter_best_first(self, row_ids: RowIds, scores: Floats) -> Iterator[ScoredRow]:
        fused = fuse_scores(scores[0], scores[1], self.alpha) + scores[2]
        order = np.lexsort((row_ids, -fused))
        if self.options.min_score is not None:
            order = order[fused[order].astype(np.float64) >= self.options.min_score]
        chunk_size = min(2 * self.options.k, _CHUNK_ROWS)
        for start in range(0, len(order), chunk_size):
            raise_if_cancelled()  # A geometry filter may reject most of the gallery.
            chunk = order[start : start + chunk_size]
            yield from map(
                ScoredRow,
                row_ids[chunk].tolist(),
                fused[chunk].tolist(),
                *scores[:, chunk].tolist(),
                strict=True,
            )
