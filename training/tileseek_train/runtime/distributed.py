"""The process group that torchrun starts, or a single process."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

# The other processes wait at a barrier during a method's preprocessing, which can take this long.
_PROCESS_GROUP_TIMEOUT = timedelta(days=2)


@dataclass(frozen=True)
class DistributedContext:
    size: int = 1
    rank: int = 0
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            int(os.getenv("WORLD_SIZE", 1)),
            int(os.getenv("RANK", 0)),
            int(os.getenv("LOCAL_RANK", 0)),
        )

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that validates and writes the run."""
        return self.rank == 0

    @contextmanager
    def init_process_group(self, device: torch.device) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        if not self.is_main_process:
            for name in ("tileseek", "tileseek_train"):
                logging.getLogger(name).setLevel(logging.ERROR)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PROCESS_GROUP_TIMEOUT)
        try:
            yield
        finally:
            dist.destroy_process_group()

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    @contextmanager
    def local_main_process_first(self) -> Iterator[None]:
        """Run the block in local rank 0 of each machine first, and then in the other processes."""
        if self.local_rank:
            self.barrier()
        yield
        if not self.local_rank:
            self.barrier()

    def gather_rows(self, local_tensor: Tensor) -> Tensor:
        """Concatenate the rows of all processes. A (B, L, D) tensor is first zero-padded to the largest L.

        Each process computes the global batch's loss and backpropagates through its own rows.
        DistributedDataParallel averages gradients that must be summed here, so they are multiplied by `size`.
        """
        if self.size == 1:
            return local_tensor
        if local_tensor.ndim == 3:
            max_length = torch.tensor(local_tensor.shape[1], device=local_tensor.device)
            dist.all_reduce(max_length, dist.ReduceOp.MAX)
            local_tensor = F.pad(local_tensor, (0, 0, 0, int(max_length) - local_tensor.shape[1]))
        local_tensor = local_tensor.contiguous()
        parts = [torch.empty_like(local_tensor) for _ in range(self.size)]
        dist.all_gather(parts, local_tensor.detach())
        if local_tensor.requires_grad:
            parts[self.rank] = local_tensor.detach() + self.size * (local_tensor - local_tensor.detach())
        return torch.cat(parts)
