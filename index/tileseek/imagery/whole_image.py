"""Reading a whole image as one square tile, for training data, image queries and uploads."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from tileseek.errors import ImageError, InvalidRequestError, TooLargeError
from tileseek.geo.window import Window
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.raster.base import Raster
from tileseek.imagery.raster.pillow import PillowRaster, decode_image, open_pillow_image
from tileseek.imagery.scene import Scene, create_scene, open_scene
from tileseek.imports import import_lock
from tileseek.types import Pixels

ImageInput = str | Path | bytes | Image.Image | Pixels

MAX_UPLOAD_PIXELS = 50_000_000
MAX_UPLOAD_DECODED_BYTES = 250_000_000
"""Counts all bands and whole blocks, because a decoder may decompress that much to read one pixel."""

_DEFAULT_OPTIONS = ReadOptions()


def convert_to_pixels(image: ImageInput, size: int) -> Pixels:
    """Convert a path, encoded bytes or 8-bit RGB pixels to (size, size, 3) uint8."""
    if isinstance(image, str | Path):
        return read_image(Path(image), size)
    if isinstance(image, bytes):
        return decode_upload(image, size)
    pixels = np.asarray(
        image.convert("RGB") if isinstance(image, Image.Image) and image.mode[0] not in "IF" else image
    )
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise InvalidRequestError(
            "Pixels must be 8-bit RGB, shaped (height, width, 3); pass other imagery as a file."
        )
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))


def read_image(path: Path, size: int) -> Pixels:
    """Render the whole image as ingest does, and resize it to (size, size, 3) uint8."""
    try:
        with open_scene(str(path.absolute()), "", _DEFAULT_OPTIONS) as scene:
            return _read_full_scene(scene, size)
    except ImageError as error:
        raise ImageError(f"Cannot read {path}: {error}") from error


def decode_upload(data: bytes, size: int) -> Pixels:
    """Like `read_image`, for untrusted `data`: accept only self-contained formats within the upload limits."""
    image = open_pillow_image(io.BytesIO(data))
    if image is not None:
        _check_size(*image.size)
        return _render_upload(PillowRaster(*decode_image(image, apply_exif_orientation=True)), size)

    with import_lock:
        from rasterio.io import MemoryFile

        from tileseek.imagery.raster.gdal import GdalRaster

    with MemoryFile(data, filename="upload") as file:
        raster = GdalRaster(file.name, untrusted=True)
        try:
            _check_size(raster.metadata.width, raster.metadata.height, raster.decoded_bytes)
            return _render_upload(raster, size)
        finally:
            raster.close()


def _check_size(width: int, height: int, decoded_bytes: int = 0) -> None:
    if width * height > MAX_UPLOAD_PIXELS:
        limit = f"{MAX_UPLOAD_PIXELS // 10**6} megapixels"
    elif decoded_bytes > MAX_UPLOAD_DECODED_BYTES:
        limit = f"{MAX_UPLOAD_DECODED_BYTES // 10**6} MB once decoded"
    else:
        return
    raise TooLargeError(f"The {width} × {height} image exceeds the limit of {limit}; crop or downsample it.")


def _render_upload(raster: Raster, size: int) -> Pixels:
    return _read_full_scene(create_scene(raster, "", _DEFAULT_OPTIONS), size)


def _read_full_scene(scene: Scene, size: int) -> Pixels:
    return scene.read(Window(0, 0, scene.width, scene.height), size, size)
