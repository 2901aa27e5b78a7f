"""Decoder selection: Pillow for 8-bit JPEG, PNG and similar formats, and GDAL for the rest."""

import errno
import io
import os
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING

from PIL import Image

from tileseek.errors import ImageError
from tileseek.geo import world_files
from tileseek.geo.georeference import Georeference
from tileseek.imagery.raster.base import Raster, RasterMetadata
from tileseek.imagery.raster.pillow import PillowRaster, decode_image, open_pillow_image
from tileseek.imports import import_lock
from tileseek.storage import backend, locations
from tileseek.storage.redaction import format_error

if TYPE_CHECKING:
    from tileseek.imagery.raster.gdal import GdalRaster

_MAX_PILLOW_PIXELS = 64_000_000
"""GDAL streams a larger JPEG or PNG by rows."""
_CACHED_PIXEL_RANGE = range(2_000_000, 32_000_000)
"""The last decoded image with this many pixels is cached, because each of its thumbnails opens it again."""


def open_raster(location: str, *, probe_sidecars: bool = False) -> Raster:
    """`probe_sidecars` applies to a remote file, where each possible sidecar costs a request."""
    raster = None
    try:
        if not locations.is_url(location):
            with Path(location).open("rb") as file:
                raster = _open_with_pillow(file, location, probe_sidecars)
        elif (
            locations.get_extension(location) in world_files.NON_GEOREFERENCED_EXTENSIONS
        ):  # These have no windowed reads.
            raster = _open_with_pillow(io.BytesIO(backend.read_bytes(location)), location, probe_sidecars)
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise ImageError(f"cannot open {locations.get_name(location)}: {format_error(error)}") from None
    return raster or open_with_gdal(location, probe_sidecars=probe_sidecars)


def open_with_gdal(files: str | Mapping[int, str], *, probe_sidecars: bool = False) -> GdalRaster:
    """`files` is one location, or maps band numbers to the locations of single-band files."""
    with import_lock:
        from tileseek.imagery.raster.gdal import GdalRaster

    return GdalRaster(files, probe_sidecars=probe_sidecars)


def _open_with_pillow(file: IO[bytes], location: str, probe_sidecars: bool) -> Raster | None:
    image = open_pillow_image(file)
    if image is None or image.width * image.height > _MAX_PILLOW_PIXELS:
        return None
    georeference = _read_georeference(location, probe_sidecars, *image.size)
    apply_exif_orientation = georeference is None  # Georeferencing describes the pixels as they are stored.
    if image.width * image.height in _CACHED_PIXEL_RANGE and not locations.is_url(location):
        stat = os.fstat(file.fileno())
        return PillowRaster(
            *_decode_cached(location, apply_exif_orientation, (stat.st_size, stat.st_ctime_ns)), georeference
        )
    return PillowRaster(*decode_image(image, apply_exif_orientation=apply_exif_orientation), georeference)


@lru_cache(maxsize=1)
def _decode_cached(
    path: str, apply_exif_orientation: bool, version: tuple[int, int]
) -> tuple[Image.Image, RasterMetadata]:
    with Path(path).open("rb") as file:
        image = open_pillow_image(file)
        if image is None:
            raise ImageError("the file changed while it was being read")
        return decode_image(image, apply_exif_orientation=apply_exif_orientation)


def _read_georeference(location: str, probe_sidecars: bool, width: int, height: int) -> Georeference | None:
    if not locations.is_url(location) and not os.access(f"{location}.aux.xml", os.F_OK):
        return world_files.read_world_georeference(location, width, height)
    if locations.is_url(location) and not probe_sidecars:
        return None
    with closing(open_with_gdal(location, probe_sidecars=probe_sidecars)) as raster:
        return raster.read_georeference()
