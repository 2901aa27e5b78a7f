"""Progress events, and the report of an update."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from pydantic import BaseModel

from tileseek.storage.redaction import redact


class Progress(NamedTuple):
    subject: Literal["sources", "captions"]
    done: int
    total: int
    tiles: int = 0


OnProgress = Callable[[Progress], None]


class FailedSource(BaseModel):
    source: str
    reason: str

    @classmethod
    def create(cls, source: str, reason: object) -> FailedSource:
        """`source` has no credentials. A file name that is not UTF-8 is escaped, as JSON cannot hold it."""
        source, reason = (
            text.encode(errors="backslashreplace").decode() for text in (source, redact(str(reason)))
        )
        return cls(source=source, reason=reason)


class Report(BaseModel):
    """Counts of sources, except `tiles`, which is the index's total."""

    added: int = 0
    updated: int = 0
    moved: int = 0
    unchanged: int = 0
    removed: int = 0
    missing: int = 0
    tiles: int = 0
    failed: list[FailedSource] = []
