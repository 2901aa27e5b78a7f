"""Search satellite and aerial imagery by text and by image.

The public names are imported lazily, so importing the package loads no heavy dependency.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tileseek.errors import TileseekError
from tileseek.extras import require_extra
from tileseek.imports import import_lock

if TYPE_CHECKING:
    from tileseek.ingest.api import update_index, watch_index
    from tileseek.maintenance.migration import migrate_index, roll_back
    from tileseek.maintenance.publication import publish_index
    from tileseek.maintenance.relocation import repoint_root
    from tileseek.maintenance.removal import remove_sources
    from tileseek.maintenance.verification import verify_index
    from tileseek.search.index import Index
    from tileseek.search.results import to_geojson
    from tileseek.store.layout import is_index

# Disables ONNX Runtime's telemetry. It must be set before `onnxruntime` is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Index",
    "TileseekError",
    "is_index",
    "migrate_index",
    "publish_index",
    "remove_sources",
    "repoint_root",
    "roll_back",
    "to_geojson",
    "update_index",
    "verify_index",
    "watch_index",
]

_LAZY_IMPORTS = {
    "Index": "search.index",
    "migrate_index": "maintenance.migration",
    "publish_index": "maintenance.publication",
    "remove_sources": "maintenance.removal",
    "roll_back": "maintenance.migration",
    "to_geojson": "search.results",
    "update_index": "ingest.api",
    "watch_index": "ingest.api",
    "repoint_root": "maintenance.relocation",
    "is_index": "store.layout",
    "verify_index": "maintenance.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'tileseek' has no attribute {name!r}")
    require_extra("cpu", "Using an index")
    with import_lock:
        return getattr(import_module(f"tileseek.{_LAZY_IMPORTS[name]}"), name)
