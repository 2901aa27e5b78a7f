"""Run the RSICD benchmarks sequentially, each in its own process."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.rsicd import create_argument_parser
from tileseek.hardware import get_cpu_count, get_cpu_flags

_PARTS = ("speed", "accuracy", "scale", "training")

parser = create_argument_parser(__doc__)
parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
arguments = parser.parse_args()
cpu_model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
flags = sorted(get_cpu_flags() & {"avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16"})
print(*cpu_model, f"{get_cpu_count()} cores", *flags, f"device {arguments.device}", sep=", ")
for part in arguments.parts:
    print(f"\n## {part.title()}\n", flush=True)
    options = [arguments.rsicd, "--device", arguments.device]
    subprocess.run([sys.executable, "-m", f"benchmarks.{part}", *options], check=True)
