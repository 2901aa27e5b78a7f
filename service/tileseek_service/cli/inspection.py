"""Commands that inspect an index."""

from typing import Annotated

import typer

from tileseek_service.cli.common import IndexDirectoryOption, JsonOption, print_json, print_line

_MAX_LISTED_SOURCES = 50


def show_info(
    index_directory: IndexDirectoryOption,
    list_all: Annotated[
        bool, typer.Option("--all", help=f"List every source, not {_MAX_LISTED_SOURCES}.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show an index's model and size, and how each source was rendered."""
    from tileseek import Index

    with Index.open(index_directory) as index:
        summary, roots, sources = index.get_info().model_dump(), index.list_roots(), index.list_sources()
    if as_json:
        print_json(
            summary
            | {"roots": roots, "source_details": [source.model_dump(mode="json") for source in sources]}
        )
        return
    for name, value in summary.items():
        print_line(f"{name.replace('_', ' '):16}{value}")
    for name, location in roots.items():
        print_line(f"{'root':16}{name} at {location}")
    listed_sources = sources if list_all else sources[:_MAX_LISTED_SOURCES]
    for source in listed_sources:
        date = source.datetime.date() if source.datetime else "no date"
        bands = ",".join(map(str, source.rendering.bands))
        print_line(f"{source.source}: {source.width} × {source.height}, {source.tiles:,} tiles, {date}")
        print_line(f"    bands {bands}: {source.rendering.reason}")
    if len(listed_sources) < len(sources):
        print_line(f"{len(sources) - len(listed_sources):,} more sources; --all lists them.")


def verify_integrity(
    index_directory: IndexDirectoryOption,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="First rebuild the FAISS indexes from the stored embeddings.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check an index's database, model and FAISS files."""
    from tileseek import verify_index

    problems = verify_index(index_directory, rebuild=rebuild)
    if as_json:
        print_json({"ok": not problems, "problems": problems})
    else:
        for line in problems or ["No problems were found."]:
            print_line(line)
    if problems:
        raise typer.Exit(1)
