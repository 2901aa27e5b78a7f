"""The `tileseek` command."""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated

import typer

from tileseek.errors import InvalidRequestError, TileseekError
from tileseek_service.cli import doctor, export, index, inspection, search, serve, training
from tileseek_service.cli.common import print_line

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

app.command("index")(index.index_sources)
app.command("search")(search.search_index)
app.command("serve")(serve.serve_index)
app.command("demo")(serve.run_demo)
app.command("info")(inspection.show_info)
app.command("verify")(inspection.verify_integrity)
app.command("doctor")(doctor.run_doctor)
app.command("remove")(index.remove_from_index)
app.command("repoint")(index.repoint_index_root)
app.command("migrate")(index.migrate_model)
app.command("publish")(index.publish_copy)
app.command("train")(training.train_model)
app.command("evaluate")(training.evaluate_model)
app.command("audit")(training.audit_dataset)
app.command("regions")(training.preview_regions)
app.command("export")(export.export_model)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_line(f"tileseek {version('tileseek')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Search satellite and aerial imagery by text and by image."""


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            print_line(line, err=True)


def main() -> None:
    # After a matrix product, idle OpenBLAS threads busy-wait on the cores that the encoder needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Skips the garbage collections of interpreter shutdown, a tenth of the time of a cold search.
    # Commands close their files and connections explicitly.
    atexit.register(gc.freeze)
    for package in ("tileseek", "tileseek_train", "tileseek_service"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [_StderrHandler()], False
    try:
        app()
    except (TileseekError, OSError) as error:
        logging.getLogger(__name__).error("Error: %s", error)
        sys.exit(2 if isinstance(error, InvalidRequestError) else 1)
