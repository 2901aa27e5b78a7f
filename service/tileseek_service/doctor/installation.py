"""Checks of the installed libraries. Each check imports what it tests, so an import error fails only that check."""

import platform
import sqlite3
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from tileseek.errors import MissingExtraError
from tileseek.extras import require_extra
from tileseek.hardware import get_cpu_count, get_cpu_flags
from tileseek_service.doctor.results import CheckOutcome, make_outcome

_CONFLICTING_PACKAGES = (("onnxruntime", "onnxruntime-gpu"), ("faiss-cpu", "faiss-gpu"))
_MIN_SQLITE_VERSION = (3, 36)


def check_system() -> CheckOutcome:
    detail = f"tileseek {metadata.version('tileseek')}, Python {platform.python_version()}, {get_cpu_count()} cores"
    if platform.machine() == "x86_64" and get_cpu_flags().isdisjoint({"avx512_vnni", "avx_vnni"}):
        return CheckOutcome("note", f"{detail}, without VNNI, so int8 models run more slowly")
    return CheckOutcome("ok", f"{detail} ({platform.machine()})")


def check_runtimes() -> CheckOutcome:
    require_extra("cpu", "Searching")
    for packages in _CONFLICTING_PACKAGES:
        if len(_list_installed(*packages)) > 1:
            return CheckOutcome(
                "failed",
                f"{' and '.join(packages)} overwrite each other's files; uninstall both, then install one extra",
            )
    import tileseek.vector_index.faiss_index  # noqa: F401 - This loads FAISS.
    from tileseek.encoders.runtime import find_cuda_problem

    find_cuda_problem()  # This loads ONNX Runtime.
    return CheckOutcome(
        "ok", ", ".join(_list_installed(*_CONFLICTING_PACKAGES[0], *_CONFLICTING_PACKAGES[1]))
    )


def check_database() -> CheckOutcome:
    min_version = ".".join(map(str, _MIN_SQLITE_VERSION))
    return make_outcome(
        sqlite3.sqlite_version_info >= _MIN_SQLITE_VERSION,
        f"SQLite {sqlite3.sqlite_version}; {min_version} is required",
    )


def check_imagery() -> CheckOutcome:
    """Read a scene in UTM zone 31 whose south-west corner is at 3° E, 0° N, and compare its footprint."""
    import numpy as np
    import rasterio

    from tileseek.imagery.options import ReadOptions
    from tileseek.imagery.raster.gdal import SELF_CONTAINED_DRIVERS
    from tileseek.imagery.scene import open_scene

    with rasterio.Env() as gdal:
        if missing_drivers := set(SELF_CONTAINED_DRIVERS) - set(gdal.drivers()):
            return CheckOutcome("failed", f"GDAL lacks the drivers {', '.join(sorted(missing_drivers))}")
    with TemporaryDirectory() as directory:
        path = str(Path(directory) / "scene.tif")
        georeference = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 640)}
        with rasterio.open(path, "w", "GTiff", 64, 64, 3, dtype="uint8", **georeference) as file:
            file.write(np.random.default_rng(0).integers(1, 255, (3, 64, 64), np.uint8))
        with open_scene(path, "", ReadOptions()) as scene:
            footprint = next(scene.tiles(64)).footprint
    if footprint is None or not np.allclose(footprint.bbox[:2], (3, 0), atol=1e-6):
        return CheckOutcome(
            "failed", "a UTM scene is reprojected to wrong coordinates; unset PROJ_DATA and PROJ_LIB"
        )
    return CheckOutcome("ok", f"GDAL {rasterio.__gdal_version__} reads and georeferences a GeoTIFF")


def check_page() -> CheckOutcome:
    from tileseek_service.web.pages import find_missing_assets

    missing_files = find_missing_assets()
    return make_outcome(
        not missing_files,
        f"{missing_files[0]} is missing" if missing_files else "its scripts and basemap are installed",
    )


def check_export() -> CheckOutcome:
    try:
        require_extra("train", "Exporting or training a model")
    except MissingExtraError:
        return CheckOutcome("note", "without the `train` extra, a new index needs a bundle as its --model")
    return CheckOutcome("ok", ", ".join(_list_installed("torch", "open_clip_torch")))


def _list_installed(*names: str) -> list[str]:
    distributions = (distribution for name in names for distribution in metadata.distributions(name=name))
    return sorted({f"{distribution.name} {distribution.version}" for distribution in distributions})


CHECKS: dict[str, Callable[[], CheckOutcome]] = {
    "system": check_system,
    "runtimes": check_runtimes,
    "database": check_database,
    "imagery": check_imagery,
    "page": check_page,
    "export": check_export,
}
