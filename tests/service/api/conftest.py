"""Fixtures that simulate load and slow clients."""

import threading
from contextlib import ExitStack

import pytest

from tests.support.service import TIMEOUT_SECONDS, open_connection


class MethodBlocker:
    """Blocks calls of patched methods until `release`, and records their first arguments in `calls`."""

    def __init__(self, monkeypatch):
        self.calls = []
        self._monkeypatch, self._released = monkeypatch, threading.Event()

    def block(self, owner, name):
        method = getattr(owner, name)

        def call_when_released(instance, *arguments, **options):
            self.calls.append(arguments[0])
            self._released.wait(TIMEOUT_SECONDS)
            return method(instance, *arguments, **options)

        self._monkeypatch.setattr(owner, name, call_when_released)

    def release(self):
        self._released.set()


@pytest.fixture
def blocker(monkeypatch):
    blocker = MethodBlocker(monkeypatch)
    yield blocker
    blocker.release()


@pytest.fixture
def connect():
    """`open_connection`, with the sockets closed after the test."""
    with ExitStack() as sockets:
        yield lambda *arguments, **options: sockets.enter_context(open_connection(*arguments, **options))
