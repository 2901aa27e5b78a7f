"""Selection of the bands for a natural-color rendering."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileseek.imagery.raster.base import Raster, RasterMetadata
from tileseek.imagery.rendering.sampling import read_sample

RGB_NAMES = ("red", "green", "blue")
_RGB_WAVELENGTHS_NM = (650, 555, 475)
_POLARIZATION_PATTERN = re.compile(r"(?<![a-z])(hh|vv|hv|vh)(?![a-z])", re.IGNORECASE)
_PRODUCTS_BY_BAND_COUNT = {
    7: ((4, 3, 2), "Landsat 8"),
    8: ((5, 3, 2), "WorldView"),
    11: ((4, 3, 2), "Landsat 8"),
    12: ((4, 3, 2), "Sentinel-2"),
    13: ((4, 3, 2), "Sentinel-2"),
}
_MIN_HAZE, _MIN_HAZE_RATIO = 0.8, 1.8


class BandSelection(NamedTuple):
    """The selected band numbers. `reason` is a phrase for `Rendering.reason`."""

    bands: tuple[int, ...]
    reason: str
    is_radar: bool = False
    is_raw: bool = False
    """Whether the values are raw sensor counts, which need a stretch even in 8 bits."""


class NameHints(NamedTuple):
    """Everything in a file's name that affects band selection."""

    is_radar: bool
    is_analytic: bool
    is_planetscope_8_band: bool

    @classmethod
    def parse(cls, name: str) -> NameHints:
        name = name.lower()
        return cls(
            bool(_POLARIZATION_PATTERN.search(name)),
            "analytic" in name,
            bool(re.search("analytic.*8b", name)),
        )


def find_alpha_band(raster: Raster) -> int | None:
    """Return the band tagged as alpha if most of its non-zero values are its maximum. Otherwise it is near-infrared."""
    metadata = raster.metadata
    alpha_band = next(
        (number for number, band in metadata.bands.items() if band.color_interpretation == "alpha"), None
    )
    if alpha_band is None or metadata.is_8bit_rgb:
        return alpha_band
    values = read_sample(raster, (alpha_band,)).data
    nonzero_values = values[values > 0]
    return (
        alpha_band
        if not nonzero_values.size or np.mean(nonzero_values == nonzero_values.max()) > 0.5
        else None
    )


def find_rgb_bands_by_name(names: Mapping[int, str]) -> tuple[int, ...] | None:
    """The bands named red, green and blue, or B4, B3 and B2 as on Sentinel-2 and Landsat 8."""
    bands_by_name = {
        re.sub(r"^(sr|toa)_|[ _]?band[ _]?|(?<=b)0", "", band_name.lower()): band_number
        for band_number, band_name in reversed(list(names.items()))
    }
    for rgb_names in (RGB_NAMES, ("r", "g", "b"), ("b4", "b3", "b2")):
        if all(name in bands_by_name for name in rgb_names):
            return tuple(bands_by_name[name] for name in rgb_names)
    return None


def choose_bands(raster: Raster, alpha: int | None, name: str) -> BandSelection:
    """Select by band names, else by wavelengths, else by color interpretation, else by the band count."""
    metadata, hints = raster.metadata, NameHints.parse(name)
    band_numbers = tuple(number for number in metadata.bands if number != alpha) or tuple(metadata.bands)
    if metadata.is_8bit_rgb:
        return BandSelection((1, 2, 3), "ordinary picture")
    if metadata.palette is not None:
        return BandSelection(band_numbers[:1], "the file's palette")
    if selection := _select_radar_band(metadata, band_numbers, hints) or _select_labeled_bands(
        metadata, band_numbers
    ):
        return selection
    if len(band_numbers) < 3:
        return BandSelection(band_numbers[:1], f"band {band_numbers[0]} in grey")
    bands_by_color = {band.color_interpretation: number for number, band in metadata.bands.items()}
    tagged_bands = tuple(bands_by_color[color] for color in RGB_NAMES if color in bands_by_color)
    if len(tagged_bands) == 3 and (
        tagged_bands != (1, 2, 3) or (metadata.dtype == "uint8" and len(band_numbers) <= 4)
    ):
        return BandSelection(tagged_bands, "bands tagged red, green and blue")
    return _select_unlabeled_bands(raster, band_numbers, hints, has_rgb_tags=len(tagged_bands) == 3)


def _select_radar_band(
    metadata: RasterMetadata, band_numbers: tuple[int, ...], hints: NameHints
) -> BandSelection | None:
    bands_by_polarization = {
        m[1].lower(): n for n in band_numbers if (m := _POLARIZATION_PATTERN.search(metadata.bands[n].name))
    }
    band = bands_by_polarization.get("vv") or bands_by_polarization.get("hh") or band_numbers[0]
    if metadata.dtype.startswith("complex"):
        return BandSelection((band,), f"complex radar, amplitude of band {band} in grey", is_radar=True)
    if bands_by_polarization or (hints.is_radar and len(band_numbers) != 3):
        return BandSelection((band,), f"radar, band {band} in grey", is_radar=True)
    return None


def _select_labeled_bands(metadata: RasterMetadata, band_numbers: tuple[int, ...]) -> BandSelection | None:
    names = {number: metadata.bands[number].name for number in band_numbers}
    if {band.color_interpretation for band in metadata.bands.values()} == {
        "cyan",
        "magenta",
        "yellow",
        "black",
    }:
        return BandSelection(band_numbers, "CMYK")
    if bands := find_rgb_bands_by_name(names):
        # On Landsat 4 to 7, blue is B1, and a stack is either 8-bit or has no reflective B6.
        normalized_names = {re.sub(r"^(sr|toa)_", "", name.lower()) for name in names.values()}
        if {"b1", "b5", "b7"} <= normalized_names and (
            metadata.dtype == "uint8" or "b6" not in normalized_names
        ):
            return BandSelection(band_numbers[2::-1], "bands named as on Landsat 4 to 7")
        return BandSelection(bands, "bands named " + ", ".join(names[band] for band in bands))
    wavelengths = {n: wavelength for n in band_numbers if (wavelength := metadata.bands[n].wavelength_nm)}
    if wavelengths:
        nearest = [
            min((abs(wavelength - target), n) for n, wavelength in wavelengths.items())
            for target in _RGB_WAVELENGTHS_NM
        ]
        if max(nearest)[0] < 45:
            return BandSelection(
                tuple(n for _, n in nearest), "bands nearest to red, green and blue in wavelength"
            )
    return None


def _select_unlabeled_bands(
    raster: Raster, band_numbers: tuple[int, ...], hints: NameHints, *, has_rgb_tags: bool
) -> BandSelection:
    """Select bands that have no tags, or only the RGB tags that writers add by default."""
    band_count, is_8bit = len(band_numbers), raster.metadata.dtype == "uint8"
    data, valid = read_sample(raster, band_numbers[:3])
    informative_mask = (data != data[:1]).any(axis=0)
    values = data[:, informative_mask if valid is None else informative_mask & valid].astype(np.float64)
    if band_count <= 4 and values.size and data.dtype.kind == "f" and _is_in_decibels(values):
        return BandSelection(
            band_numbers[:1], f"radar in decibels, band {band_numbers[0]} in grey", is_radar=True
        )
    if band_count == 8 and hints.is_planetscope_8_band:
        return BandSelection((6, 4, 2), "8 bands in PlanetScope order")
    if band_count in _PRODUCTS_BY_BAND_COUNT and not (is_8bit and band_count == 7):
        bands, product = _PRODUCTS_BY_BAND_COUNT[band_count]
        return BandSelection(bands, f"{band_count} unnamed bands, taken to be in {product} order")
    rgb_order, bgr_order = band_numbers[:3], band_numbers[2::-1]
    if band_count > 4:
        return BandSelection(bgr_order, f"{band_count} unnamed bands, taken to be blue first")
    if band_count == 3 or is_8bit:
        return BandSelection(rgb_order, "the first three bands as red, green and blue")
    first_haze, third_haze = (
        (_estimate_haze(values[0]), _estimate_haze(values[2])) if values.size else (1.0, 1.0)
    )
    if has_rgb_tags and (_is_hazier(first_haze, third_haze) or hints.is_analytic):
        return BandSelection(bgr_order, "4 bands that are blue first in spite of their tags")
    if has_rgb_tags:
        return BandSelection(rgb_order, "bands tagged red, green and blue")
    if _is_hazier(third_haze, first_haze):
        return BandSelection(rgb_order, "4 unnamed bands, the third as hazy as blue")
    return BandSelection(bgr_order, "4 unnamed bands, taken to be blue, green, red and near-infrared")


def _is_in_decibels(values: NDArray[Any]) -> bool:
    """Reflectances and counts are rarely negative, while backscatter in decibels is, by a few tens at most."""
    return bool(-80 < np.percentile(values, 2) < -3)


def _is_hazier(haze: float, other_haze: float) -> bool:
    """Only an uncorrected scene has enough haze to identify blue; below `_MIN_HAZE`, the surface color dominates."""
    return haze > max(_MIN_HAZE, _MIN_HAZE_RATIO * other_haze)


def _estimate_haze(values: NDArray[Any]) -> float:
    """Return the ratio of the dark level to the dynamic range. Atmospheric scattering makes it highest in blue."""
    dark_level, bright_level = np.percentile(values, (1, 90))
    return float(max(dark_level, 0) / max(bright_level - dark_level, 1e-12))
