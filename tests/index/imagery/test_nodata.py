import numpy as np
import pytest
import rasterio
from PIL import Image

from tests.support.imagery import (
    compute_min_correlation,
    create_landscape,
    open_test_scene,
    read_full_image,
    read_tiles,
    to_planes,
    write_raster,
)
from tileseek.imagery.rendering import sampling

GRID_OPTIONS = {"tile_size": 32, "overlap": 0, "scales": (1,)}
IMAGE = create_landscape(128, 128)
VALID_MASK = np.tile(np.arange(128) >= 64, (128, 1))
"""The left half is nodata."""


def get_tile_columns_and_count(path):
    tiles = read_tiles(path, **GRID_OPTIONS)
    return sorted({tile.window.col for tile in tiles}), len(tiles)


@pytest.mark.parametrize(
    ("dtype", "fill", "profile"),
    [
        *(("uint8", fill, {}) for fill in (0, 255)),
        *(("uint8", fill, {"compress": "jpeg", "photometric": "ycbcr"}) for fill in (0, 255)),
        ("uint8", 7, {"nodata": 7}),
        *(("uint16", fill, {}) for fill in (0, 65535)),
        *(("int16", fill, {}) for fill in (-9999, -32768)),
        *(("float32", fill, {}) for fill in (0, np.nan, -np.inf, -9999, np.finfo("f4").min)),
        ("float32", -1e30, {"nodata": -1e30}),
        ("float64", np.nan, {"nodata": np.nan}),
    ],
)
def test_fill_produces_no_tiles_and_does_not_affect_the_stretch(tmp_path, dtype, fill, profile):
    data = to_planes(IMAGE).astype(dtype)
    data[:, ~VALID_MASK] = fill
    path = write_raster(tmp_path / "a.tif", data, **profile)
    assert get_tile_columns_and_count(path) == ([64, 96], 8)
    valid_pixels = read_full_image(path)[:, 64:]
    assert compute_min_correlation(valid_pixels, IMAGE[:, 64:]) > 0.9
    assert np.ptp(valid_pixels) > 150


@pytest.mark.parametrize("kind", ["alpha", "16-bit alpha", "internal mask", "png", "grey png", "white jpeg"])
def test_masked_pixels_produce_no_tiles(tmp_path, kind):
    path = tmp_path / "a.tif"
    rgba = np.dstack([IMAGE, VALID_MASK * np.uint8(255)])
    if "alpha" in kind:
        data = to_planes(rgba) if kind == "alpha" else to_planes(rgba).astype(np.uint16) * 257
        write_raster(path, data, photometric="RGB", alpha="YES")
    elif kind == "internal mask":
        with rasterio.open(write_raster(path, to_planes(IMAGE)), "r+") as dataset:
            dataset.write_mask(VALID_MASK)
    elif kind == "white jpeg":
        Image.fromarray(np.where(VALID_MASK[..., None], IMAGE, 255)).save(tmp_path / "a.jpg")
    else:
        Image.fromarray(rgba).convert("RGBA" if kind == "png" else "LA").save(tmp_path / "a.png")
    assert get_tile_columns_and_count(tmp_path) == ([64, 96], 8)


@pytest.mark.parametrize("profile", [{}, {"nodata": 0}])
def test_dark_water_next_to_a_collar_produces_tiles(tmp_path, profile):
    data = to_planes(IMAGE).copy()
    data[:, :, :32] = 0
    data[:, :, 32:96] = np.array([0, 1, 2]).reshape(3, 1, 1)
    assert get_tile_columns_and_count(write_raster(tmp_path / "a.tif", data, **profile)) == ([32, 64, 96], 12)


def test_saturated_snow_at_the_border_produces_tiles(tmp_path):
    brightness_ramp = np.linspace(420, -60, 128).reshape(1, 1, 128)
    data = np.clip(to_planes(IMAGE) / 30 + brightness_ramp * 0.6 + 110, 1, 255).astype(np.uint8)
    assert (data[:, :, :32] == 255).all()
    assert get_tile_columns_and_count(write_raster(tmp_path / "a.tif", data)) == ([0, 32, 64, 96], 16)


def test_white_collar_around_snow_produces_no_tiles(tmp_path):
    snow = np.where(VALID_MASK, 225 + to_planes(IMAGE) // 8, 255).astype(np.uint8)
    assert get_tile_columns_and_count(write_raster(tmp_path / "a.tif", snow)) == ([64, 96], 8)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("value", [0, 255])
def test_small_blank_image_keeps_its_tile(tmp_path, name, value):
    Image.new("RGB", (50, 50), (value,) * 3).save(tmp_path / name)
    (tile,) = read_tiles(tmp_path)
    assert (tile.pixels == value).all()


def test_empty_scene_has_no_tile_and_a_sparse_scene_has_one(tmp_path):
    data = np.full((128, 128), np.nan, dtype=np.float32)
    assert read_tiles(write_raster(tmp_path / "a.tif", data), **GRID_OPTIONS) == []
    data[70:75, 40:45] = IMAGE[:5, :5, 0]
    assert [tile.window for tile in read_tiles(write_raster(tmp_path / "a.tif", data), **GRID_OPTIONS)] == [
        (32, 64, 32, 32)
    ]


def test_patch_sampling_matches_full_sampling(tmp_path, monkeypatch):
    data = to_planes(create_landscape(700, 700)).astype(np.uint16) * 20
    data[:, :, :200] = 0
    path = write_raster(tmp_path / "a.tif", data, tiled=True)
    with open_test_scene(path) as scene:
        expected = scene.rendering
    monkeypatch.setattr(sampling, "_MAX_FULL_READ_PIXELS", 0)
    with open_test_scene(path) as scene:
        assert scene.rendering.collar == expected.collar == 0
        np.testing.assert_allclose(scene.rendering.stretch, expected.stretch, atol=120)
