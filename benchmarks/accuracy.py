"""Recall through the HTTP endpoints, and the top-10 loss from approximate search and from the stored vectors."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import TILESEEK_COMMAND, Client, print_table, run_command, start_index_server
from benchmarks.rsicd import Split, create_argument_parser
from tileseek import Index
from tileseek.imagery.whole_image import read_image

_ALPHA = 0.9


def compute_mean_recall(ranks: Iterable[int | None]) -> float:
    """Return the mean of R@1, R@5 and R@10, given the zero-based rank of each query's first relevant hit."""
    rank_array = np.array([10 if rank is None else rank for rank in ranks])
    return 100 * float(np.mean([rank_array < k for k in (1, 5, 10)]))


def compute_overlap_percent(actual: Iterable[Sequence[str]], expected: Iterable[Sequence[str]]) -> float:
    """Return the mean percentage of each `expected` list that is in the corresponding `actual` list."""
    return 100 * float(
        np.mean(
            [
                len(set(actual_ids) & set(expected_ids)) / len(expected_ids)
                for actual_ids, expected_ids in zip(actual, expected, strict=True)
            ]
        )
    )


def search_top_images(client: Client, texts: Iterable[str], **options: Any) -> list[list[str]]:
    return [[Path(hit["source"]).name for hit in client.search_text(text, **options)] for text in texts]


def measure_text_to_image_recall(client: Client, split: Split) -> float:
    top_names = dict(
        zip(split.distinct_captions, search_top_images(client, split.distinct_captions, alpha=1), strict=True)
    )
    pairs = [(name, top_names[caption]) for name, captions in split.captions.items() for caption in captions]
    return compute_mean_recall(names.index(name) if name in names else None for name, names in pairs)


def measure_image_to_text_recall(client: Client, split: Split) -> float:
    """A duplicate caption is ranked once, and is relevant for every image that has its text."""
    ranks = []
    for name, captions in split.captions.items():
        hits = client.search_image((split.image_directory / name).read_bytes(), alpha=1)
        ranks.append(next((rank for rank, hit in enumerate(hits) if hit["text"] in captions), None))
    return compute_mean_recall(ranks)


def compute_full_precision_top_images(
    index_directory: Path, split: Split, texts: Sequence[str]
) -> list[list[str]]:
    """Return each text's top 10 by the fused score's definition, with all tokens in float32."""
    with Index.open(index_directory) as index, index.open_searcher() as searcher:
        encoder = searcher.encoder
    names, size = list(split.captions), encoder.manifest.image_size
    encoded = [encoder.encode_images(read_image(split.image_directory / name, size)[None]) for name in names]
    vectors, patches = (np.concatenate(parts) for parts in zip(*encoded, strict=True))
    top_names: list[list[str]] = [[] for _ in texts]
    for text_indices, ids in encoder.iter_text_batches(texts):
        text_vectors, words = encoder.encode_tokens(ids)
        cosines = np.tensordot(words, patches, axes=(2, 2))  # (texts, words, images, patches)
        pairs = words.any(axis=2).sum(axis=1, keepdims=True) * patches.shape[1]
        local_scores = np.sqrt(np.sum(cosines**2, axis=(1, 3)) / pairs)
        scores = _ALPHA * text_vectors @ vectors.T + (1 - _ALPHA) * local_scores
        for text_index, image_indices in zip(text_indices, np.argsort(-scores)[:, :10], strict=True):
            top_names[text_index] = [names[image] for image in image_indices]
    return top_names


def measure_accuracy(split: Split, model: str, step: int = 1, device: str = "auto") -> dict[str, float]:
    """The two top-10 comparisons use every `step`th caption."""
    texts = split.distinct_captions[::step]
    with tempfile.TemporaryDirectory() as temporary_directory:
        index_directory = Path(temporary_directory, "index")
        caption_options = ["--captions", split.captions_file, "--captions-split", "test"]
        options = ["--index", index_directory, "--model", model, "--device", device, *caption_options]
        run_command([*TILESEEK_COMMAND, "index", split.image_directory, *options])
        with start_index_server(index_directory, device) as client:
            exact_top_images = search_top_images(client, texts, alpha=_ALPHA, exact=True)
            metrics = {
                "text to image": measure_text_to_image_recall(client, split),
                "image to text": measure_image_to_text_recall(client, split),
                "default versus exact": compute_overlap_percent(
                    search_top_images(client, texts, alpha=_ALPHA), exact_top_images
                ),
            }
        return metrics | {
            "stored versus all tokens": compute_overlap_percent(
                exact_top_images, compute_full_precision_top_images(index_directory, split, texts)
            )
        }


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default="clip")
    arguments = parser.parse_args()
    metrics = measure_accuracy(Split.read(arguments.rsicd), arguments.model, device=arguments.device)
    print_table(["Measure", "%"], [(name, f"{value:.2f}") for name, value in metrics.items()])


if __name__ == "__main__":
    main()
