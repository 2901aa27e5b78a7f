"""A large COG mosaic of small images, and a window reader for the baselines, which cannot read COGs."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

TILE_SIZE = 224


def write_scene(path: Path, image_paths: Sequence[Path], images_per_side: int) -> None:
    """Write a square of `images_per_side`² images, each rotated by a random multiple of 90°."""
    import rasterio

    rng, side = random.Random(0), images_per_side * TILE_SIZE
    georeference = {"crs": "EPSG:32631", "transform": rasterio.Affine(1, 0, 500_000, 0, -1, 5_700_000)}
    with rasterio.open(
        path, "w", "COG", side, side, 3, dtype="uint8", compress="deflate", **georeference
    ) as scene:
        for top in range(0, side, TILE_SIZE):
            row = [
                np.rot90(Image.open(image_path), rng.randrange(4))
                for image_path in rng.sample(image_paths, images_per_side)
            ]
            scene.write(np.hstack(row).transpose(2, 0, 1), window=((top, top + TILE_SIZE), (0, side)))


def iter_windows(path: Path) -> Iterator[Image.Image]:
    import rasterio

    with rasterio.open(path) as scene:
        for top in range(0, scene.height, TILE_SIZE):
            for left in range(0, scene.width, TILE_SIZE):
                pixels = scene.read(window=((top, top + TILE_SIZE), (left, left + TILE_SIZE)))
                yield Image.fromarray(pixels.transpose(1, 2, 0))
