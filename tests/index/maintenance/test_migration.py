import pytest

from tests.support.archives import assert_same_tiles, get_counts, list_source_names, write_image
from tileseek import Index, migrate_index, remove_sources, roll_back, update_index, verify_index
from tileseek.errors import InvalidRequestError, StoreError
from tileseek.maintenance.migration import discard_generations


@pytest.fixture
def assert_matches_fresh_index(index_directory, archive, tmp_path):
    def assert_matches(bundle):
        fresh_directory = tmp_path / f"fresh-{bundle.manifest.model}"
        update_index(fresh_directory, archive, bundle=bundle, captions=["a"])
        assert_same_tiles(index_directory, fresh_directory)
        assert verify_index(index_directory) == []

    return assert_matches


def call_once_on_progress(action, subject="sources"):
    """Return a progress callback that calls `action` once, during the run."""
    calls = []

    def on_progress(progress):
        if progress.subject == subject and not calls:
            calls.append(True)
            action()

    return on_progress


def test_open_index_switches_model_and_keeps_captions_and_ids(
    index_directory, archive, other_bundle, assert_matches_fresh_index
):
    with Index.open(index_directory) as index:
        original_ids, models = {hit.id for hit in index.search_text("x")}, []
        result = migrate_index(
            index_directory, other_bundle, on_progress=lambda _: models.append(index.get_info().model)
        )
        assert (result.switched, result.encoded, result.model, set(models)) == (True, 4, "other", {"tiny"})
        assert index.search_image(archive / "0.png", 1, target="tiles")[0].global_score > 0.999
        assert {hit.text for hit in index.search_image(archive / "0.png")} == {
            "a harbour",
            "a forest",
            "a road",
        }
        assert {hit.id for hit in index.search_text("x")} == original_ids
    assert_matches_fresh_index(other_bundle)


def test_migration_includes_concurrent_updates(
    index_directory, archive, other_bundle, assert_matches_fresh_index
):
    def modify_archive():
        write_image(archive / "new.png", 20)
        write_image(archive / "1.png", 21)
        (archive / "2.png").unlink()
        assert get_counts(update_index(index_directory, prune=True)) == {
            "added": 1,
            "updated": 1,
            "removed": 1,
            "unchanged": 2,
        }
        with pytest.raises(StoreError, match="Another migration"):
            roll_back(index_directory)

    assert migrate_index(
        index_directory, other_bundle, on_progress=call_once_on_progress(modify_archive)
    ).switched
    assert_matches_fresh_index(other_bundle)


def test_update_restarts_after_concurrent_migration(
    index_directory, archive, other_bundle, assert_matches_fresh_index
):
    write_image(archive / "new.png", 20)
    on_progress = call_once_on_progress(lambda: migrate_index(index_directory, other_bundle), "captions")
    assert get_counts(update_index(index_directory, captions=["dunes"], on_progress=on_progress)) == {
        "added": 1,
        "unchanged": 4,
    }
    with Index.open(index_directory) as index:
        assert [hit.text for hit in index.search_image(archive / "0.png")] == ["dunes"]
    assert_matches_fresh_index(other_bundle)


def test_unreadable_source_blocks_the_switch_and_the_next_run_resumes(index_directory, archive, other_bundle):
    moved_file = (archive / "3.png").rename(archive.parent / "moved.png")
    result = migrate_index(index_directory, other_bundle)
    assert (result.switched, result.model, [failure.source for failure in result.failed]) == (
        False,
        "tiny",
        ["archive/3.png"],
    )
    moved_file.rename(archive / "3.png")
    result = migrate_index(index_directory, other_bundle)
    assert (result.switched, result.encoded, result.tiles) == (True, 1, 4)


def test_rollback_restores_tiles_dropped_by_a_forced_switch(index_directory, archive, other_bundle):
    (archive / "3.png").unlink()
    assert migrate_index(index_directory, other_bundle, force=True).tiles == 3
    assert roll_back(index_directory).tiles == 4


def test_rollback_keeps_changes_made_after_the_migration(
    index_directory, archive, tiny_bundle, other_bundle, assert_matches_fresh_index
):
    with pytest.raises(InvalidRequestError, match="no previous generation"):
        roll_back(index_directory)
    migrate_index(index_directory, other_bundle)
    write_image(archive / "new.png", 20)
    update_index(index_directory)
    remove_sources(index_directory, archive / "0.png")
    result = roll_back(index_directory)
    assert (result.model, result.encoded) == ("tiny", 1)
    assert "archive/0.png" not in list_source_names(index_directory)
    discard_generations(index_directory)
    assert [directory.name for directory in (index_directory / "bundles").iterdir()] == [
        tiny_bundle.manifest.id
    ]
    (archive / "0.png").unlink()
    assert_matches_fresh_index(tiny_bundle)


def test_discarding_generations_keeps_user_files(index_directory, other_bundle):
    exported = other_bundle.copy_to(index_directory / "bundles" / "user-export")
    (index_directory / "faiss" / "notes.txt").touch()
    migrate_index(index_directory, exported)
    discard_generations(index_directory)
    assert {path.name for path in (index_directory / "bundles").iterdir()} == {
        "user-export",
        other_bundle.manifest.id,
    }
    assert (index_directory / "faiss" / "notes.txt").exists()
