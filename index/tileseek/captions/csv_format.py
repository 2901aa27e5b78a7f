"""CSV and TSV caption files."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tileseek.captions.records import Caption, detect_fields, parse_record
from tileseek.errors import CaptionError

_DELIMITERS = ",\t;|"
_MAX_HEADER_LINES = 30
_IMAGE_NAME_PATTERN = re.compile(r".+\.(jpe?g|png|tiff?|jp2|bmp|webp|gif)", re.IGNORECASE)


class TableSchema(NamedTuple):
    delimiter: str
    columns: tuple[str, ...]
    header_line_count: int
    """The number of title and header lines."""

    @property
    def has_image_column(self) -> bool:
        return bool(detect_fields(self.columns).image)


def detect_schema(text: str) -> TableSchema | None:
    """Detect the delimiter and columns from the first header with a caption column, or from a headerless first row."""
    text_only_schemas: list[TableSchema] = []
    lines = list(islice(io.StringIO(text), _MAX_HEADER_LINES))
    first_line_index = next((index for index, line in enumerate(lines) if line.strip()), None)
    for index, line in enumerate(lines):
        candidates = []
        for delimiter in _DELIMITERS:
            cells = _strip_cells(
                next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            )
            if detect_fields(cells).texts:
                candidates.append(TableSchema(delimiter, cells, index + 1))
            elif len(cells) == 2 and _IMAGE_NAME_PATTERN.fullmatch(cells[0]) and index == first_line_index:
                return TableSchema(delimiter, ("image", "caption"), index)
        if image_schemas := [schema for schema in candidates if schema.has_image_column]:
            return image_schemas[0]
        text_only_schemas += sorted(candidates, key=lambda schema: -len(schema.columns))
    return next(iter(text_only_schemas), None)


def read_table(text: str, schema: TableSchema, path: Path) -> Iterator[Caption]:
    fields = detect_fields(schema.columns)
    # A repeated caption column is one more caption.
    columns = [
        f"{name}{index}" if name in fields.texts else name for index, name in enumerate(schema.columns)
    ]
    for name in filter(None, (*fields.image, fields.split, fields.scene)):
        if columns.count(name) > 1:
            raise CaptionError(f"{path} has two columns named {name!r}; rename or remove one.")
    for line_number, cells in _iter_rows(text, schema, path):
        error_location = f"{path}, line {line_number}"
        if len(cells) > len(columns):
            raise CaptionError(
                f"{error_location} has {len(cells)} cells where {len(columns)} are expected. Put a caption that "
                f"contains {schema.delimiter!r} in double quotes."
            )
        if cells and cells != schema.columns:  # Concatenated files repeat their header.
            padded = cells + ("",) * (len(columns) - len(cells))
            yield from parse_record(dict(zip(columns, padded, strict=True)), error_location)


def _iter_rows(text: str, schema: TableSchema, path: Path) -> Iterator[tuple[int, tuple[str, ...]]]:
    lines = islice(io.StringIO(text), schema.header_line_count, None)
    reader = csv.reader(lines, delimiter=schema.delimiter, skipinitialspace=True, strict=True)
    line_number = schema.header_line_count + 1
    try:
        for cells in reader:
            yield line_number, _strip_cells(cells)
            line_number = schema.header_line_count + reader.line_num + 1
    except csv.Error as error:
        raise CaptionError(
            f"{path}, line {line_number}: {error}. A cell that starts with a double quote must end with one, and "
            "quotes inside it are doubled."
        ) from error


def _strip_cells(cells: list[str]) -> tuple[str, ...]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)
