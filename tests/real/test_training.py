"""Training and evaluation on RSICD. With `-s`, these tests print the figures of docs/training.md and docs/methods/.

The slow tests train in a new subdirectory of TILESEEK_TEST_RUNS, with an empty cache, and delete it afterwards. No
run, preprocessing result or exported bundle of a run is reused from an earlier invocation.
"""

import json
import os
import subprocess
import tempfile
from functools import cache
from itertools import batched
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.training import TILESEEK
from tileseek.encoders.encoder import Encoder
from tileseek.encoders.similarity import compute_local_factors, compute_local_scores, fuse_scores
from tileseek.store.embeddings import pack_embeddings, unpack_embeddings
from tileseek_train.commands.audit import audit_dataset
from tileseek_train.datasets.augment import Augmentation
from tileseek_train.datasets.pairs import CaptionDataset, read_pixels
from tileseek_train.datasets.sampling import add_caption_noise
from tileseek_train.export.cache import get_or_export_bundle
from tileseek_train.methods.losses import compute_token_scores
from tileseek_train.methods.registry import METHODS
from tileseek_train.methods.rrsitr import RrsitrSettings, group_pairs
from tileseek_train.methods.trisim.detector import detect_false_negatives
from tileseek_train.methods.trisim.method import TriSimSettings

ZERO_SHOT_MR = 15.7
CHANCE_MR = 100 * (1 + 5 + 10) / 3 / 1093
DUPLICATE_COUNT = 25


def run_tileseek(*arguments):
    command = [*TILESEEK, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def evaluate_mean_recalls(model, real_data, *alphas):
    data = ["--data", real_data / "rsicd/captions.json", "--images", real_data / "rsicd/test"]
    output = run_tileseek("evaluate", model, *data, "--json", *(f"--alpha={alpha}" for alpha in alphas))
    return dict(zip(alphas, (json.loads(line)["mr"] for line in output.splitlines()), strict=True))


@pytest.fixture(scope="module")
def get_trained_run(real_data):
    """A function that trains a method for two epochs, once per invocation of pytest, and returns the run."""
    parent, sample = Path(os.environ["TILESEEK_TEST_RUNS"]), real_data / "rsicd-sample"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILESEEK_CACHE", str(Path(directory, "cache")))

        @cache
        def train_method(method):
            run = Path(directory, method)
            data = ["--data", sample / "captions.json", "--images", sample / "images"]
            run_tileseek("train", "--method", method, "--model", "clip", *data, "--epochs", 2, "--out", run)
            return run

        yield train_method


@pytest.fixture(scope="module")
def encode_test_split(real_data, get_trained_run):
    """A function that encodes each test image and its first caption with a method's bundle; None is stock CLIP."""

    @cache
    def encode_split(method):
        encoder = Encoder(get_or_export_bundle(str(get_trained_run(method)) if method else "clip"))
        examples = CaptionDataset(real_data / "rsicd/captions.json", real_data / "rsicd/test").get_split(
            "test"
        )
        examples = [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]
        parts = [
            encoder.encode_images(read_pixels(batch, 224)) for batch in batched(examples, 16, strict=False)
        ]
        images = type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))
        texts = encode_texts(encoder, [example.captions[0] for example in examples])
        return SimpleNamespace(encoder=encoder, examples=examples, images=images, texts=texts)

    return encode_split


def encode_texts(encoder, captions):
    vectors = np.zeros((len(captions), 512), np.float32)
    local = np.zeros((len(captions), 77, 512), np.float32)
    for indices, ids in encoder.iter_text_batches(captions):
        vectors[indices], tokens = encoder.encode_tokens(ids)
        local[indices, : tokens.shape[1]] = tokens
    return SimpleNamespace(global_vectors=vectors, local_vectors=local)


def report_precision_and_recall(title, batches):
    flagged, injected = (
        np.concatenate([mask.ravel() for mask in masks]) for masks in zip(*batches, strict=True)
    )
    hits = (flagged & injected).sum()
    precision, recall = hits / max(flagged.sum(), 1), hits / injected.sum()
    print(
        f"\n{title}: {flagged.sum() / len(batches):.1f} per batch, precision {precision:.3f}, recall {recall:.3f}",
        end="",
    )
    return precision, recall


@pytest.mark.parametrize(
    "name",
    [
        "per_image.json",
        "per_caption.json",
        "open_clip.csv",
        "precomp/train_caps.txt",
        "precomp/test_caps.txt",
    ],
)
def test_every_caption_layout_yields_the_official_rsicd_pairs(name, real_data):
    images = real_data / "rsicd/test"
    official = {
        images / image["filename"]: [sentence["raw"].strip() for sentence in image["sentences"]]
        for image in json.loads((real_data / "rsicd/captions.json").read_text())["images"]
    }
    examples = CaptionDataset(real_data / "caption-formats" / name, images).get_all_examples()
    assert len(examples) == 12
    assert all(list(example.captions) == official[example.file] for example in examples)


@pytest.mark.slow
def test_stock_clip_matches_the_published_score(real_data):
    mr_by_alpha = evaluate_mean_recalls("clip", real_data, 0, 0.5, 0.9, 1)
    print(f"\nzero-shot: {mr_by_alpha}")
    assert mr_by_alpha[1] == pytest.approx(ZERO_SHOT_MR, abs=0.1)
    # The published score has no local term. Adding one must not lower it.
    assert mr_by_alpha[0.9] >= ZERO_SHOT_MR - 0.1


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_two_epochs_improve_mr_of_the_run_and_of_its_bundle(method, real_data, get_trained_run):
    run = get_trained_run(method)
    bundle = get_or_export_bundle(str(run))
    alpha = bundle.manifest.alpha
    mr_by_alpha = evaluate_mean_recalls(run, real_data, *sorted({0, 0.5, 0.9, 1, alpha}))
    bundle_mr = evaluate_mean_recalls(bundle.directory, real_data, alpha)[alpha]
    print(f"\n{method}: {mr_by_alpha}; at its own α of {alpha}, the bundle gives {bundle_mr:.2f}")
    assert mr_by_alpha[alpha] >= ZERO_SHOT_MR + 5
    if method != "combined":  # It trains no local term, and at α = 0 its bias dominates the score.
        assert mr_by_alpha[0] >= 5 * CHANCE_MR
    assert bundle_mr == pytest.approx(mr_by_alpha[alpha], abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_stored_vectors_preserve_the_ranking(method, encode_test_split):
    split = encode_test_split(method)
    local_kind = split.encoder.manifest.local
    alpha = min(split.encoder.manifest.alpha, 0.9)  # At 1, the local vectors would not be tested.
    all_factors = compute_local_factors(split.images.local_vectors, local_kind)
    stored = unpack_embeddings(
        pack_embeddings(split.images, local_kind, "tiles", split.encoder.hubness), split.encoder.manifest
    )
    overlaps = []
    for vector, tokens in zip(split.texts.global_vectors[:300], split.texts.local_vectors, strict=False):
        query, global_part = (
            compute_local_factors(tokens[None, tokens.any(axis=1)], local_kind)[0],
            stored.global_vectors @ vector,
        )
        exact, approximate = (
            fuse_scores(global_part, compute_local_scores(query, factors, local_kind), alpha)
            for factors in (all_factors, stored.local_factors)
        )
        overlaps.append(len(set(np.argsort(-exact)[:10]) & set(np.argsort(-approximate)[:10])) / 10)
    print(f"\n{method}: {np.mean(overlaps):.3f} of the top 10 is kept at α = {alpha}")
    assert np.mean(overlaps) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "trisim"])
def test_trisim_detector_finds_injected_false_negatives(method, encode_test_split):
    """In a batch of 700, 25 images occur twice: the copy is cropped, flipped and rotated, and has another caption."""
    split, settings, rng = encode_test_split(method), TriSimSettings(), np.random.default_rng(0)
    negatives, injected = ~np.eye(700, dtype=bool), np.zeros((700, 700), bool)
    injected[:DUPLICATE_COUNT, -DUPLICATE_COUNT:] = injected[-DUPLICATE_COUNT:, :DUPLICATE_COUNT] = np.eye(
        DUPLICATE_COUNT
    )
    masks = {}
    for _ in range(5):
        rows = rng.choice(len(split.examples), 700 - DUPLICATE_COUNT, replace=False)
        duplicates = [split.examples[row] for row in rows[:DUPLICATE_COUNT]]
        pixels = np.stack([Augmentation(crop=0.5)(image, rng) for image in read_pixels(duplicates, 224)])
        other_captions = [
            next((text for text in example.captions if text != example.captions[0]), example.captions[0])
            for example in duplicates
        ]
        image_vectors = np.concatenate(
            [split.images.global_vectors[rows], split.encoder.encode_images(pixels)[0]], dtype=float
        )
        text_vectors = np.concatenate(
            [split.texts.global_vectors[rows], encode_texts(split.encoder, other_captions).global_vectors],
            dtype=float,
        )
        scores = np.where(negatives, image_vectors @ text_vectors.T, -1)
        for stage in ("stage1", "stage2"):
            flagged = detect_false_negatives(
                image_vectors, text_vectors, negatives, getattr(settings, stage), "tail"
            ).flagged
            above_threshold = scores > np.sort(scores, axis=None)[-1 - flagged.sum()]
            masks.setdefault(f"{stage} tail", []).append((flagged, injected))
            masks.setdefault(f"{stage} threshold", []).append((above_threshold, injected))
    results = {
        name: report_precision_and_recall(f"{method}, {name}", batches) for name, batches in masks.items()
    }
    assert results["stage1 tail"][1] > results["stage1 threshold"][1]
    assert results["stage2 tail"][0] > 100 * injected.mean()


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "rrsitr"])
def test_rrsitr_noisy_group_finds_injected_mismatches(method, encode_test_split):
    """In each batch of 100, 20 captions belong to images outside the batch."""
    split, injected, noisy, not_clean = encode_test_split(method), np.arange(100) < 20, [], []
    for start in range(0, 1000, 100):
        rows = np.arange(start, start + 100)
        captions = np.where(injected, (rows + 100) % len(split.examples), rows)
        scores = torch.from_numpy(split.images.global_vectors[rows] @ split.texts.global_vectors[captions].T)
        local = compute_token_scores(
            *map(torch.from_numpy, (split.images.local_vectors[rows], split.texts.local_vectors[captions]))
        )
        groups = group_pairs(scores, local, RrsitrSettings())
        noisy.append((groups.noisy.numpy(), injected))
        not_clean.append((~groups.clean.numpy(), injected))
    precision, recall = report_precision_and_recall(f"{method}, noisy", noisy)
    report_precision_and_recall(f"{method}, not clean", not_clean)
    assert precision > 0.6
    assert recall > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("captions", [5, 1])
def test_audit_finds_injected_mismatches(captions, real_data, tmp_path):
    """20% of the test captions are shuffled. A caption that its new image already had counts as correct."""
    images = real_data / "rsicd/test"
    examples = CaptionDataset(real_data / "rsicd/captions.json", images).get_split("test")
    noisy = add_caption_noise(
        [example._replace(captions=example.captions[:captions]) for example in examples], 0.2, 0
    )
    records = [
        {"filename": example.file.name, "split": "test", "captions": example.captions} for example in noisy
    ]
    (tmp_path / "noisy.json").write_text(json.dumps(records))
    pairs = audit_dataset("clip", tmp_path / "noisy.json", images, tmp_path / "report").pairs
    original_captions = {example.file: example.captions for example in examples}
    fit, is_mismatched = np.array(
        [(pair.fit, pair.caption not in original_captions[pair.image.file]) for pair in pairs]
    ).T
    roc_auc = (fit[is_mismatched == 1][:, None] < fit[is_mismatched == 0]).mean()
    print(
        f"\n{captions} captions per image: ROC AUC {roc_auc:.3f}; "
        f"{is_mismatched[:300].mean():.3f} of the first 300 are wrong"
    )
    assert roc_auc >= (0.95 if captions > 1 else 0.9)
