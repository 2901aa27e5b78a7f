import pytest

from tileseek.errors import DataError
from tileseek_train.datasets.image_resolver import find_images


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_images_are_resolved_by_path_suffix(tmp_path):
    create_empty_files(
        tmp_path, "a.jpg", "b.jpg", "port/c.jpg", "D.PNG", "e.tif", "x/f.jpg", "y/f.jpg", "x/g.jpg"
    )
    expected = {
        "train/a.jpg": "a.jpg",
        "/home/me/set/b.jpg": "b.jpg",
        "c.jpg": "port/c.jpg",
        "d.png": "D.PNG",
        "e": "e.tif",
        "/mnt/y/f.jpg": "y/f.jpg",
    }
    actual = find_images([*expected, "y/g.jpg", "absent.jpg"], tmp_path)
    assert actual == {name: tmp_path / file for name, file in expected.items()}
    with pytest.raises(DataError, match="is ambiguous"):
        find_images(["f.jpg"], tmp_path)
    with pytest.raises(DataError, match="both resolve to"):
        find_images(["train/a.jpg", "test/a.jpg"], tmp_path)
