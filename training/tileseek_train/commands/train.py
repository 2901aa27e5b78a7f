"""`tileseek train`: load the dataset and the model, and run the trainer."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from tileseek.checksums import compute_sha256
from tileseek.errors import DataError
from tileseek.hardware import Device
from tileseek_train.datasets.pairs import CaptionDataset, Example
from tileseek_train.datasets.sampling import add_caption_noise, count_epoch_samples
from tileseek_train.loop.run_directory import RunConfig, RunDirectory, ValidationResult
from tileseek_train.loop.trainer import Trainer
from tileseek_train.methods.registry import get_method_class
from tileseek_train.methods.settings import TrainingSettings
from tileseek_train.models.loading import load_model
from tileseek_train.models.weights import read_training_digests, resolve_initial_weights
from tileseek_train.runtime.device import DeviceConfig
from tileseek_train.runtime.distributed import DistributedContext

_log = logging.getLogger(__name__)


def train_model(
    method: str,
    caption_file: Path,
    image_directory: Path,
    output_directory: Path,
    *,
    model: str | None = None,
    config_file: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    device: Device = "auto",
    skip_missing: bool = False,
) -> ValidationResult | None:
    """Train `model` with `method`. Return the best validation result, or None in a process whose rank is not 0."""
    method_class = get_method_class(method)
    run = RunDirectory(output_directory)
    distributed = DistributedContext.from_environment()
    settings = method_class.settings_class.from_config(config_file, overrides or {})
    device_config = DeviceConfig.configure(device, settings.precision, distributed.local_rank)
    with distributed.init_process_group(device_config.device):
        if distributed.is_main_process:
            run.check_usable(resume=resume)
        training, validation = _load_splits(
            CaptionDataset(caption_file, image_directory, skip_missing=skip_missing), settings
        )
        batch_size = settings.get_batch_size(
            count_epoch_samples(training, settings.epoch_over), distributed.size
        )
        settings = settings.model_copy(update={"batch_size": batch_size})

        weights = resolve_initial_weights(model)
        initial_model, weights_hash = load_model(weights), compute_sha256(weights.file)
        initial_model.hubness = None  # The correction is valid only for the weights that it was fitted to.
        torch.manual_seed(settings.seed)
        training_method = method_class(initial_model, weights_hash, settings).to(device_config.device)
        run_config = RunConfig(
            method=method,
            model=weights_hash,
            data=_hash_splits(training, validation),
            settings=settings.model_dump(mode="json"),
        )
        run.check_config_matches(run_config)
        # Preprocess before the run is written, so that a failure leaves the directory usable with other settings.
        with distributed.local_main_process_first():
            training_method.prepare_data(training, device_config)
        training_digests = {example.digest for example in training} | read_training_digests(
            weights.file.parent
        )
        with (
            run.open_for_writing(run_config, training_digests)
            if distributed.is_main_process
            else nullcontext()
        ):
            distributed.barrier()
            _log.info(
                "Training %s from %s on %d images, validating on %d; batches of %d, %s on %d × %s",
                *(method, weights.name, len(training), len(validation)),
                *(batch_size, device_config.precision, distributed.size, device_config.device.type),
            )
            state = Trainer(training_method, training, validation, run, device_config, distributed).fit()
    if not distributed.is_main_process:
        return None
    if state.best.mr <= state.validations[0].mr:
        _log.warning("No epoch exceeded the validation mR of the initial model.")
    return state.best


def _load_splits(dataset: CaptionDataset, settings: TrainingSettings) -> tuple[list[Example], list[Example]]:
    """Return the training examples, with caption noise and without validation images, and the validation sample."""
    training, validation = dataset.get_split("train"), dataset.get_split("val")
    validation_digests = {example.digest for example in validation}
    deduplicated = [example for example in training if example.digest not in validation_digests]
    if not deduplicated:
        raise DataError("Every training image is a copy of a validation image.")
    if duplicate_count := len(training) - len(deduplicated):
        _log.warning("%d training images are copies of validation images and are skipped.", duplicate_count)
    validation = sorted(validation, key=lambda example: example.digest)[: settings.max_validation_images]
    return add_caption_noise(deduplicated, settings.noise, settings.noise_seed), validation


def _hash_splits(*splits: list[Example]) -> str:
    digest = hashlib.sha256()
    for split_index, examples in enumerate(splits):
        for example in examples:
            digest.update(json.dumps([split_index, example.digest, example.captions]).encode())
    return digest.hexdigest()
