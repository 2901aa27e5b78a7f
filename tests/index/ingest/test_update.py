"""Incremental index updates."""

import os

import numpy as np
import pytest
import rasterio

from tests.support.archives import (
    assert_same_tiles,
    get_counts,
    get_tile_ids,
    list_source_names,
    read_tile_vectors,
    write_archive,
    write_image,
)
from tileseek import Index, remove_sources, update_index
from tileseek.errors import InvalidRequestError, ModelError
from tileseek.ingest.debouncer import ChangeDebouncer
from tileseek.ingest.update import Updater
from tileseek.maintenance.relocation import repoint_root
from tileseek.store.database import Store


def test_second_run_encodes_only_new_or_changed_files(index_directory, archive, tiny_bundle, tmp_path):
    before = get_tile_ids(index_directory)
    assert get_counts(update_index(index_directory)) == {"unchanged": 4}
    write_image(archive / "1.png", 100)
    write_image(archive / "deep" / "er" / "1.png", 101)
    progress_events = []
    assert get_counts(update_index(index_directory, on_progress=progress_events.append)) == {
        "added": 1,
        "updated": 1,
        "unchanged": 3,
    }
    assert progress_events[-1] == ("sources", 2, 2, 2)
    assert before.items() <= get_tile_ids(index_directory).items()
    update_index(tmp_path / "fresh", archive, bundle=tiny_bundle, captions=["a"])
    assert_same_tiles(index_directory, tmp_path / "fresh")


def test_open_index_sees_every_commit(index_directory, archive):
    with Index.open(index_directory) as index:
        write_image(archive / "new.png", 50)
        update_index(index_directory)
        assert index.search_image(archive / "new.png", 1, target="tiles")[0].source == "archive/new.png"
        remove_sources(index_directory, archive / "new.png")
        assert len(index.search_image(archive / "new.png", target="tiles")) == 4


def test_unreadable_file_is_reported_and_retried_and_keeps_its_tiles(index_directory, archive):
    before = read_tile_vectors(index_directory)
    (archive / "0.png").write_bytes((archive / "0.png").read_bytes()[:300])
    (archive / "empty.tif").touch()
    write_image(archive / os.fsdecode(b"caf\xe9.png"), 7)
    write_image(archive / "good.png", 8)
    for expected in ({"added": 1, "unchanged": 3, "failed": 3}, {"unchanged": 4, "failed": 3}):
        report = update_index(index_directory)
        assert get_counts(report) == expected
    assert all(failure.reason for failure in report.failed)
    assert {"archive/0.png", "archive/empty.tif"} < {failure.source for failure in report.failed}
    assert np.array_equal(
        read_tile_vectors(index_directory)["archive/0.png", 0, 0, 96, 96],
        before["archive/0.png", 0, 0, 96, 96],
    )


def test_roots_with_equal_names_are_distinct_and_a_parent_adds_no_duplicates(
    index_directory, archive, tmp_path
):
    write_image(tmp_path / "elsewhere" / "archive" / "0.png", 60)
    assert get_counts(update_index(index_directory, tmp_path / "elsewhere" / "archive")) == {
        "added": 1,
        "unchanged": 4,
    }
    assert "archive-2/0.png" in list_source_names(index_directory)
    before = get_tile_ids(index_directory)
    assert get_counts(update_index(index_directory, [tmp_path, archive / "1.png"])) == {"unchanged": 5}
    assert get_tile_ids(index_directory) == before


def test_options_apply_to_the_given_locations_and_persist(index_directory, archive):
    def get_tile_widths():
        return {
            name.removeprefix("archive/"): width
            for name, _, _, width, _ in read_tile_vectors(index_directory)
        }

    report = update_index(index_directory, archive / "1.png", tile_size=48, overlap=0, scales=[1])
    assert (get_counts(report), report.tiles) == ({"updated": 1, "unchanged": 3}, 7)
    assert (
        get_counts(update_index(index_directory, archive))
        == get_counts(update_index(index_directory))
        == {"unchanged": 4}
    )
    assert get_tile_widths() == {"0.png": 96, "1.png": 48, "2.png": 96, "3.png": 96}
    assert get_counts(update_index(index_directory, archive, tile_size=32)) == {"updated": 4}
    assert get_tile_widths()["1.png"] == 32
    with pytest.raises(InvalidRequestError, match="name some"):
        update_index(index_directory, tile_size=64)


def test_added_band_or_world_file_updates_the_source(index_directory, archive):
    def write_band(number):
        profile = {
            "crs": "EPSG:4326",
            "transform": rasterio.Affine(0.01, 0, 5, 0, -0.01, 50),
            "dtype": "uint16",
        }
        with rasterio.open(archive / f"site_B{number}.tif", "w", "GTiff", 64, 64, 1, **profile) as band:
            band.write(np.random.default_rng(number).integers(500, 3000, (1, 64, 64), np.uint16))

    write_band(2)
    write_band(3)
    update_index(index_directory)
    write_band(4)
    (archive / "0.pgw").write_text("0.01\n0\n0\n-0.01\n10.005\n49.995\n")
    assert get_counts(update_index(index_directory, prune=True)) == {"updated": 2, "unchanged": 3}
    assert list_source_names(index_directory)[4:] == ["archive/site"]
    with Index.open(index_directory) as index:
        assert [hit.source for hit in index.search_text("x", bbox=(10, 49, 11, 50))] == ["archive/0.png"]


def test_moved_root_and_index_need_no_encoding(index_directory, archive, tmp_path):
    before, moved_directory = get_tile_ids(index_directory), index_directory.rename(tmp_path / "moved #1?")
    repoint_root(moved_directory, "archive", archive.rename(tmp_path / "elsewhere"))
    assert get_counts(update_index(moved_directory, prune=True)) == {"unchanged": 4}
    assert get_tile_ids(moved_directory) == before
    with Index.open(moved_directory) as index:
        assert index.thumbnail(before["archive/0.png"][0]).size == (224, 224)


def test_invalid_calls_change_nothing(index_directory, archive, tmp_path, tiny_bundle, other_bundle):
    with pytest.raises(ModelError, match="migrate"):
        update_index(index_directory, bundle=other_bundle)
    with pytest.raises(InvalidRequestError, match="does not exist"):
        update_index(index_directory, tmp_path / "typo")
    with pytest.raises(InvalidRequestError, match="neither an index nor an empty directory"):
        update_index(archive, archive, bundle=tiny_bundle)
    assert get_counts(update_index(index_directory, bundle=tiny_bundle)) == {"unchanged": 4}
    assert len(list(archive.iterdir())) == 4


def test_update_skips_sources_encoded_by_a_concurrent_run(index_directory, archive):
    write_archive(archive, 3, first=10)

    class ConcurrentRun(ChangeDebouncer):
        def select_ready(self, changes):
            assert update_index(index_directory).added == 3
            return changes

    with Store(index_directory) as store:
        assert get_counts(Updater(store).run(debouncer=ConcurrentRun(0))) == {"unchanged": 7}
