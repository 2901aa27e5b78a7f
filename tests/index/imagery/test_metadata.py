from datetime import datetime

import pytest
from PIL import Image

from tests.support.imagery import create_landscape, open_test_scene, write_item, write_raster
from tileseek.imagery import metadata

DATA = create_landscape(8, 8)[..., 0]


def read_acquisition_time(location):
    with open_test_scene(location) as scene:
        return scene.acquired and scene.acquired.isoformat()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LC08_L2SP_017033_20200415_20200822_02_T1_SR_B4.TIF", "2020-04-15"),
        ("LE70170332001032EDC00_B3.TIF", "2001-02-01"),
        ("T32TLS_20220301T103021_B04_10m.jp2", "2022-03-01T10:30:21"),
        ("s1a-iw-grd-vv-20180716t004042-20180716t004107-022812-02792a-001.tiff", "2018-07-16T00:40:42"),
        ("S2B_32TLS_20220301_0_L2A/B04.tif", "2022-03-01"),
        ("20170831_172754_101c_3B_AnalyticMS.tif", "2017-08-31T17:27:54"),
        ("HLS.S30.T10SEG.2021032T190019.v2.0.B04.tif", "2021-02-01T19:00:19"),
        ("MOD09GA.A2021032.h08v05.061.2021034031234.tif", "2021-02-01"),
        ("19AUG31111601-M2AS-011_01_P001.TIF", "2019-08-31T11:16:01"),
        ("m_4208701_se_16_060_20200902_20201015.tif", "2020-09-02"),
        ("harbour_2023-05-17.png", "2023-05-17"),
        ("harbour_2023-05-17T10-11-12Z.png", "2023-05-17T10:11:12"),
        ("tile_20231345.tif", None),
        ("chip_120200101.tif", None),
        ("0a20200101f3.jpg", None),
        ("backup_2023-05-17/airport_12.jpg", None),
    ],
)
def test_time_is_parsed_from_file_names(name, expected):
    assert metadata.parse_time_from_name(f"/archive/{name}") == (
        expected and datetime.fromisoformat(f"{expected[:10]}{expected[10:] or 'T00'}Z")
    )


def test_time_precedence_is_stac_metadata_file_tags_name(tmp_path):
    path = write_raster(tmp_path / "20200101_a.tif", DATA)
    assert read_acquisition_time(tmp_path) == "2020-01-01T00:00:00+00:00"
    write_raster(path, DATA, tags={"ACQUISITION_DATE": "2020-01-02"})
    assert read_acquisition_time(tmp_path) == "2020-01-02T00:00:00+00:00"
    (tmp_path / "20200101_a_metadata.xml").write_text(
        "<ps:acquisitionDateTime>2020-01-03T05:00:00+00:00</ps:acquisitionDateTime>"
    )
    assert read_acquisition_time(tmp_path) == "2020-01-03T05:00:00+00:00"
    write_item(tmp_path / "item.json", {"data": path.name}, "2020-01-04T01:00:00+02:00")
    assert read_acquisition_time(tmp_path) == "2020-01-03T23:00:00+00:00"


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_capture_time_is_used_and_modification_time_is_not(tmp_path, name):
    exif = Image.Exif()
    exif[0x0132] = "2024:12:12 12:12:12"
    Image.fromarray(DATA).save(tmp_path / name, exif=exif.tobytes())
    assert read_acquisition_time(tmp_path) is None
    exif.get_ifd(0x8769).update({0x9003: "2019:07:04 12:30:00", 0x9011: "+02:00"})
    Image.fromarray(DATA).save(tmp_path / name, exif=exif.tobytes())
    assert read_acquisition_time(tmp_path) == "2019-07-04T10:30:00+00:00"
