"""Detection of false negatives in a batch: captions of other images that also match an image."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import chdtri

from tileseek_train.methods.trisim.tail import MIN_EXCESSES, Float64Array, fit_pareto
from tileseek_train.runtime.config import StrictModel

Detector = Literal["tail", "tail-union", "threshold", "quadrant", "none"]
BoolArray = NDArray[np.bool_]
_Probability = Annotated[float, Field(gt=0, lt=1)]

_MIN_POSITIVE_SCORE = 0.01
_COVARIANCE_RIDGE = 1e-6


class StageSettings(StrictModel):
    quantile: _Probability
    """q, above which the tail starts."""
    outlier_level: _Probability
    """β, the significance level of the Mahalanobis test."""
    tail_level: _Probability
    """p_g, the upper fraction of the fitted tail that is flagged."""


class Detection(NamedTuple):
    flagged: BoolArray
    """Ω, (B, B)."""
    discard: Float64Array
    """The probability of excluding each pair from the loss, (B, B)."""


def compute_similarity_triples(images: Float64Array, texts: Float64Array) -> Float64Array:
    """τ_ij = (S_ij / S_ii, v_i·v_j, t_i·t_j): (B, B, 3)."""
    scores = images @ texts.T
    relative = scores / np.maximum(scores.diagonal(), _MIN_POSITIVE_SCORE)[:, None]
    return np.stack([relative, images @ images.T, texts @ texts.T], axis=-1)


def detect_false_negatives(
    images: Float64Array, texts: Float64Array, negatives: BoolArray, stage: StageSettings, detector: Detector
) -> Detection:
    """images, texts: (B, D), unit length. Only the pairs in `negatives` are fitted and flagged."""
    detection = Detection(np.zeros(negatives.shape, bool), np.zeros(negatives.shape))
    triples = compute_similarity_triples(images, texts)[negatives]
    if detector == "none" or len(triples) < MIN_EXCESSES or not np.isfinite(triples).all():
        return detection
    if detector == "threshold":  # Flag as many pairs as the tail filter is expected to.
        scores = (images @ texts.T)[negatives]
        discard = 1.0 * (scores > np.quantile(scores, 1 - (1 - stage.quantile) * stage.tail_level))
        flagged = discard > 0
    elif detector == "quadrant":
        discard = (triples > np.quantile(triples, stage.quantile, axis=0)).prod(axis=1, dtype=float)
        flagged = discard > 0
    else:
        depth, outliers = _compute_tail_depth(triples, stage), _find_outliers(triples, stage)
        flagged = (depth > 0) | outliers if detector == "tail-union" else (depth > 0) & outliers
        discard = depth * flagged
    detection.flagged[negatives], detection.discard[negatives] = flagged, discard
    return detection


def _find_outliers(triples: Float64Array, stage: StageSettings) -> BoolArray:
    """Return Ω_M, the outliers by Mahalanobis distance."""
    centered = triples - triples.mean(axis=0)
    precision = np.linalg.inv(np.cov(centered, rowvar=False) + _COVARIANCE_RIDGE * np.eye(3))
    outliers: BoolArray = ((centered @ precision) * centered).sum(axis=1) > chdtri(3, stage.outlier_level)
    return outliers


def _compute_tail_depth(triples: Float64Array, stage: StageSettings) -> Float64Array:
    """(p_g + p_ij − 1) / p_g in Ω_E, and 0 elsewhere."""
    minima = triples.min(axis=1)
    excess = minima - np.quantile(minima, stage.quantile)
    depth, above = np.zeros(len(triples)), excess > 0
    if distribution := fit_pareto(excess[above]):
        depth[above] = (
            np.maximum(stage.tail_level + distribution.cdf(excess[above]) - 1, 0) / stage.tail_level
        )
    return depth
