"""Explicit removal of sources."""

import pytest

from tests.support.archives import (
    get_counts,
    list_source_names,
    write_archive,
    write_image,
)
from tileseek import remove_sources, update_index
from tileseek.errors import NotFoundError


def test_removed_source_is_excluded_until_passed_explicitly(index_directory, archive):
    write_archive(archive / "old", 2, first=10)
    update_index(index_directory)
    with pytest.raises(NotFoundError, match="nothing-like-it"):
        remove_sources(index_directory, ["archive/1.png", "nothing-like-it"])
    report = remove_sources(index_directory, ["archive/0.png", archive / "old"])
    assert (report.removed, report.tiles) == (3, 3)
    assert get_counts(update_index(index_directory, archive)) == {"unchanged": 3}
    assert get_counts(update_index(index_directory, [archive / "0.png", archive / "old" / "10.png"])) == {
        "added": 2,
        "unchanged": 3,
    }


def test_source_removed_during_an_update_stays_removed(index_directory, archive):
    write_image(archive / "0.png", 70)

    def remove_once(_):
        if "archive/0.png" in list_source_names(index_directory):
            remove_sources(index_directory, archive / "0.png")

    update_index(
        index_directory,
        captions=["new, so that progress is reported before any commit"],
        on_progress=remove_once,
    )
    assert "archive/0.png" not in list_source_names(index_directory)


def test_removal_reclaims_disk_space(index_directory, archive):
    write_image(archive / "large.png", 5, (800, 800))
    update_index(index_directory, archive / "large.png", tile_size=16, overlap=0, scales=[1])

    def get_index_bytes():
        return sum(path.stat().st_size for path in index_directory.rglob("*") if "bundles" not in path.parts)

    before = get_index_bytes()
    remove_sources(index_directory, "archive/large.png")
    assert get_index_bytes() < before / 3
