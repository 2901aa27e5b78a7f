"""Search by example tiles, batched text search, and context images."""

import numpy as np
import pytest
from PIL import Image

from tests.support.archives import read_tile_vectors, write_image
from tileseek import Index, update_index
from tileseek.errors import InvalidRequestError, NotFoundError


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory, tiny_bundle):
    scene_directory = tmp_path_factory.mktemp("examples")
    write_image(scene_directory / "scene.png", 0, (384, 256))
    options = {"tile_size": 64, "overlap": 0.75, "scales": (1,)}
    update_index(scene_directory / "index", scene_directory / "scene.png", bundle=tiny_bundle, **options)
    return scene_directory


@pytest.fixture(scope="module")
def index(scene_directory):
    with Index.open(scene_directory / "index", precision="fp32") as index:
        yield index


@pytest.fixture(scope="module")
def tile_ids(index):
    """The tile ids by window."""
    return {hit.window: hit.id for hit in index.search_text("all", 1000, distinct=False)}


TOP_LEFT, CENTER, BOTTOM_RIGHT = (0, 0, 64, 64), (160, 96, 64, 64), (320, 192, 64, 64)


@pytest.mark.parametrize(
    ("text", "like", "unlike", "weights"),
    [
        (None, [TOP_LEFT], [], {TOP_LEFT: 1}),
        (None, [TOP_LEFT, CENTER], [BOTTOM_RIGHT], {TOP_LEFT: 0.5, CENTER: 0.5, BOTTOM_RIGHT: -0.3}),
        (None, [], [BOTTOM_RIGHT], {BOTTOM_RIGHT: -1}),
        ("a road", [TOP_LEFT], [CENTER, BOTTOM_RIGHT], {TOP_LEFT: 1, CENTER: -0.15, BOTTOM_RIGHT: -0.15}),
        ("a road", [], [BOTTOM_RIGHT], {BOTTOM_RIGHT: -0.08}),
    ],
)
def test_feedback_scores_match_the_documented_formula(
    scene_directory, index, tile_ids, text, like, unlike, weights
):
    stored = {
        key[1:]: vectors.reshape(-1, 64)
        for key, vectors in read_tile_vectors(scene_directory / "index").items()
    }
    query_vector = sum(weight * stored[window][0] for window, weight in weights.items())
    weighted_factors = [(1 / len(like), stored[window][1:]) for window in like]
    if text:
        with index.open_searcher() as searcher:
            query = searcher.encode_text(text)
        query_vector, weighted_factors = (
            query_vector + query.global_vector,
            [*weighted_factors, (1, query.factors)],
        )

    def compute_score(vectors):
        squares = [weight * ((factors @ vectors[1:].T) ** 2).sum() for weight, factors in weighted_factors]
        local_score = (
            (sum(squares) / sum(weight for weight, _ in weighted_factors)) ** 0.5 if weighted_factors else 0
        )
        return 0.7 * vectors[0] @ query_vector / np.linalg.norm(query_vector) + 0.3 * local_score

    expected = sorted((compute_score(stored[window]) for window in stored.keys() - weights), reverse=True)[
        :10
    ]
    options = {
        "like": [tile_ids[window] for window in like],
        "unlike": [tile_ids[window] for window in unlike],
        "alpha": 0.7,
        "distinct": False,
    }
    hits = index.search_text(text, **options) if text else index.search_similar(**options)
    assert [hit.score for hit in hits] == pytest.approx(expected, abs=1e-5)
    assert [hit.score for hit in hits] == pytest.approx(
        [compute_score(stored[hit.window]) for hit in hits], abs=1e-5
    )


def test_example_and_overlapping_tiles_are_excluded(index, tile_ids):
    overlapping_ids = {tile_ids[col, 96, 64, 64] for col in (144, 176)}
    all_ids = {hit.id for hit in index.search_similar(tile_ids[CENTER], 1000, distinct=False)}
    assert all_ids == set(tile_ids.values()) - {tile_ids[CENTER]}
    assert overlapping_ids.isdisjoint(hit.id for hit in index.search_similar(tile_ids[CENTER], 1000))


def test_captions_by_tile_id_match_captions_by_pixels(scene_directory, index, tile_ids):
    pixels = Image.open(scene_directory / "scene.png").crop((160, 96, 224, 160))
    expected = {hit.text: hit.global_score for hit in index.search_image(pixels, 1000)}
    assert {hit.text: hit.global_score for hit in index.captions(tile_ids[CENTER], 1000)} == pytest.approx(
        expected, abs=0.02
    )


def test_invalid_examples_are_rejected(index, tile_ids):
    with pytest.raises(NotFoundError, match="nowhere"):
        index.search_similar("nowhere")
    with pytest.raises(InvalidRequestError, match="both"):
        index.search_similar(tile_ids[TOP_LEFT], unlike=[tile_ids[TOP_LEFT]])
    with pytest.raises(InvalidRequestError, match="Give a query"):
        index.search_similar([])
    with pytest.raises(InvalidRequestError, match="list of texts"):
        index.search_texts("a road")


def test_batched_text_search_matches_individual_searches(index):
    texts = ["a road", "a very long road " * 40, "a lake", "two ships beside a quay"]
    for batched_hits, individual_hits in zip(
        index.search_texts(texts), map(index.search_text, texts), strict=True
    ):
        assert [hit.score for hit in batched_hits] == pytest.approx(
            [hit.score for hit in individual_hits], abs=1e-5
        )
        assert batched_hits.truncated == individual_hits.truncated
    assert index.search_texts([]) == []


@pytest.mark.parametrize(
    ("window", "corner"), [(TOP_LEFT, (0, 0)), (CENTER, (96, 32)), (BOTTOM_RIGHT, (192, 64))]
)
def test_context_image_is_the_source_with_the_tile_outlined(scene_directory, index, tile_ids, window, corner):
    source = np.asarray(Image.open(scene_directory / "scene.png"))[corner[1] :, corner[0] :][:192, :192]
    rows, cols = np.nonzero((np.asarray(index.surroundings(tile_ids[window], 192)) != source).any(axis=2))
    left, top = window[0] - corner[0], window[1] - corner[1]
    assert (cols.min(), rows.min(), cols.max(), rows.max(), len(rows)) == (
        left,
        top,
        left + 63,
        top + 63,
        4 * 63,
    )
