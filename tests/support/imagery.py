"""Generated rasters and STAC items, and helpers that read them."""

import json
import os

import numpy as np
import rasterio
from PIL import Image
from rasterio.transform import Affine

from tileseek.geo.window import Window
from tileseek.imagery.options import ReadOptions
from tileseek.sources.discovery import discover_sources
from tileseek.sources.providers import open_source
from tileseek.storage.credentials import Credentials

UTM = {"crs": "EPSG:32631", "transform": Affine(10, 0, 500_000, 0, -10, 5_000_000)}


def create_landscape(height=96, width=96, seed=0):
    """(height, width, 3) uint8 with smooth, independent bands that are never black or white."""
    coarse = np.random.default_rng(seed).integers(
        30, 220, (height // 8 + 2, width // 8 + 2, 3), dtype=np.uint8
    )
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def to_planes(pixels):
    return pixels.transpose(2, 0, 1)


def write_raster(path, data, *, names=None, tags=None, **profile):
    """Write (bands, height, width) or (height, width), by default as a GeoTIFF in UTM."""
    data = data.reshape(-1, *data.shape[-2:])
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = data.shape
    shape = {"count": count, "height": height, "width": width, "dtype": data.dtype}
    with rasterio.open(path, "w", **(shape | UTM | profile)) as dataset:
        dataset.write(data)
        dataset.update_tags(**(tags or {}))
        if names:
            dataset.descriptions = names
    return path


def write_item(path, assets, datetime="2021-06-01T10:00:00Z"):
    assets = {key: {"href": asset} if isinstance(asset, str) else asset for key, asset in assets.items()}
    item = {"type": "Feature", "stac_version": "1.0.0", "id": path.stem, "assets": assets}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(item | {"properties": {"datetime": datetime}}))
    return path


def discover_single_source(location):
    listing = discover_sources(str(location))
    assert listing.failures == []
    (source,) = listing.sources
    return source


def open_test_scene(location, **options):
    """Open the only source at `location`."""
    source = discover_single_source(location)
    return open_source(source.location, source.spec, ReadOptions(**options), Credentials(source.urls))


def read_full_image(location, **options):
    with open_test_scene(location, **options) as scene:
        return scene.read(Window(0, 0, scene.width, scene.height), scene.width, scene.height)


def read_tiles(location, size=None, **options):
    with open_test_scene(location, **options) as scene:
        return list(scene.tiles(size or options.get("tile_size", 224)))


def compute_min_correlation(first, second):
    """Return the minimum per-band correlation of two images."""
    pairs = zip(to_planes(first), to_planes(second), strict=True)
    return min(
        np.corrcoef(first_band.ravel(), second_band.ravel())[0, 1] for first_band, second_band in pairs
    )


def create_files(root, *discover_names):
    for name in discover_names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")


def discover_names(root):
    return [os.path.relpath(source.location, root) for source in discover_sources(str(root)).sources]
