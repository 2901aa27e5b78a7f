"""Bounded queues in front of worker threads, which keep blocking work off the event loop."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from tileseek.cancellation import cancel_when, raise_if_cancelled
from tileseek.errors import UnavailableError


class WorkQueue[Job, Result]:
    """Starts a job at once if a worker is idle, and queued jobs in batches of up to `max_batch_size`.

    `prepare_batch` does the work that a batch shares, and yields one function for each job, in order, that
    computes its result. An exception in such a function fails only that job.

    Cancelling `submit` removes a queued job, and makes `raise_if_cancelled` raise in a running one.
    Use a queue from one event loop.
    """

    def __init__(
        self,
        name: str,
        prepare_batch: Callable[[list[Job]], Iterable[Callable[[], Result]]],
        *,
        worker_count: int,
        max_length: int,
        max_batch_size: int = 1,
    ) -> None:
        self.name = name
        self._prepare_batch, self._max_length, self._max_batch_size = (
            prepare_batch,
            max_length,
            max_batch_size,
        )
        self._queued_jobs: dict[asyncio.Future[Result], Job] = {}
        self._executor, self._idle_worker_count = ThreadPoolExecutor(worker_count, name), worker_count

    def get_length(self) -> int:
        return len(self._queued_jobs)

    async def submit(self, job: Job) -> Result:
        if len(self._queued_jobs) >= self._max_length:
            raise UnavailableError(f"The service is overloaded: its {self.name} queue is full. Try again.")
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._queued_jobs[future] = job
        self._dispatch_batch()
        try:
            return await future
        finally:
            self._queued_jobs.pop(future, None)

    def close(self) -> None:
        self._queued_jobs.clear()
        self._executor.shutdown(wait=False)

    def _dispatch_batch(self) -> None:
        if self._idle_worker_count and self._queued_jobs:
            self._idle_worker_count -= 1
            futures = list(islice(self._queued_jobs, self._max_batch_size))
            jobs = [self._queued_jobs.pop(future) for future in futures]
            self._executor.submit(self._run_batch, asyncio.get_running_loop(), jobs, futures)

    def _run_batch(
        self, loop: asyncio.AbstractEventLoop, jobs: list[Job], futures: list[asyncio.Future[Result]]
    ) -> None:
        outcomes: list[Result | Exception]
        try:
            with cancel_when(lambda: all(future.cancelled() for future in futures)):
                raise_if_cancelled()
                pairs = zip(self._prepare_batch(jobs), futures, strict=True)
                outcomes = [_run_job(compute_result, future) for compute_result, future in pairs]
        except Exception as error:  # noqa: BLE001 - Each request of the batch raises it again.
            outcomes = [error] * len(jobs)
        loop.call_soon_threadsafe(self._finish_batch, futures, outcomes)

    def _finish_batch(
        self, futures: list[asyncio.Future[Result]], outcomes: Sequence[Result | Exception]
    ) -> None:
        self._idle_worker_count += 1
        self._dispatch_batch()
        for future, outcome in zip(futures, outcomes, strict=True):
            if future.cancelled():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)


class CallQueue(WorkQueue[Callable[[], Any], Any]):
    """A queue of functions, for work that does not benefit from batching."""

    def __init__(self, name: str, *, worker_count: int, max_length: int) -> None:
        super().__init__(name, lambda functions: functions, worker_count=worker_count, max_length=max_length)

    async def call[Result](self, function: Callable[[], Result]) -> Result:
        result: Result = await self.submit(function)
        return result


def _run_job[Result](
    compute_result: Callable[[], Result], future: asyncio.Future[Result]
) -> Result | Exception:
    try:
        with cancel_when(future.cancelled):
            raise_if_cancelled()
            return compute_result()
    except Exception as error:  # noqa: BLE001 - The job's request raises it again.
        return error
