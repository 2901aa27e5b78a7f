"""Non-maximum suppression of overlapping tiles within a source."""

from array import array
from collections.abc import Iterable

import numpy as np

from tileseek.store.tiles import StoredTile


class OverlapFilter:
    def __init__(self, tiles: Iterable[StoredTile] = ()) -> None:
        self._windows: dict[str, array[int]] = {}
        """The accepted tiles' windows, four values each, by source key."""
        for tile in tiles:
            self.add_tile(tile)

    def add_tile(self, tile: StoredTile) -> None:
        self._windows.setdefault(tile.source.version.key, array("q")).extend(tile.window)

    def is_suppressed(self, tile: StoredTile) -> bool:
        """Whether its intersection with an accepted tile is more than half of the smaller window."""
        if (windows := self._windows.get(tile.source.version.key)) is None:
            return False
        cols, rows, widths, heights = np.frombuffer(windows, np.int64).reshape(-1, 4).T
        col, row, width, height = tile.window
        overlap_widths = np.minimum(cols + widths, col + width) - np.maximum(cols, col)
        overlap_heights = np.minimum(rows + heights, row + height) - np.maximum(rows, row)
        smaller_areas = np.minimum(widths * heights, width * height)
        return bool(((overlap_widths > 0) & (2 * overlap_widths * overlap_heights > smaller_areas)).any())
