"""Detection of a nodata collar: fill around a scene that the file does not mark as nodata."""

import numpy as np
from PIL import Image, ImageFilter

from tileseek.imagery.raster.base import MaskedPixels, Raster
from tileseek.imagery.rendering.render import compute_non_fill_mask
from tileseek.imagery.rendering.sampling import read_overview
from tileseek.types import Mask

_MIN_BORDER_FRACTION = 0.03
_FILL_VALUES = (0.0, -9999.0, -32768.0, -32767.0, 65535.0, float(np.finfo(np.float32).min))
_LANDSAT_QUALITY_FILL = 1
_MIN_SNOW_BRIGHTNESS = 245


def find_collar(raster: Raster, bands: tuple[int, ...], sample: MaskedPixels) -> float | None:
    """Return the fill value along the border of `sample`, or None if there is none."""
    data = sample.data
    border_mask = np.ones(data.shape[1:], dtype=bool)
    border_mask[1:-1, 1:-1] = False
    values = data[:, border_mask if sample.valid is None else border_mask & sample.valid]
    fill_values: list[float] = list(_FILL_VALUES)
    if data.dtype.kind != "f":
        limits = np.iinfo(data.dtype)
        fill_values = [fill for fill in (*fill_values, limits.max) if limits.min <= fill <= limits.max]
        if len(data) == 1 and data.dtype == np.uint16:
            fill_values.append(_LANDSAT_QUALITY_FILL)
    counts = {
        fill: np.count_nonzero(~compute_non_fill_mask(values, fill, raster.metadata)) for fill in fill_values
    }
    for fill in sorted(counts, key=counts.__getitem__, reverse=True):
        if counts[fill] >= _MIN_BORDER_FRACTION * border_mask.sum() and not (
            fill == 255 and _is_snow(raster, bands)
        ):
            return fill
    return None


def _is_snow(raster: Raster, bands: tuple[int, ...]) -> bool:
    """Whether pure white fades gradually into the image, as snow, ice and cloud do. A collar has a sharp boundary."""
    data = read_overview(raster, bands).data
    white_mask = ~compute_non_fill_mask(data, 255, raster.metadata)
    adjacent_mask = _dilate_mask(white_mask, 5) & ~_dilate_mask(white_mask, 3)
    return bool(adjacent_mask.any() and np.median(data[:, adjacent_mask].max(axis=0)) >= _MIN_SNOW_BRIGHTNESS)


def _dilate_mask(mask: Mask, size: int) -> Mask:
    return np.asarray(Image.fromarray(mask.astype(np.uint8)).filter(ImageFilter.MaxFilter(size))) > 0
