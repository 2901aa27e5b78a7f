"""Device selection. The CPU build of ONNX Runtime reproduces its silent fallback from CUDA."""

import pytest

from tileseek import Index
from tileseek.encoders import runtime
from tileseek.errors import DeviceError

pytestmark = [
    pytest.mark.skipif(runtime.find_cuda_problem() is None, reason="this machine has a GPU"),
    pytest.mark.filterwarnings("ignore:Specified provider"),
]


@pytest.mark.parametrize("is_gpu_detected", [False, True])
def test_unusable_gpu_is_an_error_only_with_device_cuda(index_directory, monkeypatch, is_gpu_detected):
    if is_gpu_detected:
        monkeypatch.setattr(runtime, "find_cuda_problem", lambda: None)
    with pytest.raises(DeviceError, match="set to cuda"):
        Index.open(index_directory, device="cuda")
    with Index.open(index_directory) as index:
        assert (index.get_info().encoder_device, index.get_info().precision) == ("cpu", "int8")
