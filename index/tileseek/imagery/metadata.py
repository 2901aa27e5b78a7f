"""Acquisition times. Modification and processing times, such as TIFF's DateTime, are never used."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime

from tileseek.errors import ImageError
from tileseek.storage import locations
from tileseek.storage.backend import read_bytes
from tileseek.storage.redaction import format_error

_TIME_TAGS = (
    "ACQUISITIONDATETIME",
    "ACQUISITION_DATETIME",
    "ACQUISITION_START_TIME",
    "PRODUCT_START_TIME",
    "SENSING_TIME",
    "DATATAKE_1_DATATAKE_SENSING_START",
    "ACQUISITION_TIME",
    "ACQUISITION_DATE",
    "DATE_ACQUIRED",
    "TIME_COVERAGE_START",
    "NITF_IDATIM",
)
_YEAR_PATTERN, _TIME_PATTERN = r"(?:19[4-9]|20\d)\d", r"\d\d[-:]?\d\d[-:]?\d\d"
_FILE_NAME_FORMATS = [
    (re.compile(pattern, re.IGNORECASE), time_format)
    for pattern, time_format in (
        (rf"^L[COTEM]\d{{7}}({_YEAR_PATTERN}\d{{3}})[A-Z]{{3}}\d\d", "%Y%j"),  # Landsat scene ID
        (rf"^L[COTEM]0\d_\w{{4}}_\d{{6}}_({_YEAR_PATTERN}\d{{4}})_", "%Y%m%d"),  # Landsat product ID
        (rf"\.({_YEAR_PATTERN}\d{{3}}T\d{{6}})\.", "%Y%j%H%M%S"),  # HLS
        (rf"\.A({_YEAR_PATTERN}\d{{3}})\.", "%Y%j"),  # MODIS, VIIRS
        (r"^(\d\d[A-Z]{3}\d{8})-[MPS]\d", "%y%b%d%H%M%S"),  # Maxar
        (r"^m_\d{7}_[ns][ew]_\d\d_\w+?_(\d{8})", "%Y%m%d"),  # NAIP
        (
            rf"(?<![0-9])({_YEAR_PATTERN}-?\d\d-?\d\d[T_-]?{_TIME_PATTERN})(?![0-9])",
            "%Y%m%d%H%M%S",
        ),  # Sentinel, Planet, cameras
        (rf"(?<![0-9A-Z])({_YEAR_PATTERN}([-_]?)\d\d\2\d\d)(?![0-9A-Z])", "%Y%m%d"),
    )
]
_LANDSAT_DATE = re.compile(rb"DATE_ACQUIRED\W+(\d{4}-\d\d-\d\d)")
_LANDSAT_TIME = re.compile(rb"SCENE_CENTER_TIME\W+(\d\d:\d\d:\d\d)")
_XML_TIME = re.compile(
    rb"<(?:\w+:)?(?:SENSING_TIME|PRODUCT_START_TIME|startTime|acquisitionDateTime)\b[^>]*>\s*([\w:.+ -]+)"
)


def parse_time(text: str) -> datetime | None:
    """Parse an ISO 8601 time and convert it to UTC. A time without a zone is UTC. Return None if `text` is invalid."""
    try:
        time = datetime.fromisoformat(re.sub(r"^(\d{8})(\d{6})$", r"\1T\2", text.strip().upper()))
        return time.replace(tzinfo=UTC) if time.tzinfo is None else time.astimezone(UTC)
    except ValueError, OverflowError:
        return None


def parse_time_from_tags(tags: Mapping[str, str]) -> datetime | None:
    """Use the product tags, or else EXIF's DateTimeOriginal."""
    tags = {key.upper(): value.strip("\0 ") for key, value in tags.items()}
    exif_time = tags.get("EXIF_DATETIMEORIGINAL", "").replace(":", "-", 2)
    exif_offset = tags.get("EXIF_OFFSETTIMEORIGINAL", "")
    texts = [*(tags[name] for name in _TIME_TAGS if name in tags), exif_time + exif_offset, exif_time]
    return next(filter(None, map(parse_time, filter(None, texts))), None)


def read_time_from_metadata_file(location: str | None) -> datetime | None:
    """From a Landsat MTL file, or a Sentinel or Planet XML file."""
    if location is None:
        return None
    try:
        content = read_bytes(location)
    except OSError as error:
        name = locations.get_name(location)
        raise ImageError(f"cannot read the metadata file {name}: {format_error(error)}") from None
    if date := _LANDSAT_DATE.search(content):
        time = _LANDSAT_TIME.search(content)
        return parse_time((date[1] + b"T" + time[1] if time else date[1]).decode("ascii"))
    match = _XML_TIME.search(content)
    return parse_time(match[1].decode("ascii")) if match else None


def parse_time_from_name(location: str) -> datetime | None:
    """Use the file name, or else the name of an enclosing Sentinel or Landsat product directory."""
    directory, name = locations.split_location(location)
    product_names = re.findall(r"[/\\]((?:S[12][A-D]|L[COTEM]0\d)_[^/\\]+)", directory)
    for text in (name, *reversed(product_names)):
        for pattern, time_format in _FILE_NAME_FORMATS:
            if match := pattern.search(text):
                try:
                    digits = re.sub(r"[-_:]|(?<=\d)[Tt]", "", match[1])
                    return datetime.strptime(digits, time_format).replace(tzinfo=UTC)
                except ValueError:
                    continue
    return None
