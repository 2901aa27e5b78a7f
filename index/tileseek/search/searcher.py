"""Searching one consistent state of an index."""

import hashlib
import time
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

import numpy as np

from tileseek.encoders.encoder import Embeddings
from tileseek.encoders.similarity import compute_local_factors
from tileseek.errors import InvalidRequestError
from tileseek.search.filters import TileFilter, compute_combined_mask, create_filters
from tileseek.search.options import MAX_K, SearchOptions, check_query_text
from tileseek.search.overlap import OverlapFilter
from tileseek.search.ranking import Query, Ranker, ScoredRow
from tileseek.search.relevance_feedback import FeedbackSearchOptions, build_rocchio_query
from tileseek.search.results import CaptionHit, Results, Scores, TileHit
from tileseek.search.state import IndexState
from tileseek.store.embeddings import Gallery, unpack_embeddings
from tileseek.store.tiles import StoredTile
from tileseek.store.transaction import Transaction
from tileseek.types import Pixels


class Searcher:
    """From `Index.open_searcher()`. A query that it encodes is valid only for its own model."""

    def __init__(self, transaction: Transaction, state: IndexState) -> None:
        self.transaction, self.state = transaction, state
        self.encoder, self.manifest = state.encoder, state.encoder.manifest
        self._start_time = time.perf_counter()

    def encode_text(self, text: str) -> Query:
        return self.encode_texts([text])[0]

    def encode_texts(self, texts: Sequence[str], *, bulk: bool = False) -> list[Query]:
        """With `bulk`, it uses one core, for a caller that runs several batches in parallel."""
        tokens = [self.encoder.tokenizer(check_query_text(text)) for text in texts]
        queries: dict[int, Query] = {}
        for indices, token_ids in self.encoder.iter_token_batches([entry.ids for entry in tokens]):
            queries.update(
                zip(
                    indices,
                    self._create_queries(self.encoder.encode_tokens(token_ids, bulk=bulk)),
                    strict=True,
                )
            )
        return [
            queries[index]._replace(truncated=entry.truncated, text_weight=1)
            for index, entry in enumerate(tokens)
        ]

    def encode_image(self, pixels: Pixels) -> Query:
        """pixels: (S, S, 3), at the model's image size."""
        return self.encode_images(pixels[None])[0]

    def encode_images(self, pixels: Pixels) -> list[Query]:
        """pixels: (B, S, S, 3)."""
        return self._create_queries(self.encoder.encode_images(pixels))

    def read_tile_query(self, tile_id: str) -> Query:
        """From the tile's stored embedding, so neither the model nor the source is needed."""
        blobs = self.transaction.get_gallery("tiles").read_embeddings([self.read_tile(tile_id).row_id])
        embeddings = unpack_embeddings(blobs.values(), self.manifest)
        return Query(embeddings.global_vectors[0], embeddings.local_factors[0])

    def read_tile(self, tile_id: str) -> StoredTile:
        return self.transaction.tiles.read_by_id(self.state.generation.id, tile_id)

    def compute_extent(self) -> tuple[float, float, float, float] | None:
        """The bounding box of all footprints, or None. Deleted tiles count until their segment is rebuilt."""
        gallery = self.state.galleries["tiles"]
        parts = [segment.columns for segment in (gallery.base, gallery.tail) if segment.row_count]
        minima = np.array([(np.fmin.reduce(part.west), np.fmin.reduce(part.south)) for part in parts])
        maxima = np.array([(np.fmax.reduce(part.east), np.fmax.reduce(part.north)) for part in parts])
        if np.isnan(minima).all():
            return None
        (west, south), (east, north) = np.nanmin(minima, axis=0).tolist(), np.nanmax(maxima, axis=0).tolist()
        crosses_antimeridian = any((part.west > part.east).any() for part in parts)
        return (-180.0, south, 180.0, north) if crosses_antimeridian else (west, south, east, north)

    def search_with_feedback(
        self, options: FeedbackSearchOptions, *, text: Query | None = None, image: Query | None = None
    ) -> Results[TileHit]:
        """Search tiles by any combination of `text`, `image` and the examples in `options`, which are excluded."""
        like, unlike = dict.fromkeys(options.like), dict.fromkeys(options.unlike)
        if not (like or unlike or (text and image)) and (single_query := text or image):
            return self.search_tiles(single_query, options)
        if not like.keys().isdisjoint(unlike):
            raise InvalidRequestError("A tile cannot be in both `like` and `unlike`.")
        positives = [*map(self.read_tile_query, like), *([image] if image else [])]
        query = build_rocchio_query(
            text, positives, [*map(self.read_tile_query, unlike)], self.manifest.local
        )
        return self.search_tiles(query, options, excluded_ids=like | unlike)

    def search_tiles(
        self, query: Query, options: SearchOptions, excluded_ids: Collection[str] = ()
    ) -> Results[TileHit]:
        """With `options.distinct`, tiles that mostly overlap one of `excluded_ids` are excluded too."""
        filters = create_filters(options)
        excluded_tiles = [self.read_tile(tile_id) for tile_id in excluded_ids]

        def select_hits(rows: Iterator[ScoredRow]) -> list[tuple[ScoredRow, StoredTile]]:
            hits: list[tuple[ScoredRow, StoredTile]] = []
            overlap_filter = OverlapFilter(excluded_tiles)
            for row, tile in self._attach_tiles(rows, options.k):
                if (excluded_ids and tile.id in excluded_ids) or not all(
                    entry.matches_tile(tile) for entry in filters
                ):
                    continue
                if options.distinct and overlap_filter.is_suppressed(tile):
                    continue
                overlap_filter.add_tile(tile)
                hits.append((row, tile))
                if len(hits) == options.k:
                    break
            return hits

        hits = self._create_ranker("tiles", query, options, filters).find_top_k(select_hits)
        return self._create_results(
            [TileHit.from_tile(tile, **_get_scores(row)) for row, tile in hits], query, options
        )

    def search_captions(self, query: Query, options: SearchOptions) -> Results[CaptionHit]:
        if create_filters(options):
            raise InvalidRequestError(
                "Captions have no footprint or date; those filters need the target `tiles`."
            )
        ranker = self._create_ranker("captions", query, options, [])
        rows = ranker.find_top_k(lambda rows: [(row, row.row_id) for row in islice(rows, options.k)])
        texts = self.transaction.captions.read_texts_by_row_id(row_id for _, row_id in rows)
        hits = [
            CaptionHit(id=_compute_caption_id(texts[row_id]), text=texts[row_id], **_get_scores(row))
            for row, row_id in rows
        ]
        return self._create_results(hits, query, options)

    def _create_queries(self, embeddings: Embeddings) -> list[Query]:
        factors = compute_local_factors(embeddings.local_vectors, self.manifest.local)
        return [Query(*vectors) for vectors in zip(embeddings.global_vectors, factors, strict=True)]

    def _attach_tiles(
        self, rows: Iterator[ScoredRow], batch_size: int
    ) -> Iterator[tuple[ScoredRow, StoredTile]]:
        """Read the rows' tiles lazily, in batches that double from `batch_size`."""
        while batch := list(islice(rows, batch_size)):
            yield from zip(
                batch, self.transaction.tiles.read_by_row_id([row.row_id for row in batch]), strict=True
            )
            batch_size = min(2 * batch_size, MAX_K)

    def _get_alpha(self, options: SearchOptions) -> float:
        return self.manifest.alpha if options.alpha is None else options.alpha

    def _create_ranker(
        self, gallery: Gallery, query: Query, options: SearchOptions, filters: list[TileFilter]
    ) -> Ranker:
        state = self.state.galleries[gallery]
        segments = [
            (segment, compute_combined_mask(filters, segment.columns)) for segment in (state.base, state.tail)
        ]
        bias_weight = query.text_weight if gallery == "tiles" else 1
        return Ranker(
            self.transaction.get_gallery(gallery),
            self.manifest,
            segments,
            query,
            self._get_alpha(options),
            bias_weight,
            options,
        )

    def _create_results[Hit: Scores](
        self, hits: list[Hit], query: Query, options: SearchOptions
    ) -> Results[Hit]:
        return Results(
            hits,
            alpha=self._get_alpha(options),
            took_ms=round(1000 * (time.perf_counter() - self._start_time), 2),
            truncated=query.truncated,
            undated=self.state.totals.undated_tiles if options.datetime else None,
        )


def _get_scores(row: ScoredRow) -> dict[str, float]:
    return {
        "score": row.score,
        "global_score": row.global_score,
        "local_score": row.local_score,
        "bias": row.bias,
    }


def _compute_caption_id(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
