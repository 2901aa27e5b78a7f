"""`Scene`: an open source, with its size, acquisition time, rendering and tiles."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cached_property
from typing import Self

import numpy as np
from PIL import Image

from tileseek.errors import ImageError
from tileseek.geo.window import Window
from tileseek.imagery import metadata
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.raster.base import Raster, get_downsampled_shape
from tileseek.imagery.raster.factory import open_raster
from tileseek.imagery.rendering.bands import BandSelection
from tileseek.imagery.rendering.render import RenderedPixels, Rendering, render_window
from tileseek.imagery.rendering.stretch import choose_rendering
from tileseek.imagery.tiling.grid import Tile, build_grid
from tileseek.imagery.tiling.strip_reader import iter_strip_rows
from tileseek.storage import locations
from tileseek.types import Pixels

__all__ = ["Rendering", "Scene", "open_scene"]

MIN_VALID_FRACTION = 0.2
"""A window with a lower fraction of valid pixels produces no tile."""
_MAX_READ_SIDE = 2048
"""A window with a longer side is downsampled to this length when it is read."""


def open_scene(location: str, metadata_file: str, options: ReadOptions) -> Scene:
    """Open one image file. `metadata_file` is the location of its product metadata, or empty."""
    return create_scene(open_raster(location), location, options, metadata_file=metadata_file or None)


def create_scene(
    raster: Raster,
    location: str,
    options: ReadOptions,
    rendering: Rendering | None = None,
    product_bands: BandSelection | None = None,
    metadata_file: str | None = None,
    acquired: datetime | None = None,
) -> Scene:
    """Take ownership of `raster`. Without a stored `rendering`, one is chosen from a sample of its pixels."""
    try:
        if rendering is None:
            rendering = choose_rendering(raster, options, locations.get_name(location), product_bands)
        elif not {*rendering.bands, rendering.alpha} <= {*raster.metadata.bands, None} or (
            rendering.stretch is None and rendering.colours == "direct" and raster.metadata.dtype != "uint8"
        ):
            raise ImageError("the file has changed since it was indexed; index it again")
    except BaseException:
        raster.close()
        raise
    return Scene(raster, rendering, options, location, metadata_file, acquired)


class Scene:
    """A raster with its rendering. Use it as a context manager, and from one thread at a time."""

    def __init__(
        self,
        raster: Raster,
        rendering: Rendering,
        options: ReadOptions,
        location: str,
        metadata_file: str | None,
        acquired: datetime | None,
    ) -> None:
        self.width, self.height = raster.metadata.width, raster.metadata.height
        self.rendering = rendering
        self._raster, self._options = raster, options
        self._location, self._metadata_file, self._acquired = location, metadata_file, acquired

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._raster.close()

    @cached_property
    def acquired(self) -> datetime | None:
        """In UTC: from STAC, product metadata, EXIF or a standard file name, in that order."""
        return (
            self._acquired
            or metadata.read_time_from_metadata_file(self._metadata_file)
            or metadata.parse_time_from_tags(self._raster.metadata.tags)
            or metadata.parse_time_from_name(self._location)
        )

    def read(self, window: Window, width: int, height: int) -> Pixels:
        """Render `window` and resize it to (height, width, 3) uint8."""
        col, row, window_width, window_height = window = Window(*window)
        if not (
            0 <= col < col + window_width <= self.width and 0 <= row < row + window_height <= self.height
        ):
            raise ImageError(f"the window {list(window)} is outside the {self.width} × {self.height} image")
        return _resize_pixels(self._render_window(window).pixels, width, height)

    def tiles(self, size: int) -> Iterator[Tile]:
        """Yield the tiles of all scales at (size, size, 3), skipping those below `MIN_VALID_FRACTION`.

        If that skips all of them, yield the one with the highest valid fraction, unless the scene has no valid pixel.
        """
        georeference = self._raster.read_georeference()
        raster_metadata = self._raster.metadata
        is_display_image = raster_metadata.is_8bit_rgb or (
            raster_metadata.dtype == "uint8" and georeference is None
        )
        keep_empty_tile = is_display_image and self._options.is_single_tile(self.width, self.height)
        best_tile, best_fraction, has_tiles = None, 0.0, False
        for windows, read_window in self._iter_window_rows():
            footprints = georeference.compute_footprints(windows) if georeference else [None] * len(windows)
            for window, footprint in zip(windows, footprints, strict=True):
                pixels, valid = read_window(window)
                valid_fraction = 1.0 if valid is None else np.count_nonzero(valid) / valid.size
                if valid_fraction >= MIN_VALID_FRACTION or keep_empty_tile:
                    has_tiles = True
                    yield Tile(window, _resize_pixels(pixels, size, size), footprint)
                elif not has_tiles and valid_fraction > best_fraction:
                    best_tile = Tile(window, _resize_pixels(pixels, size, size), footprint)
                    best_fraction = valid_fraction
        if best_tile is not None and not has_tiles:
            yield best_tile

    def _iter_window_rows(self) -> Iterator[tuple[list[Window], Callable[[Window], RenderedPixels]]]:
        """Yield each row of windows with the function that renders them."""
        strip_levels = []
        for level in build_grid(self.width, self.height, self._options):
            if max(level.width, level.height) > _MAX_READ_SIDE or len(level.cols) * len(level.rows) == 1:
                yield list(level.iter_windows()), self._render_window
            else:
                strip_levels.append(level)
        if strip_levels:
            yield from (
                (windows, strip_buffer.read_window)
                for windows, strip_buffer in iter_strip_rows(self._raster, self.rendering, strip_levels)
            )

    def _render_window(self, window: Window) -> RenderedPixels:
        return render_window(
            self._raster, self.rendering, window, get_downsampled_shape(window, _MAX_READ_SIDE)
        )


def _resize_pixels(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
