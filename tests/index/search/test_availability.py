"""Hits whose sources have vanished or changed since they were indexed."""

import os

import numpy as np
import pytest

from tests.support.archives import get_tile_ids, write_image
from tests.support.imagery import create_landscape, to_planes, write_raster
from tests.support.stac import serve_items
from tileseek import Index, update_index
from tileseek.errors import NotFoundError


def list_unavailable(index):
    return [hit.source for hit in index.search_text("a road") if not hit.available]


def test_a_vanished_local_source_is_unavailable_until_it_returns(index_directory, archive, tmp_path):
    with Index.open(index_directory) as index:
        assert list_unavailable(index) == []
        (archive / "1.png").rename(tmp_path / "1.png")
        assert list_unavailable(index) == ["archive/1.png"]
        (tile_id,) = get_tile_ids(index_directory)["archive/1.png"]
        assert not index.get_tile(tile_id).available
        with pytest.raises(NotFoundError, match="moved or deleted"):
            index.thumbnail(tile_id)
        update_index(index_directory)
        (tmp_path / "1.png").rename(archive / "1.png")
        assert list_unavailable(index) == []


@pytest.mark.parametrize("path", ["v1/search", "data/0.tif"])
def test_a_remote_source_is_unavailable_after_an_update_gets_404(tmp_path, server, tiny_bundle, path):
    serve_items(server, 1)
    update_index(tmp_path / "index", f"{server.url}/{path}", bundle=tiny_bundle, captions=["a"])
    with Index.open(tmp_path / "index") as index:
        for status, expected_count in ((503, 0), (404, 1), (None, 0)):
            server.configure(faults=[])
            server.add_fault("data/0.tif", status, count=10**9 if status else 0)
            update_index(tmp_path / "index")
            server.clear_requests()
            assert len(list_unavailable(index)) == expected_count
            assert server.list_requests() == []


def test_a_search_does_not_touch_a_network_mount(index_directory, archive, monkeypatch, tmp_path):
    (tmp_path / "mounts").write_text(f"server:/export {archive} nfs4 rw 0 0\n")
    monkeypatch.setattr("tileseek.storage.local._MOUNT_TABLE", tmp_path / "mounts")
    monkeypatch.setattr("tileseek.storage.local._MOUNT_CACHE_SECONDS", 1e-6)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(archive))
    update_index(index_directory)
    (archive / "1.png").unlink()
    with Index.open(index_directory) as index:
        assert list_unavailable(index) == []
        update_index(index_directory)
        assert list_unavailable(index) == ["archive/1.png"]


@pytest.mark.parametrize("kind", ["file", "band", "url"])
def test_a_changed_file_is_not_shown_until_it_is_indexed_again(tmp_path, server, tiny_bundle, kind):
    def write_scene(seed):
        planes = to_planes(create_landscape(48, 48, seed))
        if kind != "band":
            return write_raster(tmp_path / "im/a.tif", planes)
        return [
            write_raster(tmp_path / f"im/L8_B{band}.tif", plane)
            for band, plane in zip((4, 3, 2), planes, strict=True)
        ]

    write_scene(0)
    update_index(
        tmp_path / "index",
        f"{server.url}/im/a.tif" if kind == "url" else tmp_path / "im",
        bundle=tiny_bundle,
        captions=["a"],
    )
    with Index.open(tmp_path / "index") as index:
        (hit,) = index.search_text("a road")
        before = np.asarray(index.thumbnail(hit.id))
        write_scene(1)
        for read_image in (index.thumbnail, index.surroundings):
            with pytest.raises(NotFoundError, match="has changed since it was indexed"):
                read_image(hit.id)
        update_index(tmp_path / "index")
        assert not np.array_equal(index.thumbnail(hit.id), before)


def test_a_touched_file_or_a_new_sidecar_keeps_its_thumbnail(index_directory, archive):
    (tile_id,) = get_tile_ids(index_directory)["archive/0.png"]
    with Index.open(index_directory) as index:
        expected = np.asarray(index.thumbnail(tile_id))
        write_image(archive / "0.png", 0).touch()
        (archive / "0.png.aux.xml").write_text("<PAMDataset/>")
        np.testing.assert_array_equal(index.thumbnail(tile_id), expected)
