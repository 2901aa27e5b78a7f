"""Discovery of image files in a directory tree."""

import os

import pytest

from tests.support.imagery import (
    create_files,
    discover_names,
    discover_single_source,
    open_test_scene,
)
from tileseek.errors import ImageError
from tileseek.sources.discovery import discover_sources


def test_directory_yields_only_its_images(tmp_path):
    create_files(
        tmp_path, "a.JPG", "a.jgw", "a.png", "sub/b.Tiff", "sub/b.Tiff.aux.xml", "sub/b.Tiff.ovr", "notes.txt"
    )
    create_files(
        tmp_path,
        "labels.json",
        ".a.jpg",
        ".cache/c.jpg",
        "__MACOSX/d.jpg",
        "index/tileseek.sqlite",
        "index/e/f.jpg",
    )
    os.mkfifo(tmp_path / "pipe.jpg")
    assert discover_names(tmp_path) == ["a.JPG", "a.png", "sub/b.Tiff"]
    assert discover_sources(str(tmp_path)).failures == []
    with pytest.raises(ImageError, match="not an image"):
        open_test_scene(tmp_path / "notes.txt")


def test_symlinks_are_followed_once_and_a_dangling_one_is_a_failure(tmp_path):
    create_files(tmp_path, "root/real/a.jpg", "elsewhere/b.jpg", "neighbour.jpg")
    for name, target in {
        "alias": "real",
        "real/loop": "..",
        "up": "..",
        "more": "../elsewhere",
        "drive": "../gone",
    }.items():
        (tmp_path / "root" / name).symlink_to(target)
    assert discover_names(tmp_path / "root") == ["more/b.jpg", "real/a.jpg"]
    assert [failure.location for failure in discover_sources(str(tmp_path / "root")).failures] == [
        f"{tmp_path}/root/drive"
    ]


def test_unlistable_directory_is_a_failure(tmp_path, monkeypatch):
    (failure,) = discover_sources(f"{tmp_path}/gone").failures
    assert (failure.location, failure.reason) == (f"{tmp_path}/gone", "No such file or directory")
    create_files(tmp_path, "a.jpg", "locked/b.jpg")

    def fake_scandir(path, original=os.scandir):
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return original(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", fake_scandir)
        assert discover_names(tmp_path) == ["a.jpg"]
        assert [failure.location for failure in discover_sources(str(tmp_path)).failures] == [
            f"{tmp_path}/locked"
        ]


@pytest.mark.parametrize("sidecar", ["a.jgw", "a.JGW", "a.wld", "a.prj", "a.jpg.aux.xml"])
def test_added_sidecar_changes_the_signature(tmp_path, sidecar):
    create_files(tmp_path, "a.jpg")
    before = discover_single_source(tmp_path)
    create_files(tmp_path, "b.jgw")
    assert discover_single_source(tmp_path) == before
    create_files(tmp_path, sidecar)
    os.utime(tmp_path / sidecar, (4e9, 4e9))
    after = discover_single_source(tmp_path)
    assert (after.location, after.modified) == (before.location, 4e9)
    assert after.signature != before.signature
    assert discover_single_source(tmp_path / "a.jpg") == after
