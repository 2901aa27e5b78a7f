"""The steps before an update: validating the call, creating the index, and storing the named locations."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tileseek.encoders.bundle import Bundle
from tileseek.errors import InvalidRequestError, ModelError
from tileseek.imagery.options import ReadOptions
from tileseek.sources.inventory import IMAGE_EXTENSIONS
from tileseek.sources.stac.provider import locate_named_item
from tileseek.storage import backend
from tileseek.storage.locations import get_extension, is_url, is_valid_utf8, normalize_location
from tileseek.storage.redaction import format_error, strip_credentials
from tileseek.storage.retry import RemoteError
from tileseek.store.database import Store
from tileseek.store.generations import Generation
from tileseek.store.layout import check_can_create_index, is_index
from tileseek.validation import validate_model

LocationArguments = str | Path | Iterable[str | Path]
BundleArgument = Bundle | str | Path | Callable[[], Bundle]

_log = logging.getLogger(__name__)

_REFUSED_STATUSES = (400, 401, 403)


def prepare_index(
    directory: Path, sources: LocationArguments, bundle: BundleArgument | None, options: dict[str, Any]
) -> Store:
    """Open or create the index, and select `sources`. A callable `bundle` is called only if the rest is valid."""
    named = [normalize_location(text) for text in to_strings(sources)]
    validate_model(ReadOptions, **options)
    if options and not named:
        raise InvalidRequestError(
            "Band, stretch and tiling options apply to the sources named with them; name some."
        )
    _check_distinct_urls(named)
    if is_index(directory):
        store = Store(directory)
        with store.begin_read() as transaction:
            _check_paths_exist(named, transaction.registry.selections)
            live = transaction.generations.get_live()
        if bundle is not None:
            _check_bundle(store, live, open_bundle(bundle))
    else:
        if not named:
            raise InvalidRequestError(f"There is no index at {directory}; name the imagery to make one from.")
        _check_paths_exist(named, ())
        check_can_create_index(directory)
        if bundle is None:
            raise InvalidRequestError("A new index needs a bundle; `tileseek export` makes one.")
        store = Store.create(directory, open_bundle(bundle))
    _store_credentials(store, named)
    _select_locations(store, list(map(strip_credentials, named)), options)
    return store


def to_strings(sources: LocationArguments) -> list[str]:
    return [str(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]


def open_bundle(bundle: BundleArgument) -> Bundle:
    return bundle if isinstance(bundle, Bundle) else bundle() if callable(bundle) else Bundle.open(bundle)


def _check_bundle(store: Store, live: Generation, bundle: Bundle) -> None:
    """Refuse another model, and report another export of the same one, which only a migration installs."""
    installed, named = store.open_bundle(live.bundle).manifest, bundle.manifest
    if installed.id != named.id:
        raise ModelError(
            f"The index was made with {installed.model}, and {named.model} is another model. Leave the model out, or "
            "change to it with `tileseek migrate --model`."
        )
    if installed.variant_id != named.variant_id:
        _log.warning("The index keeps its own alpha and precisions; `tileseek migrate --model` changes them.")


def _check_paths_exist(named: Sequence[str], selections: Iterable[str]) -> None:
    """Raise `InvalidRequestError` for a local path that does not exist, unless it is selected and may be unmounted."""
    for location in set(named).difference(selections):
        if not is_valid_utf8(location):
            raise InvalidRequestError(
                f"The name {strip_credentials(location)!r} is not valid UTF-8; rename it."
            )
        if not is_url(location) and not os.path.lexists(location):
            raise InvalidRequestError(f"{location} does not exist.")


def _check_distinct_urls(named: list[str]) -> None:
    """Refuse URLs such as `download?token=A` and `download?token=B` if they are different files."""
    first_urls: dict[str, str] = {}
    for url in named:
        first_url = first_urls.setdefault(location := strip_credentials(url), url)
        if first_url != url and get_extension(url) not in IMAGE_EXTENSIONS:
            with suppress(OSError):
                if backend.stat_file(first_url).version != backend.stat_file(url).version:
                    raise InvalidRequestError(
                        f"Two different files have the URL {location} and differ only in their credentials. "
                        "Append a distinct fragment to each, such as #scene-1, to name them."
                    )


def _store_credentials(store: Store, named: list[str]) -> None:
    """New credentials replace stored ones, unless the server refuses them. A URL without any keeps its stored ones."""
    credentials = store.read_credentials()

    def is_accepted(url: str) -> bool:
        location = strip_credentials(url)
        if credentials.authorize(location) == url or not credentials.is_replaced_by(url):
            return True
        try:
            backend.stat_file(url)
        except RemoteError as error:
            if error.status in _REFUSED_STATUSES:
                _log.warning(
                    "Keeping the stored credentials for %s: with the new ones, %s",
                    location,
                    format_error(error),
                )
                return False
        return True

    signed_urls = [url for url in named if strip_credentials(url) != url]
    decisions = backend.map_concurrently(is_accepted, signed_urls)
    store.update_credentials(url for url, accepted in zip(signed_urls, decisions, strict=True) if accepted)


def _select_locations(store: Store, named: list[str], options: dict[str, Any]) -> None:
    with store.begin_read() as transaction:
        has_removals = None in transaction.registry.selections.values()
    # Naming a STAC item brings its source back, although the source has another location.
    credentials = store.read_credentials()
    item_locations = [
        path
        for location in named
        if has_removals
        for path in locate_named_item(credentials.authorize(location))
    ]
    with store.begin_write() as transaction:
        registry = transaction.registry
        for location in item_locations:
            if registry.selections.get(location, "") is None:
                registry.delete_selection(location)
        # Options, and the undoing of a removal, apply to the same files under every path that the index has for them.
        aliases = [
            alias
            for alias in registry.list_link_aliases(named)
            if options or registry.selections.get(alias, "") is None
        ]
        registry.select(
            {location: not is_url(location) and Path(location).is_dir() for location in (*named, *aliases)},
            options,
        )
