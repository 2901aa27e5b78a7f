"""An open index: the Python API for searching."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self, overload

from PIL import Image

from tileseek.encoders.bundle import Precision
from tileseek.encoders.encoder import Encoder
from tileseek.errors import InvalidRequestError
from tileseek.hardware import Device
from tileseek.imagery.whole_image import ImageInput, convert_to_pixels
from tileseek.search.options import SearchOptions
from tileseek.search.relevance_feedback import FeedbackSearchOptions
from tileseek.search.results import CaptionHit, Results, TileHit, TileRecord
from tileseek.search.searcher import Searcher
from tileseek.search.state import IndexState, load_gallery
from tileseek.search.summary import SourceSummary, Summary
from tileseek.search.thumbnails import read_context_image, read_window
from tileseek.store.database import Store
from tileseek.store.embeddings import GALLERIES, Gallery
from tileseek.store.tiles import StoredTile
from tileseek.store.transaction import Transaction
from tileseek.validation import validate_model


class Index:
    """Thread-safe. Each call sees the latest commit of the index in its directory, also after that is replaced."""

    def __init__(self, store: Store, device: Device = "auto", precision: Precision | None = None) -> None:
        self._store = store
        self._device: Device = device
        self._precision: Precision | None = precision
        self._state: IndexState | None = None
        self._state_lock = threading.Lock()
        with self.open_searcher():
            pass  # Reports a fault in the index or the device now, not at the first search.

    @classmethod
    def open(
        cls,
        directory: Path | str,
        *,
        device: Device = "auto",
        precision: Precision | None = None,
        credentials: Path | str | None = None,
    ) -> Self:
        """`precision` selects among the bundle's graphs; the default is int8 on a CPU and fp16 on a GPU.

        `credentials` is a file of URLs with passwords or tokens, for the thumbnails of remote sources.
        """
        return cls(Store(directory, None if credentials is None else Path(credentials)), device, precision)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.close()

    def search_text(self, query: str, k: int = 10, **options: Any) -> Results[TileHit]:
        """Text to tiles. `options` are the fields of `FeedbackSearchOptions`, which include `like` and `unlike`."""
        return self.search_texts([query], k, **options)[0]

    def search_texts(self, queries: Sequence[str], k: int = 10, **options: Any) -> list[Results[TileHit]]:
        """The results of each text, all from one state of the index."""
        if isinstance(queries, str):
            raise InvalidRequestError("Pass a list of texts, or one text to `search_text`.")
        search_options = validate_model(FeedbackSearchOptions, k=k, **options)
        with self.open_searcher() as searcher:
            return [
                searcher.search_with_feedback(search_options, text=query)
                for query in searcher.encode_texts(queries)
            ]

    def search_similar(self, like: str | Sequence[str], k: int = 10, **options: Any) -> Results[TileHit]:
        """Tiles that resemble the stored tiles with the ids in `like`, and not those in the option `unlike`."""
        search_options = validate_model(
            FeedbackSearchOptions, like=[like] if isinstance(like, str) else like, k=k, **options
        )
        with self.open_searcher() as searcher:
            return searcher.search_with_feedback(search_options)

    @overload
    def search_image(
        self, image: ImageInput, k: int = ..., *, target: Literal["captions"] = ..., **options: Any
    ) -> Results[CaptionHit]: ...

    @overload
    def search_image(
        self, image: ImageInput, k: int = ..., *, target: Literal["tiles"], **options: Any
    ) -> Results[TileHit]: ...

    def search_image(
        self, image: ImageInput, k: int = 10, *, target: Gallery = "captions", **options: Any
    ) -> Results[CaptionHit] | Results[TileHit]:
        """Image to captions, or to similar tiles. `image` is a path, a file's bytes, or 8-bit pixels."""
        search_options = validate_model(
            FeedbackSearchOptions if target == "tiles" else SearchOptions, k=k, **options
        )
        if target not in GALLERIES:
            raise InvalidRequestError(f"The target is `captions` or `tiles`, not {target!r}.")
        with self.open_searcher() as searcher:
            query = searcher.encode_image(convert_to_pixels(image, searcher.manifest.image_size))
            if isinstance(search_options, FeedbackSearchOptions):
                return searcher.search_with_feedback(search_options, image=query)
            return searcher.search_captions(query, search_options)

    def get_tile(self, tile_id: str) -> TileRecord:
        return TileRecord.from_tile(self._read_tile(tile_id))

    def thumbnail(self, tile_id: str, size: int = 224) -> Image.Image:
        """The tile as it was indexed, with `size` as its longer side. `NotFoundError` if the source has changed."""
        tile = self._read_tile(tile_id)
        return read_window(tile.source, self._store.read_credentials(), tile.window, size)

    def surroundings(self, tile_id: str, size: int = 672) -> Image.Image:
        """As `thumbnail`, for three times the tile's width and height, with the tile outlined."""
        return read_context_image(self._read_tile(tile_id), self._store.read_credentials(), size)

    def captions(self, tile_id: str, k: int = 10, **options: Any) -> Results[CaptionHit]:
        """The captions that best match a stored tile."""
        search_options = validate_model(SearchOptions, k=k, **options)
        with self.open_searcher() as searcher:
            return searcher.search_captions(searcher.read_tile_query(tile_id), search_options)

    def get_info(self) -> Summary:
        with self.open_searcher() as searcher:
            return Summary.from_searcher(searcher)

    def list_roots(self) -> dict[str, str]:
        """The location of each root, by the name that its sources' names start with."""
        with self._store.begin_read() as transaction:
            return {root.name: root.location or "/" for root in transaction.registry.roots.values()}

    def list_sources(self) -> list[SourceSummary]:
        """Every source, with its rendering and the reason for it."""
        with self._store.begin_read() as transaction:
            sources = transaction.sources.read_by_key(transaction.generations.get_live().id)
        return sorted(map(SourceSummary.from_source, sources.values()), key=lambda summary: summary.source)

    @contextmanager
    def open_searcher(self) -> Iterator[Searcher]:
        """A searcher on one state of the index, for several operations that must be consistent."""
        with ExitStack() as stack:
            with (
                self._state_lock
            ):  # Transactions begin in order, so the state never has to return to an older revision.
                transaction = stack.enter_context(self._store.begin_read())
                revision, state = transaction.get_revision(), self._state
                if state is None or (state.file_id, state.revision) != (transaction.file_id, revision):
                    state = self._state = self._load_state(transaction, revision)
            yield Searcher(transaction, state)

    def _read_tile(self, tile_id: str) -> StoredTile:
        with self._store.begin_read() as transaction:
            return transaction.tiles.read_by_id(transaction.generations.get_live().id, tile_id)

    def _load_state(self, transaction: Transaction, revision: tuple[str, int]) -> IndexState:
        live, previous = transaction.generations.get_live(), self._state
        # In another file, or in a restored backup, the same row ids may be other tiles.
        is_successor = (
            previous
            and (previous.file_id, previous.generation) == (transaction.file_id, live)
            and previous.revision < revision
        )
        bundle = (
            previous.encoder.bundle if previous and is_successor else self._store.open_bundle(live.bundle)
        )
        encoder = (
            previous.encoder
            if previous and previous.encoder.bundle == bundle
            else Encoder(bundle, self._device, precision=self._precision)
        )
        reusable = previous.galleries if previous and is_successor else {}
        galleries = {
            name: load_gallery(self._store, transaction, live, name, encoder, reusable.get(name))
            for name in GALLERIES
        }
        return IndexState(
            transaction.file_id, revision, live, encoder, transaction.sources.count_totals(live.id), galleries
        )
