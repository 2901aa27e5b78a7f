"""8-bit images that Pillow decodes completely into memory."""

import struct
from collections.abc import Sequence
from typing import IO

import numpy as np
from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from tileseek.errors import ImageError
from tileseek.geo.georeference import Georeference
from tileseek.geo.window import Window
from tileseek.imagery.raster.base import Band, MaskedPixels, RasterMetadata

_RGB_BANDS = {1: Band("red"), 2: Band("green"), 3: Band("blue")}
_FORMATS: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
_DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
_PNG_BIT_DEPTH_OFFSET = 24
"""The byte offset of the bit depth in a PNG file."""


def open_pillow_image(file: IO[bytes]) -> Image.Image | None:
    """Read the image's header. Return None if `file` is not an 8-bit image in a format of `_FORMATS`.

    The format classes are called directly because callers apply their own pixel limits, while the limit
    of `Image.open` can only be changed for the whole process.
    """
    header = file.read(32)
    file.seek(0)
    if not header:
        raise ImageError("the file is empty")
    if header.startswith(b"\x89PNG") and header[_PNG_BIT_DEPTH_OFFSET : _PNG_BIT_DEPTH_OFFSET + 1] == b"\x10":
        return None
    for magic, image_class in _FORMATS.items():
        if header.startswith(magic):
            try:
                return image_class(file)
            except _DECODE_ERRORS as error:
                if "-bit layers" in str(error):  # A 12-bit JPEG.
                    return None
                raise ImageError(f"the {image_class.format} header is damaged: {error}") from error
    return None


def decode_image(
    source_image: Image.Image, *, apply_exif_orientation: bool
) -> tuple[Image.Image, RasterMetadata]:
    """Decode `source_image` to RGB or RGBA."""
    try:
        source_image.load()
        is_lossy = source_image.format in ("JPEG", "WEBP")
        tags = _read_exif_tags(source_image)
        if apply_exif_orientation:
            ImageOps.exif_transpose(source_image, in_place=True)
        mode = "RGBA" if source_image.has_transparency_data else "RGB"
        image = source_image if source_image.mode == mode else source_image.convert(mode)
    except _DECODE_ERRORS as error:
        raise ImageError(f"the file is damaged or incomplete: {error}") from error
    bands = _RGB_BANDS | {4: Band("alpha")} if mode == "RGBA" else _RGB_BANDS
    return image, RasterMetadata(*image.size, "uint8", bands, lossy=is_lossy, is_8bit_rgb=True, tags=tags)


def _read_exif_tags(image: Image.Image) -> dict[str, str]:
    """Return the EXIF capture time tags, under GDAL's names for them."""
    exif = image.getexif().get_ifd(ExifTags.IFD.Exif)
    time_tags = (ExifTags.Base.DateTimeOriginal, ExifTags.Base.OffsetTimeOriginal)
    return {f"EXIF_{tag.name}": str(exif[tag]) for tag in time_tags if tag in exif}


class PillowRaster:
    """A decoded image in memory."""

    def __init__(
        self, image: Image.Image, metadata: RasterMetadata, georeference: Georeference | None = None
    ) -> None:
        self.metadata = metadata
        self._image = image
        self._georeference = georeference

    def read(self, bands: Sequence[int], window: Window, shape: tuple[int, int]) -> MaskedPixels:
        box = (window.col, window.row, window.col + window.width, window.row + window.height)
        if shape != (window.height, window.width):
            region = self._image.resize(shape[::-1], Image.Resampling.BOX, box)
        else:
            region = self._image if window == self.metadata.full_window else self._image.crop(box)
        data = np.asarray(region).transpose(2, 0, 1)
        return MaskedPixels(
            data if list(bands) == list(self.metadata.bands) else data[np.array(bands) - 1], None
        )

    def read_georeference(self) -> Georeference | None:
        return self._georeference

    def close(self) -> None:
        """The file was closed after decoding."""
