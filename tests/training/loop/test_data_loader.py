import multiprocessing
import os
from types import SimpleNamespace

import pytest
import torch

from tests.support.training import read_weights
from tileseek.errors import ImageError
from tileseek_train.loop.data_loader import prefetch_batches

pytestmark = pytest.mark.skipif(
    not os.access("/dev/shm", os.W_OK), reason="/dev/shm is not writable, so workers are threads"
)


def load_test_batch(step):
    return {"step": torch.tensor(step), "process": torch.tensor(os.getpid())}


@pytest.mark.parametrize(("megabytes", "processes"), [(64, 0), (1024, 2)])
def test_workers_are_processes_only_if_shared_memory_is_large_enough(megabytes, processes, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=megabytes << 20))
    batches = list(prefetch_batches(load_test_batch, range(3, 12), 2, 100 * 224 * 224 * 3))
    assert [int(batch["step"]) for batch in batches] == list(range(3, 12))
    assert len({int(batch["process"]) for batch in batches} - {os.getpid()}) == processes


def test_worker_error_is_raised_in_order_with_its_original_message():
    def load_batch(step):
        if step == 2:
            raise ImageError("a.png is truncated.")
        return load_test_batch(step)

    batches = prefetch_batches(load_batch, range(9), 2, 1)
    assert [int(next(batches)["step"]) for _ in range(2)] == [0, 1]
    with pytest.raises(ImageError, match=r"^a\.png is truncated\.$"):
        next(batches)


@pytest.mark.parametrize("method", ["combined", "mps-clip"])
def test_worker_processes_match_a_thread_and_exit_after_training(
    method, train_tiny_model, tmp_path, monkeypatch
):
    initial_children = set(multiprocessing.active_children())
    train_tiny_model(method, tmp_path / "thread")
    monkeypatch.setattr("tileseek_train.loop.trainer.get_worker_count", lambda *_: 2)
    train_tiny_model(method, tmp_path / "processes")
    first, second = (read_weights(tmp_path / run) for run in ("thread", "processes"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert set(multiprocessing.active_children()) <= initial_children
