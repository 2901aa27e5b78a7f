"""Batched encoding of a dataset's images and captions with a torch model or a bundle."""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tileseek.encoders.encoder import Embeddings
from tileseek.encoders.hubness import Hubness
from tileseek.encoders.tokenizer import Tokenizer, pad_token_ids
from tileseek.errors import ModelError
from tileseek_train.datasets.pairs import Example, read_pixels
from tileseek_train.runtime.progress import create_progress_bar, map_with_prefetch

Indices = NDArray[np.intp]

_IMAGE_BATCH_SIZE = 32
_TEXT_BATCH_SIZE = 128


class Towers(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def hubness(self) -> Hubness | None: ...

    def encode_images(self, pixels: NDArray[np.uint8]) -> Embeddings: ...

    def encode_tokens(self, ids: NDArray[np.int64]) -> Embeddings: ...


def tokenize_unique_captions(
    towers: Towers, captions: Sequence[str]
) -> tuple[list[tuple[int, ...]], Indices]:
    """Return the unique token id sequences, shortest first, and each caption's index among them."""
    ids_by_caption = {caption: tuple(towers.tokenizer(caption).ids) for caption in set(captions)}
    texts = sorted(set(ids_by_caption.values()), key=lambda ids: (len(ids), ids))
    index_by_ids = {ids: index for index, ids in enumerate(texts)}
    return texts, np.array([index_by_ids[ids_by_caption[caption]] for caption in captions])


def iter_text_embeddings(towers: Towers, texts: list[tuple[int, ...]]) -> Iterator[Embeddings]:
    """Yield the embeddings of `texts` in order. Each batch has one sequence length, so there is no padding."""
    with create_progress_bar("Encoding captions", len(texts), "caption") as bar:
        for _, same_length_texts in groupby(texts, key=len):
            for batch in batched(same_length_texts, _TEXT_BATCH_SIZE, strict=False):
                yield _check_finite(towers.encode_tokens(pad_token_ids(batch)))
                bar.update(len(batch))


def iter_image_embeddings(towers: Towers, images: list[Example], size: int) -> Iterator[Embeddings]:
    with create_progress_bar("Encoding images", len(images), "image") as bar:
        for pixels in map_with_prefetch(
            lambda batch: read_pixels(batch, size), batched(images, _IMAGE_BATCH_SIZE, strict=False), 1
        ):
            yield _check_finite(towers.encode_images(pixels))
            bar.update(len(pixels))


def _check_finite(embeddings: Embeddings) -> Embeddings:
    if not all(np.isfinite(vectors).all() for vectors in embeddings):
        raise ModelError(
            "The model returned embeddings with NaN or infinite values; its training has diverged."
        )
    return embeddings
