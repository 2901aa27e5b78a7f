"""Hubness correction: a score penalty for a tile or caption that is similar to almost every query.

An item's bias is the negative soft maximum of its cosines with the training items of the other modality, plus the
mean of that soft maximum over training items. It is independent of the query, so it is computed once, at encoding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tileseek.encoders.bundle import Tower
from tileseek.types import Floats

_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class Hubness:
    images: Floats
    """(N, D), the global vectors of training images."""
    texts: Floats
    sharpness: Floats
    """The inverse temperature of the soft maximum; a scalar."""
    typical: Floats
    """(2,), the mean soft maximum of `images` and of `texts`."""

    @classmethod
    def fit(cls, images: Floats, texts: Floats, sharpness: float) -> Self:
        scale = np.array(sharpness, np.float32)
        mean_maxima = [
            _compute_soft_maxima(images, texts, scale).mean(),
            _compute_soft_maxima(texts, images, scale).mean(),
        ]
        return cls(images, texts, scale, np.array(mean_maxima, np.float32))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        return cls(**{name: np.asarray(array, np.float32) for name, array in arrays.items()})

    def to_arrays(self) -> dict[str, Any]:
        return dict(vars(self))

    def compute_biases(self, tower: Tower, vectors: Floats) -> Floats:
        """Return (B,) biases for (B, D) global vectors from `tower`."""
        references, mean_maximum = (
            (self.texts, self.typical[0]) if tower == "image" else (self.images, self.typical[1])
        )
        biases: Floats = mean_maximum - _compute_soft_maxima(vectors, references, self.sharpness)
        return biases


def _compute_soft_maxima(vectors: Floats, references: Floats, sharpness: Floats) -> Floats:
    """Return ln(mean(exp(sharpness × cosine))) / sharpness over `references`, for each of `vectors`."""
    maxima = []
    for start in range(0, len(vectors), _CHUNK_SIZE):
        cosines = vectors[start : start + _CHUNK_SIZE] @ references.T
        max_cosines = cosines.max(axis=1)
        maxima.append(
            max_cosines
            + np.log(np.exp(sharpness * (cosines - max_cosines[:, None])).mean(axis=1)) / sharpness
        )
    return np.concatenate(maxima)
