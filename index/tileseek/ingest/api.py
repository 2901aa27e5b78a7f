"""Creating an index and keeping it current: the entry points."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tileseek.errors import StoreError
from tileseek.extras import require_extra
from tileseek.hardware import Device
from tileseek.imports import import_lock
from tileseek.ingest.batching import encode_sources
from tileseek.ingest.captions import deduplicate_captions
from tileseek.ingest.debouncer import ChangeDebouncer
from tileseek.ingest.pipeline import EncodeFunction
from tileseek.ingest.preparation import BundleArgument, LocationArguments, prepare_index
from tileseek.ingest.report import OnProgress, Report
from tileseek.ingest.update import Updater

_log = logging.getLogger(__name__)


def update_index(
    directory: Path | str,
    sources: LocationArguments = (),
    *,
    bundle: BundleArgument | None = None,
    captions: Iterable[str] | None = None,
    prune: bool = False,
    device: Device = "auto",
    ray: str | None = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Report:
    """Create an index, or update it from `sources` and all sources that were named before.

    `options` are the fields of `ReadOptions`, and apply to `sources`. `captions` replace the index's captions. `ray` is
    the address of a cluster that reads and encodes.
    """
    texts = None if captions is None else deduplicate_captions(captions)
    with _open_updater(directory, sources, bundle, device, ray, on_progress, options) as updater:
        return updater.run(prune=prune, captions=texts)


def watch_index(
    directory: Path | str,
    sources: LocationArguments = (),
    *,
    interval: float = 3.0,
    bundle: BundleArgument | None = None,
    captions: Iterable[str] | None = None,
    prune: bool = False,
    device: Device = "auto",
    ray: str | None = None,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Iterator[Report]:
    """Run `update_index` every `interval` seconds. Yield the first report, and then each one that has changes."""
    texts = None if captions is None else deduplicate_captions(captions)
    debouncer = ChangeDebouncer(interval)
    previous: Report | None = None
    with _open_updater(directory, sources, bundle, device, ray, on_progress, options) as updater:
        while True:
            try:
                report = updater.run(prune=prune, captions=texts, debouncer=debouncer)
            except StoreError as error:  # Such as a full disk, which an operator can fix.
                _log.error("%s", error)
            else:
                if previous is None or _has_changes(report, previous):
                    yield report
                previous, texts = report, None
            time.sleep(interval)


def _has_changes(report: Report, previous: Report) -> bool:
    previous_failures = {(failure.source, failure.reason) for failure in previous.failed}
    has_new_failure = any(
        (failure.source, failure.reason) not in previous_failures for failure in report.failed
    )
    return (
        has_new_failure
        or report.missing != previous.missing
        or any((report.added, report.updated, report.moved, report.removed))
    )


@contextmanager
def _open_updater(
    directory: Path | str,
    sources: LocationArguments,
    bundle: BundleArgument | None,
    device: Device,
    ray: str | None,
    on_progress: OnProgress | None,
    options: dict[str, Any],
) -> Iterator[Updater]:
    encode = _create_encode_function(ray, device)
    with prepare_index(Path(directory), sources, bundle, options) as store:
        yield Updater(store, device, on_progress, encode)


def _create_encode_function(ray: str | None, device: Device) -> EncodeFunction:
    if ray is None:
        return encode_sources
    require_extra("ray", "Indexing on a cluster")
    with import_lock:
        from tileseek.ingest.ray_backend import RayBackend

    return RayBackend(ray, device).encode_sources
