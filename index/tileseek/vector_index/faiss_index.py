"""The two FAISS index kinds: flat, which is exact, and compressed, which rescores an IVF-PQ shortlist."""

import itertools
import logging
import math
import threading
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np

from tileseek.hardware import get_cpu_count
from tileseek.types import Floats, Mask, RowIds
from tileseek.vector_index.base import Neighbours, VectorIndex
from tileseek.vector_index.scalar_quantizer import QuantizedVectors

FLAT = "Flat"

_log = logging.getLogger(__name__)

_FAISS_FILE = "index.faiss"
_MAX_GPU_K = 2048
_GPU_CHUNK_ROWS = 65_536
_NPROBE = 96
_SHORTLIST_SIZE = 600
_NPROBE_EXPONENT, _SHORTLIST_EXPONENT = 0.125, 0.3
"""Above a million vectors, both grow as these powers of the count."""
_MAX_BRUTE_FORCE_ROWS = 10_000
_SEARCHES_BEFORE_PREFAULT = 10
"""So that a command that searches once does not read the whole file."""


def get_factory_string(nlist: int, dimension: int) -> str:
    """Flat if `nlist` is 0; otherwise IVF with residuals at two bits a dimension, scanned with SIMD."""
    return f"IVF{nlist},PQ{dimension // 2}x4fsr" if nlist else FLAT


def get_index_class(factory_string: str) -> type[VectorIndex]:
    return FlatIndex if factory_string == FLAT else CompressedIndex


class _FaissIndex(VectorIndex):
    def __init__(self, index: Any) -> None:
        self._index = index
        self._gpu_index: Any = None
        self._gpu_lock = threading.Lock()

    def __len__(self) -> int:
        return int(self._index.ntotal)

    @property
    def device(self) -> str:
        return "cpu" if self._gpu_index is None else "cuda"

    def copy_to_gpu(self) -> None:
        """A GPU scans every vector, so its copy is always flat."""
        if not faiss.get_num_gpus():
            return
        try:
            resources = faiss.StandardGpuResources()
            gpu_index = faiss.index_cpu_to_gpu(resources, 0, faiss.IndexFlatIP(self._index.d))
            for start in range(0, len(self), _GPU_CHUNK_ROWS):
                gpu_index.add(self.get_embeddings(np.arange(start, min(start + _GPU_CHUNK_ROWS, len(self)))))
            self._gpu_index, self._gpu_resources = gpu_index, resources
        except RuntimeError as error:
            _log.warning("FAISS stays on the CPU: %s", str(error).splitlines()[0])

    def search(
        self, queries: Floats, count: int, mask: Mask | None = None, nprobe_multiplier: int = 1
    ) -> list[Neighbours]:
        # On a GPU, FAISS ignores selectors and limits k.
        if self._gpu_index is not None and mask is None and count <= _MAX_GPU_K:
            with self._gpu_lock:
                return _remove_padding(*self._gpu_index.search(queries, count))
        return self._search_on_cpu(queries, count, mask, nprobe_multiplier)

    @abstractmethod
    def _search_on_cpu(
        self, queries: Floats, count: int, mask: Mask | None, nprobe_multiplier: int
    ) -> list[Neighbours]: ...

    def _search_faiss(
        self, queries: Floats, count: int, mask: Mask | None, parameters: Any
    ) -> list[Neighbours]:
        if mask is not None:
            bits = np.packbits(mask, bitorder="little")
            # The local name keeps the selector alive during the search.
            parameters.sel = selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))  # noqa: F841
        faiss.omp_set_num_threads(
            1
        )  # For this thread only. Waking others costs more than a few queries gain.
        return _remove_padding(*self._index.search(queries, count, params=parameters))

    def _write_faiss_file(self, directory: Path, new_vectors: Iterable[Floats]) -> None:
        faiss.omp_set_num_threads(get_cpu_count())
        for vectors in new_vectors:
            self._index.add(vectors)
        with (directory / _FAISS_FILE).open("wb") as file:  # FAISS's own writer only prints a failed close.
            faiss.write_index(self._index, faiss.PyCallbackIOWriter(file.write))


class FlatIndex(_FaissIndex):
    @classmethod
    def create(cls, dimension: int) -> Self:
        return cls(faiss.IndexFlatIP(dimension))

    @classmethod
    def load(cls, directory: Path, *, memory_mapped: bool = True) -> Self:
        return cls(_read_faiss_file(directory, memory_mapped))

    def save(self, directory: Path, new_vectors: Iterable[Floats]) -> None:
        self._write_faiss_file(directory, new_vectors)

    def copy_with(self, new_vectors: Iterable[Floats]) -> FlatIndex:
        """A copy in memory, with `new_vectors` appended."""
        index = faiss.clone_index(self._index)
        for vectors in new_vectors:
            index.add(vectors)
        return FlatIndex(index)

    def get_embeddings(self, positions: RowIds) -> Floats:
        return np.asarray(self._index.reconstruct_batch(positions))

    def _search_on_cpu(
        self, queries: Floats, count: int, mask: Mask | None, nprobe_multiplier: int
    ) -> list[Neighbours]:
        return self._search_faiss(queries, count, mask, faiss.SearchParameters())


class CompressedIndex(_FaissIndex):
    def __init__(self, index: Any, quantized: QuantizedVectors) -> None:
        super().__init__(index)
        self._quantized = quantized
        self._search_counter = itertools.count()

    @classmethod
    def train(cls, nlist: int, sample: Floats) -> Self:
        """An empty index for vectors distributed like `sample`."""
        dimension = sample.shape[1]
        index = faiss.index_factory(
            dimension, get_factory_string(nlist, dimension), faiss.METRIC_INNER_PRODUCT
        )
        index.nprobe = min(nlist, _NPROBE)
        faiss.omp_set_num_threads(get_cpu_count())
        index.train(sample)
        return cls(index, QuantizedVectors.train(sample))

    @classmethod
    def load(cls, directory: Path, *, memory_mapped: bool = True) -> Self:
        return cls(_read_faiss_file(directory, memory_mapped), QuantizedVectors.load(directory))

    def save(self, directory: Path, new_vectors: Iterable[Floats]) -> None:
        self._write_faiss_file(directory, self._quantized.write_through(directory, new_vectors))

    def clear(self) -> None:
        """Remove the vectors, and keep the trained quantizers."""
        self._index.reset()
        self._quantized = self._quantized._replace(codes=self._quantized.codes[:0])

    def get_embeddings(self, positions: RowIds) -> Floats:
        return self._quantized.decode(positions)

    def verify(self, expected_count: int) -> None:
        super().verify(expected_count)
        if len(self._quantized.codes) != expected_count:
            raise ValueError(
                f"the index has {len(self._quantized.codes)} scalar codes, expected {expected_count}"
            )

    def _search_on_cpu(
        self, queries: Floats, count: int, mask: Mask | None, nprobe_multiplier: int
    ) -> list[Neighbours]:
        if next(self._search_counter) == _SEARCHES_BEFORE_PREFAULT:
            threading.Thread(target=self._quantized.prefault, daemon=True).start()
        results = []
        for query, positions in zip(
            queries, self._find_shortlists(queries, count, mask, nprobe_multiplier), strict=True
        ):
            scores = self._quantized.compute_scores(positions, query)
            top = np.argsort(-scores)[:count]
            results.append(Neighbours(positions[top], scores[top]))
        return results

    def _find_shortlists(
        self, queries: Floats, count: int, mask: Mask | None, nprobe_multiplier: int
    ) -> list[RowIds]:
        match_count = len(self) if mask is None else int(np.count_nonzero(mask))
        if mask is not None and match_count <= _MAX_BRUTE_FORCE_ROWS:
            return [np.flatnonzero(mask)] * len(queries)
        millions = max(1, len(self) / 1e6)
        # A filter thins every inverted list, so nprobe grows to scan as many matches as without it.
        nprobe = math.ceil(
            self._index.nprobe * millions**_NPROBE_EXPONENT * nprobe_multiplier * len(self) / match_count
        )
        shortlist_size = round(_SHORTLIST_SIZE * millions**_SHORTLIST_EXPONENT) + 3 * count
        parameters = faiss.SearchParametersIVF(nprobe=min(self._index.nlist, nprobe))
        return [result.positions for result in self._search_faiss(queries, shortlist_size, mask, parameters)]


def _read_faiss_file(directory: Path, memory_mapped: bool) -> Any:
    return faiss.read_index(str(directory / _FAISS_FILE), faiss.IO_FLAG_MMAP_IFC if memory_mapped else 0)


def _remove_padding(scores: Floats, positions: RowIds) -> list[Neighbours]:
    """FAISS pads a short result with position -1."""
    return [
        Neighbours(row[row >= 0], row_scores[row >= 0])
        for row, row_scores in zip(positions, scores, strict=True)
    ]
