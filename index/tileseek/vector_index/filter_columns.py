"""The per-row arrays that filters test, in the order of a vector index."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileseek.geo.footprint import Footprint
from tileseek.store.galleries import GalleryChunk
from tileseek.types import Floats, RowIds

_NO_BBOX = (math.nan,) * 4
_FILE_NAMES = {"row_ids": "rows", "start_time": "time"}


class FilterColumns(NamedTuple):
    """A missing value is NaN. Times are Unix seconds."""

    row_ids: RowIds
    west: Floats
    south: Floats
    east: Floats
    north: Floats
    start_time: NDArray[np.float64]
    end_time: NDArray[np.float64]

    @classmethod
    def from_chunk(cls, chunk: GalleryChunk) -> FilterColumns:
        boxes = [
            Footprint.from_bytes(footprint).bbox if footprint else _NO_BBOX for footprint in chunk.footprints
        ]
        west, south, east, north = np.array(boxes, np.float32).reshape(-1, 4).T
        start_time, end_time = np.array([chunk.start_times, chunk.end_times], np.float64)
        return cls(np.array(chunk.row_ids, np.int64), west, south, east, north, start_time, end_time)

    @classmethod
    def concatenate(cls, parts: list[FilterColumns]) -> FilterColumns:
        empty = cls.from_chunk(GalleryChunk((), (), (), (), ()))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    @classmethod
    def load(cls, directory: Path) -> FilterColumns:
        paths = {name: _get_path(directory, name) for name in cls._fields}
        if not paths["end_time"].exists():  # Index format 1 has no time ranges.
            paths["end_time"] = paths["start_time"]
        return cls(*(np.asarray(np.load(path, mmap_mode="r")) for path in paths.values()))

    @classmethod
    def save_concatenated(cls, directory: Path, parts: list[FilterColumns]) -> None:
        """Holds one concatenated column in memory at a time."""
        for name, *arrays in zip(cls._fields, *parts, strict=True):
            np.save(_get_path(directory, name), np.concatenate(arrays))


def _get_path(directory: Path, column: str) -> Path:
    return directory / f"{_FILE_NAMES.get(column, column)}.npy"
