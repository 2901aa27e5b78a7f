"""The footprints, band selection and nodata handling of the sample rasters."""

import os
from pathlib import Path

import numpy as np
import pytest
import shapely

from tests.support.imagery import compute_min_correlation, open_test_scene, read_full_image, read_tiles
from tileseek.imagery.options import ReadOptions
from tileseek.sources.discovery import discover_sources
from tileseek.sources.providers import open_source
from tileseek.storage.credentials import Credentials

pytestmark = pytest.mark.skipif(
    "TILESEEK_TEST_DATA" not in os.environ, reason="TILESEEK_TEST_DATA is not set"
)

ROOT = Path(os.environ.get("TILESEEK_TEST_DATA", ""), "rasters").absolute()
PLANET = "stac_item/20170831_172754_101c"
SOURCES = {
    "antimeridian_landsat_qa.tif": ((1,), (177.9986, 50.5819, -178.5138, 52.7737)),
    "bahamas_nodata_collar.tif": ((1, 2, 3), (-78.9586, 23.5650, -76.5749, 25.5509)),
    "hires/colorado_street_rgba.tif": ((1, 2, 3), (-104.7753, 38.9534, -104.7747, 38.9538)),
    "hires/drone.tif": ((1, 2, 3), (6.7275, 0.3383, 6.7278, 0.3388)),
    "hires/korea_snow_ycbcr_cog.tif": ((1, 2, 3), (128.6554, 37.6664, 128.6609, 37.6708)),
    "hires/manila_bridge.tif": ((1, 2, 3), (120.9809, 14.5951, 120.9827, 14.5968)),
    "hires/naip_airport_nir_as_alpha.tif": ((1, 2, 3), (-87.9001, 42.9466, -87.8988, 42.9474)),
    "hires/rotterdam_houses_bgrn.tif": ((3, 2, 1), (4.3547, 51.8691, 4.3591, 51.8719)),
    "hires/valencia_orchards.tif": ((1, 2, 3), (-0.4149, 39.1694, -0.4131, 39.1708)),
    "landsat7_6band.tif": ((3, 2, 1), (-34.9166, -8.0409, -34.8260, -7.9498)),
    "landsat8_bands/L8-Elkton-VA": ((4, 3, 2), (-78.6650, 38.3696, -78.5998, 38.4164)),
    "palette_landcover.tif": ((1,), (-79.4449, 39.8085, -79.3680, 39.8802)),
    "rotterdam_harbour_rgb.tif": ((1, 2, 3), (4.3414, 51.8858, 4.3547, 51.8940)),
    "sar_quadpol_float32_nan.tif": ((1,), (4.3414, 51.8858, 4.3547, 51.8940)),
    "sentinel1_gcp_only.tif": ((1,), (75.6052, 9.2258, 78.2039, 11.1904)),
    "sentinel2_B01.jp2": ((1,), (6.3730, 45.9364, 7.8360, 46.9476)),
    f"{PLANET}_3b_Visual.tif": ((1, 2, 3), (-96.0418, 29.5116, -95.7809, 29.6234)),
    "worldfile/miriam.jpg": ((1, 2, 3), (-120.6766, 13.2301, -106.3210, 30.7669)),
}


@pytest.fixture(scope="module")
def sources():
    listing = discover_sources(str(ROOT))
    assert listing.failures == []
    return {str(Path(source.location).relative_to(ROOT)): source for source in listing.sources}


def test_each_scene_is_discovered_once(sources):
    assert list(sources) == list(SOURCES)


@pytest.mark.parametrize("name", SOURCES)
def test_bands_bounds_and_date(sources, name):
    bands, bounds = SOURCES[name]
    source, options = sources[name], ReadOptions(tile_size=8192)
    with open_source(source.location, source.spec, options, Credentials(source.urls)) as scene:
        (tile,) = scene.tiles(64)
        assert scene.rendering.bands == bands
        assert str(scene.acquired) == ("2017-08-31 17:27:54.960530+00:00" if PLANET in name else "None")
    assert tile.footprint.bbox == pytest.approx(bounds, abs=2e-4)
    assert shapely.geometry.shape(tile.footprint.geometry).is_valid


@pytest.mark.parametrize(
    "name",
    [
        "hires/manila_bridge.tif",
        "hires/valencia_orchards.tif",
        "sentinel2_B01.jp2",
        "bahamas_nodata_collar.tif",
    ],
)
def test_collars_produce_no_tiles_and_data_is_covered(name):
    data_mask = read_full_image(ROOT / name).max(axis=2) > 2
    covered_mask = np.zeros_like(data_mask)
    for (col, row, width, height), _, _ in read_tiles(ROOT / name, size=16, tile_size=96, scales=(1,)):
        assert data_mask[row : row + height, col : col + width].mean() > 0.15
        covered_mask[row : row + height, col : col + width] = True
    assert covered_mask[data_mask].mean() > 0.99


def test_snow_produces_tiles():
    assert (
        len(read_tiles(ROOT / "hires/korea_snow_ycbcr_cog.tif", tile_size=32, overlap=0, scales=(1,)))
        == 32 * 32
    )


def test_wrongly_tagged_bands_match_the_visual_product(tmp_path):
    (tmp_path / "unnamed.tif").symlink_to(ROOT / f"{PLANET}_3B_AnalyticMS.tif")
    analytic, visual = (
        read_full_image(tmp_path).astype(int),
        read_full_image(ROOT / f"{PLANET}_3b_Visual.tif").astype(int),
    )
    assert compute_min_correlation(analytic, visual) > 0.7
    assert (
        compute_min_correlation(analytic[..., :1] - analytic[..., 2:], visual[..., :1] - visual[..., 2:])
        > 0.5
    )


def test_only_a_true_alpha_band_is_used_as_a_mask():
    for name, alpha in {"naip_airport_nir_as_alpha.tif": None, "colorado_street_rgba.tif": 4}.items():
        with open_test_scene(ROOT / "hires" / name) as scene:
            assert scene.rendering.alpha == alpha
