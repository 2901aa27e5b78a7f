"""Selection of the torch device and precision."""

import ctypes
import os
import platform
from dataclasses import dataclass
from typing import Literal, Self

import torch

from tileseek.errors import DeviceError
from tileseek.hardware import Device, get_cpu_count, get_cpu_flags

TrainingPrecision = Literal["auto", "fp32", "bf16", "fp16"]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    precision: TrainingPrecision

    @classmethod
    def configure(cls, device: Device, precision: TrainingPrecision, local_rank: int = 0) -> Self:
        """Resolve `device` and `precision`, and configure this process. `auto` is mixed precision where supported."""
        if device == "cuda" and not torch.cuda.is_available():
            raise DeviceError("The device is set to cuda, but torch finds no usable GPU.")
        if device != "cpu" and torch.cuda.is_available():
            if local_rank >= (gpu_count := torch.cuda.device_count()):
                raise DeviceError(
                    f"Each process needs its own GPU: LOCAL_RANK is {local_rank}, but the GPU count is {gpu_count}."
                )
            torch.cuda.set_device(local_rank)
            # cuDNN attention builds a plan per input shape, and most text batches have a new shape.
            torch.backends.cuda.enable_cudnn_sdp(False)
            default_precision: TrainingPrecision = (
                "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
            )
            return cls(
                torch.device("cuda", local_rank), default_precision if precision == "auto" else precision
            )
        _disable_malloc_trim()
        _limit_kernel_caches()
        if "OMP_NUM_THREADS" not in os.environ:  # torch ignores a container's CPU quota.
            torch.set_num_threads(min(torch.get_num_threads(), get_cpu_count()))
        default_precision = "fp32" if get_cpu_flags().isdisjoint({"avx512_bf16", "amx_bf16"}) else "bf16"
        return cls(torch.device("cpu"), default_precision if precision == "auto" else precision)

    def autocast(self) -> torch.autocast:
        is_mixed_precision = self.precision != "fp32"
        return torch.autocast(
            self.device.type,
            _DTYPES[self.precision] if is_mixed_precision else None,
            enabled=is_mixed_precision,
        )


def _limit_kernel_caches() -> None:
    """Each cache defaults to 1,024 shapes, which take gigabytes with variable-length text batches."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def _disable_malloc_trim() -> None:
    """Stop glibc from returning large freed tensors to the kernel, which causes page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
