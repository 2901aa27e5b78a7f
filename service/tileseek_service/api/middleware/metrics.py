"""Request metrics and the access log."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tileseek_service.api.metrics import Metrics

_log = logging.getLogger("tileseek_service.access")

_UNLOGGED_ROUTES = {"/healthz", "/readyz", "/metrics"}


class MetricsMiddleware:
    """Records each request after its response. It uses the route's pattern, never the client's path or query."""

    def __init__(self, app: ASGIApp, metrics: Metrics, access_log: bool) -> None:
        self._app, self._metrics, self._access_log = app, metrics, access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, status = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, send_and_record_status)
        finally:
            seconds = time.perf_counter() - start_time
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.request_count.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(seconds)
            if self._access_log and route not in _UNLOGGED_ROUTES:
                fields = {
                    "method": scope["method"],
                    "route": route,
                    "status": status,
                    "ms": round(1000 * seconds, 2),
                    "client": (scope.get("client") or [None])[0],
                }
                _log.info("request", extra={"fields": fields})
