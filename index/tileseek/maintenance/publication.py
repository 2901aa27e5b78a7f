"""Publishing an index as immutable files, which any number of replicas can serve."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tileseek.encoders.bundle import ID_PATTERN
from tileseek.errors import InvalidRequestError, StoreError
from tileseek.files import delete_partials, delete_path, delete_unused, write_atomically
from tileseek.store.bundles import install_bundle
from tileseek.store.database import Store
from tileseek.store.embeddings import GALLERIES
from tileseek.store.layout import (
    BUNDLES,
    EDITIONS,
    POINTER,
    SEGMENTS,
    contains_only,
    translate_storage_errors,
)
from tileseek.store.segments import SegmentRecord
from tileseek.store.upgrades.runner import is_current_format
from tileseek.vector_index.builder import refresh_segments
from tileseek.vector_index.segment import (
    NAME_PATTERN,
    compute_segment_checksum,
    get_segment_directory,
    is_segment_intact,
)

_NAME_PATTERNS = {EDITIONS: r"[0-9a-f]{15}\.sqlite", BUNDLES: ID_PATTERN, SEGMENTS: NAME_PATTERN}


def publish_index(folder: Path | str, target: Path | str) -> int:
    """Make `target` a read-only copy of the live generation of the index at `folder`, and return its tile count.

    The copy has no credentials. It switches atomically, when its pointer file is replaced. The previous edition is kept
    for searches in progress, unless it has format 1, which may contain credentials.
    """
    target = Path(target)
    if not (target / POINTER).is_file() and not contains_only(target, _NAME_PATTERNS):
        raise InvalidRequestError(
            f"{target} is neither a published copy nor an empty directory; name another."
        )
    with Store(folder) as store, translate_storage_errors(target):
        with store.begin_read() as transaction:
            live = transaction.generations.get_live()
        refresh_segments(store, live, "compact")
        for name in _NAME_PATTERNS:
            (target / name).mkdir(parents=True, exist_ok=True)
        with FileLock(target / ".lock"), store.create_lock("faiss"):
            names, tile_count = _write_edition(store, target)
            previous_names = _read_previous_names(target)
            delete_partials(target / POINTER)
            with write_atomically(target / POINTER) as temporary:
                temporary.write_text("\n".join(names) + "\n", "utf-8")
            for name, pattern in _NAME_PATTERNS.items():
                delete_unused(target / name, pattern, names + previous_names)
    return tile_count


def _read_previous_names(target: Path) -> list[str]:
    """The files of the current edition that remain after the switch."""
    with suppress(FileNotFoundError):
        edition, *names = (target / POINTER).read_text("utf-8").split() or [""]
        return [edition, *names] if is_current_format(target / EDITIONS / edition) else names
    return []


def _write_edition(store: Store, target: Path) -> tuple[list[str], int]:
    """Return the names of the new edition's database, bundle and segments, and its tile count."""
    edition = f"{secrets.randbits(60):015x}.sqlite"
    with store.begin_read() as transaction:
        live = transaction.generations.get_live()
        bundle_name = install_bundle(target, store.open_bundle(live.bundle))
        records = list(
            filter(None, (transaction.segments.read_record(live.id, gallery) for gallery in GALLERIES))
        )
        for record in records:
            _copy_segment(store.directory, target, record)
        with write_atomically(target / EDITIONS / edition) as temporary:
            transaction.export_live_generation(temporary, bundle_name)
        return [edition, bundle_name, *(record.name for record in records)], transaction.sources.count_totals(
            live.id
        ).tiles


def _copy_segment(index_directory: Path, target: Path, record: SegmentRecord) -> None:
    if is_segment_intact(target, record, "update"):
        return
    destination = get_segment_directory(target, record.name)
    with write_atomically(destination) as temporary:
        shutil.copytree(
            get_segment_directory(index_directory, record.name),
            temporary,
            ignore=shutil.ignore_patterns(".*"),
        )
        if compute_segment_checksum(temporary, "update") != record.checksum:
            raise StoreError(
                f"The checksum of {destination} differs from {record.checksum}. Run `tileseek verify --rebuild`."
            )
        delete_path(destination)
