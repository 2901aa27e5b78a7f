"""Pointing a root at the new location of its files."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from tileseek.errors import InvalidRequestError
from tileseek.sources.spec import SourceSpec
from tileseek.storage import locations
from tileseek.storage.credentials import Credentials
from tileseek.storage.redaction import UrlParts, replace_userinfo, strip_credentials
from tileseek.store.database import Store
from tileseek.store.roots import Root, RootRegistry, SourcePath
from tileseek.store.sources import StoredSource
from tileseek.store.transaction import Transaction


def repoint_root(directory: Path | str, root: str, location: Path | str) -> None:
    """Look for the files of `root`, and of the roots nested in it, at `location`. Tile ids stay the same."""
    signed_location = locations.normalize_location(str(location))
    target = strip_credentials(signed_location)
    if locations.strip_query(target) != target:
        raise InvalidRequestError(
            f"The location of a root cannot have a query, other than credentials: {target}"
        )
    if not locations.is_url(target) and not Path(target).is_dir():
        raise InvalidRequestError(f"{target} is not a directory.")
    target = target.rstrip("/")
    with Store(directory) as store, store.begin_write() as transaction:
        registry = transaction.registry
        new_locations = _get_new_locations(registry, registry.get_root(root), target)

        def relocate(old_location: str) -> str:
            path = registry.find(old_location)
            if path is None or path.root.id not in new_locations:
                return old_location
            return SourcePath(
                path.root._replace(location=new_locations[path.root.id]), path.relative_path
            ).location

        for stored in transaction.sources.read_all_generations():
            _update_source(transaction, stored, new_locations, relocate)
        transaction.registry.move_roots(new_locations)
        store.update_credentials(_list_new_credentials(store.read_credentials(), signed_location, relocate))


def _get_new_locations(registry: RootRegistry, root: Root, target: str) -> dict[int, str]:
    """By root id. A nested root stays if it exists only at its old location, as a mounted drive may."""
    new_locations = {root.id: target}
    for nested in registry.roots.values():
        new_location = locations.replace_prefix(nested.location, root.location, target)
        has_stayed = (
            not locations.is_url(target)
            and os.path.lexists(nested.location)
            and not os.path.lexists(new_location)
        )
        if new_location != nested.location and not has_stayed:
            new_locations.setdefault(nested.id, new_location)
    return new_locations


def _update_source(
    transaction: Transaction,
    stored: StoredSource,
    new_locations: dict[int, str],
    relocate: Callable[[str], str],
) -> None:
    """Update the source's catalogs, and its references to files in the moved roots."""
    version, root = stored.version, stored.version.path.root
    old_base = version.path.location
    new_base = version.path._replace(
        root=root._replace(location=new_locations.get(root.id, root.location))
    ).location

    def update_reference(reference: str) -> str:
        new_location = relocate(old_location := locations.resolve_reference(old_base, reference))
        is_current = (
            new_location == old_location or locations.resolve_reference(new_base, reference) == new_location
        )
        return reference if is_current or not reference else locations.make_reference(new_base, new_location)

    updated = version._replace(
        spec=version.spec and SourceSpec.from_json(version.spec).map_references(update_reference).to_json(),
        files=tuple(
            sorted((update_reference(reference), file_version) for reference, file_version in version.files)
        ),
        catalogs=tuple(sorted(map(relocate, version.catalogs))),
        mount=None if root.id in new_locations else version.mount,
    )
    if updated != version:
        digests = stored.metadata.parse_digests()
        renamed = (
            None
            if digests is None
            else json.dumps({update_reference(name): value for name, value in digests.items()})
        )
        transaction.sources.update_version(version, updated, renamed)
    if stored.missing and root.id in new_locations:
        transaction.sources.set_missing([version.key], False)


def _list_new_credentials(
    credentials: Credentials, signed_location: str, relocate: Callable[[str], str]
) -> list[str]:
    """Tokens follow their files. Passwords do not, so that one host's is never sent to another."""
    urls = [replace_userinfo(url, "") for url in credentials]
    urls = [new_url for url in urls if strip_credentials(url) != url and (new_url := relocate(url)) != url]
    if (parts := UrlParts.parse(signed_location)) and (parts.userinfo or parts.signing_query):
        urls.append(parts._replace(address=parts.address.rstrip("/") + "/").to_url())
    return list(filter(locations.is_http, urls))
