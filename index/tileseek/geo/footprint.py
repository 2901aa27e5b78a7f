"""Tile footprints in WGS84."""

import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tileseek.imports import import_lock

Point = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Footprint:
    """A WGS84 polygon.

    `ring` holds (longitude, latitude) vertices, counter-clockwise and not closed. Longitudes are continuous: the
    westernmost is in [-180, 180), and a ring that crosses the antimeridian continues past 180.
    """

    ring: tuple[Point, ...]

    @classmethod
    def from_ring(cls, points: Sequence[Sequence[float]]) -> Footprint:
        """Normalize `points`, which may have either orientation and continuous longitudes in any range."""
        shift = 360 * math.floor((round(min(point[0] for point in points), 9) + 180) / 360)
        # Rounding, to 0.1 mm, keeps an edge that lies on the antimeridian from crossing it.
        ring = [(round(lon - shift, 9), round(min(90.0, max(-90.0, lat)), 9)) for lon, lat in points]
        edges = zip(ring, ring[1:] + ring[:1], strict=True)
        if sum((x1 - x0) * (y0 + y1 - 2 * ring[0][1]) for (x0, y0), (x1, y1) in edges) > 0:
            ring.reverse()
        return cls(tuple(ring))

    @classmethod
    def from_bytes(cls, data: bytes) -> Footprint:
        return cls(tuple(struct.iter_unpack("<dd", data)))

    def to_bytes(self) -> bytes:
        """Serialize as two little-endian float64 values per vertex."""
        return b"".join(struct.pack("<dd", *point) for point in self.ring)

    @property
    def bbox(self) -> tuple[float, float, float, float]:
        """West, south, east, north. West is greater than east across the antimeridian (RFC 7946)."""
        lons, lats = zip(*self.ring, strict=True)
        west, east = min(lons), max(lons)
        if east - west >= 360 - 1e-8:
            west, east = -180.0, 180.0
        return west, min(lats), east - 360 if east > 180 else east, max(lats)

    @property
    def geometry(self) -> dict[str, Any]:
        """A GeoJSON Polygon, or a MultiPolygon where the antimeridian cuts it."""
        if max(self.ring)[0] <= 180:
            return {"type": "Polygon", "coordinates": [[list(point) for point in (*self.ring, self.ring[0])]]}
        return self._split_at_antimeridian()

    def _split_at_antimeridian(self) -> dict[str, Any]:
        with import_lock:
            import shapely
            from shapely.affinity import translate

        polygon = shapely.make_valid(shapely.Polygon(self.ring), method="structure", keep_collapsed=False)
        valid_bounds = shapely.box(-180, -90, 180, 90)
        halves = [shapely.intersection(translate(polygon, shift), valid_bounds) for shift in (0, -360)]
        parts = [part for part in shapely.get_parts(halves) if part.area > 0]
        merged = shapely.orient_polygons(shapely.union_all(parts, grid_size=1e-9))
        geometry: dict[str, Any] = json.loads(shapely.to_geojson(merged))
        return geometry
