import io

import numpy as np
import pytest
import rasterio
from PIL import Image

from tests.support.imagery import UTM, create_landscape, read_tiles, to_planes, write_raster
from tileseek.errors import ImageError, TooLargeError
from tileseek.imagery.raster import factory
from tileseek.imagery.whole_image import decode_upload, read_image

IMAGE = create_landscape(200, 300)
WRITERS = {
    "a.jpg": lambda path: Image.fromarray(IMAGE).save(path),
    "a.png": lambda path: Image.fromarray(IMAGE).save(path),
    "a.webp": lambda path: Image.fromarray(IMAGE).save(path),
    "16-bit.png": lambda path: Image.fromarray(IMAGE[..., 0].astype(np.uint16) * 9).save(path),
    "a.tif": lambda path: write_raster(path, to_planes(IMAGE)),
    "cog.tif": lambda path: write_raster(
        path, to_planes(IMAGE).astype(np.uint16), driver="COG", blocksize=128
    ),
    "a.jp2": lambda path: write_raster(path, to_planes(IMAGE), driver="JP2OpenJPEG"),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


def test_ingest_training_and_uploads_see_the_same_pixels(path):
    (tile,) = read_tiles(path, size=64)
    np.testing.assert_array_equal(read_image(path, 64), tile.pixels)
    np.testing.assert_array_equal(decode_upload(path.read_bytes(), 64), tile.pixels)


@pytest.mark.parametrize("fraction", [0, 0.001, 0.05, 0.6])
def test_truncated_file_fails(path, fraction):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * fraction)])
    with pytest.raises(ImageError):
        read_tiles(path)
    with pytest.raises(ImageError):
        decode_upload(path.read_bytes(), 64)


def test_corrupt_bytes_decode_or_raise_a_tileseek_error(path):
    rng = np.random.default_rng(0)
    for _ in range(15):
        data = bytearray(path.read_bytes())
        for offset in rng.integers(0, 300, 3):
            data[offset] = rng.integers(256)
        try:
            assert decode_upload(bytes(data), 8).shape == (8, 8, 3)
        except ImageError, TooLargeError:
            continue


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_image_above_the_pillow_limit_is_streamed(tmp_path, monkeypatch, name):
    path = tmp_path / name
    WRITERS[name](path)
    expected = read_tiles(path, tile_size=64)
    monkeypatch.setattr(factory, "_MAX_PILLOW_PIXELS", 1000)
    for tile, reference in zip(read_tiles(path, tile_size=64), expected, strict=True):
        assert np.abs(tile.pixels.astype(int) - reference.pixels).mean() < 2
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(ImageError, match="incomplete"):
        read_tiles(path, tile_size=64)


def test_cached_image_is_invalidated_when_its_file_changes(tmp_path):
    for color in ((10, 20, 30), (200, 90, 40)):
        Image.new("RGB", (1500, 1500), color).save(tmp_path / "a.png")
        assert read_image(tmp_path / "a.png", 1).tolist() == [[list(color)]]


def test_errors_state_the_cause(tmp_path):
    with pytest.raises(ImageError, match=r"nowhere\.png.*No such file"):
        read_image(tmp_path / "nowhere.png", 8)
    with pytest.raises(ImageError, match="not an image in a supported format"):
        decode_upload(b"just some words" * 10, 8)


def test_upload_cannot_reference_a_file(tmp_path):
    write_raster(tmp_path / "private.tif", IMAGE[..., 0])
    vrt = tmp_path / "a.vrt"
    vrt.write_text(
        '<VRTDataset rasterXSize="300" rasterYSize="200"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>{tmp_path}/private.tif</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    assert read_image(vrt, 8).any()
    with pytest.raises(ImageError, match="not an image"):
        decode_upload(vrt.read_bytes(), 8)


def test_upload_cannot_reference_an_overview_file(tmp_path):
    write_raster(tmp_path / "private.tif", np.full((8, 2100), 200, dtype=np.uint8))
    path = write_raster(tmp_path / "a.tif", np.full((16, 4200), 50, dtype=np.uint8))
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(tmp_path / "private.tif"))
    with pytest.raises(ImageError, match="refers to another file"):
        decode_upload(path.read_bytes(), 8)


def test_oversized_upload_is_rejected_from_its_header(tmp_path):
    file = io.BytesIO()
    Image.new("1", (8000, 7000)).save(file, "PNG")
    with pytest.raises(TooLargeError, match="50 megapixels"):
        decode_upload(file.getvalue()[:100], 8)
    sparse_profile = {"driver": "GTiff", "tiled": True, "sparse_ok": True, **UTM}
    for side, count, limit in ((20_000, 1, "50 megapixels"), (4000, 100, "250 MB")):
        rasterio.open(
            tmp_path / "a.tif", "w", width=side, height=side, count=count, dtype="uint8", **sparse_profile
        ).close()
        with pytest.raises(TooLargeError, match=limit):
            decode_upload((tmp_path / "a.tif").read_bytes(), 8)
