"""The results of checks."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tileseek.storage.redaction import redact


class CheckOutcome(NamedTuple):
    status: Literal["ok", "note", "failed"]
    detail: str


class CheckResult(NamedTuple):
    check: str
    status: str
    detail: str


def make_outcome(passed: bool, detail: str) -> CheckOutcome:
    return CheckOutcome("ok" if passed else "failed", detail)


def run_check(name: str, check: Callable[[], CheckOutcome]) -> CheckResult:
    try:
        return CheckResult(name, *check())
    except Exception as error:  # noqa: BLE001 - A broken installation can raise any exception.
        return CheckResult(name, "failed", redact(f"{type(error).__name__}: {error}"))
