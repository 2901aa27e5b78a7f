from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tileseek_train.datasets.splits import assign_holdout_splits, infer_scene


@pytest.mark.parametrize(
    ("name", "scene"),
    [
        ("P0007_0_512.png", "p0007"),
        ("delft_x0_y224.tif", "delft"),
        ("delft-r3c4.tif", "delft"),
        ("scene01_tile003.png", "scene01"),
        ("delft/12_7.png", "delft"),
        ("airport_12.jpg", "airport_12"),
        ("00641.jpg", "00641"),
    ],
)
def test_scene_is_inferred_from_the_tile_name(name, scene):
    assert infer_scene(name) == scene


@given(st.lists(st.integers(1, 30), min_size=3, max_size=40), st.randoms())
def test_holdout_splits_keep_scenes_together_regardless_of_order(sizes, random):
    tiles = [f"s{scene}_x{tile}_y0.png" for scene, size in enumerate(sizes) for tile in range(size)]
    splits = assign_holdout_splits(dict.fromkeys(tiles), ("test", "val"))
    assert set(splits.values()) == {"train", "val", "test"}
    assert len({(name.split("_")[0], split) for name, split in splits.items()}) == len(sizes)
    random.shuffle(tiles)
    assert assign_holdout_splits(dict.fromkeys(tiles), ("test", "val")) == splits


def test_holdout_splits_are_ten_percent_each_and_use_the_scene_column(caplog):
    ungrouped = assign_holdout_splits({f"{number}.png": None for number in range(200)}, ("test", "val"))
    assert Counter(ungrouped.values()) == {"train": 160, "val": 20, "test": 20}
    by_scene_column = assign_holdout_splits(
        {f"{number}.png": f"s{number % 10}" for number in range(200)}, ("test", "val")
    )
    assert len({(int(name[:-4]) % 10, split) for name, split in by_scene_column.items()}) == 10
    assert not caplog.text
    single_scene = assign_holdout_splits(
        {f"delft_{number}_0.png": None for number in range(20)}, ("test", "val")
    )
    assert Counter(single_scene.values()) == {"train": 16, "val": 2, "test": 2}
    assert "too few scenes (delft)" in caplog.text
