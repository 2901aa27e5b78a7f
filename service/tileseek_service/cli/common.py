"""Options and output that several commands share."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tileseek.errors import InvalidRequestError
from tileseek.hardware import Device
from tileseek_service.terminal import escape_control_characters

if TYPE_CHECKING:
    from tileseek.encoders.bundle import Bundle
    from tileseek.ingest.report import OnProgress, Progress

EXIT_PARTIAL_FAILURE = 3
MODEL_HELP = (
    "A preset (clip, remoteclip, georsclip), an open_clip architecture/tag, a training run or a bundle."
)

IndexDirectoryOption = Annotated[
    Path, typer.Option("--index", envvar="TILESEEK_INDEX", metavar="DIR", help="The index directory.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DeviceOption = Annotated[
    Device, typer.Option("--device", envvar="TILESEEK_DEVICE", help="The device that runs the model.")
]


def parse_numbers[Number: (int, float)](
    text: str | None, number_type: type[Number], option: str
) -> tuple[Number, ...] | None:
    try:
        return None if text is None else tuple(number_type(part) for part in text.split(","))
    except ValueError:
        raise InvalidRequestError(f"{option} takes numbers separated by commas, not {text!r}.") from None


def drop_none_values(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def create_bundle_loader(model: str | None) -> Callable[[], Bundle]:
    """Return a function that exports `model`, so that the export runs only after the other arguments are validated."""

    def load_bundle() -> Bundle:
        from tileseek_train.export.cache import get_or_export_bundle

        return get_or_export_bundle(model)

    return load_bundle


def print_line(text: str, *, err: bool = False) -> None:
    """Print `text` with control characters escaped, since file names and captions are untrusted."""
    typer.echo(escape_control_characters(text), err=err)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value))


@contextmanager
def show_progress_bars() -> Iterator[OnProgress]:
    """Yield a callback that draws a progress bar on standard error while a stage is incomplete."""
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[tiles]}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )

    def update_bars(event: Progress) -> None:
        if not bars.task_ids and event.done < event.total:
            bars.add_task(f"Encoding {event.subject}", total=event.total, tiles="")
            bars.start()
        for task in bars.task_ids:
            bars.update(task, completed=event.done, tiles=f"{event.tiles:,} tiles" if event.tiles else "")
            if event.done == event.total:
                bars.stop()
                bars.remove_task(task)

    try:
        yield update_bars
    finally:
        if bars.task_ids:
            bars.stop()
