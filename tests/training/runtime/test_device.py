import subprocess
import sys

import pytest

from tileseek.hardware import get_cpu_flags

_TRAINING_SCRIPT = r"""
import re, torch
from pathlib import Path
from tileseek_train.runtime.device import DeviceConfig

device_config, layer = DeviceConfig.configure("cpu", "bf16"), torch.nn.Linear(512, 1024)
for step in range(200):
    with device_config.autocast():
        layer(torch.ones(600 + step * 37 % 301, 512, requires_grad=True)).sum().backward()
    if step % 100 == 99:
        print(int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6)
"""


@pytest.mark.skipif("avx512f" not in get_cpu_flags(), reason="torch computes bf16 without oneDNN here")
def test_memory_does_not_grow_with_the_number_of_input_shapes():
    result = subprocess.run(
        [sys.executable, "-c", _TRAINING_SCRIPT], capture_output=True, text=True, check=True
    )
    halfway_megabytes, final_megabytes = map(float, result.stdout.split())
    assert final_megabytes - halfway_megabytes < 50
