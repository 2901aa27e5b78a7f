"""Vectors at one byte a dimension in a memory-mapped file, which rescore a compressed index's shortlist."""

import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tileseek.types import Floats, RowIds

_CODES_FILE, _GRID_FILE = "vectors.u8", "grid.npy"
_COPY_ROWS = 65_536


class QuantizedVectors(NamedTuple):
    grid: Floats
    """(2, D): each dimension's minimum and step."""
    codes: NDArray[np.uint8]
    """(N, D)."""

    @classmethod
    def train(cls, sample: Floats) -> Self:
        """No vectors yet, and a grid that extends 10% past the range of `sample` on each side."""
        minimum, span = sample.min(axis=0), np.ptp(sample, axis=0) + np.float32(1e-6)
        return cls(np.stack([minimum - span / 10, 1.2 * span / 255]), np.empty((0, len(minimum)), np.uint8))

    @classmethod
    def load(cls, directory: Path) -> Self:
        grid = np.load(directory / _GRID_FILE)
        return cls(
            grid, np.asarray(np.memmap(directory / _CODES_FILE, np.uint8, "r")).reshape(-1, grid.shape[1])
        )

    def write_through(self, directory: Path, new_vectors: Iterable[Floats]) -> Iterator[Floats]:
        """Write the existing codes to `directory`, then append each of `new_vectors` and yield it."""
        np.save(directory / _GRID_FILE, self.grid)
        minimum, step = self.grid
        with (directory / _CODES_FILE).open("wb") as file:
            for start in range(0, len(self.codes), _COPY_ROWS):
                file.write(self.codes[start : start + _COPY_ROWS])
            for vectors in new_vectors:
                file.write(np.rint((vectors - minimum) / step).clip(0, 255).astype(np.uint8))
                yield vectors

    def compute_scores(self, positions: RowIds, query: Floats) -> Floats:
        minimum, step = self.grid
        scores: Floats = self.codes[positions] @ (step * query) + minimum @ query
        return scores

    def decode(self, positions: RowIds) -> Floats:
        minimum, step = self.grid
        vectors: Floats = self.codes[positions] * step + minimum
        return vectors

    def prefault(self) -> None:
        """Touch every page. Otherwise page faults dominate the first thousands of searches."""
        self.codes.reshape(-1)[:: mmap.PAGESIZE].max()
