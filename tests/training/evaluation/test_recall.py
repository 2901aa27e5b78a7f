import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tileseek.encoders.encoder import Encoder
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.evaluation.recall import RecallAccumulator, Recalls
from tileseek_train.evaluation.scoring import Scorer


def compute_recalls(scores, image_indices, batch_size):
    accumulator = RecallAccumulator(np.array(image_indices))
    for start in range(0, len(scores), batch_size):
        accumulator.add_batch(np.float32(scores[start : start + batch_size]))
    return accumulator.compute_recalls()


def test_recalls_with_several_captions_per_image_match_manual_calculation():
    # The best rank of a positive caption is 1 for image 0, 6 for image 1 and 2 for image 2.
    scores = [
        [0.1, 0.9, 0.3, 0.2, 0.0, 0.8],
        [0.5, 0.4, 0.2, 0.6, 0.7, 0.3],
        [0.0, 0.8, 0.1, 0.7, 0.1, 0.2],
    ]
    actual = compute_recalls(scores, [0, 0, 1, 2, 2, 2], batch_size=2)
    assert actual.as_dict() == pytest.approx(Recalls(100 / 3, 200 / 3, 100, 100 / 3, 100, 100).as_dict())
    assert actual.mr == pytest.approx(1300 / 18)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=30), st.integers(1, 12), st.integers(0, 99))
def test_recalls_match_a_full_sort_even_with_ties(counts, batch_size, seed):
    rng = np.random.default_rng(seed)
    image_indices = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    scores = rng.integers(6, size=(len(counts), len(image_indices)))

    def get_top_k(row, k):
        return sorted(range(len(row)), key=lambda index: -row[index])[:k]

    i2t = [
        np.mean([image in image_indices[get_top_k(row, k)] for image, row in enumerate(scores)])
        for k in (1, 5, 10)
    ]
    t2i = [
        np.mean(
            [
                image_index in get_top_k(row, k)
                for image_index, row in zip(image_indices, scores.T, strict=True)
            ]
        )
        for k in (1, 5, 10)
    ]
    assert list(compute_recalls(scores, image_indices, batch_size).as_dict().values())[:6] == pytest.approx(
        100 * np.array(i2t + t2i)
    )


def test_margin_matches_a_bootstrap_over_images():
    rng = np.random.default_rng(0)
    image_indices = np.repeat(np.arange(300), rng.integers(1, 6, 300))
    is_positive = image_indices == np.arange(300)[:, None]
    scores = np.float32(rng.standard_normal(is_positive.shape) + is_positive * rng.uniform(0, 4, (300, 1)))
    image_ranks = (scores > np.where(is_positive, scores, -9).max(axis=1, keepdims=True)).sum(axis=1)
    caption_ranks = (scores > scores[image_indices, np.arange(len(image_indices))]).sum(axis=0)
    i2t, t2i = (
        100 * np.mean([ranks < k for k in (1, 5, 10)], axis=0) for ranks in (image_ranks, caption_ranks)
    )
    draws = rng.multinomial(300, [1 / 300] * 300, 2000)
    means = [
        (np.average(i2t, weights=draw) + np.average(t2i, weights=draw[image_indices])) / 2 for draw in draws
    ]
    assert compute_recalls(scores, image_indices, 64).margin == pytest.approx(1.96 * np.std(means), rel=0.06)


def test_identical_captions_score_at_chance_level(synthetic_dataset, tiny_bundle):
    examples = [
        example._replace(captions=("a field",))
        for example in CaptionDataset(
            synthetic_dataset.caption_file, synthetic_dataset.image_directory
        ).get_all_examples()
    ]
    (actual,) = Scorer(Encoder(tiny_bundle, "cpu"), 64, "tokens").compute_recalls(examples, [0.9]).values()
    assert list(actual.as_dict().values())[:6] == pytest.approx([1.25, 6.25, 12.5] * 2)
