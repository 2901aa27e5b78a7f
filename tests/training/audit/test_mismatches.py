import numpy as np
import pytest

from tileseek_train.audit.mismatches import _predict_leave_one_out, score_pairs


def test_leave_one_out_matches_refitting_without_the_row():
    x, y = np.random.default_rng(0).standard_normal((2, 12, 5)).astype(np.float32)
    for row, predicted in enumerate(_predict_leave_one_out(x, y)):
        other_x, other_y = np.delete(x, row, axis=0), np.delete(y, row, axis=0)
        np.testing.assert_allclose(
            predicted,
            x[row] @ np.linalg.solve(other_x.T @ other_x + np.eye(5), other_x.T @ other_y),
            atol=1e-5,
        )


@pytest.mark.parametrize("caption_count", [1, 3])
@pytest.mark.parametrize("is_aligned", [True, False])
def test_mismatched_pairs_score_lowest_with_aligned_or_unaligned_embeddings(caption_count, is_aligned):
    rng = np.random.default_rng(caption_count)
    classes, (image_centers, text_centers) = rng.integers(20, size=400), rng.standard_normal((2, 20, 32))
    image_indices = np.arange(400).repeat(caption_count)
    is_mismatched = rng.random(len(image_indices)) < 0.2
    caption_classes = (classes[image_indices] + is_mismatched * rng.integers(1, 20, len(image_indices))) % 20
    images = image_centers[classes] + 0.5 * rng.standard_normal((400, 32))
    texts = (image_centers if is_aligned else text_centers)[caption_classes] + 0.5 * rng.standard_normal(
        (len(image_indices), 32)
    )
    fit, suspicion = score_pairs(
        np.float32(images), np.float32(texts), image_indices, np.arange(len(image_indices))
    )
    assert (fit[is_mismatched][:, None] < fit[~is_mismatched]).mean() > (0.99 if is_aligned else 0.85)
    assert np.median(suspicion[is_mismatched]) == pytest.approx(0.5, abs=0.12)


def test_identical_captions_give_finite_scores():
    images = np.random.default_rng(0).standard_normal((12, 8)).astype(np.float32)
    assert np.isfinite(score_pairs(images, images[:1], np.arange(12), np.zeros(12, int))).all()
