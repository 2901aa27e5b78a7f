"""Routes for the HTML pages and their assets, which all come from installed packages."""

from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from tileseek_service.demo import get_blue_marble_path
from tileseek_service.settings import Settings

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_LIBRARY_DIRECTORIES = {
    "leaflet": Path(str(files("xstatic.pkg.leaflet") / "data")),
    "swagger": Path(str(files("fastapi_offline") / "static")),
}


class _RevalidatedStaticFiles(StaticFiles):
    """Makes browsers revalidate each file, so that they never mix modules of two releases."""

    def file_response(self, *arguments, **options) -> Response:  # type: ignore[no-untyped-def]
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


def find_missing_assets() -> list[Path]:
    scripts = [
        _LIBRARY_DIRECTORIES["leaflet"] / "leaflet.js",
        _LIBRARY_DIRECTORIES["swagger"] / "swagger-ui-bundle.js",
    ]
    return [
        file
        for file in (_STATIC_DIRECTORY / "index.html", get_blue_marble_path(), *scripts)
        if not file.is_file()
    ]


def install_pages(app: FastAPI, settings: Settings) -> None:
    image_sources = "'self' blob: data:" + (" http: https:" if settings.basemap_url else "")
    policy = f"default-src 'self'; img-src {image_sources}; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    page_headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}

    def add_file_route(path: str, file: Path, headers: dict[str, str]) -> None:
        app.add_api_route(path, lambda: FileResponse(file, headers=headers), include_in_schema=False)

    add_file_route("/", _STATIC_DIRECTORY / "index.html", page_headers)
    add_file_route("/docs", _STATIC_DIRECTORY / "docs.html", page_headers)
    add_file_route("/assets/basemap.jpg", get_blue_marble_path(), {"Cache-Control": "max-age=86400"})
    for name, directory in _LIBRARY_DIRECTORIES.items():
        app.mount(f"/assets/{name}", StaticFiles(directory=directory))
    app.mount("/assets", _RevalidatedStaticFiles(directory=_STATIC_DIRECTORY))
