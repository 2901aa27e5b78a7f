"""Imports on first use, from several threads."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tileseek
from tests.support.imagery import create_landscape, to_planes, write_raster

FIRST_USE = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tileseek.imagery.whole_image import decode_upload, read_image

path, started = Path(sys.argv[1]), threading.Event()

def pause_import(event, arguments):
    if event == "import" and arguments[0] == "rasterio._base" and not started.is_set():
        started.set()
        time.sleep(0.3)

calls = [lambda: read_image(path, 8), lambda: decode_upload(path.read_bytes(), 8)][:: int(sys.argv[2])]
sys.addaudithook(pause_import)
with ThreadPoolExecutor() as pool:
    first = pool.submit(calls[0])
    assert started.wait(60)
    assert (pool.submit(calls[1]).result() == first.result()).all()
"""


@pytest.mark.parametrize("order", ["1", "-1"])
def test_a_thumbnail_and_an_upload_may_be_the_first_uses_of_gdal_at_once(tmp_path, order):
    path = write_raster(tmp_path / "a.tif", to_planes(create_landscape()))
    subprocess.run([sys.executable, "-c", FIRST_USE, path, order], check=True, timeout=120)


def iter_unlocked_imports(node, is_in_function=False):
    if isinstance(node, ast.With) and any(ast.unparse(item) == "import_lock" for item in node.items):
        return
    if is_in_function and isinstance(node, ast.Import | ast.ImportFrom):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from iter_unlocked_imports(child, is_in_function or isinstance(node, ast.FunctionDef))


def test_every_function_level_import_holds_the_import_lock():
    assert list(
        iter_unlocked_imports(ast.parse("def f():\n    import a\n    with import_lock:\n        import b"))
    ) == [2]
    paths = Path(tileseek.__file__).parent.rglob("*.py")
    assert [
        (path, line) for path in paths for line in iter_unlocked_imports(ast.parse(path.read_text()))
    ] == []
