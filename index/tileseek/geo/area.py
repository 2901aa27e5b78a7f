"""The geometry of a spatial search filter."""

import json
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import shapely

from tileseek.geo.footprint import Footprint
from tileseek.types import Floats, Mask

MAX_VERTICES = 100_000

_MAX_BOXES = 8
_TOLERANCE_DEGREES = 2e-5
"""Larger than the float32 rounding error of a longitude."""


class Area:
    def __init__(self, geometry: shapely.Geometry) -> None:
        self._geometry = geometry
        shapely.prepare(geometry)
        parts = shapely.get_parts(geometry)
        self._boxes = shapely.bounds(parts if len(parts) <= _MAX_BOXES else [geometry]).tolist()

    @classmethod
    def from_bbox(cls, bbox: Sequence[float]) -> Self:
        west, south, east, north = bbox
        spans = [(west, east)] if west <= east else [(west, 180), (-180, east)]
        # The hull of a box without width or height is a valid line or point.
        boxes = [shapely.box(left, south, right, north).convex_hull for left, right in spans]
        return cls(shapely.union_all(boxes))

    @classmethod
    def from_geojson(cls, geojson: dict[str, Any]) -> Self:
        """Accept a geometry, a Feature or a FeatureCollection."""
        try:
            geometry = shapely.from_geojson(json.dumps(geojson, allow_nan=False))
        except (shapely.errors.ShapelyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"this is not a GeoJSON geometry ({str(error)[:200]})") from None
        points = shapely.get_coordinates(geometry)
        if not 0 < len(points) <= MAX_VERTICES:
            raise ValueError(f"a geometry must have 1 to {MAX_VERTICES:,} vertices, not {len(points):,}")
        if (np.abs(points) > (180, 90)).any():
            raise ValueError("coordinates must be WGS84 degrees, longitude first, within ±180 and ±90")
        return cls(geometry)

    def test_bounding_boxes(self, wests: Floats, souths: Floats, easts: Floats, norths: Floats) -> Mask:
        """A conservative prefilter: True for every box that intersects the area, and for some that do not."""
        mask = np.zeros(len(wests), bool)
        crosses_antimeridian = wests > easts
        for west, south, east, north in self._boxes:
            west_overlaps, east_overlaps = (
                wests <= east + _TOLERANCE_DEGREES,
                easts >= west - _TOLERANCE_DEGREES,
            )
            longitude_overlaps = (west_overlaps & east_overlaps) | (
                crosses_antimeridian & (west_overlaps | east_overlaps)
            )
            mask |= (
                longitude_overlaps
                & (souths <= north + _TOLERANCE_DEGREES)
                & (norths >= south - _TOLERANCE_DEGREES)
            )
        return mask

    def intersects(self, footprint: Footprint | None) -> bool:
        return footprint is not None and bool(
            shapely.intersects(self._geometry, shapely.geometry.shape(footprint.geometry))
        )
