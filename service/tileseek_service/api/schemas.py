"""Request and response bodies. The public class names are the OpenAPI schema names."""

import json
from itertools import chain
from typing import Annotated, Any, Literal, Self

from fastapi import UploadFile
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tileseek.search.options import MAX_QUERY_CHARACTERS, check_query_text
from tileseek.search.relevance_feedback import MAX_EXAMPLES, FeedbackSearchOptions
from tileseek.search.results import Answer, TileHit
from tileseek.search.summary import Summary

MAX_SEARCHES = 100
MAX_BATCH_RESULTS = 10_000

_MAX_COLLECTION_LENGTH = max(MAX_SEARCHES, MAX_EXAMPLES)
_EXAMPLE_TILE_ID = "3f1c9a7be02d4c58a6e1-448-224-224-224"

Format = Annotated[
    Literal["json", "geojson", "csv"], Field(description="`geojson` and `csv` return the results as a file.")
]
_QueryText = Annotated[
    str, Field(min_length=1, max_length=MAX_QUERY_CHARACTERS), AfterValidator(check_query_text)
]


class _RequestBody(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _check_lengths(cls, body: Any) -> Any:
        """Runs before field validation, where an error for each of a million invalid items takes gigabytes."""
        if isinstance(body, dict):
            for name, value in chain([("body", body)], body.items()):
                if isinstance(value, list | dict) and len(value) > _MAX_COLLECTION_LENGTH:
                    raise ValueError(
                        f"{name[:60]!a} has {len(value):,} items; the limit is {_MAX_COLLECTION_LENGTH}"
                    )
        return body


class _Search(_RequestBody, FeedbackSearchOptions):
    query: _QueryText | None = Field(default=None, description="The text query.")


class TileSearch(_Search):
    """A search by text, by example tiles, or by both."""

    @field_validator("k", "alpha", "min_score", "bbox", "exact", "distinct", mode="before")
    @classmethod
    def _check_json_type(cls, value: Any, field: ValidationInfo) -> Any:
        """Reject what pydantic would coerce: `true` to 1, and 0 or "no" to false."""
        is_boolean = field.field_name in ("exact", "distinct")
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) or isinstance(item, bool) != is_boolean:
                raise ValueError(
                    "expected true or false" if is_boolean else "expected numbers, without quotes"
                )
        return value


class SingleSearch(TileSearch):
    """A search by text, by example tiles, or by both."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"like": [_EXAMPLE_TILE_ID], "k": 5}]})

    format: Format = "json"


class TextSearch(SingleSearch):
    """A search by text, with optional example tiles as relevance feedback."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"query": "ships in a harbour", "k": 5},
                {"query": "an airport", "bbox": [4.3, 51.8, 4.6, 52.0], "datetime": "2024-01-01/.."},
            ]
        }
    )

    query: _QueryText = Field(description="The text query.")


class BatchSearch(_RequestBody):
    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={"examples": [{"searches": [{"query": "a lake"}, {"query": "a dam", "k": 3}]}]},
    )

    searches: list[TileSearch] = Field(min_length=1, max_length=MAX_SEARCHES)

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if sum(search.k for search in self.searches) > MAX_BATCH_RESULTS:
            raise ValueError(f"the sum of the searches' k must not exceed {MAX_BATCH_RESULTS:,}")
        return self


class ImageSearch(_Search):
    file: UploadFile = Field(description="JPEG, PNG, WebP, GIF, BMP, TIFF, GeoTIFF or JPEG 2000.")
    target: Literal["captions", "tiles"] = "captions"
    format: Format = "json"

    @field_validator("bbox", mode="before")
    @classmethod
    def _split_bbox(cls, fields: list[str] | None) -> list[str] | None:
        """Accept four form fields, or one with comma-separated numbers and optional brackets."""
        return ",".join(map(str, fields or ())).strip("[] ").split(",", 6) if fields and any(fields) else None

    @field_validator("intersects", mode="before")
    @classmethod
    def _parse_geometry(cls, text: Any) -> Any:
        try:
            return json.loads(text) if isinstance(text, str) else text
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None

    @field_validator("like", "unlike", mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: Any) -> Any:
        return [field for field in fields if field != ""]

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.target == "captions" and (self.format == "geojson" or self.query or self.like or self.unlike):
            raise ValueError("GeoJSON, `query`, `like` and `unlike` need the target `tiles`")
        return self


class BatchAnswer(BaseModel):
    answers: list[Answer[TileHit]] = Field(description="One response for each search, in request order.")


class Feature(BaseModel):
    type: Literal["Feature"]
    id: str
    geometry: dict[str, Any] | None
    properties: dict[str, Any] = Field(description="The rank, and a result's other fields.")


class FeatureCollection(BaseModel):
    type: Literal["FeatureCollection"]
    features: list[Feature]


class Basemap(BaseModel):
    url: str
    attribution: str


class Info(Summary):
    version: str
    bbox: tuple[float, float, float, float] | None = Field(description="Null if no tile has coordinates.")
    basemap: Basemap | None = Field(description="The page's tile layer; null for the built-in one.")
    examples: list[str] = Field(description="Queries that the page suggests instead of its defaults.")
    limits: dict[str, int]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Problem(BaseModel):
    detail: str = Field(description="The cause.", examples=["k: Input should be less than or equal to 1000"])
