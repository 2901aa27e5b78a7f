"""Grouping of single-band files into one source."""

import shutil

import numpy as np
import pytest

from tests.support.imagery import (
    UTM,
    compute_min_correlation,
    create_files,
    create_landscape,
    discover_names,
    discover_single_source,
    open_test_scene,
    read_full_image,
    to_planes,
    write_raster,
)
from tileseek.errors import ImageError

IMAGE = create_landscape(48, 48)
RED, GREEN, BLUE = to_planes(IMAGE).astype(np.uint16) * 20
EXTRA_BAND = create_landscape(48, 48, seed=1)[..., 0].astype(np.uint16)
LANDSAT = "LC08_L2SP_017033_20200415_20200822_02_T1"


def test_landsat_source_is_stable_across_added_bands_and_moves(tmp_path):
    root, versions = tmp_path / "here", []
    for band, data in {"SR_B2": BLUE, "SR_B3": GREEN, "SR_B4": RED, "SR_B5": EXTRA_BAND}.items():
        write_raster(root / f"{LANDSAT}_{band}.TIF", data)
        versions.append(discover_single_source(root))
        assert (
            compute_min_correlation(read_full_image(root)[..., 2:], IMAGE[..., 2:]) > 0.98 or band == "SR_B3"
        )
    assert {source.location for source in versions} == {f"{root}/{LANDSAT}"}
    assert len({source.signature for source in versions}) == 4
    create_files(
        root,
        *(
            f"{LANDSAT}_{suffix}"
            for suffix in (
                "QA_PIXEL.TIF",
                "ST_B10.TIF",
                "ST_EMIS.TIF",
                "SR_QA_AEROSOL.TIF",
                "thumb_large.jpeg",
            )
        ),
    )
    (root / f"{LANDSAT}_MTL.txt").write_text('DATE_ACQUIRED = 2020-04-15\nSCENE_CENTER_TIME = "15:52:01.2Z"')
    before = discover_single_source(root)
    moved = shutil.move(root, tmp_path / "there")
    assert (discover_single_source(moved).signature, discover_single_source(moved).spec) == (
        before.signature,
        before.spec,
    )
    assert compute_min_correlation(read_full_image(moved), IMAGE) > 0.98
    assert compute_min_correlation(read_full_image(moved, bands=(5, 4, 3))[..., 1:], IMAGE[..., :2]) > 0.98
    with open_test_scene(moved) as scene:
        assert scene.acquired.isoformat() == "2020-04-15T15:52:01+00:00"
    with pytest.raises(ImageError, match="band 7 was requested"):
        open_test_scene(moved, bands=(7,))


@pytest.mark.parametrize(
    ("pattern", "bands", "scene"),
    [
        (
            "LE07_L1TP_017033_20010201_20200917_02_T1_B{}.TIF",
            (3, 2, 1, 4),
            "LE07_L1TP_017033_20010201_20200917_02_T1",
        ),
        ("LT50170332001032EDC00_B{}.TIF", (3, 2, 1, 4), "LT50170332001032EDC00"),
        (
            "LC08_L1TP_017033_20200415_20200822_01_T1_sr_band{}.tif",
            (4, 3, 2, 1),
            "LC08_L1TP_017033_20200415_20200822_01_T1",
        ),
        (
            "HLS.S30.T10SEG.2021032T190019.v2.0.B{}.tif",
            ("04", "03", "02", "8A"),
            "HLS.S30.T10SEG.2021032T190019.v2.0",
        ),
        ("L8-B{}-town.tiff", (4, 3, 2, 5), "L8-town"),
        ("granule/B{}.tif", ("04", "03", "02", "08"), "granule/bands"),
        ("farm_{}.tif", ("red", "green", "blue", "nir"), "farm"),
    ],
)
def test_band_files_form_one_source(tmp_path, pattern, bands, scene):
    for band, data in zip(bands, (RED, GREEN, BLUE, EXTRA_BAND), strict=True):
        write_raster(tmp_path / pattern.format(band), data)
    assert discover_names(tmp_path) == [scene]
    assert compute_min_correlation(read_full_image(tmp_path), IMAGE) > 0.98


@pytest.mark.parametrize("pattern", ["site_B{}.tif", "B0{}.tif", "S2A_site_B{}.jpg"])
@pytest.mark.parametrize("kind", ["rgb", "different extents"])
def test_images_with_band_like_names_stay_separate(tmp_path, pattern, kind):
    for n in (2, 3, 4):
        transform = UTM["transform"] @ UTM["transform"].translation(100 * n, 0)
        profile = {"driver": "GTiff"} | ({} if kind == "rgb" else {"transform": transform})
        write_raster(tmp_path / pattern.format(n), to_planes(IMAGE) if kind == "rgb" else RED, **profile)
    assert discover_names(tmp_path) == [pattern.format(n) for n in (2, 3, 4)]


def test_sentinel_2_product_is_one_source_at_its_finest_resolution(tmp_path):
    granule = (
        tmp_path / "S2B_MSIL2A_20220301T103021_N0400_R108_T32TLS_20220301T130000.SAFE/GRANULE/L2A_T32TLS"
    )
    lossless = {"driver": "JP2OpenJPEG", "quality": 100, "reversible": True}

    def write_band(band, resolution, data):
        write_raster(
            granule / f"IMG_DATA/R{resolution}m/T32TLS_20220301T103021_{band}_{resolution}m.jp2",
            data,
            **lossless,
        )

    for band, data in {"B04": RED, "B03": GREEN, "B02": BLUE, "B08": EXTRA_BAND, "AOT": EXTRA_BAND}.items():
        write_band(band, 10, data)
    for band in ("B04", "B03", "B02", "B8A", "B11", "SCL"):
        write_band(band, 20, RED[::2, ::2])
    create_files(
        granule,
        "QI_DATA/MSK_CLDPRB_20m.jp2",
        "QI_DATA/T32TLS_20220301T103021_PVI.jp2",
        "QI_DATA/MSK_DETFOO_B02.jp2",
    )
    (granule / "MTD_TL.xml").write_text(
        '<SENSING_TIME metadataLevel="Standard">2022-03-01T10:38:05.5Z</SENSING_TIME>'
    )
    assert compute_min_correlation(read_full_image(tmp_path), IMAGE) > 0.98
    location = discover_single_source(tmp_path).location
    write_band("TCI", 10, to_planes(IMAGE))
    assert discover_single_source(tmp_path).location == location
    np.testing.assert_array_equal(read_full_image(tmp_path), IMAGE)
    mixed = read_full_image(tmp_path, bands=(11, 3, 2), stretch="0,5100")
    np.testing.assert_array_equal(mixed[::2, ::2], IMAGE[::2, ::2])
    with open_test_scene(tmp_path) as scene:
        assert scene.acquired.isoformat() == "2022-03-01T10:38:05.500000+00:00"
