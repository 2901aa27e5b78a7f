"""Detection of the available CPUs and their features."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

Device = Literal["auto", "cpu", "cuda"]

_CGROUP_CPU_MAX_FILE = Path("/sys/fs/cgroup/cpu.max")


def get_cpu_count() -> int:
    """Return the number of usable CPUs, limited by the process's affinity and its cgroup quota."""
    cpu_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # No cgroup, or a quota of "max".
        quota, period = map(int, _CGROUP_CPU_MAX_FILE.read_text().split())
        cpu_count = min(cpu_count, math.ceil(quota / period))
    return cpu_count


@cache
def get_cpu_flags() -> frozenset[str]:
    """Return the CPU feature flags in /proc/cpuinfo, or an empty set on other platforms."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())
    return frozenset()
