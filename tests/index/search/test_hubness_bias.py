"""Hubness correction in an index: it is stored, searchable through FAISS, and not applied to image queries."""

import numpy as np
import pytest

from tests.support.store import refresh_live_segments, write_synthetic_source
from tileseek import Index, verify_index
from tileseek.encoders.bundle import HUBNESS, Bundle
from tileseek.encoders.encoder import Embeddings
from tileseek.encoders.hubness import Hubness
from tileseek.geo.window import Window
from tileseek.search.options import SearchOptions
from tileseek.search.ranking import Query
from tileseek.store.database import Store
from tileseek.store.embeddings import pack_embeddings
from tileseek.store.tiles import EncodedTile
from tileseek.vector_index import builder


def create_unit_vectors(seed, count):
    vectors = np.random.default_rng(seed).standard_normal((count, 64)).astype(np.float32)
    vectors[:, :4] *= 4  # Vectors along these axes are hubs.
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


GLOBAL_VECTORS, LOCAL_VECTORS, REFERENCE_VECTORS = (
    create_unit_vectors(0, 3000),
    create_unit_vectors(1, 3000),
    (create_unit_vectors(2, 50), create_unit_vectors(3, 70)),
)
CORRECTION = Hubness.fit(*REFERENCE_VECTORS, 20)


def compute_soft_maxima(images):
    return np.log(np.exp(20 * images.astype(float) @ REFERENCE_VECTORS[1].T).mean(axis=1)) / 20


BIASES = compute_soft_maxima(REFERENCE_VECTORS[0]).mean() - compute_soft_maxima(GLOBAL_VECTORS)


@pytest.fixture(scope="module", params=[10**6, 1000], ids=["flat", "compressed"])
def hubness_directory(request, tmp_path_factory, tiny_bundle):
    """An index with most tiles in the base segment and the rest in the tail."""
    directory = tmp_path_factory.mktemp("hubness")
    bundle_directory = tiny_bundle.copy_to(directory / "bundle", ["int8"]).directory
    np.savez(bundle_directory / HUBNESS, **CORRECTION.to_arrays())
    tiny_bundle.manifest.model_copy(update={"hubness": True, "precisions": {"int8": {}}}).write(
        bundle_directory
    )
    packed = pack_embeddings(
        Embeddings(GLOBAL_VECTORS, LOCAL_VECTORS[:, None]), "tokens", "tiles", CORRECTION
    )
    with (
        Store.create(directory / "index", Bundle.open(bundle_directory)) as store,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(builder, "MAX_FLAT_ROWS", request.param)
        for row_range in (range(2800), range(2800, 3000)):
            with store.begin_write() as transaction:
                tiles = (EncodedTile(Window(row, 0, 1, 1), None, packed[row]) for row in row_range)
                write_synthetic_source(transaction, f"/synthetic/{row_range.start}", tiles)
            refresh_live_segments(store)
    return directory / "index"


@pytest.mark.parametrize("alpha", [0.3, 0.9, 1])
@pytest.mark.parametrize("text_weight", [0, 0.6, 1])
def test_search_matches_brute_force(hubness_directory, alpha, text_weight):
    overlap_counts = []
    with Index.open(hubness_directory) as index, index.open_searcher() as searcher:
        for vector in create_unit_vectors(4, 20):
            query = Query(vector, vector[None], text_weight=text_weight)
            scores = (
                alpha * GLOBAL_VECTORS @ vector
                + (1 - alpha) * np.abs(LOCAL_VECTORS @ vector)
                + text_weight * BIASES
            )
            hits = searcher.search_tiles(query, SearchOptions(alpha=alpha))
            rows = [hit.window[0] for hit in hits]
            np.testing.assert_allclose([hit.score for hit in hits], scores[rows], atol=1e-4)
            np.testing.assert_allclose([hit.bias for hit in hits], text_weight * BIASES[rows], atol=1e-4)
            overlap_counts.append(len(set(rows) & set(np.argsort(-scores)[:10])))
    assert np.mean(overlap_counts) >= 9.8


def test_bias_applies_only_to_queries_with_text(hubness_directory):
    with Index.open(hubness_directory) as index:
        hits = index.search_text("ships")
        assert [hit.bias for hit in hits] == pytest.approx(BIASES[[hit.window[0] for hit in hits]], abs=1e-4)
        image_query_hits = index.search_similar(hits[0].id) + index.search_image(
            np.zeros((9, 9, 3), np.uint8), target="tiles"
        )
        assert {str(hit.bias) for hit in image_query_hits} == {"0.0"}
        assert all(hit.bias for hit in index.search_text("ships", like=[hits[0].id]))


def test_verification_detects_a_corrupt_hubness_file(hubness_directory):
    assert verify_index(hubness_directory) == []
    (file,) = hubness_directory.glob(f"bundles/*/{HUBNESS}")
    original_bytes = file.read_bytes()
    file.write_bytes(original_bytes[:100])
    problems = verify_index(hubness_directory)
    file.write_bytes(original_bytes)
    assert [f"checksum of {HUBNESS} differs" in problem for problem in problems] == [True]
