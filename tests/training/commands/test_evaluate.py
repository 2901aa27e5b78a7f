import json
import subprocess
import sys

import pytest

from tests.support.training import TILESEEK_WITHOUT_TORCH
from tileseek.errors import DataError, InvalidRequestError
from tileseek_train.commands.evaluate import evaluate_model


def test_recalls_are_independent_of_the_record_order(synthetic_dataset, tiny_run, tmp_path):
    (tmp_path / "reversed.json").write_text(json.dumps(synthetic_dataset.records[::-1]))
    first, second = (
        evaluate_model(str(tiny_run), caption_file, synthetic_dataset.image_directory, "all", [0, 1])
        for caption_file in (synthetic_dataset.caption_file, tmp_path / "reversed.json")
    )
    assert first == second
    assert first[0] != first[1]


def test_invalid_arguments_are_rejected(synthetic_dataset, tiny_run, tmp_path):
    with pytest.raises(InvalidRequestError, match="not a split"):
        evaluate_model(
            str(tiny_run), synthetic_dataset.caption_file, synthetic_dataset.image_directory, "best"
        )
    with pytest.raises(InvalidRequestError, match="from 0 to 1"):
        evaluate_model(
            str(tiny_run),
            synthetic_dataset.caption_file,
            synthetic_dataset.image_directory,
            alphas=[float("nan")],
        )
    with pytest.raises(DataError, match="All 20 required images"):
        evaluate_model(str(tiny_run), synthetic_dataset.caption_file, tmp_path, skip_missing=True)


def test_evaluate_command_runs_on_a_bundle_without_torch(synthetic_dataset, tiny_bundle):
    arguments = [
        "evaluate",
        tiny_bundle.directory,
        "--data",
        synthetic_dataset.caption_file,
        "--images",
        synthetic_dataset.image_directory,
        "--json",
    ]
    result = subprocess.run([*TILESEEK_WITHOUT_TORCH, *arguments], capture_output=True, text=True, check=True)
    output = json.loads(result.stdout)
    assert list(output) == ["i2t_r1", "i2t_r5", "i2t_r10", "t2i_r1", "t2i_r5", "t2i_r10", "mr"]
    assert (
        output
        == evaluate_model(
            str(tiny_bundle.directory), synthetic_dataset.caption_file, synthetic_dataset.image_directory
        )[0.9].as_dict()
    )


_INDEX_RECALL_SCRIPT = """
import json, sys
from pathlib import Path
from tests.support.index_recall import compute_index_recalls
from tileseek.encoders.bundle import Bundle
from tileseek_train.datasets.pairs import CaptionDataset

bundle, caption_file, image_directory = map(Path, sys.argv[1:])
examples = CaptionDataset(caption_file, image_directory).get_all_examples()
print(json.dumps(compute_index_recalls(Bundle.open(bundle), examples).as_dict()))
"""


def test_index_recalls_match_evaluate(synthetic_dataset, other_bundle):
    """Each caption belongs to four images here, and the index stores it once."""
    arguments = [other_bundle.directory, synthetic_dataset.caption_file, synthetic_dataset.image_directory]
    result = subprocess.run(
        [sys.executable, "-c", _INDEX_RECALL_SCRIPT, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    (expected,) = evaluate_model(
        str(other_bundle.directory), synthetic_dataset.caption_file, synthetic_dataset.image_directory, "all"
    ).values()
    assert json.loads(result.stdout) == pytest.approx(expected.as_dict(), abs=1.3)
