"""Encoding of images and texts with a bundle's ONNX graphs.

Shape legend for the library: B batch, S image size, L tokens or other local vectors, D width, N gallery.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from tileseek.encoders.bundle import HUBNESS, TOKENIZER, Bundle, Precision, Tower, get_graph_name
from tileseek.encoders.hubness import Hubness
from tileseek.encoders.runtime import open_session, run_with_io_binding, should_use_cuda
from tileseek.encoders.tokenizer import Tokenizer, pad_token_ids
from tileseek.errors import ModelError
from tileseek.hardware import Device, get_cpu_count
from tileseek.types import Floats

_CPU_PRECISION_ORDER: tuple[Precision, ...] = ("int8", "fp32", "fp16")
_CUDA_PRECISION_ORDER: tuple[Precision, ...] = ("fp16", "fp32", "int8")
_MAX_QUERY_THREADS = 4
_TOKENS_PER_BATCH = 512
_MAX_PADDING_TOKENS = 20
"""On a CPU, the fixed cost of a call (reading all weights) equals that of about this many tokens."""


def select_precision(available: Iterable[Precision], *, cuda: bool) -> Precision:
    return min(available, key=(_CUDA_PRECISION_ORDER if cuda else _CPU_PRECISION_ORDER).index)


class Embeddings(NamedTuple):
    global_vectors: Floats
    """(B, D), unit length."""
    local_vectors: Floats
    """(B, L, D), unit length, or zero at padding."""


class Encoder:
    """A bundle's image and text towers. Each is loaded lazily and is thread-safe.

    With `bulk`, each call uses one thread and the caller runs `worker_count` calls concurrently (on a CPU,
    `cpu_worker_count` or one per core), which maximizes throughput. Without it, each call uses several threads, which
    minimizes latency.
    """

    def __init__(
        self,
        bundle: Bundle,
        device: Device = "auto",
        *,
        precision: Precision | None = None,
        bulk: bool = False,
        cpu_worker_count: int | None = None,
    ) -> None:
        self.bundle = bundle
        self.manifest = bundle.manifest
        available = [precision] if precision else list(self.manifest.precisions)
        if precision and precision not in self.manifest.precisions:
            raise ModelError(f"The bundle has no {precision} graphs; export it with --precision {precision}.")
        cuda_precision = select_precision(available, cuda=True)
        self.cuda = should_use_cuda(device, bundle.directory / get_graph_name("text", cuda_precision))
        self.precision = select_precision(available, cuda=self.cuda)
        self.worker_count = 2 if self.cuda else cpu_worker_count or get_cpu_count()
        self.batch_size = 128 if self.cuda else 8
        self._thread_count = 1 if bulk else min(get_cpu_count(), _MAX_QUERY_THREADS)
        self._sessions: dict[tuple[Tower, int], Any] = {}
        self._session_lock = threading.Lock()

    @property
    def device(self) -> str:
        return "cuda" if self.cuda else "cpu"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self.bundle.verify([TOKENIZER])
        path = self.bundle.directory / TOKENIZER
        try:
            return Tokenizer(path.read_text(encoding="utf-8"), self.manifest.context_length)
        except ValueError as error:
            raise ModelError(f"{path} is damaged ({error}); copy or export the bundle again.") from error

    @cached_property
    def hubness(self) -> Hubness | None:
        if not self.manifest.hubness:
            return None
        self.bundle.verify([HUBNESS])
        path = self.bundle.directory / HUBNESS
        try:
            with path.open("rb") as file:
                return Hubness.from_arrays(np.load(file))
        except (ValueError, TypeError, EOFError, BadZipFile) as error:
            raise ModelError(f"{path} is damaged; copy or export the bundle again.") from error

    def encode_images(self, pixels: NDArray[np.uint8]) -> Embeddings:
        """pixels: (B, S, S, 3), RGB."""
        return self._run_tower("image", {"pixels": pixels})

    def encode_tokens(self, ids: NDArray[np.int64], *, bulk: bool = False) -> Embeddings:
        """ids: (B, L), zero after each end token. `bulk` applies to this call only."""
        return self._run_tower("text", {"ids": ids}, bulk)

    def iter_text_batches(self, texts: Sequence[str]) -> Iterator[tuple[list[int], NDArray[np.int64]]]:
        return self.iter_token_batches([self.tokenizer(text).ids for text in texts])

    def iter_token_batches(self, rows: Sequence[list[int]]) -> Iterator[tuple[list[int], NDArray[np.int64]]]:
        """Return batches of (indices into `rows`, padded ids). On a CPU, batches are bucketed by length."""
        batches: list[list[int]] = []
        length = padding = 0
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
            padding += length - len(rows[index])
            is_full = not batches or len(batches[-1]) >= max(self.batch_size, _TOKENS_PER_BATCH // length)
            if is_full or (padding > _MAX_PADDING_TOKENS and not self.cuda):
                batches.append([])
                length, padding = len(rows[index]), 0
            batches[-1].append(index)
        return ((batch, pad_token_ids([rows[index] for index in batch])) for batch in batches)

    def get_session(self, tower: Tower, bulk: bool = False) -> Any:
        """Return the tower's session, loading it on first use."""
        thread_count = 1 if bulk and not self.cuda else self._thread_count
        with self._session_lock:
            if (tower, thread_count) not in self._sessions:
                graph = self.bundle.directory / get_graph_name(tower, self.precision)
                self.bundle.verify([graph.name, f"{graph.name}.data"])
                self._sessions[tower, thread_count] = open_session(
                    graph, cuda=self.cuda, threads=thread_count
                )
            return self._sessions[tower, thread_count]

    def _run_tower(self, tower: Tower, inputs: dict[str, Any], bulk: bool = False) -> Embeddings:
        session = self.get_session(tower, bulk)
        embeddings = Embeddings(
            *(run_with_io_binding(session, inputs) if self.cuda else session.run(None, inputs))
        )
        if not np.isfinite(embeddings.global_vectors).all():
            raise ModelError(
                f"The {self.precision} {tower} encoder overflowed; export with --precision fp32, and for an "
                "existing index pass that bundle to `tileseek migrate --model`."
            )
        return embeddings
