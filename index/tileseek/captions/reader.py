"""Format detection and reading of caption files. docs/captions.md lists the layouts."""

import re
from collections.abc import Iterator
from pathlib import Path

from tileseek.captions import precomp_format
from tileseek.captions.csv_format import detect_schema, read_table
from tileseek.captions.json_format import read_json
from tileseek.captions.records import Caption, parse_split
from tileseek.captions.text_format import read_plain_text, read_text
from tileseek.errors import CaptionError

_JSON_START_PATTERN = re.compile(r'\s*(\{\s*"|\[\s*[{"])')


def read_captions(path: Path, split: str | None = None) -> list[str]:
    """Return the non-blank captions of `split` (default: all) in file order, including duplicates."""
    requested_split = None if split is None else parse_split(split, str(path))
    captions = [caption for caption in read_records(path) if caption.text]
    if not captions:
        raise CaptionError(f"{path} has no captions.")
    texts = [caption.text for caption in captions if requested_split in (None, caption.split)]
    if not texts:
        available_splits = (
            ", ".join(sorted({caption.split for caption in captions if caption.split})) or "none"
        )
        raise CaptionError(f"{path} has no {requested_split} split (its splits: {available_splits}).")
    return texts


def read_records(path: Path) -> Iterator[Caption]:
    """Return all captions with their metadata, including blank ones."""
    if path.is_dir():
        return precomp_format.read_directory(path)
    if pair := precomp_format.find_file_pair(path):
        return precomp_format.read_file_pair(*pair)
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START_PATTERN.match(text):
        return read_json(text, path)
    schema, is_table = detect_schema(text), suffix in (".csv", ".tsv")
    if schema and (is_table or schema.has_image_column):
        return read_table(text, schema, path)
    if is_table and text.strip():
        raise CaptionError(
            f"{path} has no header with a caption column. Name the columns `image` and `caption`, or, for "
            "one caption per line, use the extension .txt."
        )
    return read_plain_text(text)
