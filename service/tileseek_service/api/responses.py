"""HTTP responses for search results and images."""

import io
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import BaseModel

from tileseek.csv_export import to_csv
from tileseek.search.results import Results, to_geojson
from tileseek_service.api.schemas import Format

GEOJSON_MEDIA_TYPE = "application/geo+json"

_TUPLE_FIELD_COLUMNS = {
    "window": ("col", "row", "width", "height"),
    "bbox": ("west", "south", "east", "north"),
}
_TRAILING_COLUMNS = ("available", "start_datetime", "end_datetime")
"""After the scores, so that the other columns keep their positions."""


def create_results_response(results: Results[Any], output_format: Format) -> Response:
    if output_format == "json":
        return create_json_response(results.to_response())
    headers = {"Content-Disposition": f'attachment; filename="tileseek.{output_format}"'}
    if output_format == "geojson":
        return JSONResponse(to_geojson(results), headers=headers, media_type=GEOJSON_MEDIA_TYPE)
    return Response(_format_csv(results), headers=headers, media_type="text/csv")


def create_json_response(model: BaseModel) -> Response:
    return Response(model.model_dump_json(), media_type="application/json")


def create_jpeg_response(image: Image.Image) -> Response:
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=88)
    # `max-age` is short, since a tile keeps its id when its source is indexed again.
    headers = {"Cache-Control": "private, max-age=60", "Vary": "Authorization"}
    return Response(jpeg.getvalue(), headers=headers, media_type="image/jpeg")


def _format_csv(results: Results[Any]) -> str:
    rows = [
        {"rank": rank, **dict(_iter_cells(hit.model_dump(mode="json")))}
        for rank, hit in enumerate(results, 1)
    ]
    return to_csv(rows[0] if rows else ["rank", "id"], (row.values() for row in rows))


def _iter_cells(hit: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in sorted(hit.items(), key=lambda item: item[0] in _TRAILING_COLUMNS):
        if name in _TUPLE_FIELD_COLUMNS:
            yield from zip(_TUPLE_FIELD_COLUMNS[name], value or [None] * 4, strict=True)
        elif name != "geometry":
            yield name, value
