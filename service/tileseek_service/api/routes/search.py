"""The search routes. A route's `name` is its OpenAPI operation id, and defaults to the function's name."""

from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response

from tileseek.search.results import Answer, CaptionHit, TileHit
from tileseek_service.api.errors import get_openapi_responses
from tileseek_service.api.responses import GEOJSON_MEDIA_TYPE
from tileseek_service.api.schemas import BatchAnswer, BatchSearch, ImageSearch, SingleSearch, TextSearch
from tileseek_service.api.search_service import get_search_service

router = APIRouter(
    prefix="/search", tags=["search"], responses=get_openapi_responses(400, 404, 408, 413, 422)
)

_FILE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The results in descending order of score, in the requested `format`.",
        "content": {
            GEOJSON_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/FeatureCollection"}},
            "text/csv": {"schema": {"type": "string"}},
        },
    }
}


@router.post("/text", response_model=Answer[TileHit], responses=_FILE_RESPONSES)
async def search_text(search: TextSearch, request: Request) -> Response:
    """Search tiles by text. `bbox`, `intersects` and `datetime` follow the STAC API."""
    return await get_search_service(request).search_tiles(search)


@router.post("/image", response_model=Answer[CaptionHit] | Answer[TileHit], responses=_FILE_RESPONSES)
async def search_image(
    search: Annotated[ImageSearch, Form(media_type="multipart/form-data")], request: Request
) -> Response:
    """Search captions by image, or similar tiles with `target=tiles`."""
    return await get_search_service(request).search_image(search)


@router.post("/similar", response_model=Answer[TileHit], responses=_FILE_RESPONSES)
async def search_similar(search: SingleSearch, request: Request) -> Response:
    """Search tiles by the positive examples in `like`, the negative ones in `unlike`, and an optional `query`."""
    return await get_search_service(request).search_tiles(search)


@router.post("/batch", response_model=BatchAnswer)
async def search_batch(batch: BatchSearch, request: Request) -> Response:
    """Run several searches on one snapshot of the index. One invalid search fails the whole request."""
    return await get_search_service(request).search_batch(batch.searches)
