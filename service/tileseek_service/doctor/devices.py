"""Checks that compare the encoders, search and filters on a GPU with those on the CPU."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from tileseek import Index
from tileseek.captions.builtin import read_scene_descriptions
from tileseek.search.options import SearchOptions
from tileseek.search.results import TileHit
from tileseek.search.searcher import Searcher
from tileseek.vector_index.faiss_index import CompressedIndex, FlatIndex
from tileseek_service.demo import get_blue_marble_path
from tileseek_service.doctor.results import CheckOutcome, make_outcome

_MIN_COSINE = 0.98
"""Between the CPU's int8 graphs and the GPU's fp16 ones."""
_MIN_AGREEMENT = 0.95
_SAMPLE_COUNT = 16
_VECTOR_COUNT, _DIMENSION, _NLIST = 20_000, 64, 64


def check_encoders(cpu_index: Index, gpu_index: Index) -> CheckOutcome:
    with (
        cpu_index.open_searcher() as cpu_searcher,
        gpu_index.open_searcher() as gpu_searcher,
        Image.open(get_blue_marble_path()) as basemap,
    ):
        size = cpu_searcher.manifest.image_size
        # The crops run from Europe to the Indian Ocean.
        corners = [(2400 + 100 * step, 500 + 60 * step) for step in range(_SAMPLE_COUNT)]
        pixels = np.stack([np.asarray(basemap.crop((x, y, x + size, y + size))) for x, y in corners])
        towers = {
            "text": (cpu_searcher.encode_texts(_sample_texts()), gpu_searcher.encode_texts(_sample_texts())),
            "image": (cpu_searcher.encode_images(pixels), gpu_searcher.encode_images(pixels)),
        }
        precisions = f"{gpu_searcher.encoder.precision} against {cpu_searcher.encoder.precision}"
    min_cosines = {
        tower: min(
            float(cpu_query.global_vector @ gpu_query.global_vector)
            for cpu_query, gpu_query in zip(*queries, strict=True)
        )
        for tower, queries in towers.items()
    }
    detail = f"lowest cosine, {precisions}: text {min_cosines['text']:.4f}, image {min_cosines['image']:.4f}"
    return make_outcome(min(min_cosines.values()) >= _MIN_COSINE, detail)


def check_search(cpu_index: Index, gpu_index: Index) -> CheckOutcome:
    """Both indexes get the same query vectors, so that only the search is compared."""
    intersection_size, union_size, filter_names = 0, 0, set[str]()
    with cpu_index.open_searcher() as cpu_searcher, gpu_index.open_searcher() as gpu_searcher:
        for query in cpu_searcher.encode_texts(_sample_texts()):
            for fields in _iter_filters(cpu_searcher, cpu_searcher.search_tiles(query, SearchOptions())):
                expected, actual = (
                    {hit.id for hit in searcher.search_tiles(query, SearchOptions(**fields))}
                    for searcher in (cpu_searcher, gpu_searcher)
                )
                intersection_size, union_size = (
                    intersection_size + len(expected & actual),
                    union_size + len(expected | actual),
                )
                filter_names.update(fields)
    if not union_size:
        return CheckOutcome("note", "the index has no tiles to compare")
    filters = (
        f"with and without {' and '.join(sorted(filter_names))}"
        if filter_names
        else "without filters, since no tile has coordinates or a date"
    )
    return make_outcome(
        intersection_size >= _MIN_AGREEMENT * union_size,
        f"{intersection_size / union_size:.1%} of hits match the CPU's, {filters}",
    )


def check_faiss_indexes() -> CheckOutcome:
    """Uses random vectors, since a small index exercises neither every FAISS index type nor an ID selector."""
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((_VECTOR_COUNT, _DIMENSION), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for kind, empty_index in (
        ("flat", FlatIndex.create(_DIMENSION)),
        ("compressed", CompressedIndex.train(_NLIST, vectors)),
    ):
        with TemporaryDirectory() as directory:
            empty_index.save(Path(directory), [vectors])
            cpu_index, gpu_index = (type(empty_index).load(Path(directory)) for _ in range(2))
        gpu_index.copy_to_gpu()
        if gpu_index.device != "cuda":
            return CheckOutcome(
                "note", f"FAISS cannot put a {kind} index on the GPU, so it searches on the CPU"
            )
        for mask, count in ((None, 50), (None, 3000), (rng.random(_VECTOR_COUNT) < 0.1, 50)):
            results = (
                index.search(vectors[:_SAMPLE_COUNT], count, mask, nprobe_multiplier=8)
                for index in (cpu_index, gpu_index)
            )
            for (expected, _), (actual, _) in zip(*results, strict=True):
                if mask is not None and not mask[actual].all():
                    return CheckOutcome("failed", f"a {kind} index returns vectors that a filter excludes")
                if len(np.intersect1d(expected, actual)) < _MIN_AGREEMENT * len(expected):
                    return CheckOutcome("failed", f"a {kind} index returns different vectors than on the CPU")
    return CheckOutcome(
        "ok", "flat and compressed indexes agree with the CPU, also with a filter and a large k"
    )


def _sample_texts() -> list[str]:
    captions = read_scene_descriptions()
    return captions[:: len(captions) // _SAMPLE_COUNT]


def _iter_filters(searcher: Searcher, hits: list[TileHit]) -> Iterator[dict[str, Any]]:
    yield {}
    if extent := searcher.compute_extent():
        west, south, east, north = extent
        yield {"bbox": (west, south, (west + east) / 2, north)}
    if date := next((hit.datetime for hit in hits if hit.datetime), None):
        yield {"datetime": f"../{date.date()}"}
