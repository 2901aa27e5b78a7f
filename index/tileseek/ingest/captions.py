"""The captions that image-to-text search ranks."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from tileseek.captions.records import replace_surrogates
from tileseek.encoders.encoder import Encoder
from tileseek.errors import CaptionError
from tileseek.ingest.report import OnProgress, Progress
from tileseek.store.database import Store
from tileseek.store.embeddings import pack_embeddings
from tileseek.store.generations import Generation


def normalize_caption(caption: str) -> str:
    """Equal for captions that differ only in letter case or whitespace."""
    return " ".join(caption.casefold().split())


def deduplicate_captions(captions: Iterable[str]) -> list[str]:
    """Each caption once, in its first spelling. Blank ones are dropped."""
    first_spellings: dict[str, str] = {}
    for caption in captions:
        if key := normalize_caption(caption := replace_surrogates(caption.strip())):
            first_spellings.setdefault(key, caption)
    if not first_spellings:
        raise CaptionError("There are no captions, or all of them are blank.")
    return list(first_spellings.values())


def replace_captions(
    store: Store,
    generation: Generation,
    encoder: Encoder,
    captions: list[str],
    on_progress: OnProgress | None,
) -> None:
    """Replace the generation's captions in one transaction. Only new ones are encoded."""
    with store.create_lock(f"captions-{generation.id}"):
        with store.begin_read() as transaction:
            stored = transaction.captions.read_texts(generation.id)
        new_captions = [caption for caption in captions if caption not in stored]
        embeddings = _encode_captions(new_captions, encoder, on_progress) if new_captions else {}
        with store.begin_write() as transaction:
            if generation in transaction.generations.get_by_role().values():
                transaction.captions.delete(generation.id, stored.difference(captions))
                transaction.captions.insert(
                    generation.id, ((text, embeddings[i]) for i, text in enumerate(new_captions))
                )


def _encode_captions(
    captions: list[str], encoder: Encoder, on_progress: OnProgress | None
) -> dict[int, bytes]:
    """The packed embeddings by index in `captions`."""

    def encode_batch(batch: tuple[list[int], NDArray[np.int64]]) -> dict[int, bytes]:
        indices, token_ids = batch
        packed = pack_embeddings(
            encoder.encode_tokens(token_ids), encoder.manifest.local, "captions", encoder.hubness
        )
        return dict(zip(indices, packed, strict=True))

    embeddings: dict[int, bytes] = {}
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(encoder.worker_count) as pool:
        for batch_embeddings in pool.map(encode_batch, encoder.iter_text_batches(captions)):
            embeddings |= batch_embeddings
            if on_progress:
                on_progress(Progress("captions", len(embeddings), len(captions)))
    return embeddings
