"""Tying a subprocess's lifetime to its parent's."""

import fcntl
import os
import select
import signal
import sys


def exit_with_parent(pipe_descriptor: int) -> None:
    """Have the kernel kill this process when the parent closes the write end of the pipe, or exits.

    Unlike a watchdog thread, this works while native code holds the GIL. The parent must not write to the pipe.
    """
    if sys.platform == "linux":
        fcntl.fcntl(pipe_descriptor, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe_descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe_descriptor, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(pipe_descriptor, select.POLLHUP)
    if poller.poll(0):  # The parent has already exited.
        os._exit(1)
