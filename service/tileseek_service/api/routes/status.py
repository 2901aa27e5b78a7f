"""The status routes. The two probes need no API key."""

from contextlib import suppress

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tileseek.errors import TileseekError
from tileseek.geo.area import MAX_VERTICES
from tileseek.imagery.whole_image import MAX_UPLOAD_DECODED_BYTES, MAX_UPLOAD_PIXELS
from tileseek.search.options import MAX_K, MAX_QUERY_CHARACTERS
from tileseek.search.relevance_feedback import MAX_EXAMPLES
from tileseek.search.summary import Summary
from tileseek_service.api.errors import get_openapi_responses
from tileseek_service.api.middleware.body_limits import MAX_JSON_BYTES, MEGABYTE
from tileseek_service.api.schemas import MAX_BATCH_RESULTS, MAX_SEARCHES, Basemap, Health, Info
from tileseek_service.api.search_service import SearchService, get_search_service
from tileseek_service.settings import Settings

router = APIRouter(tags=["service"])
probe_router = APIRouter(tags=["service"])


@router.get("/info", name="info")
async def get_info(request: Request) -> Info:
    """The model, the index's size and extent, the devices in use, and the request limits."""
    service = get_search_service(request)
    url, attribution = service.settings.basemap_url, service.settings.basemap_attribution

    def read_info() -> Info:
        with service.index.open_searcher() as searcher:
            return Info(
                **dict(Summary.from_searcher(searcher)),
                version=request.app.version,
                bbox=searcher.compute_extent(),
                basemap=Basemap(url=url, attribution=attribution) if url else None,
                examples=[text.strip() for text in service.settings.examples.split(";") if text.strip()],
                limits=_get_limits(service.settings),
            )

    return await service.lookup_queue.call(read_info)


@router.get(
    "/metrics", name="metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
)
async def get_metrics(request: Request) -> Response:
    """Metrics in the Prometheus text format."""
    service = get_search_service(request)
    with suppress(TileseekError):  # The other metrics must stay available while the index is not.
        summary = await _read_summary(service)
        service.metrics.tile_count.set(summary.tiles)
        service.metrics.source_count.set(summary.sources)
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@probe_router.get("/healthz", name="healthz")
async def check_liveness() -> Health:
    """Liveness probe: the process responds."""
    return Health()


@probe_router.get("/readyz", name="readyz", responses=get_openapi_responses(503))
async def check_readiness(request: Request) -> Health:
    """Readiness probe: the model is loaded and the index is readable."""
    await _read_summary(get_search_service(request))
    return Health()


async def _read_summary(service: SearchService) -> Summary:
    return await service.lookup_queue.call(lambda: service.index.get_info())


def _get_limits(settings: Settings) -> dict[str, int]:
    return {
        "k": MAX_K,
        "query_characters": MAX_QUERY_CHARACTERS,
        "examples": MAX_EXAMPLES,
        "vertices": MAX_VERTICES,
        "searches": MAX_SEARCHES,
        "batch_results": MAX_BATCH_RESULTS,
        "json_bytes": MAX_JSON_BYTES,
        "upload_bytes": settings.max_upload_mb * MEGABYTE,
        "upload_pixels": MAX_UPLOAD_PIXELS,
        "upload_decoded_bytes": MAX_UPLOAD_DECODED_BYTES,
    }
