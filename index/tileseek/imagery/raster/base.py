"""The `Raster` interface, which every decoder implements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tileseek.geo.georeference import Georeference
from tileseek.geo.window import Window
from tileseek.types import Mask


class MaskedPixels(NamedTuple):
    """Raw `data` (bands, height, width), and `valid` (height, width), which is None if the file marks no nodata."""

    data: NDArray[Any]
    valid: Mask | None


class Band(NamedTuple):
    """Band metadata. `color_interpretation` is GDAL's name, such as `red` or `alpha`."""

    color_interpretation: str = "undefined"
    name: str = ""
    wavelength_nm: float | None = None


@dataclass(frozen=True)
class RasterMetadata:
    """The metadata in a raster's header."""

    width: int
    height: int
    dtype: str
    bands: Mapping[int, Band]
    lossy: bool = False
    """Whether lossy compression may have altered constant regions."""
    palette: NDArray[np.uint8] | None = None
    """(entries, 4) red, green, blue and alpha."""
    block_shape: tuple[int, int] | None = None
    """The (height, width) of a storage block; None if the image is already decoded."""
    has_overviews: bool = False
    is_8bit_rgb: bool = False
    """Whether Pillow decoded it to 8-bit RGB or RGBA, so that no band selection is needed."""
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def full_window(self) -> Window:
        return Window(0, 0, self.width, self.height)


class Raster(Protocol):
    """An open image."""

    metadata: RasterMetadata

    def read(self, bands: Sequence[int], window: Window, shape: tuple[int, int]) -> MaskedPixels:
        """Read `window`, downsampled to `shape` (height, width). Complex values are converted to amplitudes."""

    def read_georeference(self) -> Georeference | None: ...

    def close(self) -> None: ...


def intersect_masks(first: Mask | None, second: Mask | None) -> Mask | None:
    """Return the logical AND of two masks, where None means all valid."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def get_downsampled_shape(window: Window, max_side: int) -> tuple[int, int]:
    """Return the window's (height, width), each capped at `max_side`."""
    return min(window.height, max_side), min(window.width, max_side)
