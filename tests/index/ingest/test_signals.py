"""Signals to a process that is indexing."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.archives import write_image
from tests.support.service import wait_until
from tileseek.store.database import Store

# Python runs this in each reader process. PyDLL holds the GIL, as a decoder that hangs may.
HANG_IN_DECODER = """
import ctypes, os, sys

def hang(event, arguments):
    if event == "open" and str(arguments[0]).endswith("hang.png"):
        os.symlink(str(os.getpid()), os.environ["PID_LINK"])
        ctypes.PyDLL(None).sleep(300)

sys.addaudithook(hang)
"""
UPDATE = """
import signal, sys
from tileseek import update_index
from tileseek.store import writer

def open_writer(directory, original=writer.open_writer):
    print(flush=True)
    return original(directory)

writer.open_writer = open_writer
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
update_index(sys.argv[1])
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_a_hung_reader_exits_with_its_parent(index_directory, archive, tmp_path, signal_number):
    write_image(archive / "hang.png", 10)
    (tmp_path / "sitecustomize.py").write_text(HANG_IN_DECODER)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PID_LINK": str(pid_link := tmp_path / "pid")}
    with subprocess.Popen([sys.executable, "-c", UPDATE, index_directory], env=environment) as process:
        wait_until(pid_link.is_symlink)
        pid = pid_link.readlink()
        assert is_running(pid)
        process.send_signal(signal_number)
    wait_until(lambda: not is_running(pid), 20)


@pytest.mark.parametrize("holder", ["tileseek", "another program"])
def test_ctrl_c_interrupts_the_wait_for_the_write_lock(index_directory, holder):
    with Store(index_directory) as store, closing(sqlite3.connect(index_directory / "tileseek.sqlite")) as db:
        with store.begin_write() if holder == "tileseek" else closing(db.execute("BEGIN IMMEDIATE")):
            process = subprocess.Popen(
                [sys.executable, "-c", UPDATE, index_directory], stdout=subprocess.PIPE
            )
            try:
                process.stdout.readline()
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.7)
                process.send_signal(signal.SIGINT)
                assert process.wait(20) == -signal.SIGINT
            finally:
                process.kill()
                process.communicate()
        assert process.returncode != 0
