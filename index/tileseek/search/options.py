"""Search options and their limits, shared by the Python API, the CLI and the HTTP API."""

from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator, model_validator

from tileseek.errors import InvalidRequestError, TooLargeError
from tileseek.imports import import_lock

MAX_K = 1000
MAX_QUERY_CHARACTERS = 10_000


def parse_interval(text: str) -> tuple[float, float]:
    """Parse a STAC `datetime` into inclusive Unix timestamps. A date without a time covers the whole UTC day.

    >>> parse_interval("1970-01-02/..")
    (86400.0, inf)
    """
    start, separator, end = (part.strip() for part in text.partition("/"))
    start_timestamp, end_timestamp = (
        _parse_timestamp(start, time.min),
        _parse_timestamp(end if separator else start, time.max),
    )
    if start_timestamp is None and end_timestamp is None:
        raise ValueError("an interval needs a start or an end, as in 2024-01-01/..")
    bounds = (
        float("-inf") if start_timestamp is None else start_timestamp,
        float("inf") if end_timestamp is None else end_timestamp,
    )
    if bounds[0] > bounds[1]:
        raise ValueError(f"the interval {text!r} ends before it starts")
    return bounds


def check_query_text(text: str) -> str:
    if len(text) > MAX_QUERY_CHARACTERS:
        raise TooLargeError(f"The query has {len(text):,} characters; the limit is {MAX_QUERY_CHARACTERS:,}.")
    if not text.strip():
        raise InvalidRequestError("The query is blank.")
    return text


def _parse_timestamp(text: str, time_of_day: time) -> float | None:
    if text in ("", ".."):
        return None
    try:
        is_date_only = len(text) <= len("2024-01-01")
        parsed = (
            datetime.combine(date.fromisoformat(text), time_of_day)
            if is_date_only
            else datetime.fromisoformat(text.upper())
        )
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a date; write 2024-01-31 or 2024-01-31T10:30:00Z") from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


class SearchOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    k: int = Field(default=10, ge=1, le=MAX_K, description="The number of results.")
    alpha: Annotated[FiniteFloat, Field(ge=0, le=1)] | None = Field(
        default=None, description="The weight of the global score. Defaults to the model's alpha."
    )
    exact: bool = Field(default=False, description="Score every item instead of FAISS's candidates.")
    min_score: FiniteFloat | None = Field(default=None, description="Omit results with a lower score.")
    bbox: tuple[FiniteFloat, ...] | None = Field(
        default=None,
        description="West, south, east, north in WGS84; west > east crosses the antimeridian.",
    )
    intersects: dict[str, Any] | None = Field(default=None, description="A GeoJSON geometry in WGS84.")
    datetime: str | None = Field(
        default=None,
        description="An instant, a day, or an interval such as 2024-01-01/2024-06-30 or 2024-01-01/..",
    )
    distinct: bool = Field(
        default=True,
        description="Omit a tile that overlaps a better hit of its source by over half of the smaller window.",
    )

    @field_validator("bbox")
    @classmethod
    def _check_bbox(cls, bbox: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if bbox is None:
            return None
        if len(bbox) not in (4, 6):
            raise ValueError("expected west, south, east and north")
        west, south, east, north = *bbox[:2], *bbox[len(bbox) // 2 :][:2]  # STAC may add two heights.
        if not (max(abs(west), abs(east)) <= 180 and -90 <= south <= north <= 90):
            raise ValueError("longitudes must be within ±180, latitudes within ±90, and south <= north")
        return west, south, east, north

    @field_validator("intersects")
    @classmethod
    def _check_geometry(cls, geometry: dict[str, Any] | None) -> dict[str, Any] | None:
        if geometry is not None:
            with import_lock:
                from tileseek.geo.area import Area

            Area.from_geojson(geometry)
        return geometry

    @field_validator("datetime")
    @classmethod
    def _check_datetime(cls, text: str | None) -> str | None:
        if text is not None:
            parse_interval(text)
        return text

    @model_validator(mode="after")
    def _check_single_area(self) -> Self:
        if self.bbox is not None and self.intersects is not None:
            raise ValueError("specify bbox or intersects, not both")
        return self
