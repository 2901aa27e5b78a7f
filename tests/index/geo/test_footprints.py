"""Footprints from affine transforms, control points and RPCs."""

import numpy as np
import pytest
import shapely
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import Affine
from rasterio.warp import transform

from tests.support.imagery import create_landscape, read_tiles, write_raster
from tileseek.geo.footprint import Footprint

DATA = create_landscape(100, 100)[..., 0]


def read_footprint(tmp_path, **profile):
    (tile,) = read_tiles(write_raster(tmp_path / "a.tif", DATA, **profile))
    return tile.footprint


def test_footprint_bbox_geometry_and_serialization():
    footprint = Footprint.from_ring([(4, 51), (4, 52), (5, 52), (5, 51)])
    assert footprint.bbox == (4, 51, 5, 52)
    assert footprint.geometry == {
        "type": "Polygon",
        "coordinates": [[[5, 51], [5, 52], [4, 52], [4, 51], [5, 51]]],
    }
    assert len(footprint.to_bytes()) == 64
    assert Footprint.from_bytes(footprint.to_bytes()) == footprint


@pytest.mark.parametrize(
    ("west", "size", "bbox", "kind"),
    [
        (179, 2, (179, 8, -179, 10), "MultiPolygon"),
        (-181, 2, (179, 8, -179, 10), "MultiPolygon"),
        (178, 2, (178, 8, 180, 10), "Polygon"),
        (180, 2, (-180, 8, -178, 10), "Polygon"),
        (350, 2, (-10, 8, -8, 10), "Polygon"),
        (0, 360, (-180, 8, 180, 10), "Polygon"),
        (-180, 360, (-180, 8, 180, 10), "Polygon"),
    ],
)
def test_longitudes_are_normalized(tmp_path, west, size, bbox, kind):
    footprint = read_footprint(tmp_path, crs="EPSG:4326", transform=Affine(size / 100, 0, west, 0, -0.02, 10))
    assert footprint.bbox == pytest.approx(bbox)
    assert footprint.geometry["type"] == kind
    assert shapely.geometry.shape(footprint.geometry).area == pytest.approx(2 * size)


@pytest.mark.parametrize(
    ("crs", "x", "y", "pixel_size"),
    [
        ("EPSG:32631", 500e3, 5000e3, 10),
        ("EPSG:32660", 700e3, 5800e3, 2000),
        ("EPSG:3413", 0, 0, 5000),
        ("EPSG:3031", 1e4, -2e4, 5000),
        ("EPSG:3031", 0, -1200e3, 5000),
        ("EPSG:3857", 20e6, 0, 3000),
        ("EPSG:4269", -100, 40, 0.01),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_rotated_footprints_contain_exactly_their_pixels(tmp_path, crs, x, y, pixel_size, seed):
    rng = np.random.default_rng(seed)
    affine = (
        Affine.translation(x, y)
        @ Affine.rotation(rng.uniform(0, 360))
        @ Affine.scale(pixel_size, -pixel_size)
    )
    affine @= Affine.translation(-50, -50)
    cols, rows = rng.uniform(-20, 120, (2, 400))
    lons, lats = transform(crs, "EPSG:4326", *(affine @ (cols, rows)))
    tiles = read_tiles(write_raster(tmp_path / "a.tif", DATA, crs=crs, transform=affine), tile_size=40)
    for (col, row, width, height), _, footprint in tiles:
        shape = shapely.geometry.shape(footprint.geometry)
        assert shape.is_valid
        assert all(part.exterior.is_ccw for part in shapely.get_parts(shape))
        assert shapely.box(-180, -90, 180, 90).covers(shape)
        edge_distance = np.min([cols - col, col + width - cols, rows - row, row + height - rows], axis=0)
        unambiguous_mask = np.abs(edge_distance) > 1
        np.testing.assert_array_equal(
            shapely.contains_xy(shape, lons, lats)[unambiguous_mask], edge_distance[unambiguous_mask] > 0
        )


def test_polar_footprint_includes_the_pole(tmp_path):
    west, south, east, north = read_footprint(
        tmp_path, crs="EPSG:3031", transform=Affine(1e3, 0, -5e4, 0, -1e3, 5e4)
    ).bbox
    assert (west, south, east) == (-180, -90, 180)
    assert north == pytest.approx(-89.35, abs=0.01)


def test_geostationary_footprint_covers_only_the_earth_disc(tmp_path):
    crs = CRS.from_dict(proj="geos", h=35785831, lon_0=0, datum="WGS84")
    path = write_raster(tmp_path / "a.tif", DATA, crs=crs, transform=Affine(11e4, 0, -55e5, 0, -11e4, 55e5))
    west, south, east, north = read_tiles(path)[0].footprint.bbox
    assert -82 < west < -60 < 60 < east < 82
    assert -82 < south < -60 < 60 < north < 82
    assert read_tiles(path, tile_size=16, scales=(1,))[0].footprint.bbox[2] < -55


@pytest.mark.parametrize(("west", "east"), [(10, 11), (179.5, -179.5)])
def test_footprint_from_control_points(tmp_path, west, east):
    steps = (0, 50, 100)
    points = [
        GroundControlPoint(r, c, (west + c / 100 + 180) % 360 - 180, 51 - r / 100)
        for r in steps
        for c in steps
    ]
    footprint = read_footprint(tmp_path, gcps=points, crs="EPSG:4326", transform=None)
    assert footprint.bbox == pytest.approx((west, 50, east, 51), abs=2e-3)


def test_footprint_from_rpcs(tmp_path):
    constant, lon, lat = np.eye(20)[:3]
    model = RPC(
        0, 100, 45, 0.1, list(constant), list(-lat), 49.5, 50, 7, 0.1, list(constant), list(lon), 49.5, 50
    )
    footprint = read_footprint(tmp_path, rpcs=model, crs=None, transform=None)
    assert footprint.bbox == pytest.approx((6.9, 44.9, 7.1, 45.1), abs=1e-3)


@pytest.mark.parametrize(
    "profile",
    [
        {"crs": None, "transform": None},
        {"crs": "EPSG:4326", "transform": None},
        {"crs": None, "transform": Affine(1, 0, 0, 0, -1, 0)},
        {"crs": 'LOCAL_CS["site",UNIT["metre",1]]'},
        {"crs": "EPSG:4326"},
        {"crs": "IAU_2015:49910"},
    ],
    ids=["nothing", "no transform", "pixel units", "local grid", "meters labeled as degrees", "mars"],
)
def test_no_footprint_without_earth_georeferencing(tmp_path, profile):
    assert read_footprint(tmp_path, **profile) is None
