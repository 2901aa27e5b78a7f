"""Locations: absolute local paths and http(s) or s3 URLs, as strings."""

# Path objects are too slow for 100,000 files, and keep ".." unless they also follow links.
# ruff: noqa: PTH100, PTH111, PTH118, PTH120
import os
import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote, urljoin, urlsplit

from tileseek.errors import InvalidRequestError
from tileseek.storage.redaction import UrlParts, redact, replace_userinfo

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_HOST_AND_PORT = re.compile(r"(?:\[[^\]]+\]|[^:]+)(?::\d*)?")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://", "s3://"))


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def is_valid_utf8(text: str) -> bool:
    """False for a file name that Python decoded with surrogate escapes."""
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def get_scheme(reference: str) -> str | None:
    match = _SCHEME.match(reference)
    return match[1].lower() if match else None


def normalize_location(text: str) -> str:
    """The absolute path or URL that `text` names. Symbolic links and credentials are kept."""
    if not text:
        raise InvalidRequestError("A source is empty; name a file, a directory or a URL.")
    scheme = get_scheme(text)
    if scheme is None:
        return os.path.abspath(os.path.expanduser(text))
    if scheme == "file":
        return os.path.abspath(unquote(urlsplit(text).path))
    remainder = text.partition("://")[2]
    if not is_url(f"{scheme}://") or not remainder.strip("/"):
        raise InvalidRequestError(f"Cannot read {redact(text)}; name a path or an http, https or s3 URL.")
    url = strip_trailing_slash(f"{scheme}://{remainder}")
    parts = UrlParts.parse(url)
    # The URL is not echoed: in these cases, the extent of a password in it is unknown.
    if parts and not _HOST_AND_PORT.fullmatch(parts.address.partition("/")[0]):
        raise InvalidRequestError(
            "A URL has an invalid host or port. In a password, percent-encode / ? and #."
        )
    if not parts and "@" in remainder.partition("/")[0]:
        raise InvalidRequestError(
            "An s3 URL cannot contain credentials; set AWS_PROFILE or AWS_ACCESS_KEY_ID."
        )
    return url


def strip_query(location: str) -> str:
    """An http(s) URL without its query and fragment; any other location unchanged."""
    return location.partition("?")[0].partition("#")[0] if is_http(location) else location


def strip_trailing_slash(location: str) -> str:
    """A slash at the end of a query is kept. The root of the file system becomes the empty string."""
    return location.rstrip("/") if strip_query(location) == location else location


def iter_parents(location: str) -> Iterator[str]:
    """Yield `location`, then each directory above it, up to the host or to "" for the file system's root."""
    location = strip_trailing_slash(location)
    while not location.endswith(":/"):
        yield location
        if not location:
            return
        location = strip_query(location).rpartition("/")[0]


def is_within(location: str, directory: str) -> bool:
    return location == directory or location.startswith(f"{directory}/")


def replace_prefix(location: str, old_directory: str, new_directory: str) -> str:
    """`location` after `old_directory` has moved to `new_directory`; unchanged if it is not within it."""
    return new_directory + location[len(old_directory) :] if is_within(location, old_directory) else location


def split_location(location: str) -> tuple[str, str]:
    """The directory and the file name, without a query."""
    directory, _, name = strip_query(location).rpartition("/")
    return directory, name


def get_name(location: str) -> str:
    return split_location(location)[1]


def get_extension(location: str) -> str:
    """In lower case, with its dot."""
    return posixpath.splitext(get_name(location))[1].lower()


def can_follow(base: str, reference: str) -> bool:
    """Whether `reference`, found in the file at `base`, may be read. A remote file cannot name a local one."""
    if get_scheme(reference) is None:
        return bool(reference)
    return is_url(reference) or (reference.startswith("file://") and not is_url(base))


def resolve_reference(base: str, reference: str) -> str:
    """The location that `reference` names in the file at `base`. The empty reference names `base`."""
    if not reference:
        return base
    if is_url(reference):
        return inherit_userinfo(base, reference)
    if get_scheme(reference):
        return normalize_location(reference)
    if base.startswith("s3://"):
        directory = split_location(base)[0].removeprefix("s3:/")
        return "s3:/" + posixpath.normpath(posixpath.join(directory, reference))
    if is_url(base):
        return urljoin(base, reference)
    return os.path.normpath(os.path.join(os.path.dirname(base), reference))


def make_reference(base: str, target: str) -> str:
    """The inverse of `resolve_reference`. The result is relative if `base` and `target` can move together."""
    if is_url(base) or is_url(target):
        directory = split_location(base)[0] + "/"
        return "./" + target.removeprefix(directory) if target.startswith(directory) else target
    return os.path.relpath(target, os.path.dirname(base))


def inherit_userinfo(base: str, url: str) -> str:
    """`url` with the user name and password of `base`, if it has the same origin and none of its own."""
    if "@" in base and (base_parts := UrlParts.parse(base)) and (parts := UrlParts.parse(url)):  # noqa: SIM102
        if parts.origin == base_parts.origin and not parts.userinfo:
            return replace_userinfo(url, base_parts.userinfo)
    return url
