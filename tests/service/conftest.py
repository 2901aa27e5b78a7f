"""A small index, and in-process servers for it on loopback."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager

import httpx2
import pytest

from tests.support.archives import write_image
from tests.support.service import CAPTIONS, MARKUP_FILE_NAME, SCENE_ORIGINS, TIMEOUT_SECONDS, wait_until
from tileseek import Index, update_index
from tileseek_service.api.search_service import SearchService
from tileseek_service.server import create_server
from tileseek_service.settings import Settings


@pytest.fixture(scope="session")
def imagery_directory(tmp_path_factory):
    """Each of `SCENE_ORIGINS` as twelve tiles of one degree, and two images without coordinates or a date."""
    directory = tmp_path_factory.mktemp("service") / "imagery"
    for seed, (name, (west, north)) in enumerate(SCENE_ORIGINS.items()):
        image_path = write_image(directory / name, seed, (400, 300))
        image_path.with_suffix(".pgw").write_text(f"0.01\n0\n0\n-0.01\n{west + 0.005}\n{north - 0.005}\n")
    for seed, name in enumerate(["plain.png", MARKUP_FILE_NAME], 10):
        write_image(directory / name, seed)
    return directory


@pytest.fixture(scope="session")
def index_directory(imagery_directory, tiny_bundle):
    directory = imagery_directory.with_name("index")
    tiling = {"tile_size": 100, "overlap": 0, "scales": (1,)}
    update_index(directory, imagery_directory, bundle=tiny_bundle, captions=CAPTIONS, **tiling)
    return directory


@pytest.fixture(scope="session")
def index(index_directory):
    with Index.open(index_directory) as index:
        yield index


@contextmanager
def _run_server(ready=True, **settings):
    with (
        closing(SearchService(Settings(**settings))) as service,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        if ready:
            service.start(Index.open(service.settings.index, device=service.settings.device))
        server = create_server(service)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            wait_until(lambda: server.started)
            with httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
                client.service, client.url, client.connections = service, url, server.server_state.connections
                client.listener = listener
                yield client
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@pytest.fixture(scope="session")
def client(index_directory):
    """A client of a shared server with the default settings."""
    with _run_server(index=index_directory) as client:
        yield client


@pytest.fixture
def start_server(index_directory):
    """A function that starts a server with the given settings, and returns its client."""
    with ExitStack() as servers:
        yield lambda **settings: servers.enter_context(_run_server(**{"index": index_directory} | settings))
