import re
from pathlib import Path

import pytest

from tileseek.errors import InvalidRequestError
from tileseek_train.methods.mps_clip.method import MpsClipSettings
from tileseek_train.methods.registry import METHODS
from tileseek_train.methods.rrsitr import RrsitrSettings
from tileseek_train.methods.trisim.method import TriSimSettings


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "\ufeffepochs = 3\nseed = 1\nlearning_rate = 4e-5\n[augmentation]\nflip = false"),
        ("a.YAML", "epochs: 3\nseed: 1\nlearning_rate: 4e-5\naugmentation:\n  flip: no"),
        ("a.json", '{"epochs": 3, "seed": 1, "learning_rate": 4e-5, "augmentation": {"flip": false}}'),
    ],
)
def test_options_override_the_file_which_overrides_the_defaults(name, text, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    settings = MpsClipSettings.from_config(tmp_path / name, {"epochs": None, "seed": 0})
    assert (settings.epochs, settings.seed, settings.learning_rate) == (3, 0, 4e-5)
    assert (settings.augmentation.flip, settings.augmentation.turn) == (False, True)


def test_nested_table_overrides_only_its_own_keys():
    stage = TriSimSettings.from_config(None, {"stage2": {"quantile": 0.95}}).stage2
    assert (stage.quantile, stage.tail_level) == (0.95, 0.01)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "epoch = 3", "epoch: there is no such field"),
        ("a.toml", "noise = 20", "noise: .* less than or equal to 1"),
        ("a.toml", "learning_rate = nan", "learning_rate"),
        ("a.toml", "clean_below = 30", "must not exceed noisy_from"),
        ("a.toml", "epochs 3", "Cannot read .*line 1"),
        ("a.yaml", "- 3", "mapping of setting names"),
        ("a.ini", "", "must be a .toml"),
    ],
)
def test_invalid_settings_are_named_in_the_error(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidRequestError, match=message):
        RrsitrSettings.from_config(tmp_path / name, {})


def test_default_batch_size_grows_with_the_dataset_to_the_published_size():
    assert [
        RrsitrSettings().get_batch_size(sample_count, 1) for sample_count in (5, 1747, 4000, 200_000)
    ] == [5, 32, 80, 100]
    assert TriSimSettings().get_batch_size(43_670, 1) == 700
    assert TriSimSettings(batch_size=700).get_batch_size(800, 8) == 696
    with pytest.raises(InvalidRequestError, match="one for each process"):
        RrsitrSettings().get_batch_size(3, 4)


@pytest.mark.parametrize(
    ("page", "method"),
    [
        ("training", "clip"),
        ("methods/rrsitr", "rrsitr"),
        ("methods/mps-clip", "mps-clip"),
        ("methods/trisim", "trisim"),
    ],
)
def test_documented_toml_examples_are_valid_settings(page, method, tmp_path):
    text = (Path(__file__).parents[3] / f"docs/{page}.md").read_text("utf-8")
    settings_class = METHODS[method].settings_class
    examples = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "example.toml").write_text(example)
        assert settings_class.from_config(tmp_path / "example.toml", {}) != settings_class()
