"""The `doctor` command."""

from pathlib import Path
from typing import Annotated

import typer

from tileseek_service.cli.common import DeviceOption, JsonOption, print_json, print_line


def run_doctor(
    index_directory: Annotated[
        Path | None,
        typer.Option(
            "--index",
            envvar="TILESEEK_INDEX",
            metavar="DIR",
            help="An index to check.",
            show_default="the demo's",
        ),
    ] = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Check the installation. With a GPU, compare its encoders, search and filters with the CPU's."""
    from tileseek_service.cli.serve import get_demo_directory
    from tileseek_service.doctor.runner import run_checks

    demo_index = get_demo_directory() / "index"
    results = []
    for result in run_checks(index_directory or (demo_index if demo_index.exists() else None), device):
        results.append(result)
        if not as_json:
            print_line(f"{result.status:8}{result.check:14}{result.detail}")
    is_ok = all(result.status != "failed" for result in results)
    if as_json:
        print_json({"ok": is_ok, "checks": [result._asdict() for result in results]})
    if not is_ok:
        raise typer.Exit(1)
