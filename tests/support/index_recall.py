"""The six retrieval recalls, computed from an index's top 10. This module does not import torch."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tileseek import Index, update_index
from tileseek.encoders.bundle import Bundle
from tileseek.hardware import Device
from tileseek.ingest.captions import normalize_caption
from tileseek_train.datasets.pairs import Example
from tileseek_train.evaluation.recall import RecallAccumulator, Recalls, shuffle_pairs


def compute_index_recalls(bundle: Bundle, examples: Sequence[Example], device: Device = "cpu") -> Recalls:
    """The index stores a repeated caption once. Here it takes one rank per pair, as in published results."""
    images, image_indices, captions = shuffle_pairs(examples)
    columns = defaultdict(list)
    for column, caption in enumerate(captions):
        columns[normalize_caption(caption)].append(column)
    image_to_text, text_to_image = np.full((2, len(images), len(captions)), -np.inf, np.float32)
    with tempfile.TemporaryDirectory() as temporary_directory:
        index_directory, image_directory = (
            Path(temporary_directory, "index"),
            Path(temporary_directory, "archive"),
        )
        image_directory.mkdir()
        for row, image in enumerate(images):
            (image_directory / f"{row}{image.file.suffix}").symlink_to(image.file.resolve())
        update_index(
            index_directory, [image_directory], bundle=bundle.directory, captions=captions, device=device
        )
        with Index.open(index_directory, device=device) as index:
            if (tile_count := index.get_info().tiles) != len(images):
                raise RuntimeError(f"{len(images)} images gave {tile_count} tiles; each must be one.")
            for row, image in enumerate(images):
                for caption_hit in index.search_image(image.file):
                    image_to_text[row, columns[normalize_caption(caption_hit.text)]] = caption_hit.score
            for text, hits in zip(columns, index.search_texts(list(columns)), strict=True):
                for hit in hits:
                    text_to_image[int(Path(hit.source).stem), columns[text]] = hit.score
    accumulator = RecallAccumulator(image_indices)
    accumulator.add_batch(image_to_text, text_to_image)
    return accumulator.compute_recalls()
