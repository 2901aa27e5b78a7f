"""An index directory: its database, bundles, credentials and locks."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock

from tileseek.checksums import CacheMode
from tileseek.encoders.bundle import Bundle
from tileseek.errors import InvalidRequestError, StoreError
from tileseek.files import delete_partials, write_atomically
from tileseek.storage.credentials import Credentials
from tileseek.store import layout, writer
from tileseek.store.bundles import install_bundle, open_installed_bundle
from tileseek.store.credential_file import CredentialFile, read_credentials, update_credentials
from tileseek.store.layout import translate_storage_errors
from tileseek.store.readers import ReaderPool
from tileseek.store.sql import connect, create_schema, get_format
from tileseek.store.transaction import Transaction
from tileseek.store.upgrades.runner import FORMAT


class Store:
    """Any number of threads and processes may read an index; writers are serialized.

    Every transaction uses the index that is at `directory` when it begins, also if that has been replaced.
    `credentials_file` adds to the index's own credentials, and takes precedence.
    """

    def __init__(self, directory: Path | str, credentials_file: Path | None = None) -> None:
        self.directory = Path(directory).absolute()
        self._readers = ReaderPool(self.directory)
        paths = (self.directory / layout.CREDENTIALS, credentials_file)
        self._credential_files = [CredentialFile(path) for path in paths if path]
        if credentials_file:
            with translate_storage_errors(self.directory):
                read_credentials(credentials_file)  # Reports a wrong path or line now.
        with self.begin_read():
            pass  # Reports an absent index or an unknown format now.

    @classmethod
    def create(cls, directory: Path, bundle: Bundle) -> Self:
        """Create an empty index with a copy of `bundle`, or open the one that another process has just created."""
        with translate_storage_errors(directory):
            if not layout.is_index(directory):
                layout.check_can_create_index(directory)
            directory.mkdir(parents=True, exist_ok=True)
            with layout.create_lock(directory, "bundles"):
                if not layout.is_index(directory):
                    bundle_name, path = (
                        install_bundle(directory, bundle),
                        directory.absolute() / layout.DATABASE,
                    )
                    delete_partials(path)
                    with write_atomically(path) as temporary, closing(connect(temporary.as_uri())) as db:
                        create_schema(db)
                        Transaction(db).generations.create("live", bundle_name)
                        db.execute("PRAGMA journal_mode = WAL")
        return cls(directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._readers.close()

    @property
    def is_published(self) -> bool:
        return (
            not (self.directory / layout.DATABASE).is_file() and (self.directory / layout.POINTER).is_file()
        )

    @property
    def checksum_cache_mode(self) -> CacheMode:
        """A reader never writes to a published copy."""
        return "read" if self.is_published else "update"

    @contextmanager
    def begin_read(self) -> Iterator[Transaction]:
        with translate_storage_errors(self.directory), self._readers.begin_read() as transaction:
            yield transaction

    @contextmanager
    def begin_write(self) -> Iterator[Transaction]:
        """Wait for other writers, and commit atomically on success."""
        self._check_writable()
        # An idle reader stays connected, so SQLite keeps the -wal and -shm files that a read-only mount needs.
        with translate_storage_errors(self.directory), writer.open_writer(self.directory) as db:
            db.execute("PRAGMA foreign_keys = ON")
            with writer.run_transaction(db):
                if (version := get_format(db)) != FORMAT:
                    raise StoreError(
                        f"Cannot write to the index {self.directory}: it has format {version}, not {FORMAT}."
                    )
                yield Transaction(db)

    def reclaim_space(self) -> None:
        self._check_writable()
        with translate_storage_errors(self.directory):
            writer.reclaim_space(self.directory)

    def create_lock(self, name: str) -> FileLock:
        self._check_writable()
        with translate_storage_errors(self.directory):
            return layout.create_lock(self.directory, name)

    def open_bundle(self, name: str) -> Bundle:
        return open_installed_bundle(self.directory, name, self.checksum_cache_mode)

    def read_credentials(self) -> Credentials:
        with translate_storage_errors(self.directory):
            layers = [
                self._readers.get_overlay_credentials(),
                *(file.read() for file in self._credential_files),
            ]
        credentials = Credentials()
        for layer in filter(None, layers):
            credentials = credentials.override_with(layer)
        return credentials

    def update_credentials(self, urls: Iterable[str]) -> None:
        """Store the credentials of `urls`. A URL without any deletes those that were stored for it."""
        self._check_writable()
        with translate_storage_errors(self.directory):
            update_credentials(self.directory, urls)

    def _check_writable(self) -> None:
        if self.is_published:
            raise InvalidRequestError(
                f"{self.directory} is a published copy. Change the index that it came from, and publish that again."
            )
