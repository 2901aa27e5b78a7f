"""Cooperative cancellation: a caller supplies a predicate, and long loops poll it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tileseek.errors import RequestCancelledError

_predicates: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("cancellation_predicates", default=())


@contextmanager
def cancel_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Make `raise_if_cancelled` raise in the current context once `is_cancelled()` returns true.

    The predicates of enclosing blocks still apply. Other threads are not affected.
    """
    token = _predicates.set((*_predicates.get(), is_cancelled))
    try:
        yield
    finally:
        _predicates.reset(token)


def raise_if_cancelled() -> None:
    """Raise `RequestCancelledError` if the predicate of an enclosing `cancel_when` block returns true."""
    for is_cancelled in _predicates.get():
        if is_cancelled():
            raise RequestCancelledError("The request was cancelled.")
