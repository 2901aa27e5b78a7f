"""Delaying the sources that are still being written, or that have just failed, between watch passes."""

import time
from collections.abc import Iterable

from tileseek.ingest.change_detection import SourceChange

_RETRY_DELAY_SECONDS = 600.0


class ChangeDebouncer:
    def __init__(self, quiet_seconds: float) -> None:
        self._quiet_seconds = quiet_seconds
        self._previous_signatures: dict[str, str] | None = None
        self._failure_times: dict[tuple[str, str, str], float] = {}

    def select_ready(self, changes: list[SourceChange]) -> list[SourceChange]:
        """Those that are unchanged since the previous call, unmodified for `quiet_seconds`, and have not failed."""
        now, previous = time.time(), self._previous_signatures
        self._previous_signatures = {change.source.location: change.source.signature for change in changes}
        self._failure_times = {
            key: when for key, when in self._failure_times.items() if now - when < _RETRY_DELAY_SECONDS
        }

        def is_ready(change: SourceChange) -> bool:
            source = change.source
            is_stable = previous is None or previous.get(source.location) == source.signature
            is_recent = source.modified is not None and abs(now - source.modified) < self._quiet_seconds
            return is_stable and not is_recent and _get_failure_key(change) not in self._failure_times

        return list(filter(is_ready, changes))

    def record_failures(self, changes: Iterable[SourceChange]) -> None:
        """Delay these sources for ten minutes, or until their files or options change."""
        self._failure_times |= dict.fromkeys(map(_get_failure_key, changes), time.time())


def _get_failure_key(change: SourceChange) -> tuple[str, str, str]:
    return change.source.location, change.source.signature, change.options
