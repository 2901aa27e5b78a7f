"""Time each method's training step against a plain open_clip loop, and time export and evaluation.

A step includes loading its images. The trained weights are discarded, so the test split serves as training data.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from PIL import Image

from benchmarks.harness import TILESEEK_COMMAND, print_table, run_command
from benchmarks.rsicd import Split, create_argument_parser
from tileseek.checksums import compute_sha256
from tileseek.hardware import Device
from tileseek_train.datasets.pairs import CaptionDataset, Example
from tileseek_train.datasets.sampling import EpochSampler, Sample
from tileseek_train.loop.data_loader import get_worker_count, prefetch_batches
from tileseek_train.loop.optimizer import Optimizer
from tileseek_train.loop.trainer import Objective
from tileseek_train.methods.base import StepContext, TensorDict
from tileseek_train.methods.registry import METHODS, get_method_class
from tileseek_train.models.loading import load_model
from tileseek_train.models.weights import resolve_weights
from tileseek_train.runtime.device import DeviceConfig
from tileseek_train.runtime.distributed import DistributedContext

_BATCH_SIZE, _WARMUP_ROUNDS, _ROUNDS = 100, 2, 5
_STEPS_PER_ROUND = {"cpu": 1, "cuda": 24}
"""A GPU round has many steps, because workers deliver batches in bursts."""


def measure_median_step_seconds(
    run_step: Callable[[Any], float], batches: Iterable[Any], device: Device
) -> float:
    """`run_step` takes a batch and returns the loss as a float, which synchronizes with the GPU."""
    seconds, remaining, steps = [], iter(batches), _STEPS_PER_ROUND[device]
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        for batch in islice(remaining, steps):
            run_step(batch)
        seconds.append((time.perf_counter() - started) / steps)
    return statistics.median(seconds[_WARMUP_ROUNDS:])


def _load_samples(split: Split, device: Device) -> tuple[list[Example], list[Sample]]:
    """Return the examples, and samples for twice the timed steps, so that no worker becomes idle."""
    examples = CaptionDataset(split.captions_file, split.image_directory).get_split("test")[
        : _ROUNDS * _BATCH_SIZE
    ]
    epochs = (
        EpochSampler(examples, "images", 0, epoch_index)
        for epoch_index in range(2 * _STEPS_PER_ROUND[device])
    )
    return examples, [sample for epoch in epochs for sample in epoch.get_samples(0, len(examples))]


def benchmark_method(split: Split, device: Device, model: str, name: str) -> float:
    method_class = get_method_class(name)
    weights = resolve_weights(model)
    (examples, samples) = _load_samples(split, device)
    # The proposer does not affect the step time.
    regions = {"regions": {"proposer": "clip"}} if name == "mps-clip" else {}
    settings = method_class.settings_class.from_config(None, {"batch_size": _BATCH_SIZE} | regions)
    device_config, distributed = DeviceConfig.configure(device, settings.precision), DistributedContext()
    method = method_class(load_model(weights), compute_sha256(weights.file), settings).to(
        device_config.device
    )
    method.prepare_data(examples, device_config)
    objective = Objective(method, device_config, distributed).train()
    optimizer = Optimizer(method, device_config)

    def run_step(batch: TensorDict) -> float:
        loss = objective(batch, StepContext(0, np.random.default_rng(0)))["loss"]
        optimizer.step(loss, 1e-6)
        return float(loss.item())

    batches = prefetch_batches(
        lambda start: method.load_batch(samples[start : start + _BATCH_SIZE], 0),
        range(0, len(samples), _BATCH_SIZE),
        get_worker_count(device_config, distributed),
        _BATCH_SIZE * 3 * method.model.image_size**2,
    )
    return measure_median_step_seconds(run_step, batches, device)


def benchmark_open_clip(split: Split, device: Device, model: str, precision: str) -> float:
    pretrained = "openai" if model == "clip" else None
    clip, preprocess, _ = open_clip.create_model_and_transforms(
        "ViT-B-32-quickgelu", pretrained, device=device
    )
    optimizer, criterion = torch.optim.AdamW(clip.train().parameters(), 1e-6), open_clip.ClipLoss()
    tokenizer = open_clip.get_tokenizer("ViT-B-32")

    def load_batch(samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
        images = torch.stack([preprocess(Image.open(sample.example.file)) for sample in samples])
        return images, tokenizer([sample.caption for sample in samples])

    def run_step(batch: list[torch.Tensor]) -> float:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = criterion(*clip(*(tensor.to(device, non_blocking=True) for tensor in batch)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    loader_options = {}
    if device == "cuda":
        # `DeviceConfig.configure` would change the attention backend that open_clip uses.
        worker_count = get_worker_count(DeviceConfig(torch.device(device), "auto"), DistributedContext())
        loader_options = {"num_workers": worker_count, "pin_memory": True, "multiprocessing_context": "fork"}
    batches = torch.utils.data.DataLoader(
        _load_samples(split, device)[1], _BATCH_SIZE, collate_fn=load_batch, **loader_options
    )
    return measure_median_step_seconds(run_step, batches, device)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--model", default="clip", help="or the directory of a run with ViT-B/32")
    arguments = parser.parse_args()
    split, device, model = Split.read(arguments.rsicd), arguments.device, arguments.model
    # Without hardware support, bf16 is emulated and many times slower.
    precisions = dict.fromkeys(
        ["fp32", DeviceConfig.configure(device, "auto").precision.replace("fp16", "fp32")]
    )
    loops = {f"open_clip, {precision}": (benchmark_open_clip, precision) for precision in precisions} | {
        f"`{name}`": (benchmark_method, name) for name in arguments.methods
    }
    seconds = {}
    for name, (benchmark, variant) in loops.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds[name] = pool.submit(benchmark, split, device, model, variant).result()
        print(name, seconds[name], file=sys.stderr, flush=True)
    baseline_seconds = min(value for name, value in seconds.items() if name.startswith("open_clip"))
    rows = [(name, f"{value:.3f}", f"{baseline_seconds / value:.1f}×") for name, value in seconds.items()]
    print_table([f"Step of {_BATCH_SIZE} pairs", "Seconds", "Against open_clip's best"], rows)
    with tempfile.TemporaryDirectory() as temporary_directory:
        bundle = Path(temporary_directory, "bundle")
        data = ["--data", split.captions_file, "--images", split.image_directory]
        print(f"\nExport: {run_command([*TILESEEK_COMMAND, 'export', model, '--out', bundle]):.0f} s")
        for name, evaluated_model in {"the weights": model, "the bundle": bundle}.items():
            elapsed = run_command([*TILESEEK_COMMAND, "evaluate", evaluated_model, *data, "--device", device])
            print(f"Evaluation of {name}: {elapsed:.0f} s")


if __name__ == "__main__":
    main()
