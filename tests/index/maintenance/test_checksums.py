"""Damaged bundles and FAISS files."""

import shutil

import pytest

from tests.support.archives import get_counts
from tests.support.files import zero_second_half
from tileseek import Index, checksums, migrate_index, publish_index, update_index, verify_index
from tileseek.errors import ModelError
from tileseek.maintenance.verification import verify_checksums


def search_index(directory):
    with Index.open(directory) as index:
        return index.search_text("a harbour", 2, alpha=1)


@pytest.mark.parametrize(
    "name", ["text.int8.onnx.data", "image.int8.onnx.data", "image.fp16.onnx.data", "tokenizer.json"]
)
def test_a_damaged_bundle_is_never_used_or_copied_and_can_be_restored(
    index_directory, archive, tiny_bundle, tmp_path, name
):
    expected = search_index(index_directory)
    (path,) = index_directory.glob(f"bundles/*/{name}")
    zero_second_half(path)
    for problems in (verify_index(index_directory), verify_checksums(index_directory)):
        assert f"checksum of {name} differs" in problems[0]
    with pytest.raises(ModelError, match=name):
        publish_index(index_directory, tmp_path / "copy")
    with pytest.raises(ModelError, match=name):
        update_index(tmp_path / "other", archive, bundle=path.parent)
    if "fp16" not in name:
        with Index.open(index_directory) as index, pytest.raises(ModelError, match=name):
            _ = index.search_text("a harbour"), index.search_image(archive / "0.png")
    result = migrate_index(index_directory, tiny_bundle)
    assert (result.switched, result.encoded, verify_index(index_directory)) == (False, 0, [])
    assert search_index(index_directory) == expected


@pytest.mark.parametrize("repair", ["update", "publish"])
@pytest.mark.parametrize("name", ["index.faiss", "rows.npy"])
def test_a_damaged_faiss_file_changes_no_result_and_is_rebuilt(tmp_path, archive, tiny_bundle, name, repair):
    directory = tmp_path / "index"
    update_index(directory, archive, bundle=tiny_bundle, captions=["a"], tile_size=16, overlap=0, scales=[1])
    expected = search_index(directory)
    zero_second_half(next(directory.glob(f"faiss/tiles-*/{name}")))
    assert search_index(directory) == expected
    assert "missing or damaged" in verify_checksums(directory)[0]
    if repair == "update":
        assert get_counts(update_index(directory)) == {"unchanged": 4}
    else:
        publish_index(directory, tmp_path / "copy")
        assert (verify_index(tmp_path / "copy"), search_index(tmp_path / "copy")) == ([], expected)
    assert verify_index(directory) == []


def test_publishing_again_restores_a_damaged_copy(index_directory, tmp_path):
    publish_index(index_directory, copy := tmp_path / "copy")
    for pattern in ("faiss/tiles-*/index.faiss", "bundles/*/text.int8.onnx.data"):
        zero_second_half(next(copy.glob(pattern)))
    assert verify_index(copy) != []
    publish_index(index_directory, copy)
    assert verify_index(copy) == []


def test_a_search_hashes_files_only_after_they_have_been_copied(index_directory, tmp_path, monkeypatch):
    publish_index(index_directory, tmp_path / "published")
    shutil.copytree(index_directory, tmp_path / "copied")
    hashed_files, compute_sha256 = [], checksums.compute_sha256
    monkeypatch.setattr(
        checksums, "compute_sha256", lambda path: hashed_files.append(path.name) or compute_sha256(path)
    )
    assert search_index(index_directory) == search_index(tmp_path / "published")
    assert hashed_files == []
    search_index(tmp_path / "copied")
    assert {"index.faiss", "text.int8.onnx.data"} < set(hashed_files)
    hashed_files.clear()
    search_index(tmp_path / "copied")
    assert hashed_files == []
