"""The index behind the routes, with a queue for each kind of work, so that one kind cannot block another."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from fastapi import Request, Response

from tileseek import Index
from tileseek.cancellation import raise_if_cancelled
from tileseek.errors import ImageError, UnavailableError
from tileseek.hardware import get_cpu_count
from tileseek.imagery.whole_image import convert_to_pixels, decode_upload
from tileseek.search.ranking import Query
from tileseek.search.searcher import Searcher
from tileseek.types import Pixels
from tileseek_service.api.metrics import Metrics
from tileseek_service.api.queues import CallQueue, WorkQueue
from tileseek_service.api.responses import create_json_response, create_results_response
from tileseek_service.api.schemas import BatchAnswer, ImageSearch, SingleSearch, TileSearch
from tileseek_service.settings import Settings

_MAX_TEXT_BATCH_SIZE = 32
_MAX_IMAGE_BATCH_SIZE = 8
_MAX_TEXT_WORKERS = 4
_MAX_BATCHED_K = 200

type _ResponseFunctions = Iterator[Callable[[], Response]]


class _DecodedUpload(NamedTuple):
    search: ImageSearch
    pixels: Pixels


class SearchService:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._index: Index | None = None
        self.metrics = Metrics()
        max_length, worker_count = settings.max_queue, max(2, get_cpu_count() // 2)
        self._text_queue = WorkQueue(
            "text",
            self._prepare_text_batch,
            worker_count=min(get_cpu_count(), _MAX_TEXT_WORKERS),
            max_length=max_length,
            max_batch_size=_MAX_TEXT_BATCH_SIZE,
        )
        self._image_queue = WorkQueue(
            "image",
            self._prepare_image_batch,
            worker_count=2,  # One batch is ranked while the next is encoded.
            max_length=max_length,
            max_batch_size=_MAX_IMAGE_BATCH_SIZE,
        )
        # Decoding one upload at the size limits takes up to 800 MB.
        self._upload_queue = CallQueue("upload", worker_count=1, max_length=max_length)
        self._long_search_queue = CallQueue("long", worker_count=worker_count, max_length=max_length)
        self.thumbnail_queue = CallQueue("picture", worker_count=worker_count, max_length=4 * max_length)
        self.lookup_queue = CallQueue("lookup", worker_count=2, max_length=max_length)
        self._queues: list[WorkQueue[Any, Any]] = [
            self._text_queue,
            self._image_queue,
            self._upload_queue,
            self._long_search_queue,
            self.thumbnail_queue,
            self.lookup_queue,
        ]
        for queue in self._queues:
            self.metrics.queue_length.labels(queue.name).set_function(queue.get_length)

    @property
    def index(self) -> Index:
        if self._index is None:
            raise UnavailableError("The index is still being built. Try again in a moment.")
        return self._index

    def start(self, index: Index) -> None:
        """Warm up both encoders, so that no request waits for them to load, and start serving `index`."""
        index.search_text("warming up")
        index.search_image(np.zeros((8, 8, 3), np.uint8))
        with index.open_searcher() as searcher:
            searcher.encode_texts(["warming up"], bulk=True)
        self._index = index

    def close(self) -> None:
        for queue in self._queues:
            queue.close()
        if self._index is not None:
            self._index.close()

    async def search_tiles(self, search: SingleSearch) -> Response:
        if _is_long_search(search):
            return await self._long_search_queue.call(
                partial(_run_unbatched, self._prepare_text_batch, search)
            )
        return await self._text_queue.submit(search)

    async def search_batch(self, searches: Sequence[TileSearch]) -> Response:
        def run_searches() -> Response:
            with self.index.open_searcher() as searcher:
                pairs = zip(searches, self._encode_texts(searcher, searches), strict=True)
                responses = [
                    searcher.search_with_feedback(search, text=text).to_response() for search, text in pairs
                ]
            return create_json_response(BatchAnswer.model_construct(answers=responses))

        return await self._long_search_queue.call(run_searches)

    async def search_image(self, search: ImageSearch) -> Response:
        upload = await self._upload_queue.call(partial(self._decode_upload, search))
        if _is_long_search(search):
            return await self._long_search_queue.call(
                partial(_run_unbatched, self._prepare_image_batch, upload)
            )
        return await self._image_queue.submit(upload)

    def _encode_texts(
        self, searcher: Searcher, searches: Sequence[TileSearch], bulk: bool = False
    ) -> list[Query | None]:
        """Return the text query of each search, or None for a search that has only example tiles."""
        self.metrics.batch_size.labels("text").observe(len(searches))
        queries = iter(
            searcher.encode_texts([search.query for search in searches if search.query], bulk=bulk)
        )
        return [next(queries) if search.query else None for search in searches]

    def _prepare_text_batch(self, searches: list[SingleSearch]) -> _ResponseFunctions:
        def run_search(search: SingleSearch, text: Query | None) -> Response:
            return create_results_response(searcher.search_with_feedback(search, text=text), search.format)

        with self.index.open_searcher() as searcher:
            # A batch forms only when all workers are busy, so it is encoded on a single core.
            queries = self._encode_texts(searcher, searches, bulk=len(searches) > 1)
            for search, text in zip(searches, queries, strict=True):
                yield partial(run_search, search, text)

    def _decode_upload(self, search: ImageSearch) -> _DecodedUpload:
        with self.index.open_searcher() as searcher:
            image_size = searcher.manifest.image_size
        content = search.file.file.read()
        raise_if_cancelled()
        try:
            return _DecodedUpload(search, decode_upload(content, image_size))
        except ImageError as error:
            raise ImageError(f"Cannot read the upload: {error}") from error

    def _prepare_image_batch(self, uploads: list[_DecodedUpload]) -> _ResponseFunctions:
        def run_search(search: ImageSearch, image: Query) -> Response:
            if search.target == "captions":
                return create_results_response(searcher.search_captions(image, search), search.format)
            text = searcher.encode_text(search.query) if search.query else None
            results = searcher.search_with_feedback(search, text=text, image=image)
            return create_results_response(results, search.format)

        self.metrics.batch_size.labels("image").observe(len(uploads))
        with self.index.open_searcher() as searcher:
            # A migration may have changed `image_size` since an upload was decoded.
            image_size = searcher.manifest.image_size
            pixels = np.stack([convert_to_pixels(upload.pixels, image_size) for upload in uploads])
            for upload, image in zip(uploads, searcher.encode_images(pixels), strict=True):
                yield partial(run_search, upload.search, image)


def get_search_service(request: Request) -> SearchService:
    service: SearchService = request.app.state.search_service
    return service


def _is_long_search(search: SingleSearch | ImageSearch) -> bool:
    """Whether `search` could delay the other searches of a batch noticeably."""
    return search.exact or search.k > _MAX_BATCHED_K or search.intersects is not None


def _run_unbatched[Job](prepare_batch: Callable[[list[Job]], _ResponseFunctions], job: Job) -> Response:
    (response,) = [create_response() for create_response in prepare_batch([job])]
    return response
