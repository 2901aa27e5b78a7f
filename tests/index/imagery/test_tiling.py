import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from tests.support.imagery import create_landscape, open_test_scene, read_tiles, to_planes, write_raster
from tileseek.errors import ImageError
from tileseek.geo.window import Window
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.raster.factory import open_raster
from tileseek.imagery.rendering.render import Rendering
from tileseek.imagery.scene import create_scene
from tileseek.imagery.tiling import strip_reader
from tileseek.imagery.tiling.grid import build_grid


def list_windows(width, height, **options):
    return [
        window
        for level in build_grid(width, height, ReadOptions(**options))
        for window in level.iter_windows()
    ]


def test_image_up_to_1_5_tile_sizes_is_one_window():
    assert list_windows(336, 10) == [(0, 0, 336, 10)]
    assert list_windows(337, 10) == [(0, 0, 224, 10), (113, 0, 224, 10)]


def test_windows_step_by_the_stride_and_end_at_the_edge():
    finest_windows = [(col, 0, 224, 224) for col in (0, 168, 276)]
    assert list_windows(500, 224) == [*finest_windows, (0, 0, 448, 224), (52, 0, 448, 224)]


@pytest.mark.parametrize("seed", range(60))
def test_every_scale_covers_the_image_without_duplicates(seed):
    rng = np.random.default_rng(seed)
    width, height = (int(side) for side in np.exp(rng.uniform(0, 6.3, 2)))
    options = ReadOptions(
        tile_size=int(rng.integers(16, 80)),
        overlap=rng.uniform(0, 0.8),
        scales=rng.integers(1, 7, 3).tolist(),
    )
    all_windows = []
    for level in build_grid(width, height, options):
        covered = np.zeros((height, width), dtype=bool)
        for col, row, window_width, window_height in level.iter_windows():
            assert covered[row : row + window_height, col : col + window_width].shape == (
                window_height,
                window_width,
            )
            covered[row : row + window_height, col : col + window_width] = True
        assert covered.all()
        all_windows += level.iter_windows()
    assert len(all_windows) == len(set(all_windows)) > 0


@pytest.mark.parametrize(
    "profile",
    [{"blockysize": 7}, {"tiled": True, "blockxsize": 32, "blockysize": 48}, {"driver": "PNG"}],
    ids=["strips", "blocks", "png"],
)
def test_tiles_equal_resized_crops_across_panels_and_strips(tmp_path, monkeypatch, profile):
    monkeypatch.setattr(strip_reader, "_MAX_BUFFERED_PIXELS", 30_000)
    monkeypatch.setattr(strip_reader, "_PIXELS_PER_READ", 2_000)
    pixels = create_landscape(301, 413)
    path = write_raster(tmp_path / "a.img", to_planes(pixels), **({"driver": "GTiff"} | profile))
    tiles = read_tiles(path, size=24, tile_size=32)
    assert sorted(tile.window for tile in tiles) == sorted(list_windows(413, 301, tile_size=32))
    for (col, row, window_width, window_height), tile, _ in tiles:
        crop = Image.fromarray(pixels[row : row + window_height, col : col + window_width])
        np.testing.assert_array_equal(tile, crop.resize((24, 24), Image.Resampling.BICUBIC))


def test_memory_does_not_grow_with_the_scene(tmp_path, monkeypatch):
    monkeypatch.setattr(strip_reader, "_MAX_BUFFERED_PIXELS", 200_000)
    monkeypatch.setattr(strip_reader, "_PIXELS_PER_READ", 20_000)
    path = write_raster(
        tmp_path / "a.tif", np.tile(to_planes(create_landscape(100, 100)), (1, 30, 30)), tiled=True
    )
    with open_test_scene(path, tile_size=100, overlap=0, scales=(1,)) as scene:
        tracemalloc.start()
        tile_count = sum(1 for _ in scene.tiles(100))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert tile_count == 900
    assert peak_bytes < 3000 * 3000 * 3 / 10


def test_oversized_windows_are_downsampled(tmp_path):
    ramp = np.tile(np.linspace(10, 240, 4400).astype(np.uint8), (40, 1))
    tiles = read_tiles(
        write_raster(tmp_path / "a.tif", ramp), size=22, tile_size=2200, overlap=0, scales=(1,)
    )
    assert [tile.window for tile in tiles] == [(0, 0, 2200, 40), (2200, 0, 2200, 40)]
    np.testing.assert_allclose(tiles[1].pixels[0, :, 0], ramp[0, 2250::100], atol=2)


def test_stored_rendering_gives_the_same_pixels_and_tiles_are_picklable(tmp_path):
    path = write_raster(tmp_path / "a.tif", to_planes(create_landscape(200, 200)).astype(np.uint16) * 30)
    with open_test_scene(path, tile_size=64) as scene:
        tile, rendering = pickle.loads(pickle.dumps((list(scene.tiles(64))[-3], scene.rendering)))

    stored = Rendering.model_validate_json(rendering.model_dump_json())
    with create_scene(open_raster(str(path)), str(path), ReadOptions(stretch="0,1"), stored) as scene:
        np.testing.assert_array_equal(scene.read(tile.window, 64, 64), tile.pixels)
        with pytest.raises(ImageError, match="outside"):
            scene.read(Window(150, 0, 64, 64), 64, 64)
    write_raster(path, create_landscape()[..., 0])
    with pytest.raises(ImageError, match="changed"):
        create_scene(open_raster(str(path)), str(path), ReadOptions(), stored)


@pytest.mark.parametrize(
    "invalid_options",
    [
        *({"tile_size": 0}, {"overlap": 1}, {"scales": ()}, {"bands": (1, 2)}, {"bands": (0,)}, {"tile": 1}),
        *({"stretch": text} for text in ("bright", "98%,2%", "0%,101%", "0,inf", "1,2,3", "2%,3000")),
    ],
)
def test_invalid_options_are_rejected(invalid_options):
    with pytest.raises(ValidationError):
        ReadOptions(**invalid_options)


def test_jpeg_with_a_world_file_does_not_import_gdal(tmp_path):
    Image.fromarray(create_landscape()).save(tmp_path / "a.jpg")
    (tmp_path / "a.jgw").write_text("0.1\n0\n0\n-0.1\n5\n50\n")
    script = f"""
import sys
from tileseek.sources import discovery
from tileseek.imagery import whole_image
from tileseek.imagery import options, scene
(source,) = discovery.discover_sources({str(tmp_path)!r}).sources
(tile,) = scene.open_scene(source.location, source.spec, options.ReadOptions()).tiles(32)
print(tile.footprint.geometry["type"], {{"rasterio", "shapely", "boto3", "requests"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Polygon set()\n"
