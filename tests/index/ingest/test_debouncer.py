"""Debouncing of files that are still being written."""

import time

from tileseek.ingest.change_detection import SourceChange
from tileseek.ingest.debouncer import ChangeDebouncer
from tileseek.sources.listing import Source


def create_changes(signature, age=1000):
    return [SourceChange(Source("/a/x.tif", signature, time.time() - age, "", ()), "{}", (), None, None, [])]


def test_file_waits_until_it_stops_changing():
    debouncer = ChangeDebouncer(quiet_seconds=100)
    passes = [("1 MB", 0), ("2 MB", 1000), ("3 MB", 0), ("3 MB", 50), ("3 MB", 1000)]
    assert [len(debouncer.select_ready(create_changes(*state))) for state in passes] == [0, 0, 0, 0, 1]


def test_only_a_failed_file_is_delayed_until_it_changes():
    debouncer = ChangeDebouncer(quiet_seconds=100)
    assert all(debouncer.select_ready(create_changes("truncated")) for _ in range(2))
    debouncer.record_failures(create_changes("truncated"))
    signatures = ["truncated", "truncated", "complete", "complete"]
    assert [len(debouncer.select_ready(create_changes(signature))) for signature in signatures] == [
        0,
        0,
        0,
        1,
    ]
