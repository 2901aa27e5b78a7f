"""URLs with passwords and tokens: their identity, their renewal, and where the secrets are stored."""

import base64
import stat
from functools import partial

import numpy as np
import pytest

from tests.support.archives import get_counts, get_tile_ids, list_source_names, write_archive, write_image
from tests.support.files import find_files_containing
from tests.support.imagery import create_landscape
from tests.support.stac import create_item, serve_items
from tileseek import (
    Index,
    migrate_index,
    publish_index,
    remove_sources,
    repoint_root,
    update_index,
    verify_index,
)
from tileseek.errors import InvalidRequestError, NotFoundError
from tileseek.ingest import change_detection
from tileseek.sources.discovery import discover_sources


@pytest.fixture
def update(tmp_path, tiny_bundle):
    return partial(update_index, tmp_path / "index", bundle=tiny_bundle, captions=["a road"])


@pytest.fixture(params=["token", "password", "stac"])
def rotate_secret(request, server):
    """Makes the server require a secret, and returns the URL of a source that has it."""

    def rotate_secret(secret):
        serve_items(server, 1, query=f"?sv=1&se={len(secret)}&sig={secret}", secret=f"sig={secret}")
        if request.param == "password":
            server.configure(secret=base64.b64encode(f"me:{secret}".encode()).decode())
            return f"http://me:{secret}@{server.host}/data/0.tif"
        return (
            f"{server.url}/v1/search" if request.param == "stac" else f"{server.url}/data/0.tif?sig={secret}"
        )

    return rotate_secret


def read_first_thumbnail(index):
    return np.asarray(index.thumbnail(index.search_text("a road")[0].id, 48))


def test_renewed_credentials_keep_the_source_and_restore_its_thumbnail(tmp_path, update, rotate_secret):
    update(rotate_secret("SECRET-old"))
    tile_ids = get_tile_ids(tmp_path / "index")
    with Index.open(tmp_path / "index") as index:
        url = rotate_secret("SECRET-renewed")
        with pytest.raises(NotFoundError, match="403") as error:
            read_first_thumbnail(index)
        assert "SECRET" not in str(error.value) + repr(index.list_roots()) + repr(index.list_sources())
        assert get_counts(update(url)) == get_counts(update()) == {"unchanged": 1}
        np.testing.assert_array_equal(read_first_thumbnail(index), create_landscape(48, 48))
    assert get_tile_ids(tmp_path / "index") == tile_ids
    assert find_files_containing(tmp_path / "index", "SECRET") == ["credentials.txt"]
    assert find_files_containing(tmp_path / "index", "SECRET-old") == []
    assert stat.S_IMODE((tmp_path / "index/credentials.txt").stat().st_mode) == 0o600


def test_a_migration_uses_the_credentials_and_a_removal_deletes_them(
    tmp_path, update, rotate_secret, other_bundle
):
    update(url := rotate_secret("SECRET"))
    assert migrate_index(tmp_path / "index", other_bundle).encoded == 1
    assert remove_sources(tmp_path / "index", url).removed == 1
    assert find_files_containing(tmp_path / "index", "SECRET") == []


def test_a_replica_has_no_secret_and_reads_its_own_credentials(tmp_path, update, rotate_secret):
    update(rotate_secret("SECRET"))
    publish_index(tmp_path / "index", tmp_path / "copy")
    assert find_files_containing(tmp_path / "copy", "SECRET") == []
    with Index.open(tmp_path / "copy") as replica, pytest.raises(NotFoundError, match="403"):
        read_first_thumbnail(replica)
    with Index.open(tmp_path / "copy", credentials=tmp_path / "index/credentials.txt") as replica:
        np.testing.assert_array_equal(read_first_thumbnail(replica), create_landscape(48, 48))


def test_a_credentials_file_may_have_prefixes_comments_and_a_bom(tmp_path, server, update):
    serve_items(server, 1, query="?token=first", secret="token=first")
    update(f"{server.url}/v1/search")
    server.configure(secret="token=second")
    path = tmp_path / "replica.txt"
    path.write_bytes(f"\ufeff# Read-only token\r\n\r\n {server.url}/data/?token=second \r\n".encode())
    with Index.open(tmp_path / "index", credentials=path) as index:
        np.testing.assert_array_equal(read_first_thumbnail(index), create_landscape(48, 48))
    path.write_text("\nSECRET\n")
    with pytest.raises(InvalidRequestError, match="Line 2") as error:
        Index.open(tmp_path / "index", credentials=path)
    assert "SECRET" not in str(error.value)


def test_a_changed_password_applies_to_the_other_files_and_a_wrong_one_to_none(server, update):
    def get_url(password, number):
        return f"http://me:{password}@{server.host}/data/{number}.tif"

    serve_items(server, 2, secret=base64.b64encode(b"me:old").decode())
    update([get_url("old", 0), get_url("old", 1)])
    server.configure(secret=base64.b64encode(b"me:new").decode())
    for url in (get_url("new", 0), get_url("mistyped", 0), f"{server.url}/data/0.tif"):
        assert get_counts(update(url)) == {"unchanged": 2}


def test_other_query_parameters_distinguish_sources(tmp_path, server, update):
    for number in (1, 2):
        write_image(tmp_path / f"get/{number}.png", number)
    update([f"{server.url}/get?id={number}.png&token=SECRET" for number in (1, 2)])
    assert list_source_names(tmp_path / "index") == [
        f"{server.host}/get?id={number}.png" for number in (1, 2)
    ]
    assert remove_sources(tmp_path / "index", f"{server.host}/get?id=1.png").removed == 1
    assert get_counts(update()) == {"unchanged": 1}


def test_files_that_differ_only_in_their_token_are_not_confused(tmp_path, server, update):
    serve_items(server, 2)
    urls = [f"{server.url}/download?token=T{number}" for number in range(2)]
    for number in range(2):
        server.add_fault(f"token=T{number}", 302, headers={"Location": f"/data/{number}.tif"})
    with pytest.raises(InvalidRequestError, match="distinct fragment"):
        update(urls)
    server.configure(
        items=[
            create_item(f"i{n}", {"visual": {"href": url, "type": "image/tiff"}})
            for n, url in enumerate(urls)
        ]
    )
    update([f"{server.url}/v1/search", *(f"{url}#{number}" for number, url in enumerate(urls))])
    with Index.open(tmp_path / "index") as index:
        hits = index.search_text("a road")
        assert len(hits) == 4
        for hit in hits:
            expected = create_landscape(48, 48, seed=int(hit.source[-1]))
            np.testing.assert_array_equal(index.thumbnail(hit.id, 48), expected)


def test_repointing_a_host_stores_its_new_password_apart(tmp_path, server, update):
    serve_items(server, 1)
    update(f"{server.url}/data/0.tif")
    (tmp_path / "mirror").mkdir()
    (tmp_path / "data").rename(tmp_path / "mirror/data")
    server.configure(secret=base64.b64encode(b"me:SECRET").decode())
    repoint_root(tmp_path / "index", server.host, f"http://me:SECRET@{server.host}/mirror/")
    assert get_counts(update()) == {"unchanged": 1}
    assert find_files_containing(tmp_path / "index", "SECRET") == ["credentials.txt"]


def test_a_published_copy_has_only_live_data(tmp_path, archive, index_directory, tiny_bundle, other_bundle):
    write_archive(archive, 20, first=10)
    write_image(archive / "confidential-site.png", 99)
    update_index(index_directory)
    migrate_index(index_directory, other_bundle)
    remove_sources(index_directory, "archive/confidential-site.png")
    assert find_files_containing(index_directory, "confidential-site") != []
    assert publish_index(index_directory, tmp_path / "copy") == 24
    assert find_files_containing(tmp_path / "copy", "confidential-site") == []
    assert find_files_containing(tmp_path / "copy", tiny_bundle.manifest.id) == []
    (rows_file,) = tmp_path.glob("copy/faiss/tiles-*/rows.npy")
    assert len(np.load(rows_file)) == 24
    assert verify_index(tmp_path / "copy") == []


def test_a_run_that_overlaps_a_renewal_does_not_restore_the_old_token(tmp_path, server, update, monkeypatch):
    serve_items(server, 1)
    update(f"{server.url}/data/0.tif?token=old")

    def renew_during_discovery(location):
        monkeypatch.setattr(change_detection, "discover_sources", discover_sources)
        update(f"{server.url}/data/0.tif?token=renewed")
        return discover_sources(location)

    monkeypatch.setattr(change_detection, "discover_sources", renew_during_discovery)
    update()
    assert (tmp_path / "index/credentials.txt").read_text() == f"{server.url}/data/0.tif?token=renewed\n"
