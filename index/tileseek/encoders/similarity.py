"""The fused score S_f = α S_g + (1−α) S_l, and the low-rank approximation of local vectors.

Both kinds of S_l are symmetric, so one function serves text to image, image to text and image to image:

- tokens: ‖P Wᵀ‖_F / √(n L), the root mean squared cosine between n unit tokens P and L unit tokens W.
- perspectives: the largest cosine between a vector of one side and a vector of the other. An image has one
  vector for each head, and a text has its global vector.
"""

import numpy as np

from tileseek.encoders.bundle import LocalKind
from tileseek.types import Floats


def compute_local_factors(local_vectors: Floats, kind: LocalKind, rank: int | None = None) -> Floats:
    """Convert an encoder's (B, L, D) local vectors to the input of `compute_local_scores`.

    For tokens that is P / √n. S_l depends on P only through PᵀP, so with `rank` the leading rows of Σ Vᵀ
    from P's singular value decomposition replace it: (B, rank, D).
    """
    if kind == "perspectives":
        return local_vectors
    factors: Floats = local_vectors / np.linalg.norm(local_vectors, axis=(1, 2), keepdims=True)
    if rank is None:
        return factors
    eigenvectors = np.linalg.eigh(factors @ factors.mT)[1][:, :, ::-1][:, :, :rank]
    leading_factors: Floats = eigenvectors.mT @ factors
    return np.pad(leading_factors, ((0, 0), (0, rank - leading_factors.shape[1]), (0, 0)))


def compute_local_scores(query: Floats, gallery: Floats, kind: LocalKind) -> Floats:
    """S_l of one query's (L, D) factors with each item's of a (N, R, D) gallery: (N,).

    >>> query = compute_local_factors(np.float32([[[1, 0], [0, 1]]]), "tokens")[0]
    >>> gallery = compute_local_factors(np.float32([[[0.6, 0.8]]]), "tokens")
    >>> round(float(compute_local_scores(query, gallery, "tokens")[0]) ** 2, 6)  # (0.36 + 0.64) / 2
    0.5
    """
    cosines = (gallery.reshape(-1, gallery.shape[2]) @ query.T).reshape(len(gallery), -1)
    scores: Floats = cosines.max(axis=1) if kind == "perspectives" else np.linalg.norm(cosines, axis=1)
    return scores


def fuse_scores(global_scores: Floats, local_scores: Floats, alpha: float) -> Floats:
    return np.float32(alpha) * global_scores + np.float32(1 - alpha) * local_scores
