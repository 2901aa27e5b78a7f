"""Local and fused scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tileseek.encoders.similarity import compute_local_factors, compute_local_scores, fuse_scores


def create_unit_vectors(rng, *shape):
    vectors = rng.standard_normal(shape).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_token_score_is_the_rms_cosine_without_padding():
    words = np.float32([[[1, 0], [0.6, 0.8], [0, 0]]])
    patches = np.float32([[[1, 0], [0, 1]], [[0, -1], [0, 1]]])
    scores = compute_local_scores(
        compute_local_factors(words, "tokens")[0], compute_local_factors(patches, "tokens"), "tokens"
    )
    assert scores == pytest.approx([((1 + 0 + 0.36 + 0.64) / 4) ** 0.5, (2 * 0.64 / 4) ** 0.5])


def test_perspective_score_is_the_maximum_even_if_negative():
    heads = np.float32([[[0.6, 0.8], [0.8, 0.6]], [[-1, 0], [-0.6, 0.8]]])
    scores = compute_local_scores(
        np.float32([[1, 0]]), compute_local_factors(heads, "perspectives", 1), "perspectives"
    )
    assert scores == pytest.approx([0.8, -0.6])


def test_fused_score_is_the_weighted_sum():
    assert fuse_scores(np.float32([0.3]), np.float32([0.1]), 0.9) == pytest.approx([0.28])


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 12))
def test_low_rank_factors_match_the_svd(seed, token_count, rank):
    rng = np.random.default_rng(seed)
    patches, words = create_unit_vectors(rng, 3, token_count, 16), create_unit_vectors(rng, 1, 5, 16)
    _, values, directions = np.linalg.svd(patches.astype(np.float64), full_matrices=False)
    leading_factors = (values[..., None] * directions)[:, :rank]
    expected = np.linalg.norm(leading_factors @ words[0].T, axis=(1, 2)) / np.sqrt(token_count * 5)
    scores = compute_local_scores(
        compute_local_factors(words, "tokens")[0], compute_local_factors(patches, "tokens", rank), "tokens"
    )
    np.testing.assert_allclose(scores, expected, atol=1e-4)
