"""The registry of methods by name."""

from typing import Any

from tileseek.errors import InvalidRequestError
from tileseek_train.methods.base import Method
from tileseek_train.methods.clip import Clip
from tileseek_train.methods.combined import Combined
from tileseek_train.methods.mps_clip.method import MpsClip
from tileseek_train.methods.rrsitr import Rrsitr
from tileseek_train.methods.trisim.method import TriSim

METHODS: dict[str, type[Method[Any]]] = {
    "combined": Combined,
    "clip": Clip,
    "rrsitr": Rrsitr,
    "mps-clip": MpsClip,
    "trisim": TriSim,
}


def get_method_class(name: str) -> type[Method[Any]]:
    if name not in METHODS:
        raise InvalidRequestError(f"{name!r} is not a method; use {', '.join(METHODS)}.")
    return METHODS[name]
