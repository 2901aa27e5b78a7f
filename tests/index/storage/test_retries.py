"""Remote reads under injected failures, over HTTP and S3."""

import json
import sys
from itertools import pairwise

import numpy as np
import pytest

from tests.support.imagery import create_landscape, open_test_scene, read_full_image, to_planes, write_raster
from tileseek.errors import ImageError
from tileseek.geo.window import Window
from tileseek.sources.discovery import discover_sources
from tileseek.storage import range_reader
from tileseek.storage.backend import stat_file
from tileseek.storage.retry import RemoteError, limit_retry_time

PIXELS = create_landscape(512, 512)
PROFILES = {
    "a.tif": {"tiled": True, "compress": "deflate"},
    "strips.tif": {},
    "a.jp2": {
        "driver": "JP2OpenJPEG",
        "quality": 100,
        "reversible": True,
        "blockxsize": 256,
        "blockysize": 256,
    },
}


@pytest.fixture(params=["http", "s3"])
def base_url(request, server):
    return server.url if request.param == "http" else "s3://bucket"


@pytest.mark.parametrize("status", [429, "drop"])
@pytest.mark.parametrize("name", PROFILES)
def test_a_failure_of_any_one_request_changes_no_pixel(tmp_path, server, base_url, name, status):
    write_raster(tmp_path / name, to_planes(PIXELS), **PROFILES[name])
    read_full_image(f"{base_url}/{name}")
    request_count = len(server.list_requests())
    assert request_count > 2
    for skip in range(request_count):
        server.add_fault("GET", status, skip=skip, count=2)
        np.testing.assert_array_equal(read_full_image(f"{base_url}/{name}"), PIXELS)
        server.configure(faults=[])


@pytest.mark.parametrize(("status", "cause"), [(429, "429"), (403, "403"), ("drop", "connection")])
@pytest.mark.parametrize("name", PROFILES)
def test_a_persistent_failure_within_a_file_names_its_cause(tmp_path, server, base_url, name, status, cause):
    write_raster(tmp_path / name, to_planes(PIXELS), **PROFILES[name])
    server.add_fault("Range: bytes=[1-9]", status)
    with pytest.raises(ImageError, match=cause) as error:
        read_full_image(f"{base_url}/{name}")
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize("name", PROFILES)
def test_a_truncated_file_fails_locally_and_remotely(tmp_path, server, name, band_count):
    path = write_raster(tmp_path / name, to_planes(PIXELS)[:band_count], **PROFILES[name])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    for location in (path, f"{server.url}/{name}"):
        with pytest.raises(ImageError):
            read_full_image(location)


def test_retry_after_is_honoured_within_the_retry_timeout(tmp_path, server, base_url):
    (tmp_path / "a").write_text("content")
    server.add_fault("GET", 429, count=1, headers={"Retry-After": "1"})
    assert stat_file(f"{base_url}/a").version.startswith("7-")
    ((first, second),) = pairwise(request["time"] for request in server.list_requests())
    assert second - first >= 1
    server.add_fault("GET", 503, count=1, headers={"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})
    with limit_retry_time(60), pytest.raises(RemoteError, match="503"):
        stat_file(f"{base_url}/a")


def test_the_default_backoff_outlasts_three_seconds_of_429(tmp_path, server, monkeypatch):
    monkeypatch.undo()
    (tmp_path / "a").write_text("content")
    server.add_fault("GET", 429, seconds=3)
    assert stat_file(f"{server.url}/a").version.startswith("7-")


def test_a_server_that_refuses_head_is_read(tmp_path, server, base_url):
    write_raster(tmp_path / "a.tif", to_planes(PIXELS))
    server.add_fault("^HEAD", 403)
    np.testing.assert_array_equal(read_full_image(f"{base_url}/a.tif"), PIXELS)


def test_a_file_that_changes_while_it_is_read_fails(tmp_path, base_url, monkeypatch):
    monkeypatch.setattr(range_reader, "_MAX_CACHED_BLOCKS", 2)
    write_raster(tmp_path / "a.tif", to_planes(create_landscape(2048, 2048)), tiled=True)
    source = discover_sources(f"{base_url}/a.tif").sources[0]
    reader = range_reader.RangeReader(source.location)
    write_raster(tmp_path / "a.tif", to_planes(create_landscape(2048, 2048, seed=1)), tiled=True)
    with pytest.raises(OSError, match="changed while"):
        reader.read(1_000_000, 10)


def test_range_reader_returns_the_bytes_of_any_ranges(tmp_path, server, monkeypatch):
    monkeypatch.setattr(range_reader, "_MAX_CACHED_BLOCKS", 8)
    monkeypatch.setattr(range_reader, "_MAX_REQUEST_BLOCKS", 4)
    rng = np.random.default_rng(0)
    (tmp_path / "a").write_bytes(content := rng.bytes(500_001))
    reader = range_reader.RangeReader(f"{server.url}/a")
    ranges = rng.integers(0, (520_000, 150_000), (40, 2)).tolist()
    expected = [content[offset : offset + size] for offset, size in ranges]
    assert [reader.read(*span) for span in ranges] == reader.read_ranges(ranges) == expected
    assert b"".join(reader.read(offset, 999) for offset in range(0, 510_000, 999)) == content


@pytest.mark.parametrize("is_vrt_remote", [False, True])
def test_the_remote_files_of_a_vrt_are_retried_and_never_rendered_black(
    tmp_path, server, base_url, is_vrt_remote
):
    write_raster(tmp_path / "parts/a.tif", to_planes(PIXELS), tiled=True)
    absolute = f"{base_url}/parts/a.tif".replace("s3://", "/vsis3/").replace("http", "/vsicurl/http")
    file = f'<SourceFilename relativeToVRT="1">{"../parts/a.tif" if is_vrt_remote else absolute}</SourceFilename>'
    source = "<SimpleSource>{1}<SourceBand>{0}</SourceBand></SimpleSource>"
    band = '<VRTRasterBand dataType="Byte" band="{0}">' + source + "</VRTRasterBand>"
    (tmp_path / "views").mkdir()
    bands = "".join(band.format(number, file) for number in (1, 2, 3))
    (tmp_path / "views/a.vrt").write_text(
        f'<VRTDataset rasterXSize="512" rasterYSize="512">{bands}</VRTDataset>'
    )
    location = f"{base_url if is_vrt_remote else tmp_path}/views/a.vrt"
    server.add_fault("Range: bytes=[1-9]", "drop", count=2)
    np.testing.assert_array_equal(read_full_image(location), PIXELS)
    (tmp_path / "parts/a.tif").unlink()
    with pytest.raises(ImageError, match="404"):
        read_full_image(location)


def test_a_throttled_sidecar_is_not_taken_for_an_absent_one(tmp_path, server):
    write_raster(tmp_path / "a.png", to_planes(PIXELS), driver="PNG")
    server.add_fault(r"a\.pgw", 503)
    (failure,) = discover_sources(f"{server.url}/a.png").failures
    assert "503" in failure.reason


def test_s3_requests_have_the_region_and_the_payer(tmp_path, server, monkeypatch):
    write_raster(tmp_path / "scenes/a.tif", to_planes(PIXELS))
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    np.testing.assert_array_equal(read_full_image("s3://bucket/scenes"), PIXELS)
    requests = server.list_requests()
    assert (
        requests
        == server.list_requests("x-amz-request-payer: requester")
        == server.list_requests("/eu-north-1/s3/")
    )
    assert len(requests) > 2


def test_s3_credentials_that_expire_within_a_scene_are_renewed(tmp_path, server, monkeypatch):
    def write_credentials(key):
        content = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "secret", "SessionToken": "token"}
        (tmp_path / "credentials.json").write_text(json.dumps(content))

    pixels = create_landscape(768, 768)
    write_raster(tmp_path / "a.tif", to_planes(pixels), tiled=True)
    command = f"{sys.executable} -S -c 'print(open(\"{tmp_path}/credentials.json\").read())'"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr("tileseek.imagery.raster.gdal._SETTINGS", {"GDAL_CACHEMAX": 1 << 20})
    monkeypatch.setattr(range_reader, "_MAX_CACHED_BLOCKS", 2)
    write_credentials("first-key")
    with open_test_scene("s3://bucket/a.tif") as scene:
        write_credentials("second-key")
        server.add_fault(
            "first-key", 400, body="<Error><Code>ExpiredToken</Code><Message>Expired</Message></Error>"
        )
        np.testing.assert_array_equal(scene.read(Window(0, 0, 768, 768), 768, 768), pixels)
    assert {request["status"] for request in server.list_requests("first-key")} == {206, 400}


def test_an_unreadable_band_does_not_split_its_scene(tmp_path, server):
    for colour, plane in zip(("red", "green", "blue"), to_planes(PIXELS), strict=True):
        write_raster(tmp_path / f"scenes/farm_{colour}.tif", plane)
    server.add_fault("farm_green", 503)
    assert [source.location for source in discover_sources("s3://bucket/scenes").sources] == [
        "s3://bucket/scenes/farm"
    ]
