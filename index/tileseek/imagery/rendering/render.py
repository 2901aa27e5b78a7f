"""Conversion of raw pixel values to 8-bit RGB, with the same parameters for every window of a scene."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from tileseek.geo.window import Window
from tileseek.imagery.raster.base import MaskedPixels, Raster, RasterMetadata, intersect_masks
from tileseek.types import Mask, Pixels

_LOSSY_TOLERANCE = 2


class Rendering(BaseModel):
    """The parameters that convert a scene's values to RGB, and the reason for them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    bands: tuple[int, ...]
    """One band for grey or a palette; otherwise red, green and blue (and black, for CMYK)."""
    colours: Literal["direct", "palette", "cmyk"] = "direct"
    stretch: tuple[tuple[float, float], ...] | None = None
    """For each band, the values that become black and white. None leaves 8-bit values as they are."""
    gamma: float = 1.0
    decibels: bool = False
    """Whether 10·log10 of the values is taken before the stretch."""
    alpha: int | None = None
    """The band whose zeros mark nodata."""
    collar: float | None = None
    """The value that fills an untagged collar, in every band."""
    reason: str


class RenderedPixels(NamedTuple):
    """`pixels` (height, width, 3), and `valid` (height, width), which is None if all pixels are valid."""

    pixels: Pixels
    valid: Mask | None


def render_window(
    raster: Raster, rendering: Rendering, window: Window, shape: tuple[int, int]
) -> RenderedPixels:
    """Render `window` at `shape` (height, width). Nodata is black, except that an 8-bit collar keeps its color."""
    data, valid = read_masked_pixels(raster, rendering.bands, rendering.alpha, window, shape)
    non_collar_mask = (
        None if rendering.collar is None else compute_non_fill_mask(data, rendering.collar, raster.metadata)
    )
    if rendering.stretch is not None:
        valid, non_collar_mask = intersect_masks(valid, non_collar_mask), None
        planes = [
            _stretch_band(band, *limits, rendering)
            for band, limits in zip(data, rendering.stretch, strict=True)
        ]
    elif rendering.colours == "palette" and raster.metadata.palette is not None:
        *planes, opacity = (channel.take(data[0], mode="clip") for channel in raster.metadata.palette.T)
        valid = intersect_masks(valid, opacity > 0)
    elif rendering.colours == "cmyk":
        planes = list(((255 - data[:3]).astype(np.uint16) * (255 - data[3]) // 255).astype(np.uint8))
    else:
        planes = list(data)
    if valid is not None and valid.all():
        valid = None
    if valid is not None:
        planes = [plane * valid for plane in planes]
    return RenderedPixels(
        np.stack(planes * (3 // len(planes)), axis=-1), intersect_masks(valid, non_collar_mask)
    )


def read_masked_pixels(
    raster: Raster, bands: tuple[int, ...], alpha: int | None, window: Window, shape: tuple[int, int]
) -> MaskedPixels:
    """Read `bands`, and mark the zeros of the `alpha` band as nodata."""
    if alpha is None:
        return raster.read(bands, window, shape)
    data, valid = raster.read((*bands, alpha), window, shape)
    return MaskedPixels(data[:-1], intersect_masks(valid, data[-1] > 0))


def compute_non_fill_mask(data: NDArray[Any], fill: float, metadata: RasterMetadata) -> Mask:
    """Return True where any band of `data` (bands, ...) differs from `fill`, with a tolerance for lossy compression."""
    if metadata.lossy and data.dtype == np.uint8:
        mask = data > _LOSSY_TOLERANCE if fill == 0 else data < 255 - _LOSSY_TOLERANCE
    else:
        mask = data != (fill if data.dtype.kind == "f" else int(fill))
    return np.asarray(mask.any(axis=0))


def to_decibels(values: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(10 * np.log10(np.maximum(values, 1e-20, dtype=np.float32)))


def _stretch_band(band: NDArray[Any], low: float, high: float, rendering: Rendering) -> NDArray[np.uint8]:
    curve_parameters = (low, high, rendering.gamma, rendering.decibels)
    if band.dtype.kind in "iu" and band.dtype.itemsize <= 2:
        return np.asarray(
            _build_lookup_table(band.dtype.name, *curve_parameters).take(band.view(f"u{band.dtype.itemsize}"))
        )
    return _apply_curve(band, *curve_parameters)


@lru_cache(maxsize=12)
def _build_lookup_table(
    dtype: str, low: float, high: float, gamma: float, decibels: bool
) -> NDArray[np.uint8]:
    """Return the curve's value for every 8- or 16-bit integer, indexed by bit pattern."""
    size = np.dtype(dtype).itemsize
    return _apply_curve(np.arange(256**size, dtype=f"u{size}").view(dtype), low, high, gamma, decibels)


def _apply_curve(
    values: NDArray[Any], low: float, high: float, gamma: float, decibels: bool
) -> NDArray[np.uint8]:
    with np.errstate(over="ignore", invalid="ignore"):  # Nodata pixels may be NaN or extreme.
        normalized = (
            to_decibels(values) if decibels else values.astype(np.result_type(values, np.float32))
        ) - low
        normalized = np.fmin(np.fmax(normalized / (high - low), 0), 1).astype(np.float32, copy=False)
    pixels: NDArray[np.uint8] = (normalized**gamma * 255 + 0.5).astype(np.uint8)
    return pixels
