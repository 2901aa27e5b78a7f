"""Missing sources, and when `prune` deletes them."""

import os
import shutil

import pytest

from tests.support.archives import (
    get_counts,
    list_source_names,
    write_archive,
    write_image,
)
from tileseek import update_index
from tileseek.ingest import change_detection
from tileseek.sources.listing import Failure, Listing


def test_missing_sources_stay_until_pruned(index_directory, archive):
    (archive / "0.png").unlink()
    assert get_counts(update_index(index_directory)) == {"missing": 1, "unchanged": 3}
    assert len(list_source_names(index_directory)) == 4
    assert get_counts(update_index(index_directory, prune=True)) == {"removed": 1, "unchanged": 3}
    write_image(archive / "0.png", 0)
    assert get_counts(update_index(index_directory)) == {"added": 1, "unchanged": 3}


def test_single_file_location_can_be_pruned(archive, tmp_path, tiny_bundle):
    update_index(
        tmp_path / "index", [archive / "0.png", archive / "1.png"], bundle=tiny_bundle, captions=["a"]
    )
    (archive / "0.png").unlink()
    assert get_counts(update_index(tmp_path / "index", prune=True)) == {"removed": 1, "unchanged": 1}
    assert get_counts(update_index(tmp_path / "index")) == {"unchanged": 1}


@pytest.mark.parametrize("has_empty_mount_point", [False, True])
def test_unmounted_root_is_not_pruned(index_directory, archive, has_empty_mount_point):
    archive.rename(archive.with_name("away"))
    if has_empty_mount_point:
        archive.mkdir()
    report = update_index(index_directory, archive, prune=True)
    assert (report.removed, report.missing, report.tiles, len(report.failed)) == (
        0,
        4,
        4,
        not has_empty_mount_point,
    )


def test_unmounted_drive_inside_a_root_is_not_pruned(index_directory, archive, monkeypatch):
    (file,) = write_archive(archive / "drive", 1, first=9)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda directory: directory == os.path.realpath(archive / "drive"))
        update_index(index_directory)
    file.unlink()
    assert get_counts(update_index(index_directory, prune=True)) == {"missing": 1, "unchanged": 4}


def test_dangling_symlink_is_not_pruned(index_directory, archive, tmp_path):
    write_archive(tmp_path / "drive", 1, first=9)
    (archive / "linked").symlink_to(tmp_path / "drive")
    assert update_index(index_directory).added == 1
    shutil.rmtree(tmp_path / "drive")
    report = update_index(index_directory, prune=True)
    assert (report.removed, report.missing) == (0, 1)


def test_failed_listing_prevents_pruning_only_in_its_subtree(index_directory, archive, monkeypatch):
    write_archive(archive / "locked", 2, first=10)
    update_index(index_directory)
    (archive / "0.png").unlink()
    readable = [
        source
        for source in change_detection.discover_sources(str(archive)).sources
        if "/locked/" not in source.location
    ]
    listing = Listing(readable, [Failure(str(archive / "locked"), "Permission denied")])
    monkeypatch.setattr(change_detection, "discover_sources", lambda _: listing)
    assert get_counts(update_index(index_directory, prune=True)) == {
        "removed": 1,
        "missing": 2,
        "unchanged": 3,
        "failed": 1,
    }
