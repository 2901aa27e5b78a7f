"""Search filters. Each first masks a segment's rows by its filter columns, and may then test each hit exactly."""

from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tileseek.imports import import_lock
from tileseek.search.options import SearchOptions, parse_interval
from tileseek.store.tiles import StoredTile
from tileseek.types import Mask
from tileseek.vector_index.filter_columns import FilterColumns

if TYPE_CHECKING:
    from tileseek.geo.area import Area


class TileFilter(Protocol):
    def compute_mask(self, columns: FilterColumns) -> Mask:
        """True for every matching row, and possibly for others."""

    def matches_tile(self, tile: StoredTile) -> bool:
        """The exact test, for a tile that passed the mask."""


@dataclass(frozen=True)
class AreaFilter:
    area: Area

    def compute_mask(self, columns: FilterColumns) -> Mask:
        return self.area.test_bounding_boxes(columns.west, columns.south, columns.east, columns.north)

    def matches_tile(self, tile: StoredTile) -> bool:
        return self.area.intersects(tile.footprint)


@dataclass(frozen=True)
class TimeFilter:
    """Matches a tile whose acquisition time or time range intersects the closed interval, in Unix seconds."""

    start: float
    end: float

    def compute_mask(self, columns: FilterColumns) -> Mask:
        return (columns.end_time >= self.start) & (columns.start_time <= self.end)

    def matches_tile(self, tile: StoredTile) -> bool:
        return True


def create_filters(options: SearchOptions) -> list[TileFilter]:
    filters: list[TileFilter] = []
    if options.bbox is not None or options.intersects is not None:
        with import_lock:
            from tileseek.geo.area import Area

        filters.append(
            AreaFilter(
                Area.from_bbox(options.bbox) if options.bbox else Area.from_geojson(options.intersects or {})
            )
        )
    if options.datetime is not None:
        filters.append(TimeFilter(*parse_interval(options.datetime)))
    return filters


def compute_combined_mask(filters: list[TileFilter], columns: FilterColumns) -> Mask | None:
    """None if there is no filter."""
    return (
        reduce(np.logical_and, (tile_filter.compute_mask(columns) for tile_filter in filters))
        if filters
        else None
    )
