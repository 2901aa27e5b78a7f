"""The interface of a nearest-neighbour index. Shapes: Q queries, N vectors, D dimensions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from tileseek.types import Floats, Mask, RowIds


class Neighbours(NamedTuple):
    """The result of one query, best first."""

    positions: RowIds
    """In the order in which the vectors were added."""
    scores: Floats
    """Inner products."""


class VectorIndex(ABC):
    """Maximum inner product search over a fixed set of vectors. `search` may be called from any thread."""

    @classmethod
    @abstractmethod
    def load(cls, directory: Path, *, memory_mapped: bool = True) -> Self: ...

    @abstractmethod
    def save(self, directory: Path, new_vectors: Iterable[Floats]) -> None:
        """Write the index with `new_vectors` appended. It must not be memory-mapped, and is unusable afterwards."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def search(
        self, queries: Floats, count: int, mask: Mask | None = None, nprobe_multiplier: int = 1
    ) -> list[Neighbours]:
        """Up to `count` neighbours for each of the (Q, D) `queries`, among the positions where `mask` (N,) is true.

        An approximate index searches more thoroughly with a larger `nprobe_multiplier`.
        """

    @abstractmethod
    def get_embeddings(self, positions: RowIds) -> Floats:
        """(len(positions), D), as precise as the index stores them."""

    def verify(self, expected_count: int) -> None:
        """Raise `ValueError` unless all parts of the index have `expected_count` vectors."""
        if len(self) != expected_count:
            raise ValueError(f"the index has {len(self)} vectors, expected {expected_count}")

    @property
    @abstractmethod
    def device(self) -> str:
        """`cpu` or `cuda`."""

    @abstractmethod
    def copy_to_gpu(self) -> None:
        """Search on a GPU from now on, if there is one and the index fits."""
