"""The stored form of embeddings."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tileseek.encoders.bundle import Manifest
from tileseek.encoders.encoder import Embeddings
from tileseek.store.embeddings import pack_embeddings, unpack_embeddings


def create_unit_vectors(rng, *shape):
    vectors = rng.standard_normal(shape).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@given(st.integers(0, 10**6))
def test_packed_embeddings_round_trip(seed):
    rng = np.random.default_rng(seed)
    embeddings = Embeddings(create_unit_vectors(rng, 4, 32), create_unit_vectors(rng, 4, 3, 32))
    embeddings.global_vectors[0] = np.eye(32)[0] * 1.0004  # fp16 can produce a norm slightly above 1.
    stored = unpack_embeddings(
        pack_embeddings(embeddings, "perspectives", "tiles"), Manifest.model_construct(dimension=32)
    )
    np.testing.assert_allclose(stored.global_vectors, embeddings.global_vectors.clip(-1, 1), atol=2e-5)
    np.testing.assert_allclose(stored.local_factors, embeddings.local_vectors, atol=2e-5)
