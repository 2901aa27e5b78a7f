"""Conversion of pixel windows to WGS84 footprints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileseek.geo.footprint import Footprint
from tileseek.geo.window import Window
from tileseek.imports import import_lock

Points = NDArray[np.float64]
"""(..., 2) x and y."""

_POINTS_PER_EDGE, _POINTS_PER_CURVED_EDGE = 4, 32
_MAX_EDGE_DEVIATION = 0.005
"""An edge is straight if it deviates by at most this fraction of the footprint's extent."""


@dataclass(frozen=True)
class Georeference:
    """`to_map` converts (N, 2) columns and rows to `crs`, which is a rasterio CRS or None for WGS84 degrees."""

    to_map: Callable[[Points], Points]
    crs: Any = None

    @classmethod
    def from_affine(cls, affine: Sequence[float], crs: Any, width: int, height: int) -> Georeference | None:
        """Use x = a·col + b·row + c, y = d·col + e·row + f. Without `crs`, x and y must be valid degrees."""
        matrix = np.array(affine[:6], dtype=np.float64).reshape(2, 3)
        if not np.isfinite(matrix).all() or np.linalg.det(matrix[:, :2]) == 0:
            return None

        def to_map(points: Points) -> Points:
            return np.asarray(points @ matrix[:, :2].T + matrix[:, 2])

        if crs is None:
            pixel_size = np.abs(matrix[:, :2]).max()
            lons, lats = to_map(_sample_boundaries([Window(0, 0, width, height)], 1)[0]).T
            in_range = np.abs(lons).max() <= 360 + pixel_size
            # Image editors write a unit transform at the origin for an image without georeferencing.
            is_placeholder = pixel_size == 1 and np.abs(matrix[:, 2]).max() <= 0.5
            if is_placeholder or not in_range or np.abs(lats).max() > 90 + pixel_size:
                return None
        return cls(to_map, crs)

    def compute_footprints(self, windows: Sequence[Window]) -> list[Footprint | None]:
        """A footprint has four vertices if its edges are straight in WGS84 coordinates, and more otherwise."""
        if not windows:
            return []
        rings = self._to_degrees(_sample_boundaries(windows, _POINTS_PER_EDGE))
        corners = rings[:, ::_POINTS_PER_EDGE]
        deviation = np.abs(rings - _interpolate_edges(corners, _POINTS_PER_EDGE)).max(axis=1)
        straight_mask = (deviation <= _MAX_EDGE_DEVIATION * np.ptp(rings, axis=1)).all(axis=1)
        return [
            Footprint.from_ring(ring) if is_straight else self._compute_curved_footprint(window)
            for window, ring, is_straight in zip(windows, corners.tolist(), straight_mask, strict=True)
        ]

    def _compute_curved_footprint(self, window: Window) -> Footprint | None:
        ring = self._to_degrees(_sample_boundaries([window], _POINTS_PER_CURVED_EDGE))[0]
        if np.isnan(ring).any():
            return self._compute_partial_footprint(window)
        winding_degrees = 360 * round((ring[-1, 0] - ring[0, 0]) / 360)
        points = ring.tolist()
        if winding_degrees:  # The ring encloses a pole.
            (lon, lat), pole = points[0], 90 * np.sign(ring[:, 1].mean()).item()
            points += [[lon + winding_degrees, lat], [lon + winding_degrees, pole], [lon, pole]]
        return Footprint.from_ring(points)

    def _compute_partial_footprint(self, window: Window) -> Footprint | None:
        """Return the convex hull of the points that are on Earth, as at the limb of a geostationary image."""
        with import_lock:
            import shapely

        steps = np.linspace(0, 1, _POINTS_PER_CURVED_EDGE)
        lattice = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2) * window[2:] + window[:2]
        points = self._to_degrees(lattice[None])[0]
        hull = shapely.MultiPoint(points[~np.isnan(points).any(axis=1)]).convex_hull
        return Footprint.from_ring(shapely.get_coordinates(hull)[:-1].tolist()) if hull.area else None

    def _to_degrees(self, paths: Points) -> Points:
        """Convert (paths, points, 2) pixels to degrees that are continuous along each path, and NaN off the Earth."""
        points = self.to_map(paths.reshape(-1, 2))
        if self.crs is not None:
            points = _transform_to_wgs84(self.crs, points)
        degrees = np.where(np.isfinite(points), points, np.nan).reshape(paths.shape)
        if self.crs is not None:
            for index in np.flatnonzero(np.ptp(np.nan_to_num(degrees[..., 0]), axis=1) > 180):
                valid_mask = ~np.isnan(degrees[index, :, 0])
                degrees[index, valid_mask, 0] = np.unwrap(degrees[index, valid_mask, 0], period=360)
        return degrees


def _transform_to_wgs84(crs: Any, points: Points) -> Points:
    with import_lock:
        from rasterio._err import CPLE_BaseError
        from rasterio.warp import transform

    try:
        return np.array(transform(crs, "EPSG:4326", points[:, 0], points[:, 1])).T
    except CPLE_BaseError:  # One point off the Earth fails the whole call.
        if len(points) == 1:
            return np.full((1, 2), np.nan)
        return np.concatenate([_transform_to_wgs84(crs, half) for half in np.array_split(points, 2)])


def _sample_boundaries(windows: Sequence[Window], steps: int) -> Points:
    """Return (windows, 4 × steps, 2) points on the boundary of each window."""
    boxes = np.array(windows, dtype=np.float64)[:, None]
    return _interpolate_edges(
        boxes[..., :2] + boxes[..., 2:] * np.array([(0, 0), (0, 1), (1, 1), (1, 0)]), steps
    )


def _interpolate_edges(corners: Points, steps: int) -> Points:
    """Convert (N, 4, 2) corners to (N, 4 × steps, 2) evenly spaced points on the edges."""
    edges = np.roll(corners, -1, axis=1) - corners
    points = corners[:, :, None] + edges[:, :, None] * (np.arange(steps) / steps)[:, None]
    return points.reshape(len(corners), -1, 2)
