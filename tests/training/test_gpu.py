"""Training on a GPU, compared with the CPU. Skipped if torch finds no GPU."""

import numpy as np
import pytest
import torch

from tests.support.training import interrupt_optimizer_steps, read_history
from tileseek.encoders.bundle import Bundle
from tileseek.encoders.encoder import Encoder
from tileseek_train.commands.evaluate import evaluate_model
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.evaluation.scoring import Scorer
from tileseek_train.evaluation.torch_towers import create_scorer
from tileseek_train.export.exporter import write_bundle
from tileseek_train.methods.registry import METHODS
from tileseek_train.models.loading import load_model
from tileseek_train.models.weights import resolve_weights
from tileseek_train.runtime.device import DeviceConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")


def read_final_losses(run):
    return [validation["losses"] for validation in read_history(run) if validation["losses"]][-1]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS)
def test_model_trained_on_a_gpu_improves_and_scores_equally_on_a_cpu(
    method, precision, train_tiny_model, synthetic_dataset, tiny_run, tmp_path
):
    overrides = {"learning_rate": 3e-3} if method == "mps-clip" else {}
    train_tiny_model(
        method, tmp_path, device="cuda", precision=precision, epochs=8, batch_size=10, **overrides
    )
    before, on_cpu, on_gpu = (
        next(
            iter(
                evaluate_model(
                    str(run), synthetic_dataset.caption_file, synthetic_dataset.image_directory, device=device
                ).values()
            )
        ).mr
        for run, device in [(tiny_run, "cpu"), (tmp_path, "cpu"), (tmp_path, "cuda")]
    )
    assert on_cpu > before + 15
    assert on_gpu == pytest.approx(on_cpu)


@pytest.mark.parametrize("method", METHODS)
def test_gpu_losses_and_gradients_match_the_cpu(method, train_tiny_model, tmp_path, monkeypatch):
    gradients, zero_grad = {}, torch.optim.AdamW.zero_grad

    def record_gradients(optimizer):
        step_gradients = [
            parameter.grad
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        gradients[step_gradients[0].device.type] = [gradient.cpu() for gradient in step_gradients]
        zero_grad(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", record_gradients)
    monkeypatch.setattr("tileseek_train.models.adapted._DROPOUT", 0)  # Dropout masks differ between devices.
    # Residual heads are initially equal, so rounding would decide which one has the maximum score.
    overrides = {"adapters": {"residual_heads": False}} if method == "mps-clip" else {}
    for device in ("cpu", "cuda"):
        train_tiny_model(method, tmp_path / device, device=device, learning_rate=1e-5, **overrides)
    assert read_final_losses(tmp_path / "cuda") == pytest.approx(
        read_final_losses(tmp_path / "cpu"), rel=1e-3
    )
    for on_cpu, on_gpu in zip(gradients["cpu"], gradients["cuda"], strict=True):
        assert (on_cpu - on_gpu).norm() <= 0.01 * on_cpu.norm() + 1e-5


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_either_device(first, second, train_tiny_model, tmp_path, monkeypatch):
    settings = {"batch_size": 10, "checkpoint_minutes": 0}
    train_tiny_model("combined", tmp_path / "uninterrupted", device="cuda", **settings)
    calls = interrupt_optimizer_steps(monkeypatch, {3})
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model("combined", tmp_path / "interrupted", device=first, **settings)
    train_tiny_model("combined", tmp_path / "interrupted", device=second, resume=True, **settings)
    assert len(calls) == 1 + 8
    assert read_final_losses(tmp_path / "interrupted") == pytest.approx(
        read_final_losses(tmp_path / "uninterrupted"), rel=1e-2
    )


@pytest.mark.parametrize("method", ["combined", "mps-clip", "trisim"])
def test_bundle_scores_match_the_run_on_a_gpu(method, train_tiny_model, synthetic_dataset, tmp_path):
    train_tiny_model(method, tmp_path / "run", device="cuda", precision="auto")
    weights, device_config = resolve_weights(str(tmp_path / "run")), DeviceConfig.configure("cuda", "fp32")
    model = load_model(weights).to(device_config.device)
    examples = CaptionDataset(synthetic_dataset.caption_file, synthetic_dataset.image_directory).get_split(
        "test"
    )
    captions = [caption for example in examples for caption in example.captions]

    def compute_scores(scorer):
        return np.concatenate(list(scorer.iter_scores(examples, captions)), axis=1)

    expected = compute_scores(create_scorer(model, device_config))
    write_bundle(weights, tmp_path / "bundle", ["fp32", "fp16", "int8"])
    for precision, tolerance in [("fp32", 1e-4), ("fp16", 1e-2), ("int8", 6e-2)]:
        encoder = Encoder(Bundle.open(tmp_path / "bundle"), "cpu", precision=precision)
        np.testing.assert_allclose(
            compute_scores(Scorer(encoder, 64, model.local_kind)), expected, atol=tolerance
        )
