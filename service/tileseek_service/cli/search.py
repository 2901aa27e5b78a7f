"""The `search` command."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tileseek.errors import InvalidRequestError
from tileseek_service.cli.common import (
    DeviceOption,
    IndexDirectoryOption,
    JsonOption,
    drop_none_values,
    parse_numbers,
    print_json,
    print_line,
)

_log = logging.getLogger(__name__)


def search_index(
    index_directory: IndexDirectoryOption,
    text: Annotated[str | None, typer.Argument(help="The text query.")] = None,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="Search with an image instead.")] = None,
    target: Annotated[
        Literal["captions", "tiles"], typer.Option(help="The gallery that --image searches.")
    ] = "captions",
    k: Annotated[int, typer.Option("-k", help="The number of results.")] = 10,
    alpha: Annotated[
        float | None, typer.Option(help="The global score's weight; defaults to the model's.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Score every tile.")] = False,
    min_score: Annotated[float | None, typer.Option(help="Exclude results with a lower score.")] = None,
    bbox: Annotated[
        str | None, typer.Option(metavar="W,S,E,N", help="Only tiles that intersect this box.")
    ] = None,
    intersects: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", exists=True, dir_okay=False, help="Only tiles that intersect this GeoJSON."
        ),
    ] = None,
    datetime: Annotated[str | None, typer.Option(help="A day, or an interval such as 2024-01-01/..")] = None,
    distinct: Annotated[
        bool, typer.Option(help="Exclude tiles that mostly overlap a higher-ranked hit.")
    ] = True,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    geojson: Annotated[bool, typer.Option("--geojson", help="Print the tiles as GeoJSON.")] = False,
) -> None:
    """Search tiles by text, or captions or similar tiles by image."""
    if (text is None) == (image is None):
        raise InvalidRequestError("Give either a text or --image.")
    if geojson and image and target == "captions":
        raise InvalidRequestError("Captions have no footprints; --geojson needs --target tiles.")
    from tileseek import Index, to_geojson

    options = drop_none_values(
        alpha=alpha, exact=exact, min_score=min_score, datetime=datetime, distinct=distinct
    )
    options |= drop_none_values(
        bbox=parse_numbers(bbox, float, "--bbox"), intersects=intersects and _read_geojson(intersects)
    )
    with Index.open(index_directory, device=device) as index:
        results: Any = (
            index.search_image(image, k, target=target, **options)
            if image
            else index.search_text(text or "", k, **options)
        )
    if results.truncated:
        _log.warning("The query exceeds the model's context length and was truncated.")
    if results.undated:
        _log.warning("%s tiles have no date, so the date filter excludes them.", f"{results.undated:,}")
    if geojson or as_json:
        print_json(to_geojson(results) if geojson else results.to_response().model_dump(mode="json"))
        return
    for hit in results:
        print_line(f"{hit.score:.3f}  {_format_hit(hit)}")
    if not results:
        _log.info("Nothing was found.")


def _read_geojson(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{file} is not GeoJSON: {error}") from None


def _format_hit(hit: Any) -> str:
    if hasattr(hit, "text"):
        return str(hit.text)
    parts = [hit.source, "window " + ",".join(map(str, hit.window))]
    if hit.bbox:
        parts.append("bbox " + ",".join(f"{degrees:.5f}" for degrees in hit.bbox))
    if hit.datetime:
        parts.append(hit.datetime.date().isoformat())
    if not hit.available:
        parts.append("(source missing)")
    return "  ".join(parts)
