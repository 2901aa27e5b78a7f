"""Tests that apply to every method: learning, resuming, distributed training, and agreement with search."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from filelock import FileLock

from tests.support.training import (
    TILESEEK,
    interrupt_optimizer_steps,
    load_run_model,
    read_history,
    read_weights,
)
from tileseek.encoders.bundle import Bundle
from tileseek.encoders.encoder import Encoder
from tileseek.errors import InvalidRequestError, TrainingError
from tileseek_train.commands.evaluate import evaluate_model
from tileseek_train.datasets.pairs import CaptionDataset, read_pixels
from tileseek_train.evaluation.scoring import Scorer
from tileseek_train.evaluation.torch_towers import create_scorer
from tileseek_train.export.exporter import write_bundle
from tileseek_train.methods.losses import compute_perspective_scores, compute_token_scores
from tileseek_train.methods.registry import METHODS
from tileseek_train.models.loading import load_model
from tileseek_train.models.weights import resolve_weights
from tileseek_train.runtime.device import DeviceConfig

_SEARCH_SCRIPT = """
import json, sys
from pathlib import Path
from tileseek import Index, update_index
from tileseek.encoders.bundle import Bundle

index_directory, bundle, query, *images = sys.argv[1:]
update_index(index_directory, images, bundle=Bundle.open(bundle), captions=[query], device="cpu")
hits = Index.open(index_directory, device="cpu").search_text(query, k=100, alpha=0.6)
print(json.dumps({Path(hit.source).name: hit.score for hit in hits}))
"""


def assert_same_run(first, second):
    assert read_history(first) == read_history(second)
    torch.testing.assert_close(read_weights(first), read_weights(second), rtol=0, atol=0)


@pytest.fixture(scope="module")
def get_trained_run(train_tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")

    def get_run(method):
        if not (directory / method).exists():
            overrides = {"learning_rate": 3e-3} if method == "mps-clip" else {}
            train_tiny_model(method, directory / method, epochs=8, batch_size=10, **overrides)
        return directory / method

    return get_run


@pytest.mark.parametrize("method", METHODS)
def test_a_method_learns_and_keeps_its_best_epoch(method, get_trained_run, synthetic_dataset, tiny_run):
    run = get_trained_run(method)
    (before,) = evaluate_model(
        str(tiny_run), synthetic_dataset.caption_file, synthetic_dataset.image_directory
    ).values()
    (after,) = evaluate_model(
        str(run), synthetic_dataset.caption_file, synthetic_dataset.image_directory
    ).values()
    assert after.mr > before.mr + 15

    best = max(read_history(run)[1:], key=lambda epoch: epoch["recalls"]["mr"])
    ((alpha, validation),) = evaluate_model(
        str(run), synthetic_dataset.caption_file, synthetic_dataset.image_directory, "val"
    ).items()
    assert (alpha, validation.as_dict()) == (best["alpha"], best["recalls"])
    assert validation.mr == max(best["mr_by_alpha"].values())
    assert not (run / "checkpoint.safetensors").exists()
    assert b"validation/mr" in next((run / "tensorboard").iterdir()).read_bytes()


@pytest.mark.parametrize(("method", "frozen"), [("rrsitr", False), ("mps-clip", True), ("trisim", True)])
def test_backbone_is_frozen_only_in_methods_that_add_layers(method, frozen, get_trained_run, tiny_run):
    trained = read_weights(get_trained_run(method))
    assert (
        all(torch.equal(trained[name], initial) for name, initial in read_weights(tiny_run).items()) == frozen
    )


@pytest.mark.parametrize("method", ["rrsitr", "mps-clip", "trisim"])
def test_training_evaluation_and_search_agree_on_the_fused_score(
    method, get_trained_run, synthetic_dataset, tmp_path
):
    weights = resolve_weights(str(get_trained_run(method)))
    model = load_model(weights)
    examples = CaptionDataset(synthetic_dataset.caption_file, synthetic_dataset.image_directory).get_split(
        "test"
    )
    captions = [caption for example in examples[::4] for caption in example.captions]
    with torch.no_grad():
        images = model.encode_images(torch.from_numpy(read_pixels(examples, 64)))
        texts = model.encode_texts(model.tokenize(captions))
    local = (
        compute_perspective_scores(images[1], texts[0])
        if method == "mps-clip"
        else compute_token_scores(images[1], texts[1])
    )
    training_scores = np.stack([images[0] @ texts[0].T, local])

    def compute_scores(scorer):
        return np.concatenate(list(scorer.iter_scores(examples, captions)), axis=1)[:2]

    np.testing.assert_allclose(
        compute_scores(create_scorer(model, DeviceConfig.configure("cpu", "fp32"))),
        training_scores,
        atol=1e-5,
    )

    write_bundle(weights, tmp_path / "bundle", ["fp32", "fp16", "int8"])
    bundle = Bundle.open(tmp_path / "bundle")
    assert (bundle.manifest.alpha, bundle.manifest.local) == (model.spec.alpha, model.local_kind)
    for precision, tolerance in [("fp32", 1e-4), ("fp16", 1e-2), ("int8", 6e-2)]:
        scorer = Scorer(Encoder(bundle, "cpu", precision=precision), 64, model.local_kind)
        np.testing.assert_allclose(compute_scores(scorer), training_scores, atol=tolerance)

    # An index stores the first singular vector of a tile's tokens, computed here by SVD.
    if model.local_kind == "tokens":
        _, singular_values, directions = torch.linalg.svd(images[1], full_matrices=False)
        tile_vectors = singular_values[:, :1, None] * directions[:, :1] / images[1].shape[1] ** 0.5
        local = compute_token_scores(tile_vectors, texts[1])
    expected = 0.6 * training_scores[0] + 0.4 * local.numpy()
    served = bundle.copy_to(tmp_path / "served", ["fp32"]).directory
    arguments = [tmp_path / "index", served, captions[0], *(example.file for example in examples)]
    result = subprocess.run(
        [sys.executable, "-c", _SEARCH_SCRIPT, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    by_name = {example.file.name: score for example, score in zip(examples, expected[:, 0], strict=True)}
    assert json.loads(result.stdout) == pytest.approx(by_name, abs=1e-3)


@pytest.mark.parametrize(
    ("method", "precision"),
    [("combined", "fp32"), ("clip", "fp16"), ("rrsitr", "fp32"), ("mps-clip", "bf16"), ("trisim", "fp32")],
)
def test_a_run_resumes_to_the_same_result(method, precision, train_tiny_model, tmp_path, monkeypatch):
    settings = {"batch_size": 16, "checkpoint_minutes": 0, "noise": 0.2, "precision": precision}
    train_tiny_model(method, tmp_path / "uninterrupted", **settings)

    # Call 2 is inside the first epoch. Call 4 is between the epochs if an epoch has two steps.
    calls = interrupt_optimizer_steps(monkeypatch, {2, 4})
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_tiny_model(method, tmp_path / "interrupted", resume=True, **settings)
    train_tiny_model(method, tmp_path / "interrupted", resume=True, **settings)
    assert len(calls) == 2 + json.loads((tmp_path / "uninterrupted/history.json").read_text())["step"]
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "interrupted")


def test_the_command_resumes_after_a_kill(train_tiny_model, synthetic_dataset, tiny_run, tmp_path):
    settings = {
        "epochs": 4,
        "batch_size": 20,
        "learning_rate": 5e-4,
        "precision": "auto",
        "checkpoint_minutes": 0,
    }
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    command = [
        *TILESEEK,
        "train",
        "--method",
        "clip",
        "--data",
        synthetic_dataset.caption_file,
        "--images",
        synthetic_dataset.image_directory,
    ]
    command += ["--model", tiny_run, "--config", tmp_path / "settings.json", "--out", tmp_path / "killed"]
    with subprocess.Popen([*command, "--device", "cpu"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed/checkpoint.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL

    train_tiny_model("clip", tmp_path / "killed", resume=True, **settings)
    train_tiny_model("clip", tmp_path / "uninterrupted", **settings)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "killed")
    assert not list((tmp_path / "killed").glob("*.partial"))


_WORKER_SCRIPT = """
import json, sys
from pathlib import Path
from unittest.mock import patch
import torch
import torch.distributed as dist
from tileseek_train.loop.optimizer import Optimizer
from tileseek_train.commands.train import train_model

caption_file, image_directory, model, output_directory = map(Path, sys.argv[1:5])
dist.init_process_group("gloo")
for method, settings in json.loads(sys.argv[5]).items():
    def record_gradients(optimizer):
        groups = optimizer.param_groups
        if dist.get_rank() == 0:
            torch.save([p.grad for group in groups for p in group["params"]], output_directory / f"{method}.pt")
        zero_grad(optimizer)
    zero_grad = torch.optim.AdamW.zero_grad
    with (
        patch.object(torch.optim.AdamW, "zero_grad", record_gradients),
        patch("tileseek_train.models.adapted._DROPOUT", 0),
        patch.multiple(dist, init_process_group=lambda *_, **__: None, destroy_process_group=lambda: None),
    ):
        train_model(
            method, caption_file, image_directory, output_directory / method,
            model=str(model), overrides=settings, device="cpu",
        )
dist.destroy_process_group()
"""


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*launcher, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )


def test_two_processes_match_the_losses_and_gradients_of_one(
    train_tiny_model, synthetic_dataset, tiny_run, tmp_path, monkeypatch
):
    """Adam is invariant to gradient scale, so the last step's gradients are compared as well as the losses."""
    common = {
        "epochs": 1,
        "batch_size": 20,
        "learning_rate": 1e-5,
        "precision": "fp32",
        "max_gradient_norm": 1e9,
    }
    settings = dict.fromkeys(METHODS, common) | {
        "trisim": common | {"batch_size": 40, "detector": "tail-union", "refiner": {"hidden": 128}}
    }
    (tmp_path / "worker.py").write_text(_WORKER_SCRIPT)
    result = run_torchrun(
        tmp_path / "worker.py",
        synthetic_dataset.caption_file,
        synthetic_dataset.image_directory,
        tiny_run,
        tmp_path,
        json.dumps(settings),
    )
    assert result.returncode == 0, result.stderr

    gradients, zero_grad = [], torch.optim.AdamW.zero_grad

    def record_gradients(optimizer):
        gradients[:] = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
        zero_grad(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", record_gradients)
    # Dropout masks differ between processes.
    monkeypatch.setattr("tileseek_train.models.adapted._DROPOUT", 0)
    for method in METHODS:
        train_tiny_model(method, tmp_path / f"{method}-alone", **settings[method])
        single_process, two_processes = (
            read_history(tmp_path / name)[-1]["losses"] for name in (f"{method}-alone", method)
        )
        assert two_processes == pytest.approx(single_process, rel=1e-3)
        for expected, actual in zip(gradients, torch.load(tmp_path / f"{method}.pt"), strict=True):
            assert (expected is None) == (actual is None)
            assert expected is None or (expected - actual).norm() <= 0.01 * expected.norm() + 1e-5


def test_torchrun_runs_the_command(synthetic_dataset, tiny_run, tmp_path):
    result = run_torchrun(
        *(
            "--no-python",
            *TILESEEK,
            "train",
            "--method",
            "rrsitr",
            "--data",
            synthetic_dataset.caption_file,
            "--images",
            synthetic_dataset.image_directory,
        ),
        *("--model", tiny_run, "--epochs", "1", "--batch-size", "21", "--device", "cpu", "--out", tmp_path),
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("holds the model of epoch 1") == result.stderr.count("batches of 20") == 1


@pytest.mark.parametrize("method", METHODS)
def test_non_finite_loss_stops_the_run(method, train_tiny_model, tmp_path):
    with pytest.raises(TrainingError, match="not a finite number"):
        train_tiny_model(method, tmp_path, learning_rate=1e30, batch_size=8)
    assert not (tmp_path / "model.safetensors").exists()


def test_used_output_directory_is_rejected_and_not_modified(
    train_tiny_model, get_trained_run, synthetic_dataset, tmp_path
):
    (tmp_path / "notes.txt").write_text("mine")
    for resume in (False, True):
        with pytest.raises(InvalidRequestError, match="not empty"):
            train_tiny_model("clip", tmp_path, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]

    run, settings = get_trained_run("clip"), {"epochs": 8, "batch_size": 10}
    mtime_ns = (run / "model.safetensors").stat().st_mtime_ns
    (tmp_path / "fewer.json").write_text(json.dumps({"images": synthetic_dataset.records[1:]}))
    for method, changes, message in [
        ("clip", {}, "--resume"),
        ("rrsitr", {"resume": True}, "method is rrsitr, expected clip"),
        ("clip", {"resume": True, "seed": 1}, "seed is 1, expected 0"),
        (
            "clip",
            {"resume": True, "caption_file": tmp_path / "fewer.json"},
            r"data is \w{64}, expected \w{64}",
        ),
        ("clip", {"resume": True, "model": get_trained_run("rrsitr")}, r"model is \w{64}, expected \w{64}"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            train_tiny_model(method, run, **settings, **changes)
    with FileLock(run / ".lock"), pytest.raises(TrainingError, match="Another process"):
        train_tiny_model("clip", run, resume=True, **settings)
    assert train_tiny_model("clip", run, resume=True, **settings).mr == max(
        epoch["recalls"]["mr"] for epoch in read_history(run)
    )
    assert (run / "model.safetensors").stat().st_mtime_ns == mtime_ns


def test_training_can_start_from_a_run(train_tiny_model, get_trained_run, tiny_bundle, tmp_path):
    for method, initial in [("trisim", "clip"), ("mps-clip", "mps-clip")]:
        train_tiny_model(method, tmp_path / method, model=get_trained_run(initial), epochs=1)
        best = max(epoch["recalls"]["mr"] for epoch in read_history(get_trained_run(initial)))
        assert read_history(tmp_path / method)[0]["recalls"]["mr"] == pytest.approx(best)
    with pytest.raises(InvalidRequestError, match="TriSim's layers"):
        train_tiny_model("clip", tmp_path / "other", model=get_trained_run("trisim"))
    with pytest.raises(InvalidRequestError, match="is a bundle"):
        train_tiny_model("clip", tmp_path / "other", model=tiny_bundle.directory)


def test_the_seed_changes_the_run(train_tiny_model, tmp_path):
    for seed in (0, 1):
        train_tiny_model("clip", tmp_path / str(seed), seed=seed, epochs=1)
    assert read_history(tmp_path / "0")[1]["losses"] != read_history(tmp_path / "1")[1]["losses"]


def test_evaluating_on_training_images_logs_a_warning(get_trained_run, synthetic_dataset, caplog):
    evaluate_model(
        str(get_trained_run("clip")), synthetic_dataset.caption_file, synthetic_dataset.image_directory
    )
    assert "was trained on" not in caplog.text
    evaluate_model(
        str(get_trained_run("clip")), synthetic_dataset.caption_file, synthetic_dataset.image_directory, "all"
    )
    assert "was trained on 40 of these 80 images" in caplog.text


@pytest.mark.parametrize(
    ("method", "settings", "terms"),
    [
        ("rrsitr", {"local": False, "pacing": "random", "precision": "bf16"}, {"clean_share"}),
        ("mps-clip", {"adapters": {"perspectives": 0, "pooling": "mean", "gate": False}}, {"triplet"}),
        (
            "mps-clip",
            {"adapters": {"width": 64, "attention": False, "residual_heads": False}, "precision": "bf16"},
            {"perspective_triplet"},
        ),
        (
            "trisim",
            {"refiner": {"igdo": False, "layers": 1, "hidden": 64}, "detector": "quadrant"},
            {"discarded"},
        ),
        (
            "trisim",
            {"false_negatives": "down-weight", "detector": "tail-union", "precision": "bf16"},
            {"mask"},
        ),
    ],
)
def test_ablations_train_and_load(method, settings, terms, train_tiny_model, tmp_path):
    train_tiny_model(method, tmp_path, epochs=1, **settings)
    assert terms <= read_history(tmp_path)[1]["losses"].keys()
    assert load_run_model(tmp_path).state_dict().keys() == read_weights(tmp_path).keys()
