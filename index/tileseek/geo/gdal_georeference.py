"""Georeferencing of a GDAL dataset: an affine transform, ground control points or RPCs."""

import re
from typing import Any

import numpy as np
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer, RPCTransformer
from rasterio.warp import transform

from tileseek.geo import world_files
from tileseek.geo.georeference import Georeference, Points
from tileseek.storage import locations

_MIN_EARTH_RADIUS = 6.3e6
_MAX_CONTROL_POINTS = 500
"""Fitting a spline is cubic in the number of points."""


def read_dataset_georeference(dataset: Any, location: str) -> Georeference | None:
    """Return None if the dataset is not georeferenced on Earth."""
    crs = dataset.crs or None
    if crs is not None and not _is_earth_crs(crs):
        return None
    is_local = not locations.is_url(location)
    points, points_crs = dataset.gcps
    if not dataset.transform.is_identity and (crs is not None or not points):
        crs = crs or (world_files.read_projection(location) if is_local else None)
        return Georeference.from_affine(
            dataset.transform, _replace_wgs84_with_none(crs), dataset.width, dataset.height
        )
    if len(points) >= 3 and points_crs and _is_earth_crs(points_crs):
        return _fit_control_points(points, points_crs)
    if dataset.rpcs:
        return _wrap_transformer(RPCTransformer(dataset.rpcs), None, dataset.rpcs.height_off)
    return (
        world_files.read_world_georeference(location, dataset.width, dataset.height, crs)
        if is_local
        else None
    )


def _is_earth_crs(crs: Any) -> bool:
    """False for a local engineering CRS or a CRS of another planet."""
    radius = re.search(r'(?:SPHEROID|ELLIPSOID)\["[^"]*",([\d.]+)', crs.to_wkt())
    return radius is not None and float(radius[1]) > _MIN_EARTH_RADIUS


def _replace_wgs84_with_none(crs: Any) -> Any:
    return None if crs is None or (crs.is_geographic and crs == "EPSG:4326") else crs


def _fit_control_points(points: list[Any], crs: Any) -> Georeference:
    points = list({(point.row, point.col): point for point in points}.values())
    if len(points) > _MAX_CONTROL_POINTS:
        points = [points[i] for i in np.random.default_rng(0).permutation(len(points))[:_MAX_CONTROL_POINTS]]
    xs, ys = [point.x for point in points], [point.y for point in points]
    if crs.is_geographic and (max(map(abs, ys)) > 75 or max(xs) - min(xs) > 180) and max(ys) - min(ys) < 90:
        # Longitudes are discontinuous at the antimeridian and the poles, so fit in a local stereographic CRS.
        center_index = len(points) // 2
        local_crs = CRS.from_dict(proj="stere", lat_0=ys[center_index], lon_0=xs[center_index], datum="WGS84")
        (xs, ys), crs = transform(crs, local_crs, xs, ys), local_crs
    control_points = [GroundControlPoint(p.row, p.col, x, y) for p, x, y in zip(points, xs, ys, strict=True)]
    return _wrap_transformer(GCPTransformer(control_points, tps=True), _replace_wgs84_with_none(crs))


def _wrap_transformer(transformer: Any, crs: Any, height: float = 0.0) -> Georeference:
    def to_map(points: Points) -> Points:
        heights = np.full(len(points), height)
        return np.array(transformer.xy(points[:, 1], points[:, 0], zs=heights, offset="ul")).T

    return Georeference(to_map, crs)
