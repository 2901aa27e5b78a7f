"""Commands that modify an index."""

import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tileseek.errors import InvalidRequestError, StoreError
from tileseek.extras import require_extra
from tileseek_service.cli.common import (
    EXIT_PARTIAL_FAILURE,
    MODEL_HELP,
    DeviceOption,
    IndexDirectoryOption,
    JsonOption,
    create_bundle_loader,
    drop_none_values,
    parse_numbers,
    print_json,
    print_line,
    show_progress_bars,
)

if TYPE_CHECKING:
    from tileseek.ingest.report import FailedSource, Report

_log = logging.getLogger(__name__)


def index_sources(
    index_directory: IndexDirectoryOption,
    sources: Annotated[
        list[str] | None, typer.Argument(help="Directories, files, STAC documents, or http(s) and s3 URLs.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"{MODEL_HELP} A new index defaults to remoteclip.")
    ] = None,
    captions: Annotated[
        Path | None,
        typer.Option(help="The captions for image-to-text search: a dataset file, or one caption per line."),
    ] = None,
    captions_split: Annotated[str | None, typer.Option(help="Use only this split of the dataset.")] = None,
    tile_size: Annotated[
        int | None, typer.Option(metavar="PX", help="In source pixels.", show_default="224")
    ] = None,
    overlap: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="Overlap of adjacent tiles.", show_default="0.25")
    ] = None,
    scales: Annotated[
        str | None, typer.Option(help="Multiples of the tile size.", show_default="1,2,4")
    ] = None,
    bands: Annotated[
        str | None, typer.Option(help="Red, green and blue, such as 3,2,1; one band; or auto.")
    ] = None,
    stretch: Annotated[
        str | None, typer.Option(help="auto, none, percentiles such as 2%,98%, or values such as 0,3000.")
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Remove the sources that no longer exist.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep running, and index new and changed files.")
    ] = False,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between scans, with --watch.")] = 3.0,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Read and encode on a Ray cluster: auto, or its head's HOST:PORT."
        ),
    ] = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Create or update an index. It stores its sources, model and options for later runs."""
    require_extra("cpu", "Indexing")
    from tileseek import is_index, update_index, watch_index

    options = drop_none_values(
        tile_size=tile_size, overlap=overlap, scales=parse_numbers(scales, int, "--scales"), stretch=stretch
    )
    if bands is not None:
        options["bands"] = None if bands.lower() == "auto" else parse_numbers(bands, int, "--bands")
    options |= {
        "captions": _read_captions(captions, captions_split),
        "bundle": None if model is None and is_index(index_directory) else create_bundle_loader(model),
        "prune": prune,
        "device": device,
        "ray": ray,
    }
    stdout = sys.stdout
    if ray:
        sys.stdout = sys.stderr  # Ray prints worker failures to stdout until the process exits.
    with show_progress_bars() as on_progress:
        options["on_progress"] = on_progress
        for report in (
            watch_index(index_directory, sources or (), interval=interval, **options) if watch else ()
        ):
            with redirect_stdout(stdout):
                _print_report(report, as_json)
        report = update_index(index_directory, sources or (), **options)
    with redirect_stdout(stdout):
        _print_report(report, as_json)
    if report.failed:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)
    if not report.tiles:
        _log.warning("No imagery was found, so the index is empty.")


def remove_from_index(
    index_directory: IndexDirectoryOption,
    sources: Annotated[
        list[str], typer.Argument(help="Paths, URLs, directories, or source names from results.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Remove sources from an index. Updates skip them until they are passed to `index` again."""
    from tileseek import remove_sources

    _print_report(remove_sources(index_directory, sources), as_json)


def repoint_index_root(
    index_directory: IndexDirectoryOption,
    root: Annotated[str, typer.Argument(help="The root's name, as `tileseek info` shows it.")],
    location: Annotated[str, typer.Argument(help="The root's new path or URL.")],
) -> None:
    """Update the location of a moved imagery directory, without re-encoding."""
    from tileseek import repoint_root

    repoint_root(index_directory, root, location)


def publish_copy(
    index_directory: IndexDirectoryOption,
    target: Annotated[Path, typer.Argument(help="An empty directory, or a previously published copy.")],
) -> None:
    """Create or update a read-only copy of an index, for replicas to serve."""
    from tileseek import publish_index

    print_line(f"Published {publish_index(index_directory, target):,} tiles at {target}.")


def migrate_model(
    index_directory: IndexDirectoryOption,
    model: Annotated[str | None, typer.Option(help=MODEL_HELP)] = None,
    rollback: Annotated[bool, typer.Option("--rollback", help="Return to the previous model.")] = False,
    discard: Annotated[
        bool, typer.Option("--discard", help="Delete the previous generation and any unfinished one.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Switch even if sources are unreadable.")] = False,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Change an index's model while it is being searched. Run it again to resume."""
    if (model is not None) + rollback + discard != 1:
        raise InvalidRequestError("Give one of --model, --rollback and --discard.")
    require_extra("cpu", "Migrating")
    from tileseek.maintenance.migration import discard_generations, migrate_index, roll_back

    with show_progress_bars() as on_progress:
        if discard:
            result = discard_generations(index_directory)
        elif rollback:
            result = roll_back(index_directory, force=force, device=device, on_progress=on_progress)
        else:
            result = migrate_index(
                index_directory,
                create_bundle_loader(model),
                force=force,
                device=device,
                on_progress=on_progress,
            )
    if as_json:
        print_json(result.model_dump())
    else:
        _print_failures(result.failed)
        print_line(
            f"The index {'now' if result.switched else 'still'} uses {result.model}, with {result.tiles:,} tiles."
        )
    if result.failed and not result.switched:
        raise StoreError(
            f"The model was not switched: {len(result.failed)} of the sources cannot be read. Restore them or "
            "`tileseek remove` them and run this again, or pass --force to continue without them."
        )
    if result.failed:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)


def _read_captions(file: Path | None, split: str | None) -> list[str] | None:
    if file is None:
        if split is not None:
            raise InvalidRequestError("--captions-split needs --captions.")
        return None
    from tileseek.captions.reader import read_captions

    return read_captions(file, split)


def _print_report(report: Report, as_json: bool) -> None:
    if as_json:
        print_json(report.model_dump())
        return
    _print_failures(report.failed)
    counts = report.model_dump(exclude={"tiles"}) | {"failed": len(report.failed)}
    changes = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    print_line(f"Sources: {changes or 'none'}. The index has {report.tiles:,} tiles.")


def _print_failures(failures: Sequence[FailedSource]) -> None:
    for failure in failures:
        print_line(f"Failed: {failure.source}: {failure.reason}")
