"""Synthetic tiles with vectors, footprints and dates, and a brute-force ranking of them."""

from datetime import UTC, datetime

import numpy as np
import shapely

from tests.support.store import write_synthetic_source
from tileseek.geo.footprint import Footprint
from tileseek.geo.window import Window
from tileseek.search.options import SearchOptions
from tileseek.search.ranking import Query
from tileseek.store.tiles import EncodedTile

SOURCE_COUNT, TILES_PER_SOURCE, DIMENSION = 120, 25, 64
SECONDS_PER_DAY = 86_400
START_TIMESTAMP = datetime(2024, 1, 1, tzinfo=UTC).timestamp()


class SyntheticTiles:
    """Diamond-shaped tiles around the antimeridian. Source n is n days into 2024; some have no footprint or date."""

    def __init__(self):
        rng = np.random.default_rng(0)
        centers = rng.standard_normal((30, 2, DIMENSION))
        vectors = centers[rng.integers(30, size=SOURCE_COUNT * TILES_PER_SOURCE)] + rng.standard_normal(
            (SOURCE_COUNT * TILES_PER_SOURCE, 2, DIMENSION)
        )
        self.quantized_vectors = np.rint(
            32767 * vectors / np.linalg.norm(vectors, axis=2, keepdims=True)
        ).astype("<i2")
        self.centers = rng.uniform((160, -20), (200, 20), (SOURCE_COUNT * TILES_PER_SOURCE, 2))
        self.source = np.arange(SOURCE_COUNT * TILES_PER_SOURCE) // TILES_PER_SOURCE
        self.has_footprint, self.has_date, self.is_live = (
            self.source % 7 > 0,
            self.source % 5 > 0,
            self.source % 11 > 0,
        )
        self.rings = self.centers[:, None] + np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
        self.diamonds = shapely.polygons(self.rings)

    def write(self, store, sources):
        with store.begin_write() as transaction:
            for source in sources:
                rows = np.flatnonzero(self.source == source)
                timestamp = (
                    START_TIMESTAMP + source * SECONDS_PER_DAY + 43_200 if self.has_date[rows[0]] else None
                )
                write_synthetic_source(
                    transaction, f"/synthetic/{source}", map(self._create_tile, rows), timestamp
                )

    def _create_tile(self, row):
        footprint = (
            Footprint.from_ring(self.rings[row].tolist()).to_bytes() if self.has_footprint[row] else None
        )
        return EncodedTile(Window(int(row) * 10, 0, 10, 10), footprint, self.quantized_vectors[row].tobytes())

    def find_top_k(self, query, alpha, k, mask=True):
        vectors = self.quantized_vectors / 32767
        local_scores = np.sqrt(((vectors[:, 1] @ query.factors.T) ** 2).sum(axis=1))
        scores = alpha * vectors[:, 0] @ query.global_vector + (1 - alpha) * local_scores
        order = np.argsort(-scores)
        rows = order[(self.is_live & mask)[order]][:k]
        return rows.tolist(), scores[rows]

    def get_intersection_mask(self, geometry):
        """`geometry` has longitudes from 0 to 360, so that no shape is split at the antimeridian."""
        return self.has_footprint & shapely.intersects(self.diamonds, geometry)


SYNTHETIC_TILES = SyntheticTiles()


def create_query(seed):
    vectors = np.random.default_rng(seed).standard_normal((4, DIMENSION)).astype(np.float32)
    vectors[0] += 4 * SYNTHETIC_TILES.quantized_vectors[seed, 0] / 32767
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return Query(vectors[0], vectors[1:] / np.float32(3**0.5))


def search_tiles(index, query, **options):
    with index.open_searcher() as searcher:
        return searcher.search_tiles(query, SearchOptions(**options))


def get_rows(hits):
    return [hit.window[0] // 10 for hit in hits]
