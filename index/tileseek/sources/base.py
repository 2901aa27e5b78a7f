"""The interface of a source kind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from tileseek.imagery.options import ReadOptions
from tileseek.imagery.raster.base import Raster
from tileseek.imagery.raster.factory import open_raster
from tileseek.imagery.rendering.bands import BandSelection
from tileseek.sources.inventory import Inventory
from tileseek.sources.listing import Listing
from tileseek.sources.spec import SourceKind, SourceSpec
from tileseek.storage.base import FileInfo


class OpenedRaster(NamedTuple):
    raster: Raster
    bands: BandSelection | None = None
    """The natural-colour bands, if the product states them."""


class SourceProvider(ABC):
    """Discovers and opens the sources of one kind. Discovery only reads."""

    kind: ClassVar[SourceKind]

    @abstractmethod
    def discover(self, inventory: Inventory, claimed: Mapping[str, str]) -> Listing:
        """The sources among the files of a directory tree.

        `claimed` maps each file that an earlier provider took to its source's location. A source replaces an earlier
        provider's source if it has the same location, or has that location in `replaces`.
        """

    def discover_file(self, file: FileInfo) -> Listing | None:
        """The sources of a file that the user named, or None if it is not of this kind."""
        return None

    def open(self, location: str, spec: SourceSpec, options: ReadOptions) -> OpenedRaster:
        """`location` and the references of `spec` are absolute, and have their credentials."""
        return OpenedRaster(open_raster(location, probe_sidecars=spec.remote_sidecars))
