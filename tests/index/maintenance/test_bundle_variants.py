"""Migrating between exports of one model."""

import pytest

from tests.support.archives import get_tile_ids
from tileseek import Index, migrate_index, publish_index, roll_back, update_index, verify_index
from tileseek.encoders.bundle import Bundle


@pytest.fixture
def low_alpha_bundle(tiny_bundle, tmp_path):
    copy = tiny_bundle.copy_to(tmp_path / "low-alpha")
    return Bundle(copy.directory, copy.manifest.model_copy(update={"alpha": 0.5}).write(copy.directory))


def test_another_alpha_is_installed_without_encoding(index_directory, archive, low_alpha_bundle, tmp_path):
    tile_ids = get_tile_ids(index_directory)
    publish_index(index_directory, tmp_path / "copy")
    archive.rename(tmp_path / "unmounted")
    with Index.open(index_directory) as index, Index.open(tmp_path / "copy") as replica:
        result = migrate_index(index_directory, low_alpha_bundle)
        assert (result.switched, result.encoded, index.search_text("a road").alpha) == (True, 0, 0.5)
        publish_index(index_directory, tmp_path / "copy")
        assert replica.search_text("a road").alpha == 0.5
        assert not migrate_index(index_directory, low_alpha_bundle).switched
        assert (roll_back(index_directory).switched, index.search_text("a road").alpha) == (True, 0.9)
    assert (get_tile_ids(index_directory), verify_index(index_directory)) == (tile_ids, [])


def test_another_precision_is_encoded_again(index_directory, tiny_bundle, tmp_path):
    with Index.open(index_directory) as index:
        result = migrate_index(index_directory, tiny_bundle.copy_to(tmp_path / "fp32", ["fp32"]))
        assert (result.switched, result.encoded, index.get_info().precision) == (True, 4, "fp32")


def test_an_update_with_another_variant_names_the_migration(index_directory, low_alpha_bundle, caplog):
    assert update_index(index_directory, bundle=low_alpha_bundle).unchanged == 4
    assert "tileseek migrate" in caplog.text
