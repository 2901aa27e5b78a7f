"""Cancellation of a request whose client has disconnected."""

import asyncio

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

DISCONNECT_SCOPE_KEY = "tileseek.disconnected"
"""Holds a future that `LimitedHttpProtocol` resolves if the connection closes before the response is complete."""

_CLIENT_CLOSED_REQUEST = 499  # The status that nginx logs for this case.


class DisconnectMiddleware:
    """Cancels the request's task, which cancels its job in a `WorkQueue`.

    Waiting for ASGI's `http.disconnect` message instead would take a second task for each request.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        disconnected: asyncio.Future[None] | None = scope.get(DISCONNECT_SCOPE_KEY)
        task = asyncio.current_task()
        if disconnected is None or task is None:
            return await self._app(scope, receive, send)

        def cancel_task(_: object) -> None:
            task.cancel()

        disconnected.add_done_callback(cancel_task)
        try:
            return await self._app(scope, receive, send)
        except asyncio.CancelledError:
            if not disconnected.done() or task.uncancel():  # The server is shutting down.
                raise
            # Only the metrics and the access log see this response.
            return await Response(status_code=_CLIENT_CLOSED_REQUEST)(scope, receive, send)
        finally:
            disconnected.remove_done_callback(cancel_task)
