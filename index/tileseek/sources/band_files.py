"""Scenes stored as one file for each band, recognized by the file names of Landsat and Sentinel-2 products."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from tileseek.errors import ImageError
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.raster.factory import open_raster, open_with_gdal
from tileseek.imagery.rendering.bands import BandSelection
from tileseek.sources.base import OpenedRaster, SourceProvider
from tileseek.sources.inventory import Inventory
from tileseek.sources.listing import Listing, Source
from tileseek.sources.spec import SourceSpec
from tileseek.storage import locations
from tileseek.storage.base import FileInfo

_FILE_NAME = re.compile(
    r"""(?P<before>(?:.*?[-_. ])?)
    (?: (?:(?:sr|st|toa|bt)_)?(?:b|band_?)(?P<number>\d\d?)(?:_vcid_\d)?
      | (?P<colour>red|green|blue|nir) | (?P<visual>tci)
      | b8a|scl|aot|wvp|pvi|bqa|fmask|[sv][az]a|qa_[a-z]+|(?:sr|st)_(?!b\d|band)[a-z_]+|(?:pixel|radsat)_qa
      | thumb_(?:large|small) )
    (?:_(?P<metres>[126]0)m)?
    (?P<after>(?:[-_. ].*)?)\.(?P<extension>tiff?|jp2|jpe?g)""",
    re.IGNORECASE | re.VERBOSE,
)
_MISSION = re.compile(
    r"(?<![a-z0-9])(?:l[cotem]0?[1-9](?:\d{13}[a-z]{3}\d\d)?|l[5789]|landsat\w*|sentinel\w*|s2[a-d]|hls|t\d\d[c-x][a-z]{2})"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_BLUE_IS_BAND_1 = re.compile(
    r"(?<![a-z0-9])(?:l[te]0?[457]|l[57](?![a-z0-9])|landsat[-_ ]?0?[457](?!\d))", re.IGNORECASE
)
_RESOLUTION_DIRECTORY = re.compile(r"/R([126]0)m$")
_COLOUR_BAND_NUMBERS = {"red": 1, "green": 2, "blue": 3, "nir": 4}


class _ProductFile(NamedTuple):
    file: FileInfo
    name: re.Match[str]

    @property
    def band_number(self) -> int | None:
        if self.name["extension"].lower() in ("jpg", "jpeg"):
            return None
        if self.name["number"]:
            return int(self.name["number"])
        return _COLOUR_BAND_NUMBERS.get((self.name["colour"] or "").lower())

    @property
    def resolution_metres(self) -> int:
        """From the file's or its directory's name; 0 if neither states it."""
        directory = _RESOLUTION_DIRECTORY.search(locations.split_location(self.file.location)[0])
        return int(self.name["metres"] or (directory[1] if directory else 0))


class BandFilesProvider(SourceProvider):
    kind = "band_files"

    def discover(self, inventory: Inventory, claimed: Mapping[str, str]) -> Listing:
        groups: dict[tuple[str, bool], list[_ProductFile]] = defaultdict(list)
        for file in inventory.images.values():
            directory, name = locations.split_location(file.location)
            if file.location not in claimed and (match := _FILE_NAME.fullmatch(name)):
                stem = (match["before"][:-1] + match["after"]).strip("-_. ") or "bands"
                location = f"{_RESOLUTION_DIRECTORY.sub('', directory)}/{stem}"
                groups[location, bool(match["colour"])].append(_ProductFile(file, match))
        sources = (_create_source(location, files, inventory) for (location, _), files in groups.items())
        return Listing(list(filter(None, sources)))

    def open(self, location: str, spec: SourceSpec, options: ReadOptions) -> OpenedRaster:
        return open_product(spec, options)


def open_product(spec: SourceSpec, options: ReadOptions) -> OpenedRaster:
    """Open the true-colour file of `spec`, or else its band files."""
    if spec.visual and spec.uses_visual(options):
        return OpenedRaster(open_raster(spec.visual))
    if missing := [band for band in options.bands or () if band not in spec.band_files]:
        raise ImageError(
            f"band {missing[0]} was requested, but the scene has files for {sorted(spec.band_files)}"
        )
    bands = spec.get_default_bands()
    reason = (
        "bands {}, {} and {} from their files".format(*bands)
        if len(bands) == 3
        else f"band {bands[0]} in grey, as a red, green or blue file is missing"
    )
    files = {band: spec.band_files[band] for band in options.bands or bands}
    return OpenedRaster(open_with_gdal(files), BandSelection(bands, reason, is_raw=True))


def _create_source(location: str, parts: list[_ProductFile], inventory: Inventory) -> Source | None:
    parts.sort(key=lambda part: part.resolution_metres)
    bands = {part.band_number: part.file for part in reversed(parts) if part.band_number is not None}
    visual = next((part.file for part in parts if part.name["visual"]), None)
    first_name = parts[0].name
    # A bare name such as B04.tif does not identify the mission, but its directories may.
    label = locations.get_name(location) if first_name["before"] or first_name["after"] else location
    is_known_product = not first_name["colour"] and bool(visual or _MISSION.search(label))
    if first_name["colour"]:
        colour = (1, 2, 3)
    else:
        colour = (
            (3, 2, 1) if _BLUE_IS_BAND_1.search(label) or not (is_known_product or 4 in bands) else (4, 3, 2)
        )
    if is_known_product:
        # A single colour band already gets the scene's name, so the name is stable as the others arrive.
        is_scene = bool(bands or visual) and (len(parts) > 1 or parts[0].band_number in colour)
    else:
        is_scene = all(band in bands for band in colour) and _are_aligned_bands(
            [bands[band] for band in colour]
        )
    if not is_scene:
        return None
    metadata = _find_metadata_file(location, inventory)
    spec = SourceSpec(
        kind="band_files",
        visual=visual and visual.location,
        band_files={band: bands[band].location for band in sorted(bands)},
        colour=colour,
        metadata=metadata and metadata.location,
    )
    files = [*bands.values(), *filter(None, (visual, metadata))]
    files += [sidecar for band in bands.values() for sidecar in inventory.list_sidecars(band.location)]
    return Source.create(location, files, spec, [part.file.location for part in parts])


def _find_metadata_file(location: str, inventory: Inventory) -> FileInfo | None:
    stem = locations.get_name(location)
    references = (
        *(f"./{stem}_MTL.{extension}" for extension in ("txt", "xml", "json")),
        *("../MTD_TL.xml", "../../../MTD_MSIL2A.xml", "../../../MTD_MSIL1C.xml"),
        *(("metadata.xml",) if stem == "bands" else ()),
    )
    candidates = (inventory.files.get(locations.resolve_reference(location, name)) for name in references)
    return next(filter(None, candidates), None)


def _are_aligned_bands(files: list[FileInfo]) -> bool:
    """Whether each file has one band and all have equal bounds. `site_B2.tif` may be an unrelated image.

    An unreadable file counts as aligned, so that a temporary failure fails the scene instead of splitting it.
    """
    extents = set()
    for file in files:
        with suppress(ImageError), closing(open_with_gdal(file.location)) as raster:
            if len(raster.metadata.bands) > 1:
                return False
            extents.add(raster.extent)
    return len(extents) <= 1
