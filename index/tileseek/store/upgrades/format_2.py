"""Format 1 to 2: credentials leave the database, and sources gain file versions, digests and time ranges.

No source or tile is deleted, and no key changes. Sources that now share a location are merged by the next update.
"""

import json
import sqlite3
from collections import defaultdict
from typing import Any

from tileseek.sources.inventory import IMAGE_EXTENSIONS
from tileseek.storage.locations import get_extension, is_http, is_url, resolve_reference
from tileseek.storage.redaction import strip_credentials

_STATEMENTS = (
    "ALTER TABLE state ADD COLUMN needs_vacuum INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE generations ADD COLUMN uid TEXT NOT NULL DEFAULT ''",
    "UPDATE generations SET uid = lower(hex(randomblob(16)))",
    "ALTER TABLE sources RENAME COLUMN catalog TO catalogs",
    "ALTER TABLE sources ADD COLUMN acquired_start REAL",
    "ALTER TABLE sources ADD COLUMN acquired_end REAL",
    "ALTER TABLE sources ADD COLUMN files TEXT",
    "ALTER TABLE sources ADD COLUMN digests TEXT",
    "ALTER TABLE sources ADD COLUMN missing INTEGER NOT NULL DEFAULT 0",
    # The signature of a single file is its version; any other signature is a hash, without a hyphen.
    "UPDATE sources SET files = json_array(json_array('', signature)) WHERE signature LIKE '%-%'",
)


def upgrade_database(db: sqlite3.Connection) -> list[str]:
    """Return the URLs that had credentials, oldest first."""
    for statement in _STATEMENTS:
        db.execute(statement)
    upgrade = _CredentialRemoval(db)
    upgrade.update_selections()
    upgrade.update_sources()
    upgrade.update_roots()
    db.execute("UPDATE state SET needs_vacuum = ?", (upgrade.has_urls,))
    return [url for url in upgrade.signed_urls if strip_credentials(url) != url]


class _CredentialRemoval:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._roots: dict[int, str] = dict(db.execute("SELECT id, location FROM roots ORDER BY id"))
        self._first_root_ids = {strip_credentials(url): root for root, url in reversed(self._roots.items())}
        self._fragments = self._assign_fragments()
        self.signed_urls: list[str] = []
        self.has_urls = any(map(is_http, self._roots.values()))

    def update_selections(self) -> None:
        """If several selections become one, a named location overrides a removed one."""
        rows = self._db.execute(
            "SELECT root, path, options FROM selections ORDER BY options IS NOT NULL, root"
        ).fetchall()
        self._db.execute("DELETE FROM selections")
        for root, path, options in rows:
            self._db.execute(
                "REPLACE INTO selections VALUES (?, ?, ?)", (*self._convert_path(root, path), options)
            )
            if options:
                self.signed_urls.append(self._get_location(root, path))

    def update_sources(self) -> None:
        query = """
            SELECT sources.id, key, root, path, recipe, catalogs FROM sources JOIN roots ON roots.id = root
            WHERE recipe != '' OR catalogs IS NOT NULL OR location LIKE 'http%' ORDER BY sources.id
        """
        for row_id, key, root, path, spec_json, catalog in self._db.execute(query).fetchall():
            location = self._get_location(root, path)
            spec = json.loads(spec_json or "{}")
            self.signed_urls += filter(None, (catalog, None if "#" in location and spec else location))
            self._convert_spec(spec, location, key)
            fields = (
                *self._convert_path(root, path),
                json.dumps(spec, separators=(",", ":"), ensure_ascii=False) if spec else "",
                catalog and json.dumps([strip_credentials(catalog)]),
                row_id,
            )
            self._db.execute(
                "UPDATE sources SET root = ?, path = ?, recipe = ?, catalogs = ? WHERE id = ?", fields
            )

    def update_roots(self) -> None:
        """Roots that differed only in their password become the first of them."""
        for root in self._roots.keys() - self._first_root_ids.values():
            self._db.execute("DELETE FROM roots WHERE id = ?", (root,))
        for location, root in self._first_root_ids.items():
            self._db.execute("UPDATE roots SET location = ? WHERE id = ?", (location, root))

    def _assign_fragments(self) -> dict[str, str]:
        """URLs such as `download?token=A` and `download?token=B` that are different files get distinct fragments."""
        urls_by_version: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        query = "SELECT root, path, signature FROM sources JOIN generations ON generations.id = generation "
        for root, path, signature in self._db.execute(
            query + "WHERE role = 'live' AND recipe = '' ORDER BY sources.id"
        ):
            if _is_opaque(url := f"{self._roots[root]}/{path}"):
                urls_by_version[strip_credentials(url)][signature].append(url)
        return {
            url: f"#{number}"
            for versions in urls_by_version.values()
            for number, urls in enumerate(versions.values(), 1)
            for url in urls
            if number > 1
        }

    def _get_location(self, root: int, path: str) -> str:
        location = f"{self._roots[root]}/{path}" if path else self._roots[root]
        return location + self._fragments.get(location, "")

    def _convert_path(self, root: int, path: str) -> tuple[int, str]:
        root_location = strip_credentials(self._roots[root])
        location = strip_credentials(self._get_location(root, path))
        return self._first_root_ids[root_location], location[len(root_location) + 1 :] if path else ""

    def _convert_spec(self, spec: dict[str, Any], location: str, key: str) -> None:
        def convert_reference(reference: str, label: str) -> str:
            if not is_http(url := resolve_reference(location, reference)):
                return reference
            self.has_urls = True
            fragment = f"#{key}-{label}" if _is_opaque(url) else ""
            self.signed_urls.append(url + fragment)
            prefix = "" if is_url(reference) else "http://host/"
            return strip_credentials(prefix + reference).removeprefix(prefix) + fragment

        for name in spec.keys() & {"image", "visual", "metadata"}:
            spec[name] = convert_reference(spec[name], name)
        for band, reference in spec.get("band_files", {}).items():
            spec["band_files"][band] = convert_reference(reference, band)
        if "acquired" in spec or "image" in spec or ("visual" in spec and "colour" not in spec):
            spec["kind"] = "stac"
        elif "colour" in spec:
            spec["kind"] = "band_files"


def _is_opaque(url: str) -> bool:
    """Whether a signing parameter may also be what identifies the file."""
    return "?" in url and strip_credentials(url) != url and get_extension(url) not in IMAGE_EXTENSIONS
