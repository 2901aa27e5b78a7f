"""Sampling of a scene's pixels, for choosing its rendering."""

import numpy as np

from tileseek.geo.window import Window
from tileseek.imagery.raster.base import MaskedPixels, Raster, get_downsampled_shape
from tileseek.imagery.rendering.render import read_masked_pixels

_SAMPLE_SIDE = 512
_PATCHES_PER_SIDE = 8
_MAX_FULL_READ_PIXELS = 32_000_000


def read_overview(raster: Raster, bands: tuple[int, ...], alpha: int | None = None) -> MaskedPixels:
    """Read the whole scene, downsampled. If the file has no overviews, this decodes all of it."""
    window = raster.metadata.full_window
    return read_masked_pixels(raster, bands, alpha, window, get_downsampled_shape(window, _SAMPLE_SIDE))


def read_sample(raster: Raster, bands: tuple[int, ...], alpha: int | None = None) -> MaskedPixels:
    """Read an overview if that is cheap, or else a grid of patches that includes the corners and edges."""
    metadata = raster.metadata
    if (
        metadata.has_overviews
        or metadata.block_shape is None
        or metadata.width * metadata.height <= _MAX_FULL_READ_PIXELS
    ):
        return read_overview(raster, bands, alpha)
    height, width = get_downsampled_shape(metadata.full_window, _SAMPLE_SIDE // _PATCHES_PER_SIDE)
    cols, rows = (
        np.linspace(0, max_offset, _PATCHES_PER_SIDE, dtype=int).tolist()
        for max_offset in (metadata.width - width, metadata.height - height)
    )
    patches = [
        [
            read_masked_pixels(raster, bands, alpha, Window(col, row, width, height), (height, width))
            for col in cols
        ]
        for row in rows
    ]
    data = np.block([[patch.data for patch in patch_row] for patch_row in patches])
    all_valid = np.ones((height, width), dtype=bool)
    valid = np.block(
        [[all_valid if patch.valid is None else patch.valid for patch in patch_row] for patch_row in patches]
    )
    informative_mask = valid & (data != data[:, :1, :1]).any(axis=0)
    # The patches can miss a narrow strip of data.
    return (
        MaskedPixels(data, valid) if informative_mask.mean() > 0.05 else read_overview(raster, bands, alpha)
    )
