"""Progress bars on standard error, and a prefetching `map`."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

from tqdm import tqdm

_log = logging.getLogger(__name__)


def create_progress_bar(description: str, total: int, unit: str, initial: int = 0) -> tqdm[NoReturn]:
    """Return a bar that is enabled at log level INFO. If stderr is not a terminal, it updates every 30 s."""
    interval_seconds = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        leave=False,
        delay=interval_seconds,
        mininterval=interval_seconds,
        maxinterval=2 * interval_seconds,
        miniters=1,
        disable=not _log.isEnabledFor(logging.INFO),
    )


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, computed on a thread pool at most `thread_count` items ahead."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
