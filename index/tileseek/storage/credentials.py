"""Credentials for URLs, kept apart from the locations that name sources."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from tileseek.storage.locations import is_http, iter_parents
from tileseek.storage.redaction import UrlParts, replace_userinfo, strip_credentials


class Credentials:
    """A set of URLs with credentials, looked up by the same URLs without them.

    A URL whose path ends in "/" applies to every URL below it.
    """

    def __init__(self, signed_urls: Iterable[str] = ()) -> None:
        self._signed_urls = {
            url: signed for signed in signed_urls if (url := strip_credentials(signed)) != signed
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._signed_urls.values())

    def __len__(self) -> int:
        return len(self._signed_urls)

    def authorize(self, location: str) -> str:
        """`location` with its credentials, or unchanged if it has none."""
        if not self._signed_urls or not is_http(location):
            return location
        signed_url = self._signed_urls.get(location, location)
        for parent in iter_parents(location):
            if prefix := UrlParts.parse(self._signed_urls.get(f"{parent}/", "")):
                parts = UrlParts.parse(signed_url)
                assert parts is not None
                if prefix.signing_query and not parts.signing_query:
                    signed_url = parts._replace(signing_query=prefix.signing_query).to_url()
                signed_url = replace_userinfo(signed_url, parts.userinfo or prefix.userinfo)
        return signed_url

    def select(self, locations: Iterable[str]) -> Credentials:
        """The credentials of `locations` only."""
        return Credentials(map(self.authorize, locations) if self._signed_urls else ())

    def override_with(self, other: Credentials) -> Credentials:
        """A copy with the entries of `other`, and without those of its own that `other` applies to."""
        if not self:
            return other
        return Credentials(
            [*(signed for url, signed in self._signed_urls.items() if other.authorize(url) == url), *other]
        )

    def is_replaced_by(self, url: str) -> bool:
        """Whether merging `url` would overwrite a stored token or password."""
        return strip_credentials(url) in self._signed_urls or _get_account(url) in self._accounts

    def merge(self, urls: Iterable[str]) -> Credentials:
        """A copy in which each of `urls` replaces its entry; one without credentials deletes the entry.

        A new password also replaces the password of the same user on the same host in other entries.
        """
        updates = {strip_credentials(url): url for url in urls}
        new_urls = {account: url for url in updates.values() if (account := _get_account(url))}
        entries = {}
        for location, url in self._signed_urls.items():
            parts = UrlParts.parse(new_urls.get(_get_account(url), "")) if new_urls else None
            entries[location] = replace_userinfo(url, parts.userinfo) if parts else url
        return Credentials((entries | updates).values())

    @cached_property
    def _accounts(self) -> set[str]:
        return set(filter(None, map(_get_account, self)))


def _get_account(url: str) -> str:
    """`USER@ORIGIN`, or the empty string if `url` has no userinfo."""
    parts = UrlParts.parse(url) if "@" in url else None
    return f"{parts.userinfo.partition(':')[0]}@{parts.origin}" if parts and parts.userinfo else ""
