"""Georeferencing from sidecar files."""

import pytest
from PIL import Image
from rasterio.crs import CRS

from tests.support.imagery import create_landscape, read_tiles, write_raster
from tileseek.errors import ImageError

DATA = create_landscape(100, 100)[..., 0]


@pytest.mark.parametrize(
    ("image", "world_file"), [("a.jpg", "a.jgw"), ("a.PNG", "a.PGW"), ("a.tif", "a.tfw"), ("a.webp", "a.wld")]
)
@pytest.mark.parametrize(
    "text", ["0.01\n0\n0\n-0.01\n4.005\n51.995\n", "\ufeff0,01\r\n0\r\n0\r\n-1E-2\r\n4,005\r\n51,995"]
)
def test_world_files_in_degrees(tmp_path, image, world_file, text):
    Image.fromarray(DATA).save(tmp_path / image)
    (tmp_path / world_file).write_text(text, encoding="utf-8")
    assert read_tiles(tmp_path)[0].footprint.bbox == pytest.approx((4, 51, 5, 52))


@pytest.mark.parametrize("image", ["a.png", "a.tif"])
def test_world_file_in_meters_needs_a_projection_file(tmp_path, image):
    Image.fromarray(DATA).save(tmp_path / image)
    (tmp_path / "a.wld").write_text("10\n0\n0\n-10\n500005\n995\n")
    assert read_tiles(tmp_path)[0].footprint is None
    (tmp_path / "a.prj").write_text(CRS.from_epsg(32631).to_wkt(version="WKT1_ESRI"))
    assert read_tiles(tmp_path)[0].footprint.bbox == pytest.approx((3, 0, 3.00899, 0.00905), abs=1e-5)
    (tmp_path / "a.wld").write_text("10\n0\n0\n")
    with pytest.raises(ImageError, match="six numbers"):
        read_tiles(tmp_path)


@pytest.mark.parametrize("sidecar", ["a.wld", "a.prj"])
def test_non_utf8_sidecar_is_rejected(tmp_path, sidecar):
    Image.fromarray(DATA).save(tmp_path / "a.png")
    texts = {"a.wld": "10\n0\n0\n-10\n500005\n995\n", "a.prj": CRS.from_epsg(32631).to_wkt()}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-16" if name == sidecar else "utf-8")
    with pytest.raises(ImageError, match=f"{sidecar} is not UTF-8"):
        read_tiles(tmp_path)


def test_png_is_georeferenced_by_its_aux_xml(tmp_path):
    write_raster(tmp_path / "a.png", DATA, driver="PNG")
    assert read_tiles(tmp_path)[0].footprint.bbox[0] == pytest.approx(3)
