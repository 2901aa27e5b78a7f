"""The `sift` setting: before training, remove the captions whose audit scores are consistent with random pairs."""

import logging
from itertools import compress

import numpy as np

from tileseek.types import Floats
from tileseek_train.audit.mismatches import score_examples
from tileseek_train.datasets.pairs import Example
from tileseek_train.evaluation.scoring import Scorer

_log = logging.getLogger(__name__)

_MIN_IMAGES, _SCREENING_SAMPLE_SIZE = 50, 500
_MIN_MISMATCH_FRACTION = 0.05
_MIN_SEPARATION = 0.5


def estimate_mismatch_fraction(suspicion: Floats) -> float:
    """Estimate the fraction of random pairs. Their `suspicion` is uniform on [0, 1]; that of correct pairs is low."""
    return min(float(np.mean(suspicion > level)) / (1 - level) for level in (0.5, 0.9))


def find_suspicion_threshold(suspicion: Floats, max_mismatch_fraction: float) -> float | None:
    """Return the `suspicion` above which a pair is more likely random than correct.

    Return None if the estimated fraction of random pairs is outside [`_MIN_MISMATCH_FRACTION`,
    `max_mismatch_fraction`], or if the pass rate of correct pairs exceeds that of random pairs by less than
    `_MIN_SEPARATION`. The latter happens when the model scores many correct pairs as random.
    """
    fraction, thresholds = estimate_mismatch_fraction(suspicion), np.sort(suspicion)
    if not _MIN_MISMATCH_FRACTION <= fraction <= max_mismatch_fraction:
        return None
    pass_rates = np.arange(1, len(thresholds) + 1) / len(thresholds)
    best = np.argmax(pass_rates - 2 * fraction * thresholds)
    separation = (pass_rates[best] - thresholds[best]) / (1 - fraction)
    return float(thresholds[best]) if separation >= _MIN_SEPARATION else None


def filter_mismatched_captions(
    examples: list[Example], scorer: Scorer, max_mismatch_fraction: float
) -> list[Example]:
    """Return `examples` in order, without their mismatched captions. Each keeps at least its best-fitting caption."""
    if len(examples) < _MIN_IMAGES or all(len(example.captions) == 1 for example in examples):
        return examples
    sample_indices = np.sort(np.random.default_rng(0).permutation(len(examples))[:_SCREENING_SAMPLE_SIZE])
    (fit, suspicion), _ = score_examples([examples[index] for index in sample_indices], scorer)
    if (
        len(sample_indices) < len(examples)
        and estimate_mismatch_fraction(suspicion) >= _MIN_MISMATCH_FRACTION
    ):
        (fit, suspicion), _ = score_examples(examples, scorer)
    if (threshold := find_suspicion_threshold(suspicion, max_mismatch_fraction)) is None:
        return examples

    filtered, start = [], 0
    for example in examples:
        caption_slice = slice(start, start := start + len(example.captions))
        keep_mask = (suspicion[caption_slice] <= threshold) | (fit[caption_slice] == fit[caption_slice].max())
        filtered.append(example._replace(captions=tuple(compress(example.captions, keep_mask))))
    _log.warning(
        "About %.0f%% of the training captions appear mismatched, so %d of %d are skipped. `tileseek audit` "
        "lists them; `sift = false` keeps them.",
        100 * estimate_mismatch_fraction(suspicion),
        len(fit) - sum(len(example.captions) for example in filtered),
        len(fit),
    )
    return filtered
