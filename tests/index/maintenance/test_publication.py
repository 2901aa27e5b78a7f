import shutil

import pytest

from tests.support.archives import write_archive
from tests.support.processes import start_server_process
from tests.support.resilience import get_tile_scores, search_in_background, search_text
from tileseek import Index, migrate_index, publish_index, remove_sources, update_index, verify_index
from tileseek.errors import InvalidRequestError, StoreError


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_published_copy_is_self_contained_and_read_only(index_directory, tmp_path):
    expected, published_directory = get_tile_scores(index_directory), tmp_path / "copy"
    assert publish_index(index_directory, published_directory) == 4
    shutil.rmtree(index_directory)
    before = get_modification_times(published_directory)
    assert get_tile_scores(published_directory) == expected
    assert verify_index(published_directory) == []
    for modify_index in (update_index, lambda directory: remove_sources(directory, "archive/0.png")):
        with pytest.raises(InvalidRequestError, match="is a published copy"):
            modify_index(published_directory)
    assert get_modification_times(published_directory) == before


def test_replicas_follow_each_edition_without_a_failed_search(
    index_directory, archive, other_bundle, tmp_path
):
    published_directory = tmp_path / "copy"
    publish_index(index_directory, published_directory)
    modifications = [
        lambda: (write_archive(archive, 3, first=10), update_index(index_directory)),
        lambda: remove_sources(index_directory, "archive/0.png"),
        lambda: migrate_index(index_directory, other_bundle),
        lambda: None,
    ]
    with (
        start_server_process(published_directory) as foreground_client,
        start_server_process(published_directory) as background_client,
        search_in_background(background_client) as hit_counts,
    ):
        for modify_index in modifications:
            served = search_text(foreground_client, "a harbour", k=100)
            modify_index()
            assert search_text(foreground_client, "a harbour", k=100) == served
            publish_index(index_directory, published_directory)
            served = {hit["id"]: hit["score"] for hit in search_text(foreground_client, "a harbour", k=100)}
            assert served == pytest.approx(get_tile_scores(index_directory))
    assert set(hit_counts) == {2}
    assert [
        len(list((published_directory / name).iterdir())) for name in ("editions", "bundles", "faiss")
    ] == [2, 1, 2]
    assert verify_index(published_directory) == []


def test_publishing_another_index_replaces_the_first(index_directory, tiny_bundle, tmp_path):
    write_archive(tmp_path / "others", 4, first=20)
    update_index(tmp_path / "second", tmp_path / "others", bundle=tiny_bundle, captions=["a road"])
    publish_index(index_directory, tmp_path / "copy")
    with Index.open(tmp_path / "copy") as replica, Index.open(tmp_path / "second") as second_index:
        publish_index(tmp_path / "second", tmp_path / "copy")
        assert replica.search_text("a lake") == second_index.search_text("a lake")


def test_failed_publication_keeps_the_previous_edition(index_directory, archive, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    publish_index(index_directory, tmp_path / "copy")
    expected = get_tile_scores(tmp_path / "copy")
    write_archive(archive, 3, first=10)
    update_index(index_directory)
    monkeypatch.setattr(shutil, "copytree", raise_disk_full)
    with pytest.raises(StoreError, match="No space"):
        publish_index(index_directory, tmp_path / "copy")
    assert get_tile_scores(tmp_path / "copy") == expected


def test_publishing_to_an_unrelated_directory_is_rejected(index_directory, archive):
    for target in (index_directory, archive):
        with pytest.raises(InvalidRequestError, match="neither a published copy nor an empty directory"):
            publish_index(index_directory, target)
