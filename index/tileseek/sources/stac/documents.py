"""The fields of STAC documents that tileseek reads.

A page's items and an item's assets are validated one at a time, so that a malformed one fails alone.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from tileseek.imports import import_lock


class Band(BaseModel):
    name: str | None = None
    common_name: str | None = Field(None, validation_alias=AliasChoices("common_name", "eo:common_name"))


class Alternate(BaseModel):
    href: str | None = None


class Asset(BaseModel, extra="allow"):
    """The extra fields are unvalidated hints, such as `gsd` and `proj:shape`."""

    href: str | None = None
    type: str | None = None
    roles: list[str] | None = None
    bands: list[Band] | None = Field(None, validation_alias=AliasChoices("eo:bands", "bands"))
    alternate: Annotated[dict[str, Alternate], BeforeValidator(lambda value: value or {})] = {}


class Link(BaseModel):
    rel: str = ""
    href: str | None = None
    type: str | None = None
    method: Annotated[str, BeforeValidator(lambda method: str(method or "GET").upper())] = "GET"
    headers: dict[str, str] | None = None
    body: dict[str, Any] | None = None
    merge: bool | None = None


class ItemProperties(BaseModel):
    datetime: str | None = None
    start_datetime: str | None = None
    end_datetime: str | None = None


class ItemIdentity(BaseModel):
    id: str | int = ""
    collection: str | None = None
    links: list[Link] = []


class Item(ItemIdentity):
    properties: ItemProperties = ItemProperties()
    assets: dict[str, Asset] = {}


class Document(BaseModel):
    """An item, a page of `features` or `collections`, or a catalog or collection."""

    type: Literal["Feature", "FeatureCollection", "Collection", "Catalog"] = "Catalog"
    links: list[Link] = []
    features: list[Any] = []
    collections: list[Document] = []
    matched_count: int | None = Field(None, validation_alias="numberMatched")


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None


def is_stac(content: Any) -> bool:
    """Pages of an API have no `stac_version`, so an empty page counts too."""
    if not isinstance(content, dict):
        return False
    entries = content.get("features", content.get("collections"))
    if "stac_version" in content or entries == []:
        return True
    return isinstance(entries, list) and any(
        isinstance(entry, dict) and "stac_version" in entry for entry in entries
    )


def validate_stac[Model: BaseModel](model: type[Model], content: Any) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        detail = error.errors()[0]
        raise ValueError(f"not valid STAC: {'.'.join(map(str, detail['loc']))}: {detail['msg']}") from None


def parse_item(content: dict[str, Any]) -> Item:
    """An item older than STAC 1.0 is first migrated by pystac."""
    if str(content.get("stac_version", "")).startswith("0."):
        with import_lock:
            from pystac import STACError, STACTypeError
            from pystac.serialization import identify_stac_object, migrate_to_latest

            try:  # pystac imports its extensions during the migration.
                content = migrate_to_latest(content, identify_stac_object(content))
            except (STACError, STACTypeError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"not valid STAC {content['stac_version']}: {error!r}") from None
    return validate_stac(Item, content)
