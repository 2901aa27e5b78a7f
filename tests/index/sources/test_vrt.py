"""VRT sources."""

import os

import numpy as np
import pytest

from tests.support.imagery import (
    compute_min_correlation,
    create_landscape,
    discover_names,
    discover_single_source,
    read_full_image,
    to_planes,
    write_raster,
)
from tileseek.errors import ImageError

IMAGE = create_landscape(48, 48)
RED, GREEN, BLUE = to_planes(IMAGE).astype(np.uint16) * 20


def write_vrt(path, *bands):
    """Each band is a list of (file, band number)."""
    file = '<SourceFilename relativeToVRT="1">{}</SourceFilename>'
    source = "<SimpleSource>" + file + "<SourceBand>{}</SourceBand></SimpleSource>"
    body = "".join(
        f'<VRTRasterBand dataType="UInt16" band="{n}">{"".join(source.format(*part) for part in band)}</VRTRasterBand>'
        for n, band in enumerate(bands, 1)
    )
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'<VRTDataset rasterXSize="48" rasterYSize="48">{body}</VRTDataset>')


def test_files_referenced_by_a_vrt_are_indexed_once(tmp_path):
    for name in ("a", "b"):
        write_raster(tmp_path / f"{name}.tif", np.stack([RED, GREEN, BLUE]))
    write_vrt(tmp_path / "a.vrt", *([("a.tif", n)] for n in (1, 2, 3)))
    write_vrt(tmp_path / "views/mosaic.vrt", *([("../a.vrt", n), ("../b.tif", n)] for n in (1, 2, 3)))
    assert discover_names(tmp_path) == ["a.tif", "b.tif"]
    before = discover_single_source(tmp_path / "views")
    assert compute_min_correlation(read_full_image(tmp_path / "views"), IMAGE) > 0.98
    os.utime(tmp_path / "a.tif", (1, 1))
    assert discover_single_source(tmp_path / "views").signature != before.signature


def test_band_stack_vrt_replaces_its_files(tmp_path):
    for name, data in {"x": RED, "y": GREEN, "z": BLUE}.items():
        write_raster(tmp_path / f"{name}.tif", data)
    write_vrt(tmp_path / "stack.vrt", *([(f"{name}.tif", 1)] for name in "xyz"))
    assert discover_single_source(tmp_path).replaces == tuple(f"{tmp_path}/{name}.tif" for name in "xyz")
    assert compute_min_correlation(read_full_image(tmp_path), IMAGE) > 0.98


@pytest.mark.parametrize("target", ["gone.tif", "a.vrt", "<"])
def test_invalid_vrt_fails_on_read(tmp_path, target):
    write_vrt(tmp_path / "a.vrt", [(target, 1)])
    with pytest.raises(ImageError):
        read_full_image(tmp_path)
