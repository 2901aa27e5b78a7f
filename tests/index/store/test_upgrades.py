"""Data that commit 6614800 wrote; `tests/data/generate_format_1.py` describes it."""

import json
import os
import sqlite3
import stat
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.archives import get_counts, get_tile_ids
from tests.support.files import find_files_containing, zero_second_half
from tests.support.stac import route_through_proxy
from tileseek import Index, publish_index, remove_sources, roll_back, update_index, verify_index
from tileseek.errors import ModelError
from tileseek.store.upgrades.runner import FORMAT
from tileseek_train.commands.evaluate import evaluate_model
from tileseek_train.models.vocabulary import build_tokenizer_json

ARCHIVE = Path(__file__).parents[2] / "data/format_1.tar.xz"
HOST = "imagery.example"
KILL_DURING_UPGRADE = """
import os, sqlite3, sys
from tileseek import Index

def connect(database, original=sqlite3.connect, **options):
    def trace(statement):
        if sys.argv[2] in statement:
            os._exit(9)

    db = original(database, **options)
    db.set_trace_callback(trace if "mode=rw" in database else None)
    return db

sqlite3.connect = connect
Index.open(sys.argv[1])
"""


@pytest.fixture(scope="module")
def tokenizer_json():
    return build_tokenizer_json()


@pytest.fixture
def released(tmp_path, tmp_path_factory, server, monkeypatch, tokenizer_json):
    """The extracted archive, with its local paths relocated, and its remote files on the loopback server."""
    base = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(base)
    for manifest in base.rglob("manifest.json"):
        manifest.with_name("tokenizer.json").write_text(tokenizer_json)
    for path in (base / "index/tileseek.sqlite", *base.glob("published/editions/*")):
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE roots SET location = replace(location, '/srv/format-1', ?)", (str(base),))
    for path in (base / "www").iterdir():
        path.rename(tmp_path / path.name)
    expected = json.loads((base / "expected.json").read_text())
    server.configure(items=expected["items"])
    route_through_proxy(monkeypatch, server)
    return SimpleNamespace(base=base, index=base / "index", published=base / "published", **expected)


def get_format(database):
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def read_files(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not path.name.endswith("-shm")
    }


def assert_same_hits(index, expected_hits):
    hits = index.search_text("a harbour", 1000, exact=True, distinct=False)
    assert {hit.id: hit.score for hit in hits} == pytest.approx(
        {hit["id"]: hit["score"] for hit in expected_hits}, abs=1e-4
    )
    assert index.search_text("a harbour", 1, distinct=False)[0].score == pytest.approx(
        expected_hits[0]["score"], abs=1e-4
    )
    return [hit for hit in hits if hit.source != "mosaic/large.png"]


@pytest.mark.parametrize("kind", ["writable", "read-only", "published"])
def test_it_opens_with_the_same_ids_scores_and_thumbnails(released, server, monkeypatch, kind, caplog):
    directory = released.published if kind == "published" else released.index
    if kind == "read-only":  # Permissions would not stop root.
        monkeypatch.setattr(
            os, "access", lambda path, mode, access=os.access: mode != os.W_OK and access(path, mode)
        )
    files = read_files(directory)
    with Index.open(directory) as index:
        hits = assert_same_hits(index, released.hits)
        assert index.get_info().faiss.startswith("IVF")
        assert {hit.source for hit in hits if not hit.available} == {
            "archive/before/a.png",
            "archive/before/b.png",
        }
        server.clear_requests()
        assert all(index.thumbnail(hit.id) for hit in hits if hit.available)
        assert {hit.text for hit in index.captions(hits[0].id)} == {"a road", "a lake"}
        assert "SECRET" not in repr(hits) + repr(index.list_roots())
    assert (
        server.list_requests("signed.tif") == server.list_requests(r"signed.tif\?sv=1&sig=SECRET-new") != []
    )
    assert server.list_requests("password.tif") == server.list_requests("Basic dXNlcjpTRUNSRVQtbmV3") != []
    assert verify_index(directory) == []
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    if kind != "writable":
        assert {path: content for path, content in read_files(directory).items() if path in files} == files


def test_an_upgrade_gives_the_schema_of_a_new_index(released, index_directory):
    def read_schema(directory):
        query = "SELECT m.name, c.* FROM sqlite_master m, pragma_table_info(m.name) c ORDER BY m.name, c.cid"
        with closing(sqlite3.connect(directory / "tileseek.sqlite")) as db:
            return db.execute(query).fetchall(), db.execute("PRAGMA user_version").fetchone()

    Index.open(released.index).close()
    assert read_schema(released.index) == read_schema(index_directory)
    assert get_format(released.index / "tileseek.sqlite") == FORMAT


def test_the_first_update_merges_duplicates_into_the_older_without_encoding(released):
    events = []
    report = update_index(released.index, on_progress=events.append, prune=True)
    assert (events, get_counts(report)) == ([], {"moved": 7, "unchanged": 10})
    old_ids = {}
    for hit in released.hits:
        old_ids.setdefault(hit["source"], set()).add(hit["id"])
    new_ids = {name: set(ids) for name, ids in get_tile_ids(released.index).items()}
    for name in ("archive/plain.png", "archive/scene/L8", "mosaic/large.png", "linked/c.png"):
        assert new_ids[name] == old_ids[name]
    assert new_ids[f"{HOST}/password.tif"] == old_ids[f"{HOST}-2/password.tif"]
    assert new_ids["archive/after/a.png"] == old_ids["archive/before/a.png"]
    assert new_ids[f"{HOST}/get?id=1"] | new_ids[f"{HOST}/get?id=2"] == old_ids[f"{HOST}/get"]
    assert (
        set().union(*(new_ids[f"{HOST}/c/item-{number}"] for number in range(3)))
        < old_ids[f"{HOST}/v1/search"]
    )
    assert new_ids[f"{HOST}/paged/paged"] == old_ids[f"{HOST}/v1/collections/paged#paged"]
    assert new_ids[f"{HOST}/single/single"] == old_ids[f"{HOST}/v1/collections/single/items/single"]
    assert len(new_ids) == 17
    assert get_counts(update_index(released.index)) == {"unchanged": 17}
    result = roll_back(released.index)
    assert (result.switched, result.failed, verify_index(released.index)) == (True, [], [])
    assert {name: set(ids) for name, ids in get_tile_ids(released.index).items()} == new_ids


def test_a_move_is_recognized_before_and_after_digests_are_stored(released):
    expected = {hit["id"] for hit in released.hits if hit["source"] == "archive/scene/L8"}
    for old, new in (("scene", "first"), ("first", "second")):
        (released.base / "archive" / old).rename(released.base / "archive" / new)
        events = []
        assert update_index(released.index, on_progress=events.append).added == 0
        assert set(get_tile_ids(released.index)[f"archive/{new}/L8"]) == expected
    assert events == []


def test_an_item_that_was_removed_under_its_old_name_stays_out(released):
    (name,) = [name for name in get_tile_ids(released.index) if name.endswith("#item-0")]
    remove_sources(released.index, name)
    update_index(released.index)
    assert f"{HOST}/c/item-0" not in get_tile_ids(released.index)


def test_secrets_leave_the_database_and_the_published_copy(released):
    assert "tileseek.sqlite" in find_files_containing(released.index, "SECRET-removed")
    with Index.open(released.published) as replica:
        publish_index(released.index, released.published)
        assert_same_hits(replica, released.hits)
    assert find_files_containing(released.published, "SECRET") == []
    assert find_files_containing(released.index, "SECRET") == ["credentials.txt"]
    assert find_files_containing(released.index, "SECRET-removed") == []
    assert stat.S_IMODE((released.index / "credentials.txt").stat().st_mode) == 0o600


def test_a_read_only_reader_follows_an_old_writer_and_then_the_upgrade(released, monkeypatch):
    with monkeypatch.context() as read_only:
        read_only.setattr(
            os, "access", lambda path, mode, access=os.access: mode != os.W_OK and access(path, mode)
        )
        index = Index.open(released.index)
        source_count = index.get_info().sources
        with closing(sqlite3.connect(released.index / "tileseek.sqlite")) as db:
            db.executescript(
                "PRAGMA foreign_keys = ON; DELETE FROM sources WHERE path = 'plain.png';"
                "UPDATE state SET revision = 999"
            )
            assert index.get_info().sources == source_count - 1
        assert get_format(released.index / "tileseek.sqlite") == 1
    with index:
        update_index(released.index)
        assert index.get_info().sources == 17


@pytest.mark.parametrize(
    "statement", ["ADD COLUMN files", "UPDATE roots", "COMMIT", "VACUUM", "wal_checkpoint"]
)
def test_an_upgrade_survives_a_kill(released, statement):
    assert (
        subprocess.run([sys.executable, "-c", KILL_DURING_UPGRADE, released.index, statement]).returncode == 9
    )
    with Index.open(released.index) as index:
        assert_same_hits(index, released.hits)
    assert update_index(released.index).failed == verify_index(released.index) == []
    assert find_files_containing(released.index, "SECRET") == ["credentials.txt"]


def test_the_upgrade_records_the_checksums_of_the_bundles(released):
    Index.open(released.index).close()
    for path in released.index.glob("bundles/*/text.fp32.onnx.data"):
        zero_second_half(path)
    with Index.open(released.index) as index, pytest.raises(ModelError, match="checksum"):
        index.search_text("a harbour")


def test_the_bundle_and_the_run_give_the_same_recall(released):
    dataset = (released.base / "dataset/captions.json", released.base / "dataset")
    for model in ("run", "bundle"):
        recalls = evaluate_model(str(released.base / model), *dataset, device="cpu")
        assert {str(alpha): recall.mr for alpha, recall in recalls.items()} == pytest.approx(released.recall)
    assert (
        update_index(
            released.base / "new", released.base / "linked", bundle=released.base / "bundle", captions=["a"]
        ).added
        == 1
    )
