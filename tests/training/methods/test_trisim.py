import math
from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis
from scipy.stats import genpareto

from tests.support.training import load_run_model
from tileseek_train.datasets.pairs import CaptionDataset, read_pixels
from tileseek_train.datasets.sampling import EpochSampler
from tileseek_train.methods.base import StepContext
from tileseek_train.methods.trisim.detector import Detection, detect_false_negatives
from tileseek_train.methods.trisim.method import (
    TriSim,
    TriSimSettings,
    compute_mask_loss,
    compute_triplet_loss,
)
from tileseek_train.methods.trisim.tail import GeneralizedPareto, fit_pareto
from tileseek_train.models.layers import l2_normalize
from tileseek_train.runtime.device import DeviceConfig

SETTINGS = TriSimSettings()


def create_trisim(tiny_run, **settings):
    """Return TriSim with perturbed refiner layers, which would otherwise be the identity."""
    torch.manual_seed(0)
    method = TriSim(load_run_model(tiny_run), "hash", TriSimSettings.from_config(None, settings))
    for parameter in method.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return method


def create_batch_with_duplicates(size, duplicate_count):
    """Pairs 2k and 2k + 1 have the same content, for each k below `duplicate_count`."""
    torch.manual_seed(0)
    content = torch.randn(size, 64)
    content[1 : 2 * duplicate_count : 2] = content[: 2 * duplicate_count : 2]
    images, texts = l2_normalize(content + 0.5 * torch.randn(2, size, 64)).double().numpy()
    injected = {(i, i ^ 1) for i in range(2 * duplicate_count)}
    return images, texts, ~np.eye(size, dtype=bool), injected


def get_true_indices(mask):
    return set(map(tuple, np.argwhere(mask).tolist()))


@pytest.mark.parametrize("shape", [-0.6, -0.2, 0, 0.3, 0.8])
@pytest.mark.parametrize("count", [60, 3000])
def test_pareto_fit_matches_scipy(shape, count):
    excess = genpareto.rvs(shape, scale=0.03, size=count, random_state=1)
    distribution, (expected_shape, _, expected_scale) = fit_pareto(excess), genpareto.fit(excess, floc=0)
    assert distribution == pytest.approx((expected_shape, expected_scale), abs=2e-3)
    assert (
        genpareto.nnlf((distribution.shape, 0, distribution.scale), excess)
        <= genpareto.nnlf((expected_shape, 0, expected_scale), excess) + 1e-6
    )
    with_outlier = np.append(excess, 10)
    np.testing.assert_allclose(
        GeneralizedPareto(shape, 0.03).cdf(with_outlier), genpareto.cdf(with_outlier, shape, scale=0.03)
    )


@pytest.mark.parametrize(("shape", "bound"), [(-2, -0.9), (2.5, 1)])
def test_pareto_shape_is_clipped_to_its_bounds(shape, bound):
    excess = genpareto.rvs(shape, size=500, random_state=0)
    assert fit_pareto(excess) == pytest.approx(
        (bound, genpareto.fit(excess, bound, fc=bound, floc=0, scale=1)[2]), rel=2e-3
    )
    assert fit_pareto(excess[:19]) is None
    assert fit_pareto(np.zeros(50)) is None


@pytest.mark.parametrize(("stage", "chi2_threshold"), [(SETTINGS.stage1, 6.251), (SETTINGS.stage2, 11.345)])
def test_detector_matches_naive_implementation_with_scipy(stage, chi2_threshold):
    image_vectors, text_vectors, negatives, _ = create_batch_with_duplicates(180, 1)
    negatives[5, 9] = negatives[9, 5] = False
    pairs = sorted(get_true_indices(negatives))
    triples = np.array(
        [
            (
                image_vectors[i] @ text_vectors[j] / max(image_vectors[i] @ text_vectors[i], 0.01),
                image_vectors[i] @ image_vectors[j],
                text_vectors[i] @ text_vectors[j],
            )
            for i, j in pairs
        ]
    )
    mean, inverse = triples.mean(axis=0), np.linalg.inv(np.cov(triples.T) + 1e-6 * np.eye(3))
    outliers = np.array([mahalanobis(triple, mean, inverse) ** 2 > chi2_threshold for triple in triples])
    excess = triples.min(axis=1) - np.quantile(triples.min(axis=1), stage.quantile)
    p = genpareto.cdf(excess, *genpareto.fit(excess[excess > 0], floc=0))
    extreme = p > 1 - stage.tail_level

    detection = detect_false_negatives(image_vectors, text_vectors, negatives, stage, "tail")
    assert detection.flagged.any()
    assert (detection.flagged[negatives] != (outliers & extreme)).sum() <= 1
    expected = (stage.tail_level + p - 1) / stage.tail_level
    np.testing.assert_allclose(
        detection.discard[detection.flagged], expected[detection.flagged[negatives]], atol=5e-3
    )
    assert not detection.discard[~detection.flagged].any()
    assert (
        detect_false_negatives(image_vectors, text_vectors, negatives, stage, "tail-union").flagged[negatives]
        != (outliers | extreme)
    ).sum() <= 2


@pytest.mark.parametrize("detector", ["tail", "threshold", "quadrant"])
def test_injected_duplicates_are_flagged(detector):
    image_vectors, text_vectors, negatives, injected = create_batch_with_duplicates(300, 3)
    flagged = get_true_indices(
        detect_false_negatives(image_vectors, text_vectors, negatives, SETTINGS.stage2, detector).flagged
    )
    assert injected <= flagged
    assert len(flagged) < 0.002 * 300**2


def test_a_small_or_uniform_batch_flags_nothing():
    image_vectors, text_vectors, negatives, _ = create_batch_with_duplicates(30, 2)
    assert not detect_false_negatives(
        image_vectors, text_vectors, negatives, SETTINGS.stage2, "tail"
    ).flagged.any()
    assert not detect_false_negatives(
        image_vectors[[0] * 30], text_vectors[[0] * 30], negatives, SETTINGS.stage1, "tail"
    ).flagged.any()
    assert not detect_false_negatives(
        image_vectors, text_vectors, negatives & False, SETTINGS.stage1, "tail"
    ).flagged.any()


def test_pairs_are_discarded_with_their_probability_and_same_image_pairs_always(tiny_run, monkeypatch):
    discard = np.zeros((4, 4))
    discard[0, 3] = 0.25
    monkeypatch.setattr(
        "tileseek_train.methods.trisim.method.detect_false_negatives",
        lambda *_: Detection(discard > 0, discard),
    )
    encoded = {
        "images": torch.eye(4),
        "texts": torch.ones(4, 4) / 2,
        "image_indices": torch.tensor([0, 1, 1, 2]),
    }
    step = StepContext(0, np.random.default_rng(0))
    settings = {"refiner": {"igdo": False}, "margin": 0.2, "damping": 0}
    # All scores are equal, so each of the ten pairs of different images costs 2 × 0.2 / (2 × 4).
    method = create_trisim(tiny_run, **settings)
    pair_counts = [round(method.compute_losses(encoded, step)["loss"].item() / 0.05) for _ in range(400)]
    assert set(pair_counts) == {9, 10}
    assert np.mean(pair_counts) == pytest.approx(9.75, abs=0.06)
    weighted = create_trisim(tiny_run, false_negatives="down-weight", **settings)
    assert weighted.compute_losses(encoded, step)["loss"].item() == pytest.approx(9.75 * 0.05)


def test_igdo_matches_full_attention_matrices(tiny_run):
    model = create_trisim(tiny_run, refiner={"gain": 2.0, "hidden": 32}).model
    x, output, igdo_output = model.refine_images(torch.randn(3, 7, 64))
    layer = model.image_layers[-1]
    q, k, v = layer.qkv(x).view(3, 7, 3, 8, 8).permute(2, 0, 3, 1, 4)

    def compute_logits(i, j):
        return q[i] @ k[j].mT / math.sqrt(8)

    distances = {}
    for i, j in permutations(range(3), 2):
        own_saliency, other_saliency = (compute_logits(i, image).mean(dim=0).sum(dim=1) for image in (i, j))
        m1, m2 = own_saliency > own_saliency.mean(), other_saliency < other_saliency.mean()
        g = model.igdo.mlp(m1[:, None] * x[i]).sigmoid()
        distances[i, j] = torch.linalg.matrix_norm((g - (m1 * m2).float()[:, None]) @ torch.ones(1, 7)) / 7
        attended = (compute_logits(i, i) + 2.0 * torch.ones(7, 1) @ g.T).softmax(dim=-1) @ v[i]
        torch.testing.assert_close(output[i], layer(x[i], attended.transpose(0, 1).flatten(1)))
    flagged = torch.tensor([[0, 1, 1], [0, 0, 0], [0, 1, 0]]).bool()
    torch.testing.assert_close(
        compute_mask_loss(igdo_output, flagged), (distances[0, 1] + distances[0, 2] + distances[2, 1]) / 3
    )
    assert compute_mask_loss(igdo_output, flagged & False) == 0


def test_cached_tokens_match_the_full_forward_pass(tiny_run, synthetic_dataset, monkeypatch):
    method = create_trisim(tiny_run, detector="tail-union")
    examples = CaptionDataset(synthetic_dataset.caption_file, synthetic_dataset.image_directory).get_split(
        "train"
    )
    method.prepare_data(examples, DeviceConfig.configure("cpu", "fp32"))
    samples = EpochSampler(examples, "captions", 0, 0).get_samples(0, 80)
    images = method.model.eval().encode_images(
        torch.from_numpy(read_pixels([sample.example for sample in samples], 64))
    )
    texts = method.model.encode_texts(method.model.tokenize(sample.caption for sample in samples))

    for method_name in ("encode_image_tokens", "encode_text_tokens"):
        monkeypatch.setattr(method.model, method_name, None)
    method.prepare_data(examples, DeviceConfig.configure("cpu", "fp32"))
    encoded = method.train().encode_batch(method.load_batch(samples, 0))
    torch.testing.assert_close(encoded["images"], images.global_vectors, atol=2e-3, rtol=0)
    torch.testing.assert_close(encoded["texts"], texts.global_vectors, atol=2e-3, rtol=0)

    losses = method.compute_losses(encoded, StepContext(0, np.random.default_rng(0)))
    assert losses["stressed"] > 0
    assert losses["discarded"] <= 1
    negatives = encoded["image_indices"][:, None] != encoded["image_indices"]
    expected = (
        compute_triplet_loss(encoded["images"] @ encoded["texts"].T, negatives, 0.1, 10)
        + 0.1 * losses["mask"]
    )
    torch.testing.assert_close(losses["loss"], expected, rtol=2e-3, atol=0)
