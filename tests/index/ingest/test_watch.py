"""Watch mode."""

from tests.support.archives import get_counts, write_archive, write_image
from tileseek import migrate_index, remove_sources, watch_index


def test_watch_reports_changes_and_allows_other_writers(index_directory, archive):
    reports = watch_index(index_directory, interval=0.05)
    assert get_counts(next(reports)) == {"unchanged": 4}
    remove_sources(index_directory, archive / "0.png")
    write_image(archive / "new.png", 9)
    assert get_counts(next(reports)) == {"added": 1, "unchanged": 3}
    (archive / "new.png").rename(archive / "renamed.png")
    assert get_counts(next(reports)) == {"moved": 1, "unchanged": 3}


def test_files_in_progress_during_a_migration_are_encoded_at_once(index_directory, archive, other_bundle):
    write_archive(archive, 3, first=10)
    migrations = []

    def migrate_once(progress):
        if progress.subject == "sources" and progress.done < progress.total and not migrations:
            migrations.append(migrate_index(index_directory, other_bundle))

    report = next(watch_index(index_directory, interval=0.05, on_progress=migrate_once))
    assert migrations[0].switched
    assert (get_counts(report), report.tiles) == ({"added": 3, "unchanged": 4}, 7)
