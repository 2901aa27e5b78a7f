"""Search results. The class names appear in the OpenAPI document."""

import datetime as dt
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from tileseek.search.availability import is_available
from tileseek.store.tiles import StoredTile


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class Scores(_Record):
    score: float = Field(description="alpha × global_score + (1 − alpha) × local_score + bias")
    global_score: float
    local_score: float
    bias: float = Field(default=0.0, description="The model's hubness correction; 0 for a model without one.")


class TileRecord(_Record):
    id: str = Field(description="Stable across updates, moves and migrations.")
    source: str
    window: tuple[int, int, int, int] = Field(description="Column, row, width and height, in source pixels.")
    bbox: tuple[float, float, float, float] | None
    geometry: dict[str, Any] | None
    datetime: dt.datetime | None
    thumbnail: str = Field(description="The path of its image on the service.")
    available: bool = Field(description="False if its source has vanished.")
    start_datetime: dt.datetime | None = Field(description="Null unless the acquisition is a time range.")
    end_datetime: dt.datetime | None

    @classmethod
    def from_tile(cls, tile: StoredTile, **scores: float) -> Self:
        footprint, metadata, tile_id = tile.footprint, tile.source.metadata, tile.id
        return cls(
            id=tile_id,
            source=tile.source.version.path.name,
            window=tile.window,
            bbox=footprint.bbox if footprint else None,
            geometry=footprint.geometry if footprint else None,
            datetime=to_datetime(metadata.timestamp),
            thumbnail=f"/tiles/{tile_id}/thumbnail",
            available=is_available(tile.source),
            start_datetime=to_datetime(metadata.start_timestamp),
            end_datetime=to_datetime(metadata.end_timestamp),
            **scores,
        )


class TileHit(Scores, TileRecord):
    pass


class _Caption(_Record):
    id: str
    text: str


class CaptionHit(Scores, _Caption):
    pass


class Answer[Hit: Scores](_Record):
    """The response to a search, as the service and `--json` return it."""

    results: list[Hit]
    alpha: float
    took_ms: float
    truncated: bool = Field(description="Whether the query was truncated to the model's context length.")
    undated: int | None = Field(
        description="With a date filter: the number of the index's tiles that have no date."
    )


class Results[Hit: Scores](list[Hit]):
    """The hits, best first, with the other fields of the response as attributes."""

    def __init__(
        self, hits: Iterable[Hit], *, alpha: float, took_ms: float, truncated: bool, undated: int | None
    ) -> None:
        super().__init__(hits)
        self.alpha, self.took_ms, self.truncated, self.undated = alpha, took_ms, truncated, undated

    def to_response(self) -> Answer[Hit]:
        return Answer.model_construct(results=list(self), **vars(self))


def to_datetime(timestamp: float | None) -> dt.datetime | None:
    return None if timestamp is None else dt.datetime.fromtimestamp(timestamp, dt.UTC)


def to_geojson(results: Results[TileHit]) -> dict[str, Any]:
    """An RFC 7946 FeatureCollection, with each hit's other fields as its properties."""
    response = results.to_response().model_dump(mode="json")
    features = []
    for rank, hit in enumerate(response.pop("results"), 1):
        geometry, bbox = hit.pop("geometry"), hit.pop("bbox")
        feature = {
            "type": "Feature",
            "id": hit["id"],
            "geometry": geometry,
            "properties": {"rank": rank, **hit},
        }
        features.append(feature | ({"bbox": bbox} if bbox else {}))
    return {"type": "FeatureCollection", "features": features, **response}
