"""Creating the source of a STAC item."""

import errno
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tileseek.imagery.metadata import parse_time
from tileseek.sources.inventory import IMAGE_EXTENSIONS, Inventory
from tileseek.sources.listing import Failure, Source
from tileseek.sources.spec import SourceSpec
from tileseek.sources.stac.assets import ImageAsset, is_image, select_assets
from tileseek.sources.stac.documents import Asset, Item, ItemIdentity, parse_item, validate_stac
from tileseek.storage import backend, locations
from tileseek.storage.base import FileInfo
from tileseek.storage.redaction import UrlParts, format_error, strip_credentials
from tileseek.storage.retry import RemoteError

_AZURE_HREF = re.compile(r"(?:az|abfss?)://([^/@]+)(?:@([^./]+)[^/]*)?/(.+)")


class NoImageError(ValueError):
    """The item has no image asset, or none of its local image files exists."""


@dataclass(frozen=True)
class ItemReader:
    """Creates sources from the items of one document."""

    location: str
    """The document that the user named or that a catalog links to; for a search, its first page."""
    base: str
    """The location that relative references are resolved against, after redirects."""
    is_item_document: bool
    inventory: Inventory
    claimed: Mapping[str, str]
    """Maps band files to their scene's location, which the item then keeps."""
    root: str
    """The document that the user named. Index format 1 stored the items of every page under it."""

    def read_item(self, content: Any, *, require_image: bool) -> Source | Failure | None:
        """None for an item without images, unless `require_image`."""
        try:
            identity = validate_stac(ItemIdentity, content)
        except ValueError as error:
            return Failure.from_error(self.location, error)
        try:
            return self._create_source_with_alternates(parse_item(content))
        except (OSError, ValueError) as error:
            if isinstance(error, NoImageError) and not require_image:
                return None
            location = self.get_item_location(identity)
            # The source of a local item is at its asset's path, which is unknown here, so no aliases are given.
            is_isolated = locations.is_http(self.base) or isinstance(error, RemoteError)
            return Failure.from_error(location, error, self._list_aliases(identity) if is_isolated else ())

    def get_item_location(self, item: ItemIdentity) -> str:
        """The location of an item whose assets are remote: `HOST/COLLECTION/ID` if those are known."""
        url = self.location
        if not locations.is_http(url) and not self.is_item_document:  # A saved page of search results.
            url = next((link.href for link in item.links if link.rel == "self" and link.href), url)
        parts, item_id = UrlParts.parse(url), quote(str(item.id), safe="")
        if parts and item_id and item.collection:
            return f"{parts.origin}/{quote(item.collection, safe='')}/{item_id}"
        if locations.is_http(self.location) and item_id and not self.is_item_document:
            return f"{strip_credentials(locations.strip_query(self.location))}#{item_id}"
        return strip_credentials(self._list_aliases(item)[0])

    def _list_aliases(self, item: ItemIdentity) -> list[str]:
        """The item's location by its document, and by the root."""
        if self.is_item_document:
            return [self.location]
        return [f"{document}#{quote(str(item.id), safe='')}" for document in (self.location, self.root)]

    def _create_source_with_alternates(self, item: Item) -> Source:
        """If the assets are refused or missing, try each of their `alternate` locations. Raises the first error."""
        errors: list[OSError] = []
        alternate_names = dict.fromkeys(name for asset in item.assets.values() for name in asset.alternate)
        for alternate_name in (None, *alternate_names):
            try:
                return self._create_source(item, alternate_name)
            except OSError as error:
                errors.append(error)
                if isinstance(error, RemoteError) and error.status and error.is_transient:
                    break  # An alternate has another ETag, so switching would encode the item again.
        raise errors[0]

    def _create_source(self, item: Item, alternate_name: str | None) -> Source:
        assets = (
            self._locate_asset(item, key, alternate_name)
            for key, asset in item.assets.items()
            if is_image(key, asset)
        )
        images = list(filter(None, assets))
        candidates = [image for image in images if not image.is_auxiliary]
        downloaded = [
            image for image in candidates if not locations.is_url(image.location) and not image.error
        ]
        if not (candidates := downloaded or candidates):
            raise NoImageError("the item has no image asset that exists")
        selection = select_assets(candidates)
        rendered = selection.rendered_assets
        # A server may give a document a new ETag for each request. What matters of its content is in the spec.
        has_stable_version = not locations.is_url(self.base) or self.base in self.inventory.files
        files = [self._stat(self.base)] if self.is_item_document and has_stable_version else []
        for image in downloaded or rendered:
            files += self._stat_asset(image)

        location, aliases = self.claimed.get(rendered[0].location, rendered[0].location), []
        if locations.is_url(location) and rendered[0].location not in self.inventory.files:
            location, aliases = self.get_item_location(item), self._list_aliases(item)
        acquired, time_range = _parse_times(item)
        stack = selection.stack if selection.stack and not selection.stack.error else None
        spec = SourceSpec(
            kind="stac",
            visual=selection.visual and selection.visual.location,
            image=stack and stack.location,
            band_files={
                number: image.location for number, image in selection.bands.items() if not image.error
            },
            colour=selection.colour,
            acquired=acquired,
            time_range=time_range,
        )
        replaces = [
            path
            for image in images
            if not image.error
            for path in (image.location, self.claimed.get(image.location))
            if path
        ]
        return Source.create(location, files, spec, replaces, aliases)

    def _stat(self, location: str) -> FileInfo:
        return self.inventory.files.get(location) or backend.stat_file(location)

    def _stat_asset(self, image: ImageAsset) -> list[FileInfo]:
        """The asset's file and its sidecars."""
        if image.error:
            raise OSError(errno.EINVAL, f"the asset {image.key} {image.error}")
        try:
            return [self._stat(image.location), *self.inventory.list_sidecars(image.location)]
        except OSError as error:
            href = image.asset.href or ""
            label = href if locations.get_scheme(href) and not locations.is_url(href) else image.location
            error.strerror = f"cannot read the asset {image.key} ({label}): {format_error(error)}"
            raise

    def _locate_asset(self, item: Item, key: str, alternate_name: str | None) -> ImageAsset | None:
        """A local copy is preferred, then the alternate `alternate_name`. None for a missing local file."""
        asset = item.assets[key]
        alternates = sorted(asset.alternate.items(), key=lambda entry: entry[0] != alternate_name)
        hrefs = [alternate.href for _, alternate in alternates]
        hrefs.insert(1 if alternate_name in asset.alternate else 0, asset.href)
        references = [_convert_cloud_href(href, asset) for href in hrefs if href]
        readable = [reference for reference in references if locations.can_follow(self.base, reference)]
        if not readable:
            reason = f"is at {references[0]}, a location that cannot be read" if references else "has no href"
            return ImageAsset(key, asset, "", reason)
        resolved = list(filter(None, map(self._resolve_href, readable)))
        if not resolved:
            return None
        location = min(resolved, key=locations.is_url)
        if (
            strip_credentials(location) != location
            and locations.get_extension(location) not in IMAGE_EXTENSIONS
        ):
            # In `download?token=...` the credential also identifies the file. The fragment keeps files distinct.
            location = (
                f"{location.partition('#')[0]}#{quote(f'{item.collection or ""}/{item.id}/{key}', safe='')}"
            )
        return ImageAsset(key, asset, location)

    def _resolve_href(self, href: str) -> str | None:
        """The location as written, or a downloaded copy next to the item."""
        location = locations.resolve_reference(self.base, href)
        sibling = locations.resolve_reference(self.base, "./" + unquote(locations.get_name(location)))
        if locations.is_url(location):
            is_downloaded = sibling in self.inventory.files or (
                not locations.is_url(sibling) and Path(sibling).is_file()
            )
            return sibling if is_downloaded else location
        # An absolute path may be another machine's. A missing relative path is not the sibling of the same name.
        candidates = (location, unquote(location), *([sibling] if href.startswith(("/", "file:")) else []))
        return next((path for path in candidates if self.inventory.find_file(path)), None)


def _convert_cloud_href(href: str, asset: Asset) -> str:
    """The HTTP URL of an object in Google Cloud Storage or Azure Blob Storage; any other `href` unchanged."""
    if href.startswith("gs://"):
        endpoint = os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"
        return f"{endpoint}/{quote(href.removeprefix('gs://'))}"
    if match := _AZURE_HREF.fullmatch(href):
        container, account, path = match.groups()
        account = (
            account
            or (asset.model_extra or {}).get("storage:account")
            or os.environ.get("AZURE_STORAGE_ACCOUNT")
        )
        if account:
            return f"https://{account}.blob.core.windows.net/{container}/{quote(path)}"
    return href


def _parse_times(item: Item) -> tuple[datetime | None, tuple[datetime, datetime] | None]:
    """The nominal time, and the time range if it is longer than an instant."""
    properties = item.properties
    nominal, start, end = map(
        _parse_time, (properties.datetime, properties.start_datetime, properties.end_datetime)
    )
    if end and len(properties.end_datetime or "") <= len("2024-01-31"):
        end = datetime.combine(end, time.max, end.tzinfo)
    return nominal or start or end, (start, end) if start and end and start < end else None


def _parse_time(text: str | None) -> datetime | None:
    parsed = parse_time(text) if text else None
    if text and parsed is None:
        raise ValueError(f"the datetime {text!r} is not in the form 2024-01-31T10:30:00Z")
    return parsed
