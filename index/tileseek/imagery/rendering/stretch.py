"""Selection of a scene's rendering: its bands, its nodata handling and one stretch for the whole scene."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileseek.errors import ImageError
from tileseek.imagery.options import ReadOptions, Stretch
from tileseek.imagery.raster.base import Raster, RasterMetadata, intersect_masks
from tileseek.imagery.rendering.bands import BandSelection, choose_bands, find_alpha_band
from tileseek.imagery.rendering.nodata import find_collar
from tileseek.imagery.rendering.render import Rendering, compute_non_fill_mask, to_decibels
from tileseek.imagery.rendering.sampling import read_sample

_PERCENTILES = (0.5, 99.5)
_TARGET_MEDIAN = 0.4
_MIN_GAMMA = 0.5
_MIN_RADAR_TAIL_RATIO = 5
"""In radar power, the 98th percentile exceeds the median by at least this factor."""


def choose_rendering(
    raster: Raster, options: ReadOptions, name: str, product_bands: BandSelection | None = None
) -> Rendering:
    """`name` is the file name, and `product_bands` is the band selection from the product's metadata, if any."""
    metadata = raster.metadata
    alpha = find_alpha_band(raster)
    selection = (
        _select_requested_bands(metadata, options) or product_bands or choose_bands(raster, alpha, name)
    )
    fields: dict[str, Any] = {"bands": selection.bands, "alpha": None if alpha in selection.bands else alpha}
    reasons = [selection.reason]
    if alpha is None and any(band.color_interpretation == "alpha" for band in metadata.bands.values()):
        reasons.append("the band tagged alpha holds data and masks nothing")
    if metadata.palette is not None or len(selection.bands) == 4:
        colours = "cmyk" if metadata.palette is None else "palette"
        return Rendering(**fields, colours=colours, reason=_join_reasons(reasons))

    stretch = Stretch.parse(options.stretch) if options.stretch else None
    is_display_ready = (
        metadata.dtype == "uint8"
        and len(metadata.bands) <= 4
        and not (product_bands and product_bands.is_raw)
    )
    skip_stretch = (
        is_display_ready if stretch is None else stretch.kind == "none" and metadata.dtype == "uint8"
    )
    if skip_stretch and metadata.is_8bit_rgb and options.is_single_tile(metadata.width, metadata.height):
        return Rendering(**fields, reason=_join_reasons([*reasons, "not stretched"]))

    data, valid = values = read_sample(raster, selection.bands, fields["alpha"])
    collar = find_collar(raster, selection.bands, values)
    if collar is not None:
        valid = intersect_masks(valid, compute_non_fill_mask(data, collar, metadata))
        reasons.append(f"an untagged collar of {collar:g} left out")
    if skip_stretch:
        reasons.append("not stretched")
    else:
        valid_values = data.reshape(len(data), -1) if valid is None else data[:, valid]
        stretch_fields, reason = _choose_stretch(
            valid_values if valid_values.size else np.zeros_like(data[:, 0]), stretch, selection.is_radar
        )
        fields |= stretch_fields
        reasons.append(reason)
    return Rendering(**fields, collar=collar, reason=_join_reasons(reasons))


def _select_requested_bands(metadata: RasterMetadata, options: ReadOptions) -> BandSelection | None:
    if options.bands is None:
        return None
    if missing := [band for band in options.bands if band not in metadata.bands]:
        raise ImageError(f"band {missing[0]} was requested, but the image has {len(metadata.bands)}")
    if metadata.palette is not None:
        return BandSelection(options.bands[:1], "the file's palette")
    band_list = ",".join(map(str, options.bands))
    return BandSelection(
        options.bands, f"bands {band_list} as asked", is_radar=metadata.dtype.startswith("complex")
    )


def _choose_stretch(
    values: NDArray[Any], stretch: Stretch | None, is_radar: bool
) -> tuple[dict[str, Any], str]:
    """Return the stretch fields of a `Rendering` for `values` (bands, N), and the reason."""
    if stretch is None:
        return _choose_automatic_stretch(
            values.astype(np.float64), is_radar or (len(values), values.dtype.kind) == (1, "f")
        )
    if stretch.kind == "percentiles":
        limits = np.percentile(values, stretch[1:], axis=1).T
        return {
            "stretch": _round_limits(limits)
        }, f"stretched from {stretch.low:g}% to {stretch.high:g}% as asked"
    low, high = stretch[1:]
    if stretch.kind == "none":
        low, high = 0, 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return {"stretch": ((low, high),) * len(values)}, f"values {low:g} to {high:g} shown as asked"


def _choose_automatic_stretch(values: NDArray[Any], may_be_radar: bool) -> tuple[dict[str, Any], str]:
    p2, p50, p98 = np.percentile(values, (2, 50, 98))
    decibels = bool(may_be_radar and p2 >= 0 and p50 > 0 and p98 > _MIN_RADAR_TAIL_RATIO * p50)
    if decibels:
        values = to_decibels(values[:, (values > 0).all(axis=0)]).astype(np.float64)
    lows, highs = np.percentile(values, _PERCENTILES, axis=1)
    # Per-band offsets remove haze. The gain is shared, because per-band gains would turn a green scene gray.
    span = (highs - lows).max()
    if span == 0:
        lows, span = np.minimum(lows, 0), 2 * np.abs(highs).max() or 1.0
    # Clouds and bright roofs set the white point, so gamma raises the median toward `_TARGET_MEDIAN`.
    median = np.median((values - lows[:, None]).mean(axis=0)) / span
    gamma = (
        max(_MIN_GAMMA, math.log(_TARGET_MEDIAN) / math.log(median)) if 0 < median < _TARGET_MEDIAN else 1.0
    )
    fields = {"stretch": _round_limits(np.stack([lows, lows + span], axis=1)), "gamma": round(gamma, 2)}
    reason = "stretched over the scene's range" + " in decibels" * decibels
    return fields | {"decibels": decibels}, reason


def _round_limits(limits: NDArray[Any]) -> tuple[tuple[float, float], ...]:
    """Make each (low, high) range non-empty, and round it to about 1e-5 of its width."""
    rounded = []
    for low, high in limits.tolist():
        span = high - low or max(1.0, abs(low))
        digits = 5 - math.floor(math.log10(span))
        rounded.append((round(low, digits), round(low + span, digits)))
    return tuple(rounded)


def _join_reasons(phrases: list[str]) -> str:
    text = "; ".join(phrases)
    return f"{text[0].upper()}{text[1:]}."
