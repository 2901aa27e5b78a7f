"""Each loss against manually calculated values, and against a naive implementation of its formula."""

import math
from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss

from tests.support.training import load_run_model
from tileseek_train.methods.base import StepContext
from tileseek_train.methods.losses import compute_token_scores
from tileseek_train.methods.mps_clip.method import compute_weighted_triplet_loss
from tileseek_train.methods.registry import METHODS
from tileseek_train.methods.rrsitr import (
    RrsitrSettings,
    compute_hard_triplet_loss,
    compute_rrsitr_losses,
    compute_self_paced_loss,
)
from tileseek_train.methods.trisim.method import compute_triplet_loss
from tileseek_train.models.layers import l2_normalize

RNG = np.random.default_rng(0)
SCORES = torch.tensor([[0.5, 0.6], [0.1, 0.9]])


def create_method(name, tiny_run, **settings):
    method_class = METHODS[name]
    return method_class(
        load_run_model(tiny_run), "hash", method_class.settings_class.from_config(None, settings)
    )


def compute_cross_entropy(logits, i, j=None):
    j = i if j is None else j
    return -(logits[i].softmax(0)[j].log() + logits[:, i].softmax(0)[j].log())


def test_token_scores_exclude_padding():
    patches = torch.tensor([[[1.0, 0], [0, 1]], [[1, 0], [1, 0]]])
    words = torch.tensor([[[0.6, 0.8], [0, 0]], [[1, 0], [0.6, 0.8]]])
    torch.testing.assert_close(
        compute_token_scores(patches, words), torch.tensor([[0.5, 0.5], [0.36, 0.68]]).sqrt()
    )


def test_clip_loss_matches_open_clip(tiny_run):
    torch.manual_seed(0)
    method, (images, texts) = create_method("clip", tiny_run), l2_normalize(torch.randn(2, 9, 8))
    for log_scale, scale in [(math.log(30), 30), (6, 100)]:
        method.model.clip.logit_scale.data.fill_(log_scale)
        loss = method.compute_losses({"images": images, "texts": texts}, StepContext(0, RNG))["loss"]
        torch.testing.assert_close(loss, ClipLoss()(images, texts, torch.tensor(scale)))


def test_self_paced_weights_match_manual_calculation():
    loss = torch.tensor([0, 10 / 3, 5], dtype=torch.float64, requires_grad=True)
    self_paced_loss = compute_self_paced_loss(loss, torch.tensor(5.0), "easy-first", RNG)
    assert self_paced_loss.tolist() == pytest.approx(
        [0, 10 / math.pi * math.sqrt(3) / 2, 10 / math.pi], abs=1e-6
    )
    for pacing, weights in [("easy-first", [1, 0.5, 0]), ("hard-first", [0, 0.5, 1])]:
        (gradient,) = torch.autograd.grad(
            compute_self_paced_loss(loss, torch.tensor(5.0), pacing, RNG).sum(), loss
        )
        assert gradient.tolist() == pytest.approx(weights, abs=1e-6)


def test_triplet_losses_match_manual_calculation():
    # Pair 0: d = 0.1 and e = -0.4. Pair 1: d = -0.8 and e = -0.3.
    assert compute_hard_triplet_loss(SCORES, 0.6, soft=True).tolist() == pytest.approx([0.76 + 0.2, 0.3])
    assert compute_hard_triplet_loss(SCORES, 0.6, soft=False).tolist() == pytest.approx([0.7 + 0.2, 0.3])
    # With a margin of 0.2, the only violation is caption 1 for image 0, by 0.3.
    assert compute_weighted_triplet_loss(SCORES, 0.2).item() == pytest.approx(
        (1 - math.exp(-0.3)) ** 2 * 0.3 / 2
    )
    assert compute_triplet_loss(SCORES, torch.ones(2, 2), 0.2).item() == pytest.approx(0.3 / 4)
    # Image 0's sum is 0.3 and the others are 0, so a damping of 10 leaves ln(1 + 3) / 10.
    assert compute_triplet_loss(SCORES, torch.ones(2, 2), 0.2, 10).item() == pytest.approx(
        math.log(4) / 10 / 4
    )
    assert compute_triplet_loss(SCORES, torch.tensor([[1, 0], [1, 1]]), 0.2).item() == 0


def test_thresholds_scale_with_the_batch_size():
    assert RrsitrSettings().get_thresholds(100) == pytest.approx((5, 18))
    assert (
        RrsitrSettings().get_thresholds(10)
        == RrsitrSettings(local=False).get_thresholds(100)
        == pytest.approx((2.5, 9))
    )
    assert RrsitrSettings(scale_thresholds=False).get_thresholds(10) == (5, 18)


def compute_naive_rrsitr_loss(scores, local, *, ambiguous=True, with_triplet=True):
    size, c, terms, groups = len(scores), math.exp(2.996), [], set()
    first, second = (gamma * math.log(size) / math.log(100) for gamma in (5, 18 if ambiguous else 5))
    for i in range(size):
        loss = compute_cross_entropy(c * scores, i) + compute_cross_entropy(c * local, i)
        groups.add(int(loss >= first) + int(loss >= second))
        if loss < second:
            gamma, factor = (first, 1) if loss < first else (second, 0.8)
            terms.append(factor * 2 * gamma / math.pi * torch.sin(math.pi * loss / 2 / gamma))
        elif with_triplet:
            for line in (scores[i], scores[:, i]):
                gap = max(line[j] for j in range(size) if j != i) - line[i]
                terms.append(0.9 * (0.6 * (1 + gap.relu()) + gap).relu())
    return sum(terms) / size, groups


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("switches", [{}, {"ambiguous_group": False}, {"triplet": False}])
def test_rrsitr_loss_and_gradient_match_naive_implementation(seed, switches):
    torch.manual_seed(seed)
    score_matrices = (
        (0.04 * torch.randn(2, 12, 12) + torch.linspace(-0.1, 0.3, 12).diag()).double().requires_grad_()
    )
    expected, groups = compute_naive_rrsitr_loss(
        *score_matrices, ambiguous="ambiguous_group" not in switches, with_triplet="triplet" not in switches
    )
    assert groups == ({0, 2} if "ambiguous_group" in switches else {0, 1, 2})
    loss = compute_rrsitr_losses(*score_matrices, RrsitrSettings(**switches), RNG)["loss"]
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(
        torch.autograd.grad(loss, score_matrices),
        torch.autograd.grad(expected, score_matrices),
        rtol=1e-5,
        atol=1e-6,
    )


def test_rrsitr_without_its_three_components_is_a_contrastive_loss():
    settings = RrsitrSettings(local=False, pacing="none", triplet=False, scale=10)
    expected = (compute_cross_entropy(10 * SCORES, 0) + compute_cross_entropy(10 * SCORES, 1)) / 2
    torch.testing.assert_close(compute_rrsitr_losses(SCORES, None, settings, RNG)["loss"], expected)


def test_mps_clip_loss_matches_naive_implementation(tiny_run):
    torch.manual_seed(0)
    size, image_indices = 6, [0, 1, 1, 2, 3, 1]
    (images, texts), heads = l2_normalize(torch.randn(2, size, 8)), l2_normalize(torch.randn(size, 4, 8))
    encoded = {
        "images": images,
        "texts": texts,
        "perspectives": heads,
        "image_indices": torch.tensor(image_indices),
    }
    scores = images @ texts.T
    local = torch.tensor(
        [[max(head @ text for head in image_heads) for text in texts] for image_heads in heads]
    )

    def compute_naive_triplet_loss(z):
        hinges = [max(0, 0.2 + z[i, j] - z[k, k]) for i, j in permutations(range(size), 2) for k in (i, j)]
        return sum((1 - math.exp(-h)) ** 2 * h for h in hinges) / 2

    learned = create_method("mps-clip", tiny_run)
    same_image = [(i, j) for i, j in product(range(size), repeat=2) if image_indices[i] == image_indices[j]]
    terms = [
        sum(
            compute_cross_entropy(scores / 0.07, i, j) / image_indices.count(image_indices[i])
            for i, j in same_image
        )
        / (2 * size),
        sum(compute_cross_entropy(learned.model.clip.logit_scale.exp() * local, i) for i in range(size))
        / (2 * size),
        compute_naive_triplet_loss(scores),
        compute_naive_triplet_loss(local),
    ]
    learned.log_variances.data = torch.tensor(variances := [0.3, -0.2, 1.0, 0.5])
    expected = sum(math.exp(-s) * term + s for term, s in zip(terms, variances, strict=True)) / 2
    torch.testing.assert_close(learned.compute_losses(encoded, StepContext(0, RNG))["loss"], expected)

    published = {"perspective_contrastive": 0.7, "perspective_triplet": 0.3, "base_only_epochs": 5}
    fixed = create_method("mps-clip", tiny_run, learn_loss_weights=False, **published)
    torch.testing.assert_close(
        fixed.compute_losses(encoded, StepContext(4, RNG))["loss"], terms[0] + terms[2]
    )
    expected = terms[0] + 0.7 * terms[1] + terms[2] + 0.3 * terms[3]
    torch.testing.assert_close(fixed.compute_losses(encoded, StepContext(5, RNG))["loss"], expected)


@given(st.integers(2, 7), st.integers(0, 99))
def test_trisim_triplet_loss_matches_naive_implementation(size, seed):
    torch.manual_seed(seed)
    scores, pair_weights = torch.rand(size, size), torch.rand(size, size).round()
    expected = sum(
        pair_weights[i, j]
        * ((0.2 + scores[i, j] - scores[i, i]).relu() + (0.2 + scores[i, j] - scores[j, j]).relu())
        for i, j in permutations(range(size), 2)
    )
    torch.testing.assert_close(compute_triplet_loss(scores, pair_weights, 0.2), expected / (2 * size))
