"""The lock that every function-level import of the library holds.

Heavy dependencies are imported on first use, which may be in several threads at once. If two threads import
different submodules of a package with circular imports, such as rasterio, Python breaks the deadlock by handing one
of them a partially initialized module, and the package stays unusable until the process exits.
"""

import os
import threading

import_lock = threading.RLock()

os.register_at_fork(
    before=import_lock.acquire, after_in_parent=import_lock.release, after_in_child=import_lock.release
)
