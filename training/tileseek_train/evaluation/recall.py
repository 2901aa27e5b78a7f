"""Recall at 1, 5 and 10 in both directions, accumulated over batches of images."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from tileseek.types import Floats
from tileseek_train.datasets.pairs import Example

RECALL_K_VALUES = (1, 5, 10)

_TIE_SEED = 0


@dataclass(frozen=True)
class Recalls:
    """Recalls in percent."""

    i2t_r1: float
    i2t_r5: float
    i2t_r10: float
    t2i_r1: float
    t2i_r5: float
    t2i_r10: float
    margin: float = 0
    """The half-width of mR's 95% interval, with images (and their captions) as the sample and a fixed gallery."""

    @property
    def mr(self) -> float:
        return self.as_dict()["mr"]

    def as_dict(self) -> dict[str, float]:
        recalls = {name: value for name, value in asdict(self).items() if name != "margin"}
        return recalls | {"mr": float(np.mean(list(recalls.values())))}


def shuffle_pairs(examples: Sequence[Example]) -> tuple[list[Example], NDArray[np.intp], tuple[str, ...]]:
    """Return the images, each caption's image index and the captions, in a fixed random order that breaks ties."""
    rng = np.random.default_rng(_TIE_SEED)
    sorted_examples = sorted(examples, key=lambda example: (example.digest, example.captions))
    images = [sorted_examples[index] for index in rng.permutation(len(examples))]
    pairs = [
        (image_index, caption) for image_index, example in enumerate(images) for caption in example.captions
    ]
    image_indices, captions = zip(*(pairs[index] for index in rng.permutation(len(pairs))), strict=True)
    return images, np.array(image_indices), captions


class RecallAccumulator:
    """A caption's only positive is its own image, even if another has the same text. Ties go to the lower index."""

    def __init__(self, image_indices: NDArray[np.intp]) -> None:
        """`image_indices`: (T,), each caption's image, numbered in the order that images reach `add_batch`."""
        self._image_indices = image_indices
        self._image_ranks: list[int] = []
        self._best_scores = np.empty((0, len(image_indices)), np.float32)
        self._best_images = np.empty((0, len(image_indices)), np.intp)

    def add_batch(self, scores: Floats, text_to_image_scores: Floats | None = None) -> None:
        """Add the (B, T) `scores` of the next B images. `text_to_image_scores`, if given, ranks that direction."""
        images = len(self._image_ranks) + np.arange(len(scores))
        for image, row in zip(images, scores, strict=True):
            positive_indices = np.flatnonzero(self._image_indices == image)
            best = positive_indices[row[positive_indices].argmax()]
            self._image_ranks.append(int((row[:best] >= row[best]).sum() + (row[best:] > row[best]).sum()))
        candidates = np.concatenate([self._best_images, np.broadcast_to(images[:, None], scores.shape)])
        scores = np.concatenate(
            [self._best_scores, scores if text_to_image_scores is None else text_to_image_scores]
        )
        top = np.argsort(-scores, axis=0, kind="stable")[: max(RECALL_K_VALUES)]
        self._best_scores = np.take_along_axis(scores, top, axis=0)
        self._best_images = np.take_along_axis(candidates, top, axis=0)

    def compute_recalls(self) -> Recalls:
        ranks, hits = np.array(self._image_ranks), self._best_images == self._image_indices
        image_hits = 100.0 * np.array([ranks < k for k in RECALL_K_VALUES])
        caption_hits = 100.0 * np.array([hits[:k].any(axis=0) for k in RECALL_K_VALUES])
        # An image's captions are correlated, so the variance sums each image's influence on both directions.
        influence = np.bincount(self._image_indices, caption_hits.mean(axis=0) - caption_hits.mean()) / len(
            self._image_indices
        )
        influence += (image_hits.mean(axis=0) - image_hits.mean()) / len(ranks)
        margin = 1.96 * float(np.linalg.norm(influence)) / 2
        return Recalls(*image_hits.mean(axis=1).tolist(), *caption_hits.mean(axis=1).tolist(), margin=margin)  # type: ignore[misc]
