"""Device selection and ONNX Runtime sessions."""

import ctypes
import logging
from pathlib import Path
from typing import Any

from tileseek.errors import DeviceError, ModelError
from tileseek.extras import require_extra
from tileseek.hardware import Device
from tileseek.imports import import_lock

_log = logging.getLogger(__name__)
_CUDA_PROVIDER = "CUDAExecutionProvider"


def find_cuda_problem() -> str | None:
    """Return the reason why ONNX Runtime cannot use a GPU, or None if no problem is detected."""
    require_extra("cpu", "Running a model", "onnxruntime")
    with import_lock:
        import onnxruntime

    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "ONNX Runtime's CPU build is installed; install the `gpu` extra instead of `cpu`"
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return "no NVIDIA driver is installed"
    return f"the NVIDIA driver finds no usable GPU (CUDA error {status})" if status else None


def open_session(graph: Path, *, cuda: bool, threads: int) -> Any:
    """Create a session. Raise `DeviceError` if `cuda` is set and ONNX Runtime silently fell back to the CPU."""
    require_extra("cpu", "Running a model", "onnxruntime")
    with import_lock:
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Worker threads spin between operators, and stop after a run so that the search can use the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if cuda:
        onnxruntime.preload_dlls()
    providers = [_CUDA_PROVIDER, "CPUExecutionProvider"] if cuda else ["CPUExecutionProvider"]
    disabled_optimizers = [] if cuda else ["SkipLayerNormFusion"]
    try:
        session = onnxruntime.InferenceSession(
            graph, options, providers=providers, disabled_optimizers=disabled_optimizers
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ModelError(f"ONNX Runtime cannot load {graph}: {error}") from error
    if cuda and _CUDA_PROVIDER not in session.get_providers():
        raise DeviceError("ONNX Runtime could not start CUDA; check the driver and the CUDA libraries.")
    session.disable_fallback()
    return session


def run_with_io_binding(session: Any, inputs: dict[str, Any]) -> list[Any]:
    """Run with I/O binding, which copies `inputs` to the GPU before the run. On a CPU it only adds copies."""
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return list(binding.copy_outputs_to_cpu())


def should_use_cuda(device: Device, probe_graph: Path) -> bool:
    """Resolve `device`. If a GPU is detected, test it by loading `probe_graph`."""
    if device == "cpu":
        return False
    problem = find_cuda_problem()
    if problem is None:
        try:
            open_session(probe_graph, cuda=True, threads=1)
        except (DeviceError, ModelError) as error:
            problem = str(error)
            _log.warning("There is a GPU, but it cannot be used: %s", problem)
    if problem and device == "cuda":
        raise DeviceError(f"The device is set to cuda, but {problem}")
    return problem is None
