"""Sources that are renamed, copied, or reached through symbolic links."""

import os
import shutil

import numpy as np
import pytest

from tests.support.archives import (
    get_counts,
    get_tile_ids,
    list_source_names,
    read_tile_vectors,
    write_archive,
    write_image,
)
from tests.support.imagery import create_landscape, to_planes, write_item, write_raster
from tileseek import Index, migrate_index, remove_sources, roll_back, update_index, verify_index


def update_without_encoding(index_directory, *sources, **options):
    events = []
    report = update_index(index_directory, sources, on_progress=events.append, **options)
    assert events == []
    return get_counts(report)


def rename_sources(tile_ids, old, new):
    return {name.replace(old, new): ids for name, ids in tile_ids.items()}


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("method", ["rename", "copy and delete"])
def test_a_moved_directory_keeps_the_ids_of_every_source_kind(index_directory, archive, method, prune):
    planes = to_planes(create_landscape(48, 48))
    write_image(archive / "old/a.png", 10).with_suffix(".pgw").write_text("0.01\n0\n0\n-0.01\n10\n50\n")
    for band, plane in zip((4, 3, 2), planes.astype(np.uint16), strict=True):
        write_raster(archive / f"old/scene/L8_B{band}.tif", plane)
    write_raster(archive / "old/visual.tif", planes)
    write_item(archive / "old/item.json", {"visual": "visual.tif"})
    update_index(index_directory)
    tile_ids = get_tile_ids(index_directory)
    if method == "rename":
        (archive / "old").rename(archive / "new")
    else:
        shutil.copytree(archive / "old", archive / "new", copy_function=shutil.copyfile)
        shutil.rmtree(archive / "old")
    assert update_without_encoding(index_directory, prune=prune) == {"moved": 3, "unchanged": 4}
    assert update_without_encoding(index_directory) == {"unchanged": 7}
    assert get_tile_ids(index_directory) == rename_sources(tile_ids, "/old/", "/new/")
    with Index.open(index_directory) as index:
        assert all(hit.available and index.thumbnail(hit.id) for hit in index.search_text("a road"))


def test_equal_size_and_mtime_are_not_a_move(index_directory, archive):
    def write_scene(name, seed):
        os.utime(write_raster(archive / name, to_planes(create_landscape(seed=seed))), (1e9, 1e9))

    write_scene("2019/a.tif", 0)
    update_index(index_directory)
    shutil.rmtree(archive / "2019")
    write_scene("2020/a.tif", 1)
    assert get_counts(update_index(index_directory)) == {"added": 1, "missing": 1, "unchanged": 4}


def test_a_copy_is_a_separate_source_and_identical_files_keep_their_own_ids(index_directory, archive):
    for name in ("x/a.png", "x/b.png"):
        (archive / name).parent.mkdir(exist_ok=True)
        shutil.copy2(archive / "0.png", archive / name)
    assert get_counts(update_index(index_directory)) == {"added": 2, "unchanged": 4}
    tile_ids = get_tile_ids(index_directory)
    (archive / "x").rename(archive / "y")
    assert update_without_encoding(index_directory) == {"moved": 2, "unchanged": 4}
    assert get_tile_ids(index_directory) == rename_sources(tile_ids, "/x/", "/y/")
    (archive / "0.png").unlink()
    assert update_without_encoding(index_directory, prune=True) == {"removed": 1, "unchanged": 5}


def test_a_new_file_at_a_vacated_path_gets_a_new_id(index_directory, archive):
    tile_ids = get_tile_ids(index_directory)
    (archive / "0.png").rename(archive / "renamed.png")
    update_index(index_directory)
    write_image(archive / "0.png", 50)
    assert get_counts(update_index(index_directory)) == {"added": 1, "unchanged": 4}
    new_ids = get_tile_ids(index_directory)
    assert new_ids["archive/renamed.png"] == tile_ids["archive/0.png"] != new_ids["archive/0.png"]


def test_a_name_with_another_date_keeps_the_id_and_updates_the_date(index_directory, archive):
    (tile_id,) = get_tile_ids(index_directory)["archive/0.png"]
    (archive / "0.png").rename(archive / "site_2023-05-17.png")
    assert get_counts(update_index(index_directory)) == {"moved": 1, "unchanged": 3}
    with Index.open(index_directory) as index:
        assert [hit.id for hit in index.search_text("a road", datetime="2023-05-17")] == [tile_id]


def test_options_and_removals_follow_a_renamed_directory(index_directory, archive):
    write_archive(archive / "old", 2, first=10)
    update_index(index_directory, archive / "old", tile_size=48, overlap=0, scales=[1])
    remove_sources(index_directory, "archive/old/10.png")
    (archive / "old").rename(archive / "new")
    assert update_without_encoding(index_directory) == {"moved": 1, "unchanged": 4}
    assert update_without_encoding(index_directory, prune=True) == {"unchanged": 5}


def test_a_renamed_root_that_is_named_again_is_a_move(index_directory, archive, tmp_path):
    tile_ids = get_tile_ids(index_directory)
    assert update_without_encoding(index_directory, archive.rename(tmp_path / "renamed")) == {"moved": 4}
    assert get_tile_ids(index_directory) == rename_sources(tile_ids, "archive/", "renamed/")


def test_a_copy_of_one_file_from_an_absent_root_does_not_get_the_others_pruned(
    index_directory, archive, tmp_path
):
    shutil.copytree(archive, tmp_path / "backup", ignore=shutil.ignore_patterns("[123].png"))
    archive.rename(tmp_path / "unmounted")
    for _ in range(2):
        report = update_index(index_directory, tmp_path / "backup", prune=True)
        assert (report.removed, report.missing, report.tiles) == (0, 3, 4)


def test_a_move_survives_a_rollback_without_encoding(index_directory, archive, other_bundle):
    migrate_index(index_directory, other_bundle)
    (archive / "0.png").rename(archive / "renamed.png")
    update_index(index_directory)
    tile_ids = get_tile_ids(index_directory)
    assert roll_back(index_directory).encoded == 0
    assert (get_tile_ids(index_directory), verify_index(index_directory)) == (tile_ids, [])


def test_a_renamed_s3_prefix_is_a_move(tmp_path, server, tiny_bundle):
    write_archive(tmp_path / "scenes/old", 2)
    update_index(tmp_path / "index", "s3://bucket/scenes", bundle=tiny_bundle, captions=["a"])
    (tmp_path / "scenes/old").rename(tmp_path / "scenes/new")
    assert update_without_encoding(tmp_path / "index") == {"moved": 2}


@pytest.mark.parametrize("target", ["archive", "archive/0.png", "."])
def test_a_path_through_a_link_is_the_same_source(
    index_directory, archive, tmp_path, tmp_path_factory, target
):
    remove_sources(index_directory, "archive/3.png")
    tile_ids = get_tile_ids(index_directory)
    link = tmp_path_factory.mktemp("links") / "link"
    link.symlink_to(tmp_path / target)
    assert update_without_encoding(index_directory, link, prune=True) == {"unchanged": 3}
    assert get_tile_ids(index_directory) == tile_ids
    write_image(archive / "new.png", 9)
    assert get_counts(update_index(index_directory)) == {"added": 1, "unchanged": 3}
    assert "archive/new.png" in list_source_names(index_directory)


def test_options_and_removals_apply_through_a_link(index_directory, archive, tmp_path):
    (tmp_path / "link").symlink_to(archive)
    assert get_counts(update_index(index_directory, tmp_path / "link", tile_size=48)) == {"updated": 4}
    assert {width for *_, width, _ in read_tile_vectors(index_directory)} == {48, 96}
    assert remove_sources(index_directory, "archive").removed == 4
    assert get_counts(update_index(index_directory)) == {}


def test_a_directory_that_is_replaced_by_a_link_to_its_new_path_adds_nothing(index_directory, archive):
    write_archive(archive / "old", 2, first=10)
    update_index(index_directory)
    tile_ids = get_tile_ids(index_directory)
    (archive / "old").rename(archive / "new")
    (archive / "old").symlink_to("new")
    assert update_without_encoding(index_directory, prune=True) == {"moved": 2, "unchanged": 4}
    assert get_tile_ids(index_directory) == rename_sources(tile_ids, "/old/", "/new/")
