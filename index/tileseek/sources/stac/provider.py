"""Sources that are STAC items."""

from collections.abc import Mapping
from typing import Any

from tileseek.imagery.options import ReadOptions
from tileseek.imagery.raster.factory import open_raster
from tileseek.imagery.rendering.bands import BandSelection
from tileseek.imports import import_lock
from tileseek.sources.band_files import open_product
from tileseek.sources.base import OpenedRaster, SourceProvider
from tileseek.sources.inventory import DOCUMENT_EXTENSIONS, IMAGE_EXTENSIONS, Inventory
from tileseek.sources.listing import Failure, Listing, Source
from tileseek.sources.spec import SourceSpec
from tileseek.sources.stac.documents import Document, is_stac, parse_json, validate_stac
from tileseek.sources.stac.items import ItemReader
from tileseek.storage import backend, locations
from tileseek.storage.base import FileInfo


class StacProvider(SourceProvider):
    kind = "stac"

    def discover(self, inventory: Inventory, claimed: Mapping[str, str]) -> Listing:
        """Links are not followed, since `inventory` has the whole tree."""
        listing = Listing()

        def read_document(file: FileInfo) -> list[tuple[ItemReader, Any]]:
            try:
                data = backend.read_bytes(file.location)
                if b'"stac_version"' not in data:
                    # A file that is empty or cut short may have been STAC, or may be unrelated.
                    listing.truncated |= not data.rstrip().endswith((b"}", b"]"))
                    return []
                if not is_stac(content := parse_json(data)):
                    return []
                document = validate_stac(Document, content)
            except (OSError, ValueError) as error:
                listing.failures.append(Failure.from_error(file.location, error))
                return []
            reader = ItemReader(
                file.location, file.location, document.type == "Feature", inventory, claimed, file.location
            )
            return [(reader, item) for item in ([content] if reader.is_item_document else document.features)]

        files = inventory.list_files(DOCUMENT_EXTENSIONS)
        documents = backend.map_concurrently(
            read_document, files, remote=any(locations.is_url(f.location) for f in files)
        )
        items = [item for document in documents for item in document]
        for result in backend.map_concurrently(
            lambda item: item[0].read_item(item[1], require_image=False), items
        ):
            if isinstance(result, Source):
                listing.sources.append(result)
            elif result:
                listing.failures.append(result)
        return listing

    def discover_file(self, file: FileInfo) -> Listing | None:
        if not _is_document(file.location):
            return None
        with import_lock:
            from tileseek.sources.stac.crawler import crawl_catalog

        return crawl_catalog(file.location)

    def open(self, location: str, spec: SourceSpec, options: ReadOptions) -> OpenedRaster:
        if spec.uses_visual(options) or spec.image is None:
            return open_product(spec, options)
        raster = open_raster(spec.image)
        if spec.colour and all(band in raster.metadata.bands for band in spec.colour):
            return OpenedRaster(
                raster, BandSelection(spec.colour, "red, green and blue as the STAC item lists them")
            )
        return OpenedRaster(raster)


def locate_named_item(location: str) -> list[str]:
    """The locations of the source if `location` is a readable STAC item, and otherwise none."""
    try:
        if not _is_document(location):
            return []
    except OSError:
        return []
    with import_lock:
        from tileseek.sources.stac.crawler import locate_item

    return locate_item(location)


def _is_document(location: str) -> bool:
    extension = locations.get_extension(location)
    if locations.is_http(location) and extension not in (*IMAGE_EXTENSIONS, *DOCUMENT_EXTENSIONS):
        with import_lock:
            from tileseek.storage import http

        return http.is_json(location)
    return extension in DOCUMENT_EXTENSIONS
