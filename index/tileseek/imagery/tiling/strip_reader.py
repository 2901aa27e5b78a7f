"""Rendering all windows of a scene in one pass from top to bottom, in bounded memory."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from tileseek.geo.window import Window
from tileseek.imagery.raster.base import Raster
from tileseek.imagery.rendering.render import RenderedPixels, Rendering, render_window
from tileseek.imagery.tiling.grid import Level

_MAX_BUFFERED_PIXELS = 64_000_000
"""The maximum number of rendered pixels in memory, at four bytes each."""
_MAX_TILED_PANEL_WIDTH = 16_384
_PIXELS_PER_READ = 2_000_000


def iter_strip_rows(
    raster: Raster, rendering: Rendering, levels: list[Level]
) -> Iterator[tuple[list[Window], StripBuffer]]:
    """Yield each row of windows of each level, with a buffer that holds its pixels until the next iteration.

    A wide scene is read in vertical panels. A file stored in strips is decoded once per panel, so its panels are as
    wide as `_MAX_BUFFERED_PIXELS` allows.
    """
    metadata = raster.metadata
    block_height, block_width = metadata.block_shape or (1, metadata.width)
    max_window_height = max(level.height for level in levels)
    panel_width = _MAX_BUFFERED_PIXELS // (max_window_height + 2 * min(max(block_height, 64), 1024))
    if block_width < metadata.width:
        panel_width = min(panel_width, _MAX_TILED_PANEL_WIDTH)
    window_rows = sorted(
        ((row + level.height, row, level) for level in levels for row in level.rows), key=lambda x: x[0]
    )
    for start in range(0, metadata.width, panel_width):
        panel_cols = {
            level.width: [col for col in level.cols if start <= col < start + panel_width] for level in levels
        }
        if not any(panel_cols.values()):
            continue
        left = min(cols[0] for cols in panel_cols.values() if cols)
        right = max(cols[-1] + width for width, cols in panel_cols.items() if cols)
        strip_buffer = StripBuffer(raster, rendering, left, right)
        for bottom, row, level in window_rows:
            strip_buffer.advance(bottom - max_window_height, bottom)
            yield (
                [Window(col, row, level.width, level.height) for col in panel_cols[level.width]],
                strip_buffer,
            )


class StripBuffer:
    """A sliding buffer of rendered rows between the columns `left` and `right`."""

    def __init__(self, raster: Raster, rendering: Rendering, left: int, right: int) -> None:
        self._raster, self._rendering = raster, rendering
        self._left, self._width = left, right - left
        self._strips: deque[tuple[int, RenderedPixels]] = deque()
        self._bottom = 0
        # Whole blocks at a time, so that none needs to stay in the decoder's cache.
        block_height = (raster.metadata.block_shape or (1, 1))[0]
        row_alignment = block_height if block_height <= 1024 else 1
        self._strip_height = row_alignment * max(1, _PIXELS_PER_READ // self._width // row_alignment)

    def advance(self, top: int, bottom: int) -> None:
        """Discard the rows above `top`, and render the rows down to `bottom`."""
        while self._strips and self._strips[0][0] + self._strip_height <= top:
            self._strips.popleft()
        while self._bottom < bottom:
            height = min(self._strip_height, self._raster.metadata.height - self._bottom)
            self._strips.append((self._bottom, self._render_strip(self._bottom, height)))
            self._bottom += height

    def read_window(self, window: Window) -> RenderedPixels:
        cols = slice(window.col - self._left, window.col - self._left + window.width)
        parts = [
            (strip, slice(max(0, window.row - top), window.row + window.height - top))
            for top, strip in self._strips
            if window.row - self._strip_height < top < window.row + window.height
        ]
        return _concatenate_pixels([_crop_pixels(strip, rows, cols) for strip, rows in parts], axis=0)

    def _render_strip(self, top: int, height: int) -> RenderedPixels:
        """Render a strip in pieces, because raw values and temporaries take several times the memory of RGB pixels."""
        piece_width = max(1, 2 * _PIXELS_PER_READ // height)
        right = self._left + self._width
        pieces = [
            Window(col, top, min(piece_width, right - col), height)
            for col in range(self._left, right, piece_width)
        ]
        rendered = [
            render_window(self._raster, self._rendering, piece, (height, piece.width)) for piece in pieces
        ]
        return rendered[0] if len(rendered) == 1 else _concatenate_pixels(rendered, axis=1)


def _crop_pixels(strip: RenderedPixels, rows: slice, cols: slice) -> RenderedPixels:
    return RenderedPixels(strip.pixels[rows, cols], None if strip.valid is None else strip.valid[rows, cols])


def _concatenate_pixels(parts: list[RenderedPixels], axis: int) -> RenderedPixels:
    pixels = np.concatenate([part.pixels for part in parts], axis=axis)
    if all(part.valid is None for part in parts):
        return RenderedPixels(pixels, None)
    masks = [
        np.ones(part.pixels.shape[:2], dtype=bool) if part.valid is None else part.valid for part in parts
    ]
    return RenderedPixels(pixels, np.concatenate(masks, axis=axis))
