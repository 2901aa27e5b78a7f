"""Windowed reads through GDAL, from one file or from one file per band."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.session import DummySession

from tileseek.errors import ImageError
from tileseek.geo.gdal_georeference import read_dataset_georeference
from tileseek.geo.georeference import Georeference
from tileseek.geo.window import Window
from tileseek.hardware import get_cpu_count
from tileseek.imagery.raster import vrt
from tileseek.imagery.raster.base import Band, MaskedPixels, RasterMetadata, intersect_masks
from tileseek.imagery.raster.remote_files import RemoteFiles
from tileseek.storage import locations
from tileseek.storage.redaction import redact
from tileseek.types import Mask

SELF_CONTAINED_DRIVERS: tuple[str, ...] = ("GTiff", "PNG", "JPEG", "JP2OpenJPEG")
"""Formats that store their pixels in the file itself."""
_REMOTE_DRIVERS = (*SELF_CONTAINED_DRIVERS, "WEBP", "GIF", "BMP", "NITF", "HFA")

_SETTINGS: dict[str, Any] = {
    "GDAL_CACHEMAX": 128 << 20,
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,  # Otherwise a truncated JPEG ends in grey.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # That path does not notice truncation.
    "GDAL_VRT_ENABLE_PYTHON": False,
    # For GDAL's own file systems, such as /vsigs/ in a VRT.
    "GDAL_HTTP_CONNECTTIMEOUT": 10,
    "GDAL_HTTP_LOW_SPEED_TIME": 30,
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
    "GDAL_HTTP_MAX_RETRY": 5,
    "GDAL_HTTP_RETRY_DELAY": 0.5,
    # JPEG 2000's worker threads drop their errors and return blank blocks, and cannot use `RemoteFiles`.
    "GDAL_NUM_THREADS": 1,
}
# Instead, OpenJPEG itself decodes each block on several threads, and reports errors.
os.environ.setdefault("OPJ_NUM_THREADS", str(get_cpu_count()))
_NO_SIDECARS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}

# Images without georeferencing are valid. The filter is global because `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=__name__)


class GdalRaster:
    """`files` is one location, or maps band numbers to the locations of single-band files.

    With `untrusted`, only `SELF_CONTAINED_DRIVERS` are enabled and sidecar files are ignored.
    """

    def __init__(
        self, files: str | Mapping[int, str], *, untrusted: bool = False, probe_sidecars: bool = False
    ) -> None:
        self._untrusted, self._remote_files = untrusted, RemoteFiles(probe_sidecars=probe_sidecars)
        self._resources = ExitStack()
        self._settings = _SETTINGS | (_NO_SIDECARS | {"GDAL_GEOREF_SOURCES": "NONE"} if untrusted else {})
        self._datasets: dict[str, Any] = {}
        self._bands: dict[int, tuple[Any, int]] = {}
        try:
            if isinstance(files, str):
                dataset = self._open_dataset(files)
                self._bands = {index: (dataset, index) for index in dataset.indexes}
            else:
                self._bands = {
                    band_number: (self._open_dataset(file), 1) for band_number, file in files.items()
                }
            self._location, self._finest_dataset = max(self._datasets.items(), key=lambda item: item[1].width)
            with self._enter_gdal_environment():
                self.metadata = self._read_metadata()
        except BaseException:
            self.close()
            raise

    @property
    def extent(self) -> tuple[float, ...]:
        """The bounds in the dataset's CRS."""
        return tuple(self._finest_dataset.bounds)

    @property
    def decoded_bytes(self) -> int:
        """The decompressed size of all bands, rounded up to whole blocks."""
        dataset = self._finest_dataset
        block_height, block_width = dataset.block_shapes[0]
        pixel_count = (
            math.ceil(dataset.width / block_width)
            * block_width
            * math.ceil(dataset.height / block_height)
            * block_height
        )
        dtype = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
        return int(pixel_count * dataset.count * dtype.itemsize)

    def read(self, bands: Sequence[int], window: Window, shape: tuple[int, int]) -> MaskedPixels:
        with self._enter_gdal_environment():
            parts = [
                self._read_dataset(dataset, [index for _, index in group], window, shape)
                for dataset, group in groupby((self._bands[band] for band in bands), key=lambda pair: pair[0])
            ]
        if len(parts) == 1:
            return parts[0]
        valid = None
        for part in parts:
            valid = intersect_masks(valid, part.valid)
        return MaskedPixels(np.concatenate([part.data for part in parts]), valid)

    def read_georeference(self) -> Georeference | None:
        with self._enter_gdal_environment():
            return read_dataset_georeference(self._finest_dataset, self._location)

    def close(self) -> None:
        with self._enter_gdal_environment():
            self._resources.close()
        self._remote_files.close()

    @contextmanager
    def _enter_gdal_environment(self) -> Iterator[None]:
        """Apply the GDAL settings, which are thread-local, and convert GDAL errors to `ImageError`."""
        try:
            with rasterio.Env(session=DummySession(), **self._settings), self._remote_files.activate():
                yield
        except (RasterioError, CRSError, CPLE_BaseError) as error:
            raise ImageError(_format_gdal_error(error)) from None

    def _open_dataset(self, location: str) -> Any:
        path, drivers = location, SELF_CONTAINED_DRIVERS if self._untrusted else None
        is_vrt, is_remote = vrt.is_vrt(location), locations.is_url(location)
        if is_remote:
            drivers = (*_REMOTE_DRIVERS, "VRT") if is_vrt else _REMOTE_DRIVERS
        if is_remote or (is_vrt and any(map(locations.is_url, vrt.check_files(location)))):
            path = self._remote_files.get_gdal_path(location)
        with self._enter_gdal_environment():
            dataset = rasterio.DatasetReader(path, driver=drivers and list(drivers))
            self._resources.callback(dataset.close)
        self._datasets[location] = dataset
        if self._untrusted and dataset.tags(ns="OVERVIEWS"):
            raise ImageError("the image refers to another file for its overviews")
        if dataset.driver == "VRT" and not is_vrt:
            vrt.check_files(location)
        if not dataset.count:
            raise ImageError("the file has no raster bands; create a VRT of the subdataset to index")
        return dataset

    def _read_metadata(self) -> RasterMetadata:
        dataset = self._finest_dataset
        compression = dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")
        return RasterMetadata(
            dataset.width,
            dataset.height,
            dataset.dtypes[0],
            {band_number: _read_band_metadata(*band) for band_number, band in self._bands.items()},
            lossy=dataset.driver == "JP2OpenJPEG" or any(name in compression for name in ("JPEG", "WEBP")),
            palette=_read_palette(dataset),
            block_shape=dataset.block_shapes[0],
            has_overviews=bool(dataset.overviews(1)),
            tags=dataset.tags() | dataset.tags(ns="EXIF") | dataset.tags(ns="IMAGERY"),
        )

    def _read_dataset(
        self, dataset: Any, indexes: list[int], window: Window, shape: tuple[int, int]
    ) -> MaskedPixels:
        x_scale, y_scale = dataset.width / self.metadata.width, dataset.height / self.metadata.height
        dataset_window = rasterio.windows.Window(
            *np.multiply(window, (x_scale, y_scale, x_scale, y_scale)).tolist()
        )
        data = dataset.read(indexes, window=dataset_window, out_shape=(len(indexes), *shape))
        valid: Mask | None = None
        flags, nodata = dataset.mask_flag_enums[indexes[0] - 1], dataset.nodatavals[indexes[0] - 1]
        # `find_alpha_band` handles alpha bands, because near-infrared is often tagged as alpha.
        if MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags:
            valid = dataset.read_masks(indexes[0], window=dataset_window, out_shape=shape) > 0
        if (
            nodata is not None
        ):  # A pixel is nodata only if all bands are, because dark water can be 0 in one band.
            valid = intersect_masks(valid, (data != _cast_nodata(nodata, data.dtype)).any(axis=0))
        if data.dtype.kind == "c":
            data = np.abs(data)
        if data.dtype.kind == "f":
            valid = intersect_masks(valid, np.isfinite(data).all(axis=0))
        return MaskedPixels(data, valid)


def _cast_nodata(value: float, dtype: np.dtype[Any]) -> float:
    """Return an int if possible, so that integer pixels are compared without a cast."""
    return int(value) if dtype.kind in "iu" and float(value).is_integer() else value


def _read_band_metadata(dataset: Any, index: int) -> Band:
    tags = {
        key.lower(): value for key, value in (dataset.tags(index) | dataset.tags(index, "IMAGERY")).items()
    }
    name = dataset.descriptions[index - 1] or tags.get("bandname") or tags.get("polarization") or ""
    try:
        wavelength = float(tags.get("central_wavelength_um") or tags["wavelength"])
    except KeyError, ValueError:
        return Band(dataset.colorinterp[index - 1].name, name)
    return Band(dataset.colorinterp[index - 1].name, name, wavelength * (1000 if wavelength < 100 else 1))


def _read_palette(dataset: Any) -> Any:
    if dataset.colorinterp[0] != ColorInterp.palette or dataset.dtypes[0] not in ("uint8", "uint16"):
        return None
    try:
        color_table = dataset.colormap(1)
    except ValueError:  # The band is tagged as a palette but has no color table.
        return None
    return np.array([color_table[entry] for entry in range(len(color_table))], dtype=np.uint8)


def _format_gdal_error(error: BaseException) -> str:
    is_read_error = error.__cause__ is not None and "Read failed" in str(error)
    while is_read_error and error.__cause__ is not None:
        error = error.__cause__
    text = redact(str(error)).strip()
    if "not recognized as" in text:
        return "not an image in a supported format"
    return f"the file is damaged or incomplete: {text}" if is_read_error else text
