import json
from pathlib import Path
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest

from tileseek_train.datasets.pairs import Example
from tileseek_train.datasets.sampling import add_caption_noise
from tileseek_train.methods.caption_filter import (
    estimate_mismatch_fraction,
    filter_mismatched_captions,
    find_suspicion_threshold,
)

NORMAL = NormalDist()


def generate_suspicions(fraction, distance):
    """The `fit` of random pairs is N(0, 1), and that of correct pairs is N(distance, 1)."""
    rng = np.random.default_rng(0)
    fit = rng.standard_normal(50_000) + distance * (rng.random(50_000) >= fraction)
    return np.array([NORMAL.cdf(-value) for value in fit])


@pytest.mark.parametrize("fraction", [0.2, 0.6])
def test_threshold_matches_the_bayes_decision_boundary(fraction):
    """At `fit` x, the odds of a correct pair are exp(3x − 4.5) (1 − fraction) / fraction."""
    suspicion = generate_suspicions(fraction, 3)
    bayes_threshold = (4.5 + np.log(fraction / (1 - fraction))) / 3
    assert estimate_mismatch_fraction(suspicion) == pytest.approx(fraction, abs=0.02)
    assert -NORMAL.inv_cdf(find_suspicion_threshold(suspicion, 0.8)) == pytest.approx(
        bayes_threshold, abs=0.1
    )
    assert find_suspicion_threshold(suspicion, fraction / 2) is None


@pytest.mark.parametrize("distance", [0, 0.3, 0.6, 1, 1.5, 3])
def test_clean_data_has_no_threshold_at_any_separation(distance):
    assert find_suspicion_threshold(generate_suspicions(0, distance), 0.8) is None


def create_examples_and_scorer(count, captions):
    """Return examples and a scorer whose caption vectors are near their image's. It records each call's image count."""
    rng, image_counts = np.random.default_rng(0), []
    images = rng.standard_normal((count, 32), np.float32)
    texts = (images[:, None] + rng.standard_normal((count, captions, 32), np.float32)).reshape(-1, 32)
    examples = [
        Example(
            file=Path(str(n)), digest=str(n), captions=tuple(str(n * captions + k) for k in range(captions))
        )
        for n in range(count)
    ]

    def encode_global_vectors(subset, subset_captions):
        image_counts.append(len(subset))
        return (
            images[[int(example.digest) for example in subset]],
            texts,
            np.array(subset_captions).astype(int),
        )

    return examples, SimpleNamespace(encode_global_vectors=encode_global_vectors, image_counts=image_counts)


def get_pairs(examples):
    return {(example.digest, caption) for example in examples for caption in example.captions}


@pytest.mark.parametrize("count", [200, 700])
def test_shuffled_captions_are_removed_and_every_image_keeps_one(count, caplog):
    clean, scorer = create_examples_and_scorer(count, 5)
    noisy = add_caption_noise(clean, 0.6, 0)
    filtered = filter_mismatched_captions(noisy, scorer, 0.8)
    assert [example.digest for example in filtered if example.captions] == [
        example.digest for example in clean
    ]
    assert get_pairs(filtered) <= get_pairs(noisy)
    assert len(get_pairs(filtered) & get_pairs(clean)) > 0.95 * len(get_pairs(noisy) & get_pairs(clean))
    assert len(get_pairs(filtered) - get_pairs(clean)) < 0.1 * len(get_pairs(noisy) - get_pairs(clean))
    assert f"{5 * count - len(get_pairs(filtered))} of {5 * count} are skipped" in caplog.text


@pytest.mark.parametrize(("captions", "noise", "image_counts"), [(5, 0, [500]), (1, 0.6, [])])
def test_clean_data_scores_only_a_sample_and_single_captions_are_not_scored(captions, noise, image_counts):
    clean, scorer = create_examples_and_scorer(700, captions)
    examples = add_caption_noise(clean, noise, 0)
    assert filter_mismatched_captions(examples, scorer, 0.8) == examples
    assert scorer.image_counts == image_counts


def test_combined_trains_on_the_filtered_captions(train_tiny_model, synthetic_dataset, tmp_path, monkeypatch):
    def keep_first_caption(examples, *_):
        return [example._replace(captions=example.captions[:1]) for example in examples]

    records = [
        record | {"sentences": record["sentences"][:1]} if record["split"] == "train" else record
        for record in synthetic_dataset.records
    ]
    (tmp_path / "first.json").write_text(json.dumps({"images": records}))
    monkeypatch.setattr("tileseek_train.methods.combined.filter_mismatched_captions", keep_first_caption)
    settings = {"epochs": 1, "hubness": 0}
    expected = train_tiny_model(
        "combined", tmp_path / "a", caption_file=tmp_path / "first.json", sift=False, **settings
    ).losses
    assert train_tiny_model("combined", tmp_path / "b", **settings).losses == expected
    assert train_tiny_model("combined", tmp_path / "c", sift=False, **settings).losses != expected
