"""Descriptions of an index and of its sources, for `tileseek info` and `/info`."""

import datetime as dt
from typing import Any, Self

from pydantic import BaseModel, Field

from tileseek.encoders.bundle import LocalKind, Precision
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.rendering.render import Rendering
from tileseek.search.results import to_datetime
from tileseek.search.searcher import Searcher
from tileseek.store.sources import StoredSource
from tileseek.store.upgrades.runner import FORMAT
from tileseek.vector_index.faiss_index import FLAT


class Summary(BaseModel):
    model: str
    bundle: str
    alpha: float
    local: LocalKind
    dimension: int
    sources: int
    tiles: int
    undated_tiles: int
    captions: int
    faiss: str = Field(description="The factory string of the tiles' FAISS index.")
    precision: Precision
    encoder_device: str
    faiss_device: str
    format: int

    @classmethod
    def from_searcher(cls, searcher: Searcher) -> Self:
        state, manifest = searcher.state, searcher.manifest
        tiles = state.galleries["tiles"]
        manifest_fields: dict[str, Any] = manifest.model_dump(
            include={"model", "alpha", "local", "dimension"}
        )
        return cls(
            **manifest_fields,
            **state.totals._asdict(),
            bundle=manifest.id,
            captions=searcher.transaction.get_gallery("captions").count_rows(state.generation.id),
            faiss=tiles.record.kind if tiles.record else FLAT,
            precision=state.encoder.precision,
            encoder_device=state.encoder.device,
            faiss_device=tiles.base.vectors.device,
            format=FORMAT,
        )


class SourceSummary(BaseModel):
    source: str
    width: int
    height: int
    tiles: int
    datetime: dt.datetime | None
    rendering: Rendering
    options: ReadOptions

    @classmethod
    def from_source(cls, source: StoredSource) -> Self:
        version, metadata = source.version, source.metadata
        return cls(
            source=version.path.name,
            width=metadata.width,
            height=metadata.height,
            tiles=metadata.tile_count,
            datetime=to_datetime(metadata.timestamp),
            rendering=Rendering.model_validate_json(metadata.rendering),
            options=ReadOptions.model_validate_json(version.options),
        )
