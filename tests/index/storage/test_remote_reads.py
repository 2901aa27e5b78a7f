"""Listing and reading imagery over HTTP and S3."""

import base64

import numpy as np
import pytest
from PIL import Image

from tests.support.imagery import (
    compute_min_correlation,
    create_landscape,
    discover_single_source,
    open_test_scene,
    read_full_image,
    read_tiles,
    to_planes,
    write_item,
    write_raster,
)
from tileseek.errors import ImageError
from tileseek.geo.window import Window
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.scene import open_scene
from tileseek.sources.discovery import discover_sources
from tileseek.sources.providers import open_source
from tileseek.storage.credentials import Credentials

IMAGE = create_landscape(48, 48)


@pytest.fixture(params=["http", "s3"])
def base_url(request, server):
    return server.url if request.param == "http" else "s3://bucket"


def test_window_read_downloads_part_of_the_file(tmp_path, server, base_url):
    pixels = create_landscape(1024, 1024)
    path = write_raster(tmp_path / "a b.tif", to_planes(pixels), tiled=True)
    with open_test_scene(path) as scene:
        rendering = scene.rendering
    source = discover_single_source(f"{base_url}/a b.tif")
    with open_source(
        source.location, source.spec, ReadOptions(), Credentials(source.urls), rendering
    ) as scene:
        np.testing.assert_array_equal(scene.read(Window(300, 600, 64, 64), 64, 64), pixels[600:664, 300:364])
    assert sum(request["size"] for request in server.list_requests()) < path.stat().st_size / 5


def test_changed_file_gets_a_new_signature_and_pixels(tmp_path, base_url):
    signatures = set()
    for seed in (1, 2):
        write_raster(tmp_path / "a.tif", to_planes(create_landscape(seed=seed)))
        signatures.add(discover_single_source(f"{base_url}/a.tif").signature)
        np.testing.assert_array_equal(read_full_image(f"{base_url}/a.tif"), create_landscape(seed=seed))
    assert len(signatures) == 2


def test_remote_image_uses_its_world_file(tmp_path, base_url):
    Image.fromarray(IMAGE).save(tmp_path / "a.jpg")
    (tmp_path / "a.jgw").write_text("0.25\n0\n0\n-0.25\n0.125\n11.875\n")
    (tile,) = read_tiles(f"{base_url}/a.jpg")
    assert tile.footprint.bbox == (0, 0, 12, 12)
    np.testing.assert_array_equal(tile.pixels, read_tiles(tmp_path)[0].pixels)


def test_missing_file_is_a_failure(base_url):
    (failure,) = discover_sources(f"{base_url}/gone.tif").failures
    assert failure.location == f"{base_url}/gone.tif"
    with pytest.raises(ImageError):
        open_scene(failure.location, "", ReadOptions())


def test_server_without_range_requests_is_readable(tmp_path, server):
    server.configure(ranges=False)
    write_raster(tmp_path / "a.tif", to_planes(IMAGE))
    np.testing.assert_array_equal(read_full_image(f"{server.url}/a.tif"), IMAGE)


@pytest.mark.parametrize("style", ["query", "password"])
def test_credentials_are_used_and_never_shown(tmp_path, server, style):
    server.configure(secret="sig=hunter2" if style == "query" else base64.b64encode(b"me:hunter2").decode())
    url = (
        f"{server.url}/a.tif?sig=hunter2"
        if style == "query"
        else server.url.replace("//", "//me:hunter2@") + "/a.tif"
    )
    path = write_raster(tmp_path / "a.tif", to_planes(IMAGE))
    np.testing.assert_array_equal(read_full_image(url), IMAGE)
    for length in (2000, 100, 6):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(ImageError) as error:
            read_full_image(url)
        assert "hunter2" not in str(error.value)
    server.configure(secret="another")
    assert [failure.reason for failure in discover_sources(url).failures] == [
        "the server answered 403 Forbidden"
    ]


def test_s3_prefix_is_listed_like_a_directory(tmp_path, server, monkeypatch):
    server.configure(secret="dummy-key")
    for band, data in zip((4, 3, 2), to_planes(IMAGE).astype(np.uint16), strict=True):
        write_raster(tmp_path / f"v1.0/scene/L8_B{band}.tif", data)
    for name in ("v1.0/a.tif", "v1.0/.hidden/b.tif", "v1.0/index/c.tif", "v1.01/d.tif"):
        write_raster(tmp_path / name, to_planes(IMAGE))
    (tmp_path / "v1.0/index/tileseek.sqlite").touch()
    write_item(tmp_path / "v1.0/scene/a.json", {"visual": "../a.tif"})
    sources = discover_sources("s3://bucket/v1.0").sources
    assert [source.location for source in sources] == ["s3://bucket/v1.0/a.tif", "s3://bucket/v1.0/scene/L8"]
    with open_source(
        sources[0].location, sources[0].spec, ReadOptions(), Credentials(sources[0].urls)
    ) as scene:
        assert scene.acquired.year == 2021
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    assert "403" in discover_sources("s3://bucket/v1.0").failures[0].reason
    server.configure(secret="")
    (tmp_path / "v1.0/scene/a.json").unlink()
    assert compute_min_correlation(read_full_image("s3://bucket/v1.0/scene"), IMAGE) > 0.98
