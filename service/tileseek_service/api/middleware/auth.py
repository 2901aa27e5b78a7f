"""Access control: a bearer token if `api_key` is set, and otherwise checks of the host and the origin."""

import hmac
from ipaddress import ip_address

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tileseek_service.api.errors import create_error_response
from tileseek_service.settings import Settings

_PUBLIC_PATHS = {"/", "/docs", "/openapi.json", "/healthz", "/readyz"}
_PUBLIC_PREFIX = "/assets/"
_SECURITY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class AuthMiddleware:
    """Checks each request to a non-public path before its body is read."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._api_key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self._allowed_hosts = {"localhost", settings.host.lower(), *settings.allowed_hosts}
        self._allowed_origins = set(settings.cors_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        return await (self._check_access(scope) or self._app)(scope, receive, send_with_headers)

    def _check_access(self, scope: Scope) -> Response | None:
        """Return the error response for a rejected request, or None for an allowed one."""
        if scope["path"] in _PUBLIC_PATHS or scope["path"].startswith(_PUBLIC_PREFIX):
            return None
        headers = Headers(scope=scope)
        if self._api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._api_key):
                return None
            detail = "The API key is missing or invalid; send it as `Authorization: Bearer KEY`."
            return create_error_response(401, detail, {"WWW-Authenticate": "Bearer"})
        if not self._is_allowed_host(headers.get("host", "localhost")):
            return create_error_response(
                403,
                "Without an API key, the service accepts only localhost and IP addresses as Host. "
                "Set TILESEEK_API_KEY, or add this host's name to TILESEEK_ALLOWED_HOSTS.",
            )
        if self._is_cross_site(scope["method"], headers):
            return create_error_response(
                403, "Another web site may call this service only if it is in TILESEEK_CORS_ORIGINS."
            )
        return None

    def _is_allowed_host(self, host: str) -> bool:
        """Prevent DNS rebinding, which makes another site same-origin. It needs a name, so IP addresses are safe."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
        if name in self._allowed_hosts or "*" in self._allowed_hosts or name.endswith(".localhost"):
            return True
        try:
            ip_address(name)
        except ValueError:
            return False
        return True

    def _is_cross_site(self, method: str, headers: Headers) -> bool:
        origin, fetch_site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin in self._allowed_origins or (origin and "*" in self._allowed_origins):
            return False
        if fetch_site is None:  # Browsers send that header only to localhost and over https.
            return origin is not None and origin.partition("://")[2] != headers.get("host")
        is_navigation = method == "GET" and headers.get("sec-fetch-dest") == "document"
        return fetch_site not in ("same-origin", "none") and not is_navigation
