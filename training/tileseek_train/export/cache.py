"""Resolution of a MODEL argument to a bundle, which is exported on demand and cached.

The export runs in a subprocess: torch is slow to import, and its OpenMP runtime can conflict with that of FAISS.
"""

import hashlib
import json
import logging
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from tileseek.checksums import compute_sha256
from tileseek.encoders.bundle import FORMAT, Bundle, Precision, is_bundle
from tileseek.errors import ModelError
from tileseek.extras import require_extra
from tileseek.files import check_empty_directory, delete_partials, delete_path, write_atomically
from tileseek.processes import exit_with_parent
from tileseek_train.models.weights import (
    SPEC_FILE,
    Weights,
    needs_open_clip,
    resolve_default_weights,
    resolve_weights,
)
from tileseek_train.runtime.cache import get_cache_directory

DEFAULT_PRECISIONS: tuple[Precision, ...] = ("int8", "fp16")

_EXPORT_REVISION = 3
"""Part of the cache key. Increment it when the exported graphs change."""

_log = logging.getLogger(__name__)


def get_or_export_bundle(model: str | None, precisions: Sequence[Precision] = DEFAULT_PRECISIONS) -> Bundle:
    """Open `model` if it is a bundle, or else return its cached export. None selects the default model."""
    if model is not None and is_bundle(Path(model)):
        return Bundle.open(model)
    require_extra("train", "Exporting a model (not needed if --model is a bundle)")
    weights = resolve_default_weights() if model is None else _resolve_weights_without_torch(model)
    spec = weights.architecture or weights.file.with_name(SPEC_FILE).read_text(encoding="utf-8")
    key = json.dumps(
        [
            _get_cached_sha256(weights.file),
            spec,
            weights.name,
            sorted(set(precisions)),
            FORMAT,
            _EXPORT_REVISION,
        ]
    )
    directory = get_cache_directory() / "bundles" / hashlib.sha256(key.encode()).hexdigest()[:24]
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        try:
            return _open_cached_bundle(directory)
        except ModelError:  # Missing, incomplete or corrupt.
            delete_path(directory)
            delete_partials(directory)
        _log.info("Exporting %s to ONNX. The result is cached in %s", weights.name, directory.parent)
        _run_in_subprocess(_import_and_write_bundle, weights, directory, precisions)
        return _open_cached_bundle(directory)


def _open_cached_bundle(directory: Path) -> Bundle:
    bundle = replace(Bundle.open(directory, "update"), cached=True)
    bundle.verify()
    return bundle


def export_model(model: str, directory: Path, precisions: Sequence[Precision] = DEFAULT_PRECISIONS) -> Bundle:
    """Export `model` to a new bundle at `directory`. If `model` is a bundle, copy its graphs for `precisions`."""
    check_empty_directory(directory)
    directory = directory.resolve()
    if is_bundle(Path(model)):
        bundle = Bundle.open(model)
        if missing := set(precisions) - set(bundle.manifest.precisions):
            raise ModelError(
                f"{model} is a bundle without {', '.join(sorted(missing))} graphs; export its source model, "
                f"{bundle.manifest.model}."
            )
        return bundle.copy_to(directory, precisions)
    require_extra("train", "Exporting a model")
    _run_in_subprocess(_import_and_write_bundle, _resolve_weights_without_torch(model), directory, precisions)
    return Bundle.open(directory)


def _get_cached_sha256(file: Path) -> str:
    """Return the SHA-256 of `file`, cached by its stat signature so that a new index does not reread it."""
    stat = file.stat()
    signature = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    cache_file = get_cache_directory() / "hashes" / "-".join(map(str, signature))
    if not cache_file.is_file():
        with write_atomically(cache_file) as temporary_path:
            temporary_path.write_text(compute_sha256(file), encoding="ascii")
    return cache_file.read_text(encoding="ascii")


def _resolve_weights_without_torch(model: str) -> Weights:
    return _run_in_subprocess(resolve_weights, model) if needs_open_clip(model) else resolve_weights(model)


def _import_and_write_bundle(weights: Weights, directory: Path, precisions: Sequence[Precision]) -> None:
    from tileseek_train.export.exporter import write_bundle

    write_bundle(weights, directory, list(dict.fromkeys(precisions)))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        exit_with_parent(parent.sentinel)


def _run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent) as pool:
            return pool.submit(function, *arguments).result()
    except BrokenProcessPool as error:
        raise ModelError("The export process was killed, probably because it ran out of memory.") from error
