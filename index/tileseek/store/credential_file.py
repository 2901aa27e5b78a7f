"""The credentials file: one URL with its credentials on each line, readable by its owner only."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tileseek.errors import InvalidRequestError
from tileseek.files import delete_partials, write_atomically
from tileseek.storage.credentials import Credentials
from tileseek.storage.locations import is_http
from tileseek.storage.redaction import strip_credentials
from tileseek.store.layout import CREDENTIALS, DATABASE, create_lock

_log = logging.getLogger(__name__)


class CredentialFile:
    """Reads `path` again whenever it has changed. An absent file has no credentials."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cache: tuple[tuple[int, ...], Credentials] = ((), Credentials())

    def read(self) -> Credentials:
        try:
            stat = self._path.stat()
        except FileNotFoundError:
            return Credentials()
        version = (stat.st_ino, stat.st_size, stat.st_ctime_ns)
        if self._cache[0] != version:
            try:
                self._cache = version, read_credentials(self._path)
            except PermissionError:
                _log.warning("Cannot read %s, so sources that need credentials are unavailable", self._path)
                self._cache = version, Credentials()
        return self._cache[1]


def read_credentials(path: Path) -> Credentials:
    """Blank lines and lines that start with # are ignored. No error message quotes a line."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
    except UnicodeDecodeError:
        raise InvalidRequestError(f"The credentials file {path} is not UTF-8.") from None
    urls = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
    for number, url in urls.items():
        if not is_http(url) or strip_credentials(url) == url:
            raise InvalidRequestError(
                f"Line {number} of {path} is not an http(s) URL with a password or a token."
            )
    return Credentials(urls.values())


def update_credentials(directory: Path, urls: Iterable[str]) -> None:
    """Merge `urls` into the index's credentials file, as `Credentials.merge` does."""
    path, urls = directory / CREDENTIALS, list(urls)
    if not urls:
        return
    with create_lock(directory, "credentials"):
        previous = read_credentials(path) if path.exists() else Credentials()
        merged = sorted(previous.merge(urls))
        if merged == sorted(previous):
            return
        delete_partials(path)
        with write_atomically(path) as temporary:
            temporary.touch(mode=0o600)
            with suppress(
                PermissionError
            ):  # When root runs a command, the file still belongs to the index's owner.
                os.chown(temporary, (directory / DATABASE).stat().st_uid, -1)
            temporary.write_text("".join(url.replace("\n", "%0A") + "\n" for url in merged), encoding="utf-8")
