"""Sources that are one image file and its sidecars."""

from collections.abc import Iterable, Mapping

from tileseek.imagery.raster.vrt import is_vrt
from tileseek.sources.base import SourceProvider
from tileseek.sources.inventory import Inventory
from tileseek.sources.listing import Listing, Source
from tileseek.sources.spec import DEFAULT_SPEC, SourceSpec
from tileseek.storage import locations
from tileseek.storage.base import FileInfo


class ImageFileProvider(SourceProvider):
    kind = "image_file"

    def discover(self, inventory: Inventory, claimed: Mapping[str, str]) -> Listing:
        images = (file for path, file in inventory.images.items() if path not in claimed and not is_vrt(path))
        return Listing([create_file_source(image, inventory) for image in images])

    def discover_file(self, file: FileInfo) -> Listing:
        return Listing([create_file_source(file, Inventory())])


def create_file_source(
    image: FileInfo,
    inventory: Inventory,
    spec: SourceSpec = DEFAULT_SPEC,
    parts: Iterable[FileInfo] = (),
    replaces: Iterable[str] = (),
) -> Source:
    """`parts` are further files that `image` refers to."""
    if sidecars := inventory.list_sidecars(image.location):
        metadata = next((file.location for file in sidecars if file.location.endswith("_metadata.xml")), None)
        spec = spec.model_copy(
            update={"metadata": metadata, "remote_sidecars": locations.is_url(image.location)}
        )
    return Source.create(image.location, [image, *sidecars, *parts], spec, replaces)
