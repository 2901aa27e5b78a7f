"""The `sources` table."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from pydantic_core import from_json

from tileseek.sources.digests import Digests
from tileseek.sources.listing import FileVersions
from tileseek.sources.spec import SourceSpec
from tileseek.storage.locations import is_http, resolve_reference
from tileseek.store.roots import Root, SourcePath
from tileseek.store.sql import IN_ARRAY, to_json_array

_VERSION_COLUMNS = ("key", "root", "path", "signature", "recipe", "options", "files", "catalogs", "mount")
_METADATA_COLUMNS = (
    "rendering",
    "width",
    "height",
    "acquired",
    "tiles",
    "acquired_start",
    "acquired_end",
    "digests",
)
_COLUMNS = (*_VERSION_COLUMNS, *_METADATA_COLUMNS, "missing")

SOURCE_COLUMNS = "roots.name, roots.location, " + ", ".join(f"sources.{column}" for column in _COLUMNS)
"""What `parse_source` reads. It needs `JOIN_ROOTS`."""
JOIN_ROOTS = "JOIN roots ON roots.id = sources.root"


class SourceVersion(NamedTuple):
    """Which version of which files a source is read from, and with which options."""

    key: str
    """The prefix of its tile ids."""
    path: SourcePath
    signature: str
    spec: str
    options: str
    files: FileVersions = ()
    """Empty for a multi-file source that no update has seen since format 1."""
    catalogs: tuple[str, ...] = ()
    """The selections that list it without containing it."""
    mount: str | None = None

    def has_same_tiles(self, other: SourceVersion) -> bool:
        return (self.path.location, self.signature, self.options) == (
            other.path.location,
            other.signature,
            other.options,
        )

    def is_stored_in(self, sources: Mapping[str, StoredSource]) -> bool:
        return self.key in sources and self.has_same_tiles(sources[self.key].version)

    def list_urls(self) -> set[str]:
        """The http(s) URLs that reading it may request."""
        if not is_http(self.path.root.location) and "http" not in self.spec and len(self.files) < 2:
            return set()
        references = {"", *SourceSpec.from_json(self.spec).list_references(), *dict(self.files)}
        return set(
            filter(is_http, (resolve_reference(self.path.location, reference) for reference in references))
        )


class SourceMetadata(NamedTuple):
    """Metadata read from a source. `rendering` is JSON, sizes are in pixels, and times in Unix seconds."""

    rendering: str
    width: int
    height: int
    timestamp: float | None
    tile_count: int
    start_timestamp: float | None = None
    end_timestamp: float | None = None
    """With `start_timestamp`, only if the acquisition is a time range."""
    digests: str | None = None
    """`Digests` as JSON, or None if they have not been computed."""

    def parse_digests(self) -> Digests | None:
        return None if self.digests is None else Digests(from_json(self.digests))


class StoredSource(NamedTuple):
    version: SourceVersion
    metadata: SourceMetadata
    missing: bool = False
    """Whether the last update did not find it."""


class Totals(NamedTuple):
    sources: int
    tiles: int
    undated_tiles: int


class SourceTable:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def read_by_key(
        self, generation_id: int, keys: Iterable[str] | None = None, *, after_row_id: int = 0
    ) -> dict[str, StoredSource]:
        """The generation's sources with `keys`; or else all that were written after `after_row_id`, oldest first."""
        query = f"SELECT {SOURCE_COLUMNS} FROM sources {JOIN_ROOTS} WHERE generation = ? AND "
        if keys is None:
            rows = self._db.execute(
                query + "sources.id > ? ORDER BY sources.id", (generation_id, after_row_id)
            )
        else:
            rows = self._db.execute(query + f"key {IN_ARRAY}", (generation_id, to_json_array(keys)))
        return {source.version.key: source for source in map(parse_source, rows)}

    def get_last_row_id(self) -> int:
        return int(self._db.execute("SELECT IFNULL(MAX(id), 0) FROM sources").fetchone()[0])

    def read_all_generations(self) -> Iterator[StoredSource]:
        return map(
            parse_source, self._db.execute(f"SELECT {SOURCE_COLUMNS} FROM sources {JOIN_ROOTS}").fetchall()
        )

    def count_totals(self, generation_id: int) -> Totals:
        columns = "COUNT(*), TOTAL(tiles), TOTAL(tiles) FILTER (WHERE acquired IS NULL)"
        query = f"SELECT {columns} FROM sources WHERE generation = ?"
        return Totals(*map(int, self._db.execute(query, (generation_id,)).fetchone()))

    def allocate_keys(self, paths: Sequence[SourcePath]) -> list[str]:
        """Keys for new sources. A key is a hash of the name, so concurrent and repeated builds agree on it.

        A path keeps the key that another generation has for it. A key that has moved to another path is not reused.
        """
        rows = self._db.execute("SELECT root, path, key FROM sources").fetchall() if paths else []
        keys_by_path, used_keys = {(root, path): key for root, path, key in rows}, {key for *_, key in rows}

        def allocate_key(path: SourcePath) -> str:
            name = f"{path.root.name}/{path.relative_path}".encode(errors="surrogateescape")
            hashes = (
                hashlib.blake2b(name, digest_size=10, salt=n.to_bytes(8)).hexdigest()
                for n in itertools.count()
            )
            return next(key for key in hashes if key not in used_keys)

        return [keys_by_path.get((path.root.id, path.relative_path)) or allocate_key(path) for path in paths]

    def insert(self, generation_id: int, source: StoredSource) -> int:
        """Replace the generation's source with the same key, and its tiles. Return the new row id."""
        self._db.execute(
            "DELETE FROM sources WHERE key = ? AND generation = ?", (source.version.key, generation_id)
        )
        values = (generation_id, *_format_version(source.version), *source.metadata, source.missing)
        query = f"INSERT INTO sources (generation, {', '.join(_COLUMNS)}) VALUES (?{', ?' * len(_COLUMNS)})"
        return self._db.execute(query, values).lastrowid or 0

    def update_version(self, old: SourceVersion, new: SourceVersion, digests: str | None) -> None:
        """Replace `old` with `new`, whose tiles are the same, in every generation that still has `old`."""
        assignments = ", ".join(f"{column} = ?" for column in (*_VERSION_COLUMNS, "digests"))
        condition = "(key, root, path, signature, options) = (?, ?, ?, ?, ?)"
        old_values = (old.key, old.path.root.id, old.path.relative_path, old.signature, old.options)
        self._db.execute(
            f"UPDATE sources SET {assignments} WHERE {condition}",
            (*_format_version(new), digests, *old_values),
        )

    def set_missing(self, keys: Iterable[str], missing: bool) -> None:
        query = f"UPDATE sources SET missing = ? WHERE missing != ? AND key {IN_ARRAY}"
        self._db.execute(query, (missing, missing, to_json_array(keys)))

    def delete(self, keys: Iterable[str], generation_id: int | None = None) -> None:
        """By default from every generation, so that a rollback does not restore them."""
        query = f"DELETE FROM sources WHERE key {IN_ARRAY} AND generation = IFNULL(?, generation)"
        self._db.execute(query, (to_json_array(keys), generation_id))


def parse_source(row: Sequence[Any]) -> StoredSource:
    (
        root_name,
        root_location,
        key,
        root_id,
        path,
        signature,
        spec,
        options,
        files,
        catalogs,
        mount,
        *metadata,
        missing,
    ) = row
    version = SourceVersion(
        key,
        SourcePath(Root(root_id, root_name, root_location), path),
        signature,
        spec,
        options,
        tuple(map(tuple, from_json(files))) if files else (),
        tuple(from_json(catalogs)) if catalogs else (),
        mount,
    )
    return StoredSource(version, SourceMetadata(*metadata), bool(missing))


def _format_version(version: SourceVersion) -> tuple[Any, ...]:
    """The values of `_VERSION_COLUMNS`."""
    files, catalogs = (
        to_json_array(values) if values else None for values in (version.files, version.catalogs)
    )
    path = version.path
    return (
        version.key,
        path.root.id,
        path.relative_path,
        version.signature,
        version.spec,
        version.options,
        files,
        catalogs,
        version.mount,
    )
