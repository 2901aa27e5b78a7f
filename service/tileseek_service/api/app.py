"""The application: routes, middleware and the OpenAPI document."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from tileseek.search.relevance_feedback import MAX_EXAMPLES
from tileseek_service.api.errors import get_openapi_responses, install_error_handlers
from tileseek_service.api.middleware.auth import AuthMiddleware
from tileseek_service.api.middleware.body_limits import MAX_JSON_BYTES, BodyLimitMiddleware
from tileseek_service.api.middleware.disconnect import DisconnectMiddleware
from tileseek_service.api.middleware.metrics import MetricsMiddleware
from tileseek_service.api.routes import search, status, tiles
from tileseek_service.api.schemas import FeatureCollection
from tileseek_service.api.search_service import SearchService
from tileseek_service.web.pages import install_pages


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add what FastAPI cannot infer: the GeoJSON schema, and the API key that `AuthMiddleware` checks."""
        document = super().openapi()
        geojson = FeatureCollection.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= geojson.pop("$defs") | {"FeatureCollection": geojson}
        if self.state.search_service.settings.api_key:
            document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            for methods in document["paths"].values():
                for operation in methods.values():
                    operation["security"] = [{"key": []}] if "401" in operation["responses"] else []
        for schema in document["components"]["schemas"].values():
            for field in schema.get("properties", {}).values():
                for variant in field.get("anyOf", [field]):
                    if (
                        "prefixItems" in variant
                    ):  # Many clients lack tuple support; our tuples are homogeneous.
                        variant["items"] = variant.pop("prefixItems")[0]
        return document


def create_app(service: SearchService) -> FastAPI:
    settings = service.settings
    app = _Application(
        title="tileseek",
        summary="Search satellite and aerial imagery by text and by image.",
        version=version("tileseek"),
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        form_limits={"max_files": 1, "max_fields": 2 * MAX_EXAMPLES + 20, "max_part_size": MAX_JSON_BYTES},
    )
    app.state.search_service = service
    for router in (search.router, tiles.router, status.router):
        app.include_router(router, responses=get_openapi_responses(401, 403, 503))
    app.include_router(status.probe_router)
    install_pages(app, settings)
    install_error_handlers(app)

    # The middleware added last is the outermost.
    app.add_middleware(BodyLimitMiddleware, settings)
    app.add_middleware(AuthMiddleware, settings)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization"],
            expose_headers=["Retry-After"],
        )
    app.add_middleware(DisconnectMiddleware)
    app.add_middleware(MetricsMiddleware, service.metrics, settings.access_log)
    return app
