"""The roots of an index, and the selections: the locations that users named or removed."""

import itertools
import os
from collections.abc import Iterable, Mapping
from sqlite3 import Connection
from typing import Any, NamedTuple

from tileseek.errors import InvalidRequestError, NotFoundError
from tileseek.imagery.options import ReadOptions
from tileseek.storage.locations import is_url, is_within, iter_parents, replace_prefix, strip_trailing_slash


class Root(NamedTuple):
    id: int
    name: str
    location: str


class SourcePath(NamedTuple):
    """A path relative to a root; the empty path is the root itself."""

    root: Root
    relative_path: str

    @property
    def location(self) -> str:
        return (
            f"{self.root.location}/{self.relative_path}" if self.relative_path else self.root.location or "/"
        )

    @property
    def name(self) -> str:
        """The name in results. It does not reveal the root's location."""
        return f"{self.root.name}/{self.relative_path}" if self.relative_path else self.root.name


class RootRegistry:
    """The roots and selections as one transaction sees them. Lookups also work after it has ended."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self.roots = {row[0]: Root(*row) for row in db.execute("SELECT id, name, location FROM roots")}
        self._by_location = {root.location: root for root in self.roots.values()}
        self._selection_paths: dict[str, tuple[int, str]] = {}
        self.selections: dict[str, str | None] = {}
        """The read options of each named location as JSON, and None for each removed one."""
        for root_id, path, options in db.execute("SELECT root, path, options FROM selections"):
            location = strip_trailing_slash(SourcePath(self.roots[root_id], path).location)
            self.selections[location], self._selection_paths[location] = options, (root_id, path)
        self._has_removals = None in self.selections.values()

    def find(self, location: str) -> SourcePath | None:
        """`location` relative to the deepest root that contains it."""
        for directory in iter_parents(location):
            if root := self._by_location.get(directory):
                return SourcePath(root, location[len(directory) + 1 :])
        return None

    def find_by_name(self, name: str) -> SourcePath | None:
        root_name, _, path = name.rstrip("/").partition("/")
        return next((SourcePath(root, path) for root in self.roots.values() if root.name == root_name), None)

    def register(self, location: str, *, is_directory: bool = False) -> SourcePath:
        """As `find`, but a location outside every root gets a new root: its directory, or its host."""
        if path := self.find(location):
            return path
        parents = list(iter_parents(location))
        directory = parents[-1] if is_url(location) else parents[0 if is_directory else 1]
        stem = directory.rpartition("/")[2] or "files"
        used_names = {root.name for root in self.roots.values()}
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in used_names)
        cursor = self._db.execute(
            "INSERT INTO roots (name, location) VALUES (?, ?) RETURNING id", (name, directory)
        )
        root = Root(cursor.fetchone()[0], name, directory)
        self.roots[root.id] = self._by_location[directory] = root
        return SourcePath(root, location[len(directory) + 1 :])

    def is_removed(self, location: str, catalogs: Iterable[str] = ()) -> bool:
        """Whether the nearest selection is a removal, and none of `catalogs` has been named below it since."""
        if not self._has_removals:
            return False
        nearest = next((parent for parent in iter_parents(location) if parent in self.selections), None)
        if nearest is None or self.selections[nearest] is not None:
            return False
        return not any(self.selections.get(catalog) and is_within(catalog, nearest) for catalog in catalogs)

    def list_link_aliases(self, locations: Iterable[str]) -> set[str]:
        """Other paths of the same files, within named locations, that exist through symbolic links."""
        locations = set(locations)
        real_paths = {os.path.realpath(location) for location in locations if not is_url(location)}
        aliases = set()
        for selection, options in self.selections.items() if real_paths else ():
            if options and not is_url(selection):
                real_selection = strip_trailing_slash(os.path.realpath(selection or "/"))
                aliases |= {
                    replace_prefix(path, real_selection, selection)
                    for path in real_paths
                    if is_within(path, real_selection)
                }
                if real_selection != selection and not real_paths.isdisjoint(iter_parents(real_selection)):
                    aliases.add(selection)
        return aliases - locations

    def select(self, named: Mapping[str, bool], options: Mapping[str, Any]) -> None:
        """Store each location of `named`, which says whether it is a directory. `options` apply to all below them."""
        for location, is_directory in sorted(named.items()):
            inherited = next(filter(None, map(self.selections.get, iter_parents(location))), None)
            self.set_selection(
                location, inherited or ReadOptions().model_dump_json(), is_directory=is_directory
            )
        directories = set(map(strip_trailing_slash, named))
        for location, current in list(self.selections.items()):
            if options and current and not directories.isdisjoint(iter_parents(location)):
                merged = ReadOptions(**ReadOptions.model_validate_json(current).model_dump() | dict(options))
                self.set_selection(location, merged.model_dump_json())

    def exclude(self, location: str) -> None:
        """Keep `location` and everything below it out of the index until it is selected again."""
        for selection in [
            other for other in self.selections if strip_trailing_slash(location) in iter_parents(other)
        ]:
            self.delete_selection(selection)
        self.set_selection(location, None)

    def set_selection(self, location: str, options: str | None, *, is_directory: bool = False) -> None:
        key = strip_trailing_slash(location)
        if self.selections.get(key, "") != options:
            self.delete_selection(key)
            root, path = self.register(location, is_directory=is_directory)
            self._db.execute("INSERT INTO selections VALUES (?, ?, ?)", (root.id, path, options))
            self._has_removals |= options is None
            self.selections[key], self._selection_paths[key] = options, (root.id, path)

    def delete_selection(self, location: str) -> None:
        if location in self.selections:
            del self.selections[location]
            self._db.execute(
                "DELETE FROM selections WHERE root = ? AND path = ?", self._selection_paths.pop(location)
            )

    def get_root(self, name: str) -> Root:
        for root in self.roots.values():
            if root.name == name.rstrip("/"):
                return root
        names = ", ".join(root.name for root in self.roots.values())
        raise NotFoundError(f"The index has no root named {name!r}; it has {names}.")

    def move_roots(self, new_locations: Mapping[int, str]) -> None:
        """Store new locations by root id. This registry keeps showing the old ones."""
        for location in new_locations.values():
            if (other := self._by_location.get(location)) and other.id not in new_locations:
                raise InvalidRequestError(f"{location} is already the root {other.name}.")
        # In two steps, because one root's new location may be another's old one.
        self._db.executemany(
            "UPDATE roots SET location = id WHERE id = ?", ((root_id,) for root_id in new_locations)
        )
        self._db.executemany(
            "UPDATE roots SET location = ? WHERE id = ?",
            ((location, root_id) for root_id, location in new_locations.items()),
        )
