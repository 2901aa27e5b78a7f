"""Whether a stored source's files still exist, and still have the content that was encoded."""

import os
from functools import lru_cache

from tileseek.errors import NotFoundError
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.raster.vrt import is_vrt
from tileseek.sources.digests import compute_digests
from tileseek.sources.spec import SourceSpec
from tileseek.storage import backend
from tileseek.storage.base import get_size
from tileseek.storage.credentials import Credentials
from tileseek.storage.local import is_network_mount
from tileseek.storage.locations import is_url, resolve_reference
from tileseek.storage.redaction import format_error
from tileseek.store.sources import SourceVersion, StoredSource


def is_available(source: StoredSource) -> bool:
    """Local files are checked now. For URLs and network mounts, which could block a search, the last update decides."""
    version = source.version
    paths = _list_rendered_files(version)
    if any(map(is_url, paths)) or (version.mount and is_network_mount(version.mount)):
        return not source.missing
    return all(os.access(path, os.F_OK) for path in paths)


def check_unchanged(source: StoredSource, credentials: Credentials) -> None:
    """Raise `NotFoundError` if a file whose pixels are shown is missing, or differs from the indexed one.

    A local file with another modification time passes if its digest is the same.
    """
    version, name = source.version, source.version.path.name
    files = {resolve_reference(version.path.location, file[0]): file for file in version.files}
    paths = _list_rendered_files(version)
    if any(map(is_vrt, paths)):
        paths += tuple(
            path for path in files if path not in paths and not is_url(path) and not path.endswith(".xml")
        )
    for path in filter(files.__contains__, paths):
        reference, expected = files[path]
        try:
            actual = backend.stat_file(credentials.authorize(path)).version
            if actual == expected:
                continue
            digest = (source.metadata.parse_digests() or {}).get(reference)
            if digest and get_size(actual) == get_size(expected) and _compute_digest(path, actual) == digest:
                continue
        except OSError as error:
            cause = (
                format_error(error)
                if is_url(path) or not backend.is_not_found(error)
                else "it has been moved or deleted"
            )
            raise NotFoundError(f"The source {name} cannot be read now: {cause}.") from error
        raise NotFoundError(
            f"The source {name} has changed since it was indexed; run `tileseek index` again."
        )


def _list_rendered_files(version: SourceVersion) -> tuple[str, ...]:
    location = version.path.location
    if not version.spec:
        return (location,)
    return tuple(
        resolve_reference(location, name) for name in _list_rendered_references(version.spec, version.options)
    )


@lru_cache(maxsize=1024)
def _list_rendered_references(spec: str, options: str) -> list[str]:
    return SourceSpec.from_json(spec).list_rendered_references(ReadOptions.model_validate_json(options))


@lru_cache(maxsize=4096)
def _compute_digest(path: str, file_version: str) -> str | None:
    return compute_digests(path, (("", file_version),)).get("")
