"""Runs all checks in dependency order."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import tileseek
from tileseek.errors import NotFoundError
from tileseek.hardware import Device
from tileseek_service.doctor import installation
from tileseek_service.doctor.results import CheckOutcome, CheckResult, run_check

if TYPE_CHECKING:
    from tileseek import Index

_NO_INDEX_HINT = "pass one with --index, or create the demo's with `tileseek demo --no-serve`"


def run_checks(index_directory: Path | None, device: Device) -> Iterator[CheckResult]:
    results = [run_check(name, check) for name, check in installation.CHECKS.items()]
    yield from results
    if any(result.status == "failed" for result in results):
        return
    from tileseek_service.doctor import devices

    yield (gpu_result := run_check("gpu", lambda: _check_gpu(device)))
    if gpu_result.status == "ok":
        yield run_check("gpu faiss", devices.check_faiss_indexes)
    if index_directory is None:
        yield CheckResult("index", "note", f"no model was run, since there is no index; {_NO_INDEX_HINT}")
        return
    with ExitStack() as resources:

        @cache
        def open_index(index_device: Device) -> Index:
            credentials = os.environ.get("TILESEEK_CREDENTIALS") or None
            return resources.enter_context(
                tileseek.Index.open(index_directory, device=index_device, credentials=credentials)
            )

        yield (index_result := run_check("index", lambda: _check_index(open_index("cpu"), index_directory)))
        if gpu_result.status == "ok" and index_result.status != "failed":
            yield run_check(
                "gpu encoders", lambda: devices.check_encoders(open_index("cpu"), open_index("cuda"))
            )
            yield run_check("gpu search", lambda: devices.check_search(open_index("cpu"), open_index("cuda")))


def _check_gpu(device: Device) -> CheckOutcome:
    from tileseek.encoders.runtime import find_cuda_problem

    if device == "cpu":
        return CheckOutcome("note", "not checked, since the device is set to cpu")
    if problem := find_cuda_problem():
        return CheckOutcome("failed" if device == "cuda" else "note", f"no GPU is usable: {problem}")
    return CheckOutcome("ok", "the driver reports a GPU")


def _check_index(index: Index, index_directory: Path) -> CheckOutcome:
    """Verify the checksums, search by text, and search captions with the top hit's thumbnail, on the CPU."""
    from tileseek.maintenance.verification import verify_checksums

    if problems := verify_checksums(index_directory):
        return CheckOutcome("failed", " ".join(problems))
    info, hits = index.get_info(), index.search_text("an aerial photograph", 1)
    if not hits:
        return CheckOutcome("note", f"{index_directory} has no tiles")
    try:
        index.search_image(index.thumbnail(hits[0].id))
    except NotFoundError as error:
        return CheckOutcome("failed", f"{error} If the imagery has moved, see `tileseek repoint`.")
    return CheckOutcome(
        "ok", f"{index_directory}: {info.tiles:,} tiles, {info.model}; text, image and thumbnail work"
    )
