"""ONNX Runtime's telemetry is disabled before it loads.

No test loads ONNX Runtime with telemetry enabled, because it would then contact its vendor's host.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

VARIABLE = "ORT_DISABLE_TELEMETRY"

# Prints the variable's value at the first import of onnxruntime, and exits before the import runs.
IMPORT_PROBE = f"""
import os, sys

def report_variable(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] == "onnxruntime":
        print(os.environ.get({VARIABLE!r}), flush=True)
        os._exit(0)

sys.addaudithook(report_variable)
"""
SEARCH_PROGRAM = "import sys, tileseek; assert tileseek.Index.open(sys.argv[1]).search_text('a harbour')"


def run_program(program, index_directory, home_directory):
    """Run `program` without this process's environment, which already has the variable. Return its output."""
    environment = {"HOME": str(home_directory), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    return subprocess.check_output(
        [sys.executable, "-c", program, index_directory], env=environment, text=True
    )


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        pytest.param(SEARCH_PROGRAM, "1", id="search"),
        pytest.param("import onnxruntime", "None", id="positive control without tileseek"),
    ],
)
def test_variable_is_set_before_onnx_runtime_is_imported(program, expected, index_directory, tmp_path):
    assert run_program(IMPORT_PROBE + program, index_directory, tmp_path).strip() == expected


def test_installed_onnx_runtime_contains_the_variable_name():
    """Fails if a release renames or removes the variable."""
    package_directory = Path(find_spec("onnxruntime").origin).parent
    (extension,) = package_directory.glob("capi/onnxruntime_pybind11_state*.so")
    assert VARIABLE.encode() in extension.read_bytes()


def test_search_writes_no_telemetry_device_id(index_directory, tmp_path):
    """Telemetry starts by writing a device id under the home directory."""
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    # If the variable is not set, stop here instead of starting telemetry.
    assert run_program(IMPORT_PROBE + SEARCH_PROGRAM, index_directory, home_directory).strip() == "1"
    run_program(SEARCH_PROGRAM, index_directory, home_directory)
    assert not list(home_directory.rglob("*onnxruntime*"))
