"""Sampling of training pairs. Every random draw depends only on the seed, epoch and pair, so runs can resume."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tileseek_train.datasets.pairs import Example

EpochOver = Literal["images", "captions"]


class Sample(NamedTuple):
    image_index: int
    """The index of `example` in the training split."""
    example: Example
    caption: str
    rng: np.random.Generator
    """The augmentation generator. It depends on the epoch and pair, and not on the process that loads the sample."""


def add_caption_noise(examples: Sequence[Example], fraction: float, seed: int) -> list[Example]:
    """Select ⌊`fraction` × N⌋ of the N pairs at random, and permute their captions."""
    captions = np.array([caption for example in examples for caption in example.captions], object)
    rng = np.random.default_rng(seed)
    selected = rng.choice(len(captions), int(fraction * len(captions) + 1e-9), replace=False)
    captions[selected] = captions[rng.permutation(selected)]
    remaining = iter(captions)
    return [
        example._replace(captions=tuple(next(remaining) for _ in example.captions)) for example in examples
    ]


def count_epoch_samples(examples: Sequence[Example], epoch_over: EpochOver) -> int:
    return len(examples) if epoch_over == "images" else sum(len(example.captions) for example in examples)


class EpochSampler:
    """One epoch in random order: every caption once, or every image once with its captions taken round-robin."""

    def __init__(self, examples: Sequence[Example], epoch_over: EpochOver, seed: int, epoch: int) -> None:
        self._examples, self._entropy = examples, (seed, epoch + 1)
        counts = np.array([len(example.captions) for example in examples])
        self._image_indices = np.arange(len(examples))
        if epoch_over == "images":
            self._caption_indices = (np.random.default_rng(seed).integers(counts) + epoch) % counts
        else:
            self._image_indices = self._image_indices.repeat(counts)
            self._caption_indices = np.arange(counts.sum()) - (counts.cumsum() - counts)[self._image_indices]
        self._order = np.random.default_rng(self._entropy).permutation(len(self._image_indices))

    def get_samples(self, start: int, stop: int) -> list[Sample]:
        return [self._create_sample(int(pair_index)) for pair_index in self._order[start:stop]]

    def _create_sample(self, pair_index: int) -> Sample:
        image_index = int(self._image_indices[pair_index])
        example, rng = self._examples[image_index], np.random.default_rng((*self._entropy, pair_index + 1))
        return Sample(image_index, example, example.captions[self._caption_indices[pair_index]], rng)
