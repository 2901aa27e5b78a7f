"""The stored form of an embedding: its bias if the model has one, its global vector, and its local factors.

All values are int16 with one fixed scale, since none exceeds 1. With int8, CLIP's few large components would leave the
others so coarse that one local factor in int16 ranks better than eight in int8.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np

from tileseek.encoders.bundle import LocalKind, Manifest
from tileseek.encoders.encoder import Embeddings
from tileseek.encoders.hubness import Hubness
from tileseek.encoders.similarity import compute_local_factors
from tileseek.types import Floats

Gallery = Literal["tiles", "captions"]
GALLERIES: tuple[Gallery, ...] = ("tiles", "captions")

LOCAL_RANKS: dict[Gallery, int] = {"tiles": 1, "captions": 2}
"""The number of singular directions of its tokens that an item stores."""

_DTYPE = np.dtype("<i2")
_SCALE = 32767


class StoredEmbeddings(NamedTuple):
    global_vectors: Floats
    """(N, D)."""
    local_factors: Floats
    """(N, R, D)."""
    biases: Floats
    """(N,); zero for a model without hubness correction."""


def pack_embeddings(
    embeddings: Embeddings, kind: LocalKind, gallery: Gallery, hubness: Hubness | None = None
) -> list[bytes]:
    global_vectors = embeddings.global_vectors
    factors = compute_local_factors(embeddings.local_vectors, kind, LOCAL_RANKS[gallery])
    parts = [global_vectors, factors.reshape(len(global_vectors), -1)]
    if hubness:
        parts.insert(
            0, hubness.compute_biases("image" if gallery == "tiles" else "text", global_vectors)[:, None]
        )
    return [row.tobytes() for row in np.rint(np.hstack(parts).clip(-1, 1) * _SCALE).astype(_DTYPE)]


def unpack_embeddings(blobs: Collection[bytes], manifest: Manifest) -> StoredEmbeddings:
    """`blobs` is not empty."""
    integers = np.frombuffer(b"".join(blobs), _DTYPE).reshape(len(blobs), -1)
    values = np.multiply(integers, np.float32(1 / _SCALE), dtype=np.float32)
    vectors = values[:, int(manifest.hubness) :].reshape(len(blobs), -1, manifest.dimension)
    biases = values[:, 0] if manifest.hubness else np.zeros(len(blobs), np.float32)
    return StoredEmbeddings(vectors[:, 0], vectors[:, 1:], biases)


def is_valid_size(size: int, manifest: Manifest) -> bool:
    """Whether a packed embedding of this model can have `size` bytes."""
    return size > 0 and size % (_DTYPE.itemsize * manifest.dimension) == _DTYPE.itemsize * manifest.hubness
