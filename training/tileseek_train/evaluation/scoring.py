"""Fused scores of all images with all captions, computed with the search functions in bounded memory."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from tileseek.encoders.bundle import LocalKind, Tower
from tileseek.encoders.encoder import Embeddings
from tileseek.encoders.similarity import compute_local_factors, compute_local_scores, fuse_scores
from tileseek.types import Floats
from tileseek_train.datasets.pairs import Example
from tileseek_train.evaluation.encoding import (
    Indices,
    Towers,
    iter_image_embeddings,
    iter_text_embeddings,
    tokenize_unique_captions,
)
from tileseek_train.evaluation.recall import RecallAccumulator, Recalls, shuffle_pairs


@dataclass(frozen=True)
class Scorer:
    towers: Towers
    image_size: int
    local_kind: LocalKind

    def compute_recalls(self, examples: Sequence[Example], alphas: Sequence[float]) -> dict[float, Recalls]:
        images, image_indices, captions = shuffle_pairs(examples)
        accumulators = {alpha: RecallAccumulator(image_indices) for alpha in alphas}
        for global_part, local_part, biases in self.iter_scores(images, captions, local=min(alphas) < 1):
            for alpha, accumulator in accumulators.items():
                accumulator.add_batch(fuse_scores(global_part, local_part, alpha) + biases)
        return {alpha: accumulator.compute_recalls() for alpha, accumulator in accumulators.items()}

    def iter_scores(
        self, images: list[Example], captions: Sequence[str], *, local: bool = True
    ) -> Iterator[tuple[Floats, Floats, Floats]]:
        """Yield S_g, S_l and the biases, each (B, len(captions)), per image batch. S_l is zero unless `local`.

        The bias is the image's plus the caption's. The query's term is constant, so it does not affect ranks.
        """
        texts, columns = tokenize_unique_captions(self.towers, captions)
        with tempfile.TemporaryFile() as spill_file:
            text_vectors, galleries = self._encode_texts(texts, spill_file)
            text_biases = self._compute_biases("text", text_vectors)
            for embeddings in iter_image_embeddings(self.towers, images, self.image_size):
                global_part = embeddings.global_vectors @ text_vectors.T
                local_part = (
                    self._compute_local_scores(embeddings, galleries) if local else np.zeros_like(global_part)
                )
                biases = self._compute_biases("image", embeddings.global_vectors)[:, None] + text_biases
                yield global_part[:, columns], local_part[:, columns], biases[:, columns]

    def encode_global_vectors(
        self, images: list[Example], captions: Sequence[str]
    ) -> tuple[Floats, Floats, Indices]:
        """Return the global vectors of `images` and of the unique `captions`, and each caption's index among those."""
        texts, text_indices = tokenize_unique_captions(self.towers, captions)
        text_vectors = [batch.global_vectors for batch in iter_text_embeddings(self.towers, texts)]
        image_vectors = [
            batch.global_vectors for batch in iter_image_embeddings(self.towers, images, self.image_size)
        ]
        return np.concatenate(image_vectors), np.concatenate(text_vectors), text_indices

    def _compute_biases(self, tower: Tower, vectors: Floats) -> Floats:
        hubness = self.towers.hubness
        return hubness.compute_biases(tower, vectors) if hubness else np.zeros(len(vectors), np.float32)

    def _encode_texts(
        self, texts: list[tuple[int, ...]], spill_file: IO[bytes]
    ) -> tuple[Floats, list[Floats]]:
        """Return the global vectors, and one array of local factors per batch, memory-mapped from `spill_file`."""
        vectors, shapes = [], []
        for embeddings in iter_text_embeddings(self.towers, texts):
            vectors.append(embeddings.global_vectors)
            shapes.append(embeddings.local_vectors.shape)
            spill_file.write(compute_local_factors(embeddings.local_vectors, self.local_kind).tobytes())
        spill_file.flush()
        stored = np.asarray(np.memmap(spill_file, np.float32, "r"))
        batches = np.split(stored, np.prod(shapes, axis=1).cumsum()[:-1].tolist())
        return np.concatenate(vectors), [
            batch.reshape(shape) for batch, shape in zip(batches, shapes, strict=True)
        ]

    def _compute_local_scores(self, images: Embeddings, galleries: list[Floats]) -> Floats:
        queries = compute_local_factors(images.local_vectors, self.local_kind)
        parts = [
            [compute_local_scores(query, gallery, self.local_kind) for query in queries]
            for gallery in galleries
        ]
        return np.concatenate(parts, axis=1)
