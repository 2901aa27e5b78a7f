"""Selecting the assets of a STAC item that show it in natural colour."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from tileseek.imagery.rendering.bands import RGB_NAMES, find_rgb_bands_by_name
from tileseek.sources.inventory import IMAGE_EXTENSIONS
from tileseek.sources.stac.documents import Asset
from tileseek.storage import locations

_AUXILIARY_LABEL = re.compile(r"thumb|overview|preview|metadata|mask|udm|cloud|quality|^qa|^scl$|saturation")
_VISUAL_LABEL = re.compile(r"(?:visual|tci)(?:[-_].*)?")
_BAND_NUMBER = re.compile(r"(?<![a-z0-9])(?:b|band)(\d\d?)(?![a-z0-9])", re.IGNORECASE)
_METRES_IN_KEY = re.compile(r"[-_](\d+)m$")
_MIN_RESOLUTION_GAIN = 1.5
"""Band files are preferred to a visual asset only if their pixels are this many times finer."""


class ImageAsset(NamedTuple):
    key: str
    asset: Asset
    location: str
    error: str | None = None
    """Why the asset cannot be read. It fails the item only if the asset is selected."""

    @property
    def labels(self) -> list[str]:
        return [label.lower() for label in (self.key, *(self.asset.roles or ()))]

    @property
    def is_visual(self) -> bool:
        return any(map(_VISUAL_LABEL.fullmatch, self.labels))

    @property
    def has_auxiliary_label(self) -> bool:
        return any(map(_AUXILIARY_LABEL.search, self.labels))

    @property
    def is_auxiliary(self) -> bool:
        """Whether it is a mask, a quality band or a preview that is not labelled as visual."""
        return self.has_auxiliary_label and "visual" not in self.labels

    @property
    def band_names(self) -> dict[int, str]:
        return {
            number: band.common_name or band.name or ""
            for number, band in enumerate(self.asset.bands or (), 1)
        }


class AssetSelection(NamedTuple):
    visual: ImageAsset | None
    stack: ImageAsset | None
    """A multi-band asset."""
    bands: dict[int, ImageAsset]
    colour: tuple[int, ...] | None

    @property
    def rendered_assets(self) -> list[ImageAsset]:
        """Those that are read unless the user selects bands."""
        single_asset = self.visual or self.stack
        return [single_asset] if single_asset else [self.bands[band] for band in self.colour or ()]


def is_image(key: str, asset: Asset) -> bool:
    """An asset without `href` or `type` is judged by its key and roles."""
    if asset.href is None and asset.type is None:
        labels = [label.lower() for label in (key, *(asset.roles or ()))]
        return any(
            label in (*RGB_NAMES, "data", "image") or _VISUAL_LABEL.fullmatch(label) for label in labels
        )
    path = (asset.href or "").partition("?")[0]
    return (asset.type or "").startswith("image/") or locations.get_extension(path) in IMAGE_EXTENSIONS


def select_assets(images: list[ImageAsset]) -> AssetSelection:
    """`images` is not empty, and has no auxiliary asset."""
    visuals = [image for image in images if image.is_visual]
    visual = _select_finest(sorted(visuals, key=lambda image: image.has_auxiliary_label)) if visuals else None
    others = [image for image in images if image is not visual]
    bands, colour = _select_band_files(others)
    if colour:
        visual_size, band_size = visual and _get_pixel_size(visual), _get_pixel_size(bands[colour[0]])
        is_coarser = visual_size and band_size and visual_size >= _MIN_RESOLUTION_GAIN * band_size
        return AssetSelection(None if is_coarser else visual, None, bands, colour)
    if not others:
        return AssetSelection(visual, None, {}, None)
    ranks = [(len(image.band_names), "data" in image.labels) for image in others]
    stack = _select_finest([image for image, rank in zip(others, ranks, strict=True) if rank == max(ranks)])
    return AssetSelection(visual, stack, {}, find_rgb_bands_by_name(stack.band_names))


def _select_finest(images: list[ImageAsset]) -> ImageAsset:
    """The first of those with the smallest pixels, or the first one if they cannot be compared."""
    for measure in (_get_pixel_size, _get_inverse_pixel_count):
        sizes = [(size, index) for index, image in enumerate(images) if (size := measure(image))]
        if len(sizes) > 1:
            finest_size, finest_index = min(sizes)
            if sizes[0][1] == 0 or finest_size < max(sizes)[0]:
                return images[finest_index]
    return images[0]


def _get_pixel_size(image: ImageAsset) -> float | None:
    paths: list[tuple[str | int, ...]] = [
        ("raster:spatial_resolution",),
        ("raster:bands", 0, "spatial_resolution"),
        ("gsd",),
    ]
    key_match = _METRES_IN_KEY.search(image.key)
    sizes = (_get_number(image, *path) for path in paths)
    return next(filter(None, sizes), float(key_match[1]) if key_match else None)


def _get_inverse_pixel_count(image: ImageAsset) -> float | None:
    if (rows := _get_number(image, "proj:shape", 0)) and (columns := _get_number(image, "proj:shape", 1)):
        return 1 / (rows * columns)
    return None


def _get_number(image: ImageAsset, *path: str | int) -> float | None:
    value: Any = image.asset.model_extra
    with suppress(LookupError, TypeError, ValueError):
        for step in path:
            value = value[step]
        return abs(float(value))
    return None


def _select_band_files(images: list[ImageAsset]) -> tuple[dict[int, ImageAsset], tuple[int, ...] | None]:
    """Single-band assets by the product's band numbers, and the numbers of red, green and blue."""
    single_bands = [image for image in images if len(image.band_names) <= 1]
    candidates: dict[int, list[ImageAsset]] = {}
    for image in single_bands:
        band_names = (band.name or "" for band in image.asset.bands or ())
        names = (*band_names, image.key, locations.get_name(image.location))
        if match := next(filter(None, map(_BAND_NUMBER.search, names)), None):
            candidates.setdefault(int(match[1]), []).append(image)
    numbered = {number: _select_finest(assets) for number, assets in candidates.items()}
    for bands in (numbered, dict(enumerate(single_bands, 1))):
        common_names = {
            number: image.key
            if image.key in RGB_NAMES
            else image.band_names.get(1) or _METRES_IN_KEY.sub("", image.key)
            for number, image in bands.items()
        }
        if colour := find_rgb_bands_by_name(common_names):
            return bands, colour
    return {}, None
