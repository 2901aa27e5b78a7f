"""Commands that run the service."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tileseek.extras import require_extra
from tileseek_service.cli.common import (
    DeviceOption,
    IndexDirectoryOption,
    create_bundle_loader,
    drop_none_values,
    print_line,
    show_progress_bars,
)

_HostOption = Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")]
_PortOption = Annotated[int | None, typer.Option(help="0 selects a free port.", show_default="8000")]


def serve_index(
    index_directory: IndexDirectoryOption,
    host: _HostOption = None,
    port: _PortOption = None,
    device: DeviceOption = "auto",
    wait: Annotated[
        bool, typer.Option("--wait", envvar="TILESEEK_WAIT", help="Start before the index has any tiles.")
    ] = False,
) -> None:
    """Serve an index over HTTP, with a search page. TILESEEK_API_KEY sets a key."""
    require_extra("cpu", "Serving")
    from tileseek.validation import validate_model
    from tileseek_service import server
    from tileseek_service.settings import Settings

    server.run_server(
        validate_model(
            Settings,
            **drop_none_values(index=index_directory, host=host, port=port, device=device, wait=wait),
        )
    )


def get_demo_directory() -> Path:
    from tileseek_train.runtime.cache import get_cache_directory

    return get_cache_directory() / "demo"


def run_demo(
    index_directory: Annotated[
        Path | None,
        typer.Option("--index", metavar="DIR", help="The index directory.", show_default="the cache"),
    ] = None,
    host: _HostOption = None,
    port: _PortOption = None,
    device: DeviceOption = "auto",
    should_serve: Annotated[
        bool, typer.Option("--serve/--no-serve", help="Serve it once it is indexed.")
    ] = True,
) -> None:
    """Index NASA's Blue Marble and serve it."""
    require_extra("cpu", "The demo")
    from tileseek import is_index, update_index
    from tileseek.errors import ImageError
    from tileseek.validation import validate_model
    from tileseek_service import demo, server
    from tileseek_service.settings import Settings

    index_directory = index_directory or get_demo_directory() / "index"
    settings = validate_model(
        Settings, **drop_none_values(index=index_directory, host=host, port=port, device=device)
    )
    image_path = demo.install_imagery(get_demo_directory() / "earth")
    bundle = None if is_index(index_directory) else create_bundle_loader(demo.MODEL)
    with show_progress_bars() as on_progress:
        report = update_index(
            index_directory, image_path, bundle=bundle, device=device, on_progress=on_progress, **demo.TILING
        )
    for failure in report.failed:
        raise ImageError(f"Cannot index {failure.source}: {failure.reason}")

    def print_demo_url(url: str) -> None:
        body = json.dumps({"query": demo.QUERY, "k": 3})
        auth_option = ' -H "Authorization: Bearer $TILESEEK_API_KEY"' if settings.api_key else ""
        print_line(f'The demo is at {url} (Ctrl-C stops it). Open it and search for "{demo.QUERY}", or run:')
        print_line(f"  curl {url}/search/text{auth_option} -H 'Content-Type: application/json' -d '{body}'")

    if should_serve:
        server.run_server(
            settings.model_copy(update=demo.SETTINGS | settings.model_dump(exclude_unset=True)),
            print_demo_url,
        )
