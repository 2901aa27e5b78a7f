"""JSON caption files: the Karpathy, NWPU-Captions and COCO layouts, and flat records."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tileseek.captions.records import SPLIT_NAMES, Caption, detect_fields, parse_record
from tileseek.errors import CaptionError

_DECODER = json.JSONDecoder(
    # Token lists are unused, and would take most of the memory for a Karpathy file.
    object_hook=lambda record: {key: value for key, value in record.items() if key != "tokens"}
)


def read_json(text: str, path: Path) -> Iterator[Caption]:
    """Parse `text` as one JSON document or as JSON Lines. `path` is used in error messages."""
    records = (record for document in _iter_documents(text, path) for record in _extract_records(document))
    for record_number, record in enumerate(records, 1):
        error_location = f"{path}, record {record_number}"
        yield from parse_record(record if isinstance(record, dict) else {"caption": record}, error_location)


def _iter_documents(text: str, path: Path) -> Iterator[Any]:
    offset = 0
    while offset < len(text):
        if text[offset].isspace():
            offset += 1
            continue
        try:
            document, offset = _DECODER.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            raise CaptionError(f"{path} is not valid JSON: {error}") from error
        yield document


def _extract_records(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    groups = {
        name: value
        for name, value in document.items()
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    }
    if {"images", "annotations"} <= groups.keys():
        images = {image.get("id"): image for image in groups["images"]}
        return [
            images.get(annotation.get("image_id"), {}) | annotation for annotation in groups["annotations"]
        ]
    fields = detect_fields(tuple(document))
    if any(isinstance(document[key], str) for key in fields.image) or (fields.texts and not groups):
        return [document]
    if "images" in groups:
        return groups["images"]
    if groups:  # Grouped by class (NWPU-Captions) or by split.
        return [_add_split(record, name) for name, records in groups.items() for record in records]
    if document and all("." in name for name in document):
        return [{"image": name, "captions": captions} for name, captions in document.items()]
    return [] if [] in document.values() else [document]


def _add_split(record: dict[str, Any], group_name: str) -> dict[str, Any]:
    return {"split": group_name} | record if group_name.lower() in SPLIT_NAMES else record
