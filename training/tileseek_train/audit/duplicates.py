"""Detection of near-duplicate images in different splits.

Embeddings only select candidates, because unrelated images of one scene class have similar embeddings. Phase
correlation of the pixels decides. It tolerates recompression, resizing, brightness changes and translation, and is
computed for all flips and 90° rotations.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from tileseek.hardware import get_cpu_count
from tileseek.imagery.whole_image import read_image
from tileseek.types import Floats
from tileseek_train.datasets.pairs import Example
from tileseek_train.runtime.progress import create_progress_bar, map_with_prefetch

MIN_MATCH = 0.16

_CANDIDATE_COUNT = 10
_TEXTURE_SIZE, _BLUR_RADIUS, _MAX_AMPLITUDE = 64, 2, 3
_CHUNK_SIZE = 256
_WINDOW = np.outer(np.hanning(_TEXTURE_SIZE), np.hanning(_TEXTURE_SIZE)).astype(np.float32) ** 0.5


class Duplicate(NamedTuple):
    first: int
    second: int
    match: float
    """The height of the phase correlation peak: 1 for identical pixels."""


def find_duplicates(examples: Sequence[Example], splits: Sequence[str], vectors: Floats) -> list[Duplicate]:
    """Return the cross-split pairs with `match >= MIN_MATCH`, highest first. `vectors`: (N, D) image embeddings."""

    def compare_candidates(job: tuple[int, list[int]]) -> list[Duplicate]:
        first, others = job
        matches = _compute_correlation_peaks(textures[first], textures[others]).tolist()
        return [
            Duplicate(first, other, 1.0 if examples[first].digest == examples[other].digest else match)
            for other, match in zip(others, matches, strict=True)
        ]

    indices_by_split = defaultdict(list)
    for index, split in enumerate(splits):
        indices_by_split[split].append(index)
    if len(indices_by_split) < 2:
        return []
    textures = np.stack(list(map_with_prefetch(_extract_texture, examples, get_cpu_count())))
    split_pairs = list(combinations(sorted(indices_by_split.values(), key=len), 2))
    jobs = (
        job
        for smaller_split, larger_split in split_pairs
        for job in _iter_candidates(smaller_split, larger_split, vectors)
    )
    duplicates = []
    with create_progress_bar(
        "Comparing images", sum(len(smaller_split) for smaller_split, _ in split_pairs), "image"
    ) as bar:
        for comparisons in map_with_prefetch(compare_candidates, jobs, get_cpu_count()):
            duplicates += [duplicate for duplicate in comparisons if duplicate.match >= MIN_MATCH]
            bar.update()
    return sorted(duplicates, key=lambda duplicate: (-duplicate.match, duplicate.first, duplicate.second))


def _extract_texture(example: Example) -> NDArray[np.int8]:
    """Return the high-pass filtered image, clipped so that one strong edge cannot dominate the correlation."""
    grayscale = Image.fromarray(read_image(example.file, _TEXTURE_SIZE)).convert("L")
    high_pass = np.asarray(grayscale, np.int16) - np.asarray(
        grayscale.filter(ImageFilter.GaussianBlur(_BLUR_RADIUS))
    )
    return np.asarray(high_pass.clip(-_MAX_AMPLITUDE, _MAX_AMPLITUDE), np.int8)


def _compute_correlation_peaks(texture: NDArray[np.int8], others: NDArray[np.int8]) -> Floats:
    """Return the highest peak of `texture` (S, S) with each of `others` (N, S, S), over all orientations: (N,)."""
    orientations = np.stack(
        [
            np.rot90(mirrored, rotation_count)
            for mirrored in (texture, texture.T)
            for rotation_count in range(4)
        ]
    )
    peaks: Floats = np.fft.irfft2(
        _compute_phase_spectra(others)[:, None] * _compute_phase_spectra(orientations).conj()
    ).max(axis=(1, 2, 3))
    return peaks


def _compute_phase_spectra(textures: NDArray[np.int8]) -> NDArray[Any]:
    spectra = np.fft.rfft2(textures * _WINDOW)
    phases: NDArray[Any] = spectra / np.maximum(np.abs(spectra), np.float32(1))
    return phases


def _iter_candidates(
    smaller_split: list[int], larger_split: list[int], vectors: Floats
) -> Iterator[tuple[int, list[int]]]:
    gallery, count = vectors[larger_split], min(_CANDIDATE_COUNT, len(larger_split))
    for start in range(0, len(smaller_split), _CHUNK_SIZE):
        queries = smaller_split[start : start + _CHUNK_SIZE]
        nearest = np.argpartition(-vectors[queries] @ gallery.T, count - 1, axis=1)[:, :count]
        yield from (
            (query, [larger_split[index] for index in row])
            for query, row in zip(queries, nearest, strict=True)
        )
