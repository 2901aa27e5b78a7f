"""World files and `.prj` files.

GDAL does not replace this module: it silently ignores a world file that is malformed or starts with a BOM, and does
not read `.prj` files for JPEG, PNG or TIFF.
"""

import os
from pathlib import Path
from typing import Any

from tileseek.errors import ImageError
from tileseek.geo.georeference import Georeference
from tileseek.imports import import_lock

NON_GEOREFERENCED_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp")
"""Formats without embedded georeferencing."""


def list_world_file_names(path: str) -> list[str]:
    """For `a.jpg`: `a.jgw`, `a.jpgw` and `a.wld`."""
    stem, _, extension = path.rpartition(".")
    extension = extension.lower()
    return [f"{stem}.{extension[:1]}{extension[-1:]}w", f"{stem}.{extension}w", f"{stem}.wld"]


def find_existing_file(names: list[str]) -> str | None:
    """Return the first of `names` that exists, with its extension in lower or upper case."""
    for name in names:
        stem, _, extension = name.rpartition(".")
        for path in (name, f"{stem}.{extension.upper()}"):
            if os.access(path, os.F_OK):
                return path
    return None


def read_world_file(path: str) -> tuple[float, ...]:
    """Return the affine coefficients a to f for pixel corners. The file refers to the first pixel's center."""
    values = _read_text(path).split()
    try:
        a, d, b, e, x, y = (float(value.replace(",", ".")) for value in values)
    except ValueError:
        name = Path(path).name
        raise ImageError(f"the world file {name} must contain six numbers, one per line") from None
    return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2


def read_projection(image_path: str) -> Any:
    """Return the CRS in the `.prj` sidecar of `image_path`, or None if there is none."""
    path = find_existing_file([image_path.rpartition(".")[0] + ".prj"])
    if path is None:
        return None
    with import_lock:
        from rasterio.crs import CRS

    try:
        return CRS.from_wkt(_read_text(path).strip())
    except ValueError:
        raise ImageError(f"{Path(path).name} does not contain a coordinate system in WKT") from None


def read_world_georeference(image_path: str, width: int, height: int, crs: Any = None) -> Georeference | None:
    """Return the georeference from the world file of `image_path`, or None if there is none."""
    path = find_existing_file(list_world_file_names(image_path))
    if path is None:
        return None
    return Georeference.from_affine(read_world_file(path), crs or read_projection(image_path), width, height)


def _read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ImageError(f"cannot read {Path(path).name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ImageError(
            f"{Path(path).name} is not UTF-8 text (at byte {error.start}); save it as UTF-8"
        ) from None
