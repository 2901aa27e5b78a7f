"""VRT sources. The pixels of a VRT are indexed once: through the VRT, or through its files."""

from collections.abc import Container, Mapping

from tileseek.imagery.raster.vrt import is_vrt, list_files_by_band
from tileseek.sources.base import SourceProvider
from tileseek.sources.image_file import create_file_source
from tileseek.sources.inventory import Inventory
from tileseek.sources.listing import Failure, Listing, Source
from tileseek.sources.spec import SourceSpec
from tileseek.storage.backend import map_concurrently
from tileseek.storage.base import FileInfo
from tileseek.storage.locations import is_url


class VrtProvider(SourceProvider):
    kind = "vrt"

    def discover(self, inventory: Inventory, claimed: Mapping[str, str]) -> Listing:
        listing, claimed_files = Listing(), set(claimed)
        for location, file in inventory.images.items():
            try:
                if (
                    is_vrt(location)
                    and location not in claimed
                    and (source := _create_source(file, inventory, claimed_files))
                ):
                    listing.sources.append(source)
                    claimed_files.update(source.replaces)
            except OSError as error:
                listing.failures.append(Failure.from_error(location, error))
        return listing

    def discover_file(self, file: FileInfo) -> Listing | None:
        source = _create_source(file, Inventory(), ()) if is_vrt(file.location) else None
        return Listing([source]) if source else None


def _create_source(vrt: FileInfo, inventory: Inventory, claimed: Container[str]) -> Source | None:
    """None if all of the VRT's files are in `inventory`, unless it stacks unclaimed files as bands."""
    bands = list_files_by_band(vrt.location)
    references = set[str]().union(*bands)
    is_remote = any(is_url(location) and location not in inventory.files for location in references)
    parts = list(filter(None, map_concurrently(inventory.find_file, references, remote=is_remote)))
    listed = {file.location for file in parts if file.location in inventory.images}
    is_stack = len(bands) >= 3 and len({frozenset(files) for files in bands[:3]}) == 3
    if listed and len(listed) == len(parts) and (not is_stack or any(path in claimed for path in listed)):
        return None
    return create_file_source(vrt, inventory, SourceSpec(kind="vrt"), parts, listed)
