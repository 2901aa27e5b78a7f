"""Training-free scores of how well each caption matches its image.

`fit` is the mean of three cosines, each standardized over the dataset's pairs:

- between the mean-centered image and caption embeddings;
- between the caption and its leave-one-out ridge regression prediction from the image;
- between the caption and the image's other captions, if any. This term is clipped at 0 from above, because all of
  an image's captions may be mismatched together.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileseek.types import Floats
from tileseek_train.datasets.pairs import Example
from tileseek_train.evaluation.encoding import Indices
from tileseek_train.evaluation.scoring import Scorer

_RIDGE_PENALTY = 1.0
_WHITENING_EXPONENT, _WHITENING_FLOOR = 0.25, 0.1
_RANDOM_PAIR_COUNT = 20_000
_CHUNK_SIZE = 8192
_EPSILON = np.float32(1e-9)


class PairScores(NamedTuple):
    """Arrays with one entry per image-caption pair."""

    fit: Floats
    suspicion: Floats
    """The fraction of random pairs with a higher `fit`: near 0 for a correct pair, uniform for a mismatched one."""


def score_examples(examples: list[Example], scorer: Scorer) -> tuple[PairScores, Floats]:
    """Return the scores of every caption of every example, in order, and the (N, D) image embeddings."""
    captions = [caption for example in examples for caption in example.captions]
    image_vectors, text_vectors, text_indices = scorer.encode_global_vectors(examples, captions)
    image_indices = np.arange(len(examples)).repeat([len(example.captions) for example in examples])
    return score_pairs(image_vectors, text_vectors, image_indices, text_indices), image_vectors


def score_pairs(images: Floats, texts: Floats, image_indices: Indices, text_indices: Indices) -> PairScores:
    """Score pair n, `images[image_indices[n]]` with `texts[text_indices[n]]`. Every image must be in a pair."""
    images, texts = _l2_normalize(images - images.mean(axis=0)), _l2_normalize(texts - texts.mean(axis=0))
    whitened, counts = _whiten_vectors(texts), np.bincount(image_indices)
    sums = np.zeros_like(images)
    for chunk in _get_chunk_slices(len(image_indices)):
        np.add.at(sums, image_indices[chunk], whitened[text_indices[chunk]])
    predicted = _l2_normalize(_predict_leave_one_out(images, (sums / counts[:, None]).astype(np.float32)))

    def compute_cosines(image: Indices, text: Indices, replaced: Indices) -> Floats:
        """Return the (3, N) cosines with caption `text` substituted for the image's caption `replaced`."""
        others = np.vecdot(sums[image] - whitened[replaced], whitened[text]) / np.maximum(
            counts[image] - 1, 1
        )
        return np.stack(
            [np.vecdot(images[image], texts[text]), np.vecdot(predicted[image], whitened[text]), others]
        )

    def compute_cosines_in_chunks(pairs: Indices, text: Indices) -> Floats:
        chunks = [
            compute_cosines(image_indices[pairs[chunk]], text[chunk], text_indices[pairs[chunk]])
            for chunk in _get_chunk_slices(len(pairs))
        ]
        return np.concatenate(chunks, axis=1)

    random_pairs, random_partners = np.random.default_rng(0).integers(
        len(image_indices), size=(2, _RANDOM_PAIR_COUNT)
    )
    cosines = np.concatenate(
        [
            compute_cosines_in_chunks(np.arange(len(image_indices)), text_indices),
            compute_cosines_in_chunks(random_pairs, text_indices[random_partners]),
        ],
        axis=1,
    )
    has_others = counts[np.concatenate([image_indices, image_indices[random_pairs]])] > 1
    is_real_pair = np.arange(cosines.shape[1]) < len(image_indices)
    fit = _standardize_values(cosines[0], is_real_pair) + _standardize_values(cosines[1], is_real_pair)
    if has_others.any():
        fit += has_others * np.minimum(_standardize_values(cosines[2], is_real_pair & has_others), 0)
    real_fit, random_fit = fit[is_real_pair] / 3, np.sort(fit[~is_real_pair] / 3)
    return PairScores(
        real_fit, (1 - np.searchsorted(random_fit, real_fit, "right") / _RANDOM_PAIR_COUNT).astype(np.float32)
    )


def _predict_leave_one_out(x: Floats, y: Floats) -> Floats:
    """Predict each row of `y` from `x` by a ridge regression fitted to all other rows."""
    pseudoinverse = np.linalg.solve(x.T @ x + _RIDGE_PENALTY * np.eye(x.shape[1], dtype=np.float32), x.T)
    leverage = np.vecdot(x, pseudoinverse.T)[:, None]
    predicted: Floats = (x @ (pseudoinverse @ y) - leverage * y) / (1 - leverage)
    return predicted


def _whiten_vectors(vectors: Floats) -> Floats:
    """Whiten partially, so that the scene class does not dominate the rest of a caption's content."""
    variances, axes = np.linalg.eigh(vectors.T @ vectors / len(vectors))
    return _l2_normalize(
        vectors @ axes * (variances + _WHITENING_FLOOR * variances.mean() + _EPSILON) ** -_WHITENING_EXPONENT
    )


def _standardize_values(values: Floats, reference_mask: NDArray[np.bool_]) -> Floats:
    scores: Floats = (values - values[reference_mask].mean()) / (values[reference_mask].std() + _EPSILON)
    return scores


def _l2_normalize(vectors: Floats) -> Floats:
    normalized: Floats = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + _EPSILON)
    return normalized


def _get_chunk_slices(count: int) -> list[slice]:
    return [slice(start, start + _CHUNK_SIZE) for start in range(0, count, _CHUNK_SIZE)]
