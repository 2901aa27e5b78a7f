"""Optional dependencies, and the package extra that installs each."""

from importlib.util import find_spec
from typing import Literal

from tileseek.errors import MissingExtraError

Extra = Literal["cpu", "train", "ray"]

_MODULES_BY_EXTRA: dict[Extra, tuple[str, ...]] = {
    "cpu": ("onnxruntime", "faiss"),
    "train": ("torch", "open_clip", "onnxscript"),
    "ray": ("ray", "pyarrow"),
}


def require_extra(extra: Extra, purpose: str, *modules: str) -> None:
    """Raise `MissingExtraError` unless `modules` (default: all of `extra`) are installed. Does not import them."""
    for module in modules or _MODULES_BY_EXTRA[extra]:
        if find_spec(module) is None:
            extra_label = "`cpu` or `gpu`" if extra == "cpu" else f"`{extra}`"
            raise MissingExtraError(
                f"{purpose} needs tileseek's {extra_label} extra ({module} is not installed). "
                f"In a checkout: pip install '.[{extra}]'"
            )
