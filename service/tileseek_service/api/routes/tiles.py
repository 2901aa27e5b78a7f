"""The routes for a single tile."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response

from tileseek.search.options import MAX_K
from tileseek.search.results import Answer, CaptionHit, TileRecord
from tileseek_service.api.errors import get_openapi_responses
from tileseek_service.api.responses import create_jpeg_response, create_results_response
from tileseek_service.api.search_service import get_search_service

router = APIRouter(prefix="/tiles", tags=["tiles"], responses=get_openapi_responses(404, 422))

_TileId = Annotated[str, Path(alias="id", description="The `id` of a search result.")]
_ImageSize = Annotated[int, Query(ge=16, le=1024, description="The image's longer side, in pixels.")]
_JPEG_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The image.", "content": {"image/jpeg": {}}}
}


@router.get("/{id}", name="tile")
async def get_tile(tile_id: _TileId, request: Request) -> TileRecord:
    """A tile's source, window, footprint and date."""
    service = get_search_service(request)
    return await service.lookup_queue.call(lambda: service.index.get_tile(tile_id))


@router.get("/{id}/thumbnail", name="thumbnail", response_class=Response, responses=_JPEG_RESPONSES)
async def get_thumbnail(tile_id: _TileId, request: Request, size: _ImageSize = 224) -> Response:
    """The tile, read from its source and rendered as it was indexed."""
    service = get_search_service(request)
    return await service.thumbnail_queue.call(
        lambda: create_jpeg_response(service.index.thumbnail(tile_id, size))
    )


@router.get("/{id}/surroundings", name="surroundings", response_class=Response, responses=_JPEG_RESPONSES)
async def get_surroundings(tile_id: _TileId, request: Request, size: _ImageSize = 672) -> Response:
    """A window of three times the tile's width and height, clipped to its source, with the tile outlined."""
    service = get_search_service(request)
    return await service.thumbnail_queue.call(
        lambda: create_jpeg_response(service.index.surroundings(tile_id, size))
    )


@router.get("/{id}/captions", name="captions", response_model=Answer[CaptionHit])
async def get_captions(
    tile_id: _TileId, request: Request, k: Annotated[int, Query(ge=1, le=MAX_K)] = 10
) -> Response:
    """The top-k captions for the tile."""
    service = get_search_service(request)
    return await service.lookup_queue.call(
        lambda: create_results_response(service.index.captions(tile_id, k), "json")
    )
