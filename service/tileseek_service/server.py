"""The server process: its socket, startup and shutdown."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ipaddress import ip_address

import uvicorn

from tileseek import Index
from tileseek.errors import StoreError, TileseekError
from tileseek_service import logs
from tileseek_service.api.app import create_app
from tileseek_service.api.protocol import LimitedHttpProtocol
from tileseek_service.api.search_service import SearchService
from tileseek_service.settings import Settings

_log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_SECONDS = 20
_POLL_INTERVAL_SECONDS = 0.5
_STARTUP_LOG_FIELDS = {"tiles", "model", "precision", "encoder_device", "faiss_device"}


def create_server(service: SearchService) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service),
        http=LimitedHttpProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def run_server(settings: Settings, on_ready: Callable[[str], None] | None = None) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in flight. `on_ready` receives the base URL."""
    logs.configure_logging(settings.log_format)
    with (
        closing(SearchService(settings)) as service,
        _bind_socket(settings) as listener,
        ThreadPoolExecutor(1) as executor,
    ):
        server = create_server(service)

        def start_service() -> None:
            index = (
                _wait_for_tiles(settings, lambda: server.should_exit)
                if settings.wait
                else _open_index(settings)
            )
            if index is None:
                return
            service.start(index)
            listener.listen(server.config.backlog)
            url = _log_startup(service, listener)
            if on_ready:
                on_ready(url)

        def request_shutdown(*_: object) -> None:
            server.should_exit = True

        startup = executor.submit(start_service)
        startup.add_done_callback(lambda future: request_shutdown() if future.exception() else None)
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has stopped, which would turn a clean stop into a failure.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, request_shutdown)
        if not settings.wait:
            startup.result()
        try:
            server.run([listener])
        finally:
            request_shutdown()
        startup.result()
    _log.info("Stopped")


def _bind_socket(settings: Settings) -> socket.socket:
    """Bind without listening, so that a port conflict fails early and clients are refused until startup ends."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # Naming the protocol makes asyncio's own loop set TCP_NODELAY on each connection, as uvloop always does.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise TileseekError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Choose another with --port."
        ) from error
    return listener


def _open_index(settings: Settings) -> Index:
    return Index.open(settings.index, device=settings.device, credentials=settings.credentials)


def _wait_for_tiles(settings: Settings, is_stopping: Callable[[], bool]) -> Index | None:
    """Return the open index once it has tiles, or None on shutdown. An empty index stays open between polls."""
    index, logged_reason = None, None
    while not is_stopping():
        try:
            index = index or _open_index(settings)
            if index.get_info().tiles:
                return index
            reason = "It has no tiles yet."
        except StoreError as error:
            if index:
                index.close()
            index, reason = None, str(error)
        if reason != logged_reason:
            _log.info("Waiting for the index. %s", logged_reason := reason)
        time.sleep(_POLL_INTERVAL_SECONDS)
    if index:
        index.close()
    return None


def _log_startup(service: SearchService, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    _log.info(
        "Serving at %s",
        url,
        extra={"fields": service.index.get_info().model_dump(include=_STARTUP_LOG_FIELDS)},
    )
    if not service.settings.api_key and not ip_address(host).is_loopback:
        _log.warning(
            "TILESEEK_API_KEY is not set, so any client that reaches this port can read the imagery."
        )
    return url
