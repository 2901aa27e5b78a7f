"""An open index whose directory gets another index."""

import shutil

import pytest

from tests.support.archives import write_archive
from tileseek import Index, publish_index, update_index, verify_index, watch_index
from tileseek.errors import StoreError


@pytest.mark.parametrize("has_same_model", [True, False])
@pytest.mark.parametrize("method", ["rebuild", "rename", "overwrite", "published copy"])
def test_it_answers_from_the_new_index(
    index_directory, tmp_path, tiny_bundle, other_bundle, method, has_same_model
):
    """Both indexes have the same revision number and row ids."""
    write_archive(tmp_path / "others", 4, first=20)
    arguments = {
        "bundle": tiny_bundle if has_same_model else other_bundle,
        "captions": ["a dam", "a dune", "a lake"],
    }
    update_index(second := tmp_path / "second", tmp_path / "others", **arguments)
    with Index.open(second) as index:
        expected = index.search_text("a road"), index.search_image(tmp_path / "others/20.png")
    with Index.open(index_directory) as index:
        assert index.search_text("a road") != expected[0]
        match method:
            case "rebuild":
                shutil.rmtree(index_directory)
                update_index(index_directory, tmp_path / "others", **arguments)
            case "rename":
                index_directory.rename(tmp_path / "old")
                second.rename(index_directory)
            case "overwrite":
                shutil.copytree(second, index_directory, dirs_exist_ok=True)
            case "published copy":
                shutil.rmtree(index_directory)
                publish_index(second, index_directory)
        assert (index.search_text("a road"), index.search_image(tmp_path / "others/20.png")) == expected
    assert verify_index(index_directory) == []


def test_it_fails_while_the_index_is_absent_and_follows_a_restored_backup(index_directory, archive, tmp_path):
    shutil.copytree(index_directory, tmp_path / "backup")
    with Index.open(index_directory) as index:
        expected = index.search_text("a road")
        write_archive(archive, 2, first=10)
        update_index(index_directory)
        assert len(index.search_text("a road")) == 6
        shutil.rmtree(index_directory)
        with pytest.raises(StoreError, match="no index"):
            index.search_text("a road")
        (tmp_path / "backup").rename(index_directory)
        assert index.search_text("a road") == expected


def test_a_watcher_writes_nothing_of_the_old_index_into_the_new_one(
    index_directory, archive, tmp_path, tiny_bundle
):
    write_archive(tmp_path / "others", 2, first=20)
    update_index(tmp_path / "second", tmp_path / "others", bundle=tiny_bundle, captions=["a"])
    write_archive(archive, 3, first=10)

    def replace_index(progress):
        if progress.subject == "sources" and (tmp_path / "second").exists():
            index_directory.rename(tmp_path / "old")
            (tmp_path / "second").rename(index_directory)

    next(watch_index(index_directory, on_progress=replace_index))
    with Index.open(index_directory) as index:
        assert [source.source for source in index.list_sources()] == ["others/20.png", "others/21.png"]
