"""Tiles, and the grid of windows that covers a scene."""

from collections.abc import Iterator
from typing import NamedTuple

from tileseek.geo.footprint import Footprint
from tileseek.geo.window import Window
from tileseek.imagery.options import ReadOptions
from tileseek.types import Pixels

_MAX_ASPECT_RATIO = 2


class Tile(NamedTuple):
    """One searchable window: `pixels` is (size, size, 3) uint8."""

    window: Window
    pixels: Pixels
    footprint: Footprint | None


class Level(NamedTuple):
    """The windows of one scale: one of `width` × `height` at each of `cols` × `rows`."""

    width: int
    height: int
    cols: list[int]
    rows: list[int]

    def iter_windows(self) -> Iterator[Window]:
        return (Window(col, row, self.width, self.height) for row in self.rows for col in self.cols)


def build_grid(width: int, height: int, options: ReadOptions) -> list[Level]:
    """Return the levels of an image, finest first. Each covers the whole image, and no window appears twice."""
    if options.is_single_tile(width, height):
        return [Level(width, height, [0], [0])]
    levels: list[Level] = []
    for scale in options.scales:
        side = scale * options.tile_size
        stride = max(1, round(side * (1 - options.overlap)))
        window_width, window_height = min(side, width), min(side, height)
        # On a narrow image, resizing a coarser window to a square would distort it too much.
        is_distorted = max(window_width, window_height) > _MAX_ASPECT_RATIO * min(window_width, window_height)
        if levels and (
            is_distorted or (window_width, window_height) == (levels[-1].width, levels[-1].height)
        ):
            break
        levels.append(
            Level(
                window_width,
                window_height,
                _compute_offsets(width, window_width, stride),
                _compute_offsets(height, window_height, stride),
            )
        )
    return levels


def _compute_offsets(length: int, side: int, stride: int) -> list[int]:
    """Return offsets at `stride` intervals, with the last window aligned to the far edge."""
    return [*range(0, length - side, stride), length - side]
