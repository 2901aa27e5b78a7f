"""Reader processes whose decoder crashes or hangs."""

import pytest

from tests.support.archives import get_counts, write_image
from tileseek import update_index
from tileseek.ingest import reader_process

# Runs in every reader process as `sitecustomize`, before tileseek is imported.
FAULT_INJECTION_SCRIPT = """
import os, signal, sys, time

def inject_fault(event, arguments):
    if event == "open" and str(arguments[0]).endswith("crash.png"):
        os.kill(os.getpid(), signal.SIGKILL)
    if event == "open" and str(arguments[0]).endswith("hang.png"):
        time.sleep(600)

sys.addaudithook(inject_fault)
"""


@pytest.mark.parametrize(("name", "reason"), [("crash", "crashed"), ("hang", "timed out after 6 s")])
def test_decoder_crash_or_hang_fails_only_that_source(
    index_directory, archive, tmp_path, monkeypatch, name, reason
):
    (tmp_path / "sitecustomize.py").write_text(FAULT_INJECTION_SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(reader_process, "DECODE_TIMEOUT_SECONDS", 6)
    for seed, stem in enumerate(["before", name, "later"], 10):
        write_image(archive / f"{stem}.png", seed)
    report = update_index(index_directory)
    assert get_counts(report) == {"added": 2, "unchanged": 4, "failed": 1}
    assert report.failed[0].source == f"archive/{name}.png"
    assert reason in report.failed[0].reason
