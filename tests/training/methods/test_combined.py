import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.training import load_run_model, read_weights
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.datasets.sampling import EpochSampler
from tileseek_train.evaluation.torch_towers import create_scorer
from tileseek_train.export.exporter import write_bundle
from tileseek_train.loop.run_directory import TrainerState
from tileseek_train.methods.combined import (
    Combined,
    CombinedSettings,
    compute_pair_losses,
    drop_words,
    estimate_match_probability,
)
from tileseek_train.methods.losses import compute_cross_entropies
from tileseek_train.models.loading import load_model
from tileseek_train.models.weights import resolve_weights
from tileseek_train.runtime.device import DeviceConfig


def test_loss_equals_clip_loss_with_one_caption_per_image():
    logits = torch.randn(6, 6, generator=torch.Generator().manual_seed(0))
    text_to_image, image_to_text, candidate_counts = compute_pair_losses(
        logits, torch.eye(6, dtype=torch.bool)
    )
    torch.testing.assert_close(text_to_image + image_to_text, compute_cross_entropies(logits))
    assert candidate_counts.tolist() == [6] * 6


def test_positives_are_excluded_from_the_negatives():
    # Both images have text 0; only the first has text 1, and only the second text 2.
    logits = torch.tensor([[1.0, 2, 3], [4, 5, 6]]).log()
    text_to_image, image_to_text, candidate_counts = compute_pair_losses(
        logits, torch.tensor([[True, True, False], [True, False, True]])
    )
    assert text_to_image.exp().tolist() == pytest.approx([1, 7 / 2, 1, 9 / 6])
    assert image_to_text.exp().tolist() == pytest.approx([4 / 1, 5 / 2, 9 / 4, 11 / 6])
    assert candidate_counts.tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize("fraction", [0, 0.2, 0.6])
def test_match_probability_recovers_the_fraction_of_random_pairs(fraction):
    """Correct pairs score N(3, 1) and random ones N(0, 1), so a score x has the likelihood ratio exp(3x − 4.5)."""
    rng = np.random.default_rng(0)
    is_mismatched = rng.random(5000) < fraction
    likelihood_ratios = torch.from_numpy(np.exp(3 * (rng.standard_normal(5000) + 3 * ~is_mismatched) - 4.5))
    assert 1 - estimate_match_probability(likelihood_ratios, 0.8).mean() == pytest.approx(fraction, abs=0.02)
    assert np.mean((estimate_match_probability(likelihood_ratios, 0.8) < 0.5).numpy() == is_mismatched) > 0.92
    assert estimate_match_probability(likelihood_ratios, 0).tolist() == [1] * 5000


def test_drop_words_keeps_the_order_the_expected_count_and_at_least_one_word():
    rng, caption = np.random.default_rng(0), " ".join(map(str, range(2000)))
    word_indices = [int(word) for word in drop_words(caption, 0.9, rng).split()]
    assert word_indices == sorted(set(word_indices))
    assert len(word_indices) == pytest.approx(1800, abs=40)
    assert drop_words(caption, 1, rng) == caption
    assert {drop_words("harbour", 0.01, rng) for _ in range(9)} == {"harbour"}


def test_batch_deduplicates_texts_and_has_all_patches_in_the_last_epoch(synthetic_dataset, tiny_run):
    first, second = CaptionDataset(
        synthetic_dataset.caption_file, synthetic_dataset.image_directory
    ).get_split("train")[:2]
    examples = [
        first._replace(captions=("A field.", "a  field", "a roof")),
        second._replace(captions=("a field .", "a road", "a river", "a pond")),
    ]
    settings = CombinedSettings(epochs=2, captions=4)
    method = Combined(load_run_model(tiny_run), "", settings)
    rows = EpochSampler(examples, "images", 0, 0).get_samples(0, 2)
    batch = method.load_batch(rows, 0)
    assert (len(batch["ids"]), sorted(batch["text_hashes"].count_nonzero(dim=1).tolist())) == (5, [2, 4])
    assert [(row[0], len(set(row))) for row in batch["patch_indices"].tolist()] == [(0, 1 + 8)] * 2
    assert "patch_indices" not in method.load_batch(rows, 1)


def test_lower_layers_have_a_lower_learning_rate_or_are_frozen(train_tiny_model, tiny_run, tmp_path):
    """Adam's first step moves each weight by its learning rate."""
    settings = {"epochs": 1, "batch_size": 40, "learning_rate": 1e-3, "weight_decay": 0, "lowest_rate": 0.01}
    initial = read_weights(tiny_run)
    names = [
        "visual.conv1.weight",
        *(f"transformer.resblocks.{n}.mlp.c_fc.weight" for n in (0, 1)),
        "visual.proj",
    ]
    for frozen, expected in {0: [1e-5, 1e-4, 1e-3, 1e-3], 0.5: [0, 0, 1e-3, 1e-3]}.items():
        train_tiny_model("combined", tmp_path / str(frozen), frozen_share=frozen, start_share=0, **settings)
        final = read_weights(tmp_path / str(frozen))
        max_changes = [float((final[f"clip.{name}"] - initial[f"clip.{name}"]).abs().max()) for name in names]
        assert max_changes == pytest.approx(expected, rel=0.02)


def test_saved_weights_are_interpolated_without_affecting_training(
    train_tiny_model, tiny_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(TrainerState, "best", property(lambda state: state.validations[-1]))
    for fraction in (0, 0.25):
        train_tiny_model("combined", tmp_path / str(fraction), start_share=fraction, hubness=0)
    initial, unmixed, interpolated = (
        read_weights(directory) for directory in (tiny_run, tmp_path / "0", tmp_path / "0.25")
    )
    assert not torch.allclose(unmixed["clip.visual.proj"], initial["clip.visual.proj"], atol=1e-4)
    torch.testing.assert_close(
        interpolated, {name: 0.75 * unmixed[name] + 0.25 * initial[name] for name in initial}
    )


_SEARCH_SCRIPT = """
import json, sys
from pathlib import Path
from tileseek import Index, update_index

index_directory, bundle, text, other, *images = sys.argv[1:]
update_index(index_directory, images, bundle=bundle, captions=[text, other], device="cpu")
index = Index.open(index_directory, device="cpu")
tiles = {hit.source.rpartition("/")[2]: hit.bias for hit in index.search_text(text, k=100)}
captions = {hit.text: hit.bias for hit in index.search_image(images[0])}
print(json.dumps([tiles[Path(image).name] + captions[caption] for image in images for caption in (text, other)]))
"""


def test_hubness_correction_is_served_as_validated_and_dropped_by_further_training(
    train_tiny_model, synthetic_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(TrainerState, "best", property(lambda state: state.validations[-1]))
    assert train_tiny_model("combined", tmp_path / "run").hubness
    weights = resolve_weights(str(tmp_path / "run"))
    examples = CaptionDataset(synthetic_dataset.caption_file, synthetic_dataset.image_directory).get_split(
        "test"
    )
    ((*_, biases),) = create_scorer(load_model(weights), DeviceConfig.configure("cpu", "fp32")).iter_scores(
        examples, examples[0].captions
    )
    assert biases.std() > 0.01

    write_bundle(weights, tmp_path / "bundle", ["fp32"])
    arguments = [
        tmp_path / "index",
        tmp_path / "bundle",
        *examples[0].captions,
        *(example.file for example in examples),
    ]
    result = subprocess.run(
        [sys.executable, "-c", _SEARCH_SCRIPT, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == pytest.approx(biases.ravel().tolist(), abs=1e-3)

    train_tiny_model("clip", tmp_path / "further", model=tmp_path / "run", epochs=1)
    assert load_run_model(tmp_path / "further").hubness is None


def test_hubness_correction_is_discarded_if_it_lowers_validation_mr(train_tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tileseek.encoders.hubness.Hubness.compute_biases",
        lambda _, __, vectors: np.arange(len(vectors)) * math.pi,
    )
    assert not train_tiny_model("combined", tmp_path, epochs=4, batch_size=10).hubness
    assert load_run_model(tmp_path).hubness is None
