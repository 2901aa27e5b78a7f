"""A large synthetic index of distinct mixtures of real embeddings, and its exact top 10 by brute force."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import get_memory_megabytes
from tileseek import Index
from tileseek.encoders.encoder import Embeddings
from tileseek.geo.footprint import Footprint
from tileseek.geo.window import Window
from tileseek.store.database import Store
from tileseek.store.embeddings import pack_embeddings, unpack_embeddings
from tileseek.store.sources import SourceMetadata, SourceVersion, StoredSource
from tileseek.store.tiles import EncodedTile
from tileseek.vector_index.builder import refresh_segments

_TILES_PER_SOURCE = 1000
_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * 0.002
_NO_FOOTPRINT = np.full((4, 2), np.nan).tobytes()


def add_synthetic_tiles(index_directory: Path, count: int) -> float:
    """Add `count` tiles, each a mixture of three real ones, and return the process's peak memory in MB.

    Longitudes are uniformly distributed, and similar tiles have similar longitudes.
    """
    store, rng = Store(index_directory), np.random.default_rng(0)
    with store.begin_read() as transaction:
        live = transaction.generations.get_live()
        blobs = [
            blob
            for chunk in transaction.get_gallery("tiles").iter_chunks(live.id)
            for blob in chunk.embeddings
        ]
    embeddings = unpack_embeddings(blobs, store.open_bundle(live.bundle).manifest)
    real_vectors = np.concatenate([embeddings.global_vectors[:, None], embeddings.local_factors], axis=1)
    # The sign of a singular vector is arbitrary.
    real_vectors[:, 1] *= np.sign(real_vectors[:, 1] @ real_vectors[0, 1])[:, None]
    centered = real_vectors[:, 0] - real_vectors[:, 0].mean(axis=0)
    real_vectors = real_vectors[np.argsort(centered @ np.linalg.svd(centered, full_matrices=False)[2][0])]
    for source in range(count // _TILES_PER_SOURCE):
        component_indices = rng.integers(len(real_vectors), size=(_TILES_PER_SOURCE, 3))
        weights = -np.sort(-rng.dirichlet([1, 1, 1], _TILES_PER_SOURCE))
        mixed = np.einsum("np,npvd->nvd", weights.astype(np.float32), real_vectors[component_indices])
        mixed /= np.linalg.norm(mixed, axis=2, keepdims=True)
        longitudes = (
            359.9 * (component_indices[:, 0] + rng.random(_TILES_PER_SOURCE)) / len(real_vectors) - 180
        )
        corners = np.stack([longitudes, rng.uniform(-60, 60, _TILES_PER_SOURCE)], axis=1)
        vectors = pack_embeddings(Embeddings(mixed[:, 0], mixed[:, 1:]), "tokens", "tiles")
        tiles = (
            EncodedTile(
                Window(224 * tile_index, 0, 224, 224),
                Footprint.from_ring(ring).to_bytes(),
                vectors[tile_index],
            )
            for tile_index, ring in enumerate((corners[:, None] + _SQUARE).tolist())
        )
        with store.begin_write() as transaction:
            version = SourceVersion(
                f"{source:020x}", transaction.registry.register(f"/synthetic/{source}"), "", "", "{}"
            )
            metadata = SourceMetadata("{}", 224 * _TILES_PER_SOURCE, 224, None, _TILES_PER_SOURCE)
            transaction.write_source(live.id, StoredSource(version, metadata), tiles)
    refresh_segments(store, live)
    store.reclaim_space()
    store.close()
    return get_memory_megabytes(os.getpid(), "VmHWM")


def compute_exact_top_ids(
    index_directory: Path, texts: Sequence[str], longitude_limits: Sequence[float | None]
) -> list[list[list[str]]]:
    """Return the top 10 ids by limit and text, among tiles with a vertex within ± that longitude (None: all tiles).

    This makes one pass over the store, and shares no ranking code with search.
    """
    with Index.open(index_directory) as index, index.open_searcher() as searcher:
        queries, alpha = [searcher.encode_text(text) for text in texts], searcher.manifest.alpha
        query_vectors = np.stack([query.global_vector for query in queries])
        words = np.concatenate([query.factors for query in queries])
        starts = np.cumsum([0, *(len(query.factors) for query in queries[:-1])])
        top_by_limit: list[list[list[tuple[float, int]]]] = [
            [[(-np.inf, 0)] * 10 for _ in texts] for _ in longitude_limits
        ]
        for chunk in searcher.transaction.get_gallery("tiles").iter_chunks(searcher.state.generation.id):
            rows, footprints = chunk.row_ids, [footprint or _NO_FOOTPRINT for footprint in chunk.footprints]
            global_vectors, factors, _ = unpack_embeddings(chunk.embeddings, searcher.manifest)
            local_scores = np.sqrt(np.add.reduceat(np.square(factors[:, 0] @ words.T), starts, axis=1))
            scores = alpha * (global_vectors @ query_vectors.T) + (1 - alpha) * local_scores
            distances = np.abs(np.frombuffer(b"".join(footprints)).reshape(-1, 4, 2)[..., 0]).min(axis=1)
            for limit, top_by_text in zip(longitude_limits, top_by_limit, strict=True):
                candidate_mask = scores > np.array([top[-1][0] for top in top_by_text])
                if limit is not None:
                    candidate_mask[~(distances <= limit)] = False
                for text_index in np.flatnonzero(candidate_mask.any(axis=0)):
                    candidates = [
                        (scores[row_index, text_index], rows[row_index])
                        for row_index in np.flatnonzero(candidate_mask[:, text_index])
                    ]
                    top_by_text[text_index] = sorted(top_by_text[text_index] + candidates, reverse=True)[:10]
        return [
            [
                [
                    tile.id
                    for tile in searcher.transaction.tiles.read_by_row_id([row for _, row in top if row])
                ]
                for top in top_by_text
            ]
            for top_by_text in top_by_limit
        ]
