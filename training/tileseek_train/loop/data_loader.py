"""Prefetching of training batches on threads or worker processes."""

import shutil
from collections.abc import Callable, Generator
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from tileseek.errors import TileseekError
from tileseek.hardware import get_cpu_count
from tileseek_train.methods.base import TensorDict
from tileseek_train.runtime.device import DeviceConfig
from tileseek_train.runtime.distributed import DistributedContext
from tileseek_train.runtime.progress import map_with_prefetch

_MAX_WORKERS = 12
_SHARED_MEMORY = Path("/dev/shm")
_BATCHES_PER_WORKER = 6
"""A worker holds two batches, and a batch with regions has up to three times the pixels."""


def get_worker_count(device_config: DeviceConfig, distributed: DistributedContext) -> int:
    """Return the number of loader workers per training process. On a CPU it is 1, as the step uses all cores."""
    if device_config.device.type == "cpu":
        return 1
    return max(1, min(get_cpu_count() // min(distributed.size, torch.cuda.device_count()) - 1, _MAX_WORKERS))


def prefetch_batches(
    load_batch: Callable[[int], TensorDict], steps: range, worker_count: int, batch_bytes: int
) -> Generator[TensorDict]:
    """Yield `load_batch(step)` for each of `steps`, in order.

    Workers are processes, because threads compete with a GPU step for the GIL. Threads are used if `worker_count`
    is 1, or if shared memory is too small for batches of `batch_bytes`, as it is by default in a container.
    """
    free_bytes = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0
    if worker_count == 1 or free_bytes < worker_count * _BATCHES_PER_WORKER * batch_bytes:
        yield from map_with_prefetch(load_batch, steps, worker_count)
        return
    for batch in DataLoader(
        _BatchDataset(load_batch),
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        multiprocessing_context="fork",
        pin_memory=torch.cuda.is_initialized(),  # type: ignore[no-untyped-call]
    ):
        if isinstance(batch, TileseekError):
            raise batch
        yield batch


class _BatchDataset(Dataset[TensorDict | TileseekError]):
    def __init__(self, load_batch: Callable[[int], TensorDict]) -> None:
        self._load_batch = load_batch

    def __getitem__(self, step: int) -> TensorDict | TileseekError:
        try:
            return self._load_batch(step)
        except TileseekError as error:
            return error  # torch would add a traceback to the message of a raised error.
