"""Training steps, validation and checkpoints, independent of the method."""

import logging
import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from tensorboardX import SummaryWriter
from torch import Tensor, nn

from tileseek.encoders.hubness import Hubness
from tileseek_train.datasets.pairs import Example
from tileseek_train.datasets.sampling import EpochSampler, count_epoch_samples
from tileseek_train.evaluation.torch_towers import create_scorer
from tileseek_train.loop.data_loader import get_worker_count, prefetch_batches
from tileseek_train.loop.optimizer import Optimizer, compute_learning_rate
from tileseek_train.loop.run_directory import (
    TENSORBOARD_DIRECTORY,
    RunDirectory,
    TrainerState,
    ValidationResult,
)
from tileseek_train.methods.base import Method, StepContext, TensorDict
from tileseek_train.models.loading import load_run_weights, save_model
from tileseek_train.models.weights import WEIGHTS_FILE
from tileseek_train.runtime.device import DeviceConfig
from tileseek_train.runtime.distributed import DistributedContext
from tileseek_train.runtime.progress import create_progress_bar

_log = logging.getLogger(__name__)

_MAX_HUBNESS_IMAGES, _MAX_HUBNESS_CAPTIONS = 4096, 8192


class Objective(nn.Module):
    """Encodes this process's samples, gathers the results, and computes the global batch's losses in fp32."""

    def __init__(
        self, method: Method[Any], device_config: DeviceConfig, distributed: DistributedContext
    ) -> None:
        super().__init__()
        self.method, self._device_config, self._distributed = method, device_config, distributed

    def forward(self, batch: TensorDict, step: StepContext) -> TensorDict:
        with self._device_config.autocast():
            encoded = self.method.encode_batch(
                {name: value.to(self._device_config.device) for name, value in batch.items()}
            )
        return self.method.compute_losses(
            {name: self._distributed.gather_rows(value) for name, value in encoded.items()}, step
        )


class Trainer:
    def __init__(
        self,
        method: Method[Any],
        training: list[Example],
        validation: list[Example],
        run: RunDirectory,
        device_config: DeviceConfig,
        distributed: DistributedContext,
    ) -> None:
        self._method, self._settings = method, method.settings
        self._training, self._validation = training, validation
        self._run, self._device_config, self._distributed = run, device_config, distributed
        self._batch_size: int = self._settings.batch_size
        self._steps_per_epoch = count_epoch_samples(training, self._settings.epoch_over) // self._batch_size
        self._total_steps: int = self._steps_per_epoch * self._settings.epochs
        self._optimizer = Optimizer(method, device_config)
        self._objective: nn.Module = Objective(method, device_config, distributed)
        if distributed.size > 1:
            self._objective = nn.parallel.DistributedDataParallel(
                self._objective, find_unused_parameters=True
            )
        self._state, tensors = run.load_state(self._total_steps)
        self._optimizer.load_state(tensors)
        self._summary_writer: Any = None
        self._last_save_time = time.monotonic()

    def fit(self) -> TrainerState:
        """Train from the stored state to the last step, and return the final state."""
        state = self._state
        if state.step == self._total_steps:
            _log.info("%s has already finished.", self._run.path)
            return state
        if state.step:
            _log.info("Resuming after step %d of %d", state.step, self._total_steps)
        with ExitStack() as stack:
            if self._distributed.is_main_process:
                purge_step = state.step + 1 if state.step else 0
                self._summary_writer = stack.enter_context(
                    SummaryWriter(str(self._run.path / TENSORBOARD_DIRECTORY), purge_step=purge_step)
                )
                if not state.validations:
                    self._validate_model(0)
            batches = stack.enter_context(closing(self._iter_batches()))
            for epoch in range(state.step // self._steps_per_epoch, self._settings.epochs):
                self._train_epoch(
                    epoch, islice(batches, self._steps_per_epoch - state.step % self._steps_per_epoch)
                )
                if self._distributed.is_main_process:
                    self._finish_epoch(epoch)
        self._distributed.barrier()
        return state

    def _train_epoch(self, epoch: int, batches: Iterable[TensorDict]) -> None:
        state, seed = self._state, self._settings.seed
        self._objective.train()
        description = f"Epoch {epoch + 1}/{self._settings.epochs}"
        with create_progress_bar(
            description, self._steps_per_epoch, "step", state.step % self._steps_per_epoch
        ) as bar:
            for batch in batches:
                rng = np.random.default_rng((seed, 0, state.step + 1))
                torch.manual_seed(int(rng.integers(2**62)) + self._distributed.rank)
                losses: dict[str, Tensor] = self._objective(batch, StepContext(epoch, rng))
                learning_rate = compute_learning_rate(self._settings, state.step, self._steps_per_epoch)
                self._optimizer.step(losses["loss"], learning_rate)

                values = {name: value.item() for name, value in losses.items()}
                state.step += 1
                state.sums = {name: state.sums.get(name, 0) + value for name, value in values.items()}
                bar.set_postfix(loss=values["loss"], refresh=False)
                bar.update()
                if self._distributed.is_main_process:
                    self._log_scalars("train", values | {"learning_rate": learning_rate})
                    is_checkpoint_due = (
                        time.monotonic() - self._last_save_time >= 60 * self._settings.checkpoint_minutes
                    )
                    if is_checkpoint_due and state.step % self._steps_per_epoch:
                        self._save_checkpoint()

    def _iter_batches(self) -> Generator[TensorDict]:
        """Yield this process's slice of each remaining batch."""
        local_batch_size, settings = self._batch_size // self._distributed.size, self._settings
        get_sampler = lru_cache(2)(partial(EpochSampler, self._training, settings.epoch_over, settings.seed))

        def load_batch(step: int) -> TensorDict:
            epoch, step = divmod(step, self._steps_per_epoch)
            start = step * self._batch_size + self._distributed.rank * local_batch_size
            return self._method.load_batch(
                get_sampler(epoch).get_samples(start, start + local_batch_size), epoch
            )

        steps = range(self._state.step, self._total_steps)
        worker_count = get_worker_count(self._device_config, self._distributed)
        return prefetch_batches(
            load_batch, steps, worker_count, self._batch_size * 3 * self._method.model.image_size**2
        )

    def _finish_epoch(self, epoch: int) -> None:
        with self._method.use_eval_weights():
            self._save_model_if_best(self._validate_model(epoch + 1))
        if self._settings.hubness and self._state.step == self._total_steps:
            self._correct_hubness()
        self._save_checkpoint()

    def _save_model_if_best(self, validation: ValidationResult) -> None:
        if validation is self._state.best:
            model = self._method.model
            model.spec = model.spec.model_copy(update={"alpha": validation.alpha})
            save_model(model, self._run.path)

    def _correct_hubness(self) -> None:
        model, rng = self._method.model, np.random.default_rng(self._settings.seed)
        load_run_weights(model, self._run.path / WEIGHTS_FILE)
        images = [
            self._training[index] for index in rng.permutation(len(self._training))[:_MAX_HUBNESS_IMAGES]
        ]
        captions = sorted({caption for example in images for caption in example.captions})
        captions = [captions[index] for index in rng.permutation(len(captions))[:_MAX_HUBNESS_CAPTIONS]]
        image_vectors, text_vectors, _ = create_scorer(model, self._device_config).encode_global_vectors(
            images, captions
        )
        model.hubness = Hubness.fit(image_vectors, text_vectors, self._settings.hubness)
        self._save_model_if_best(self._validate_model(self._state.best.epoch))

    def _validate_model(self, epoch: int) -> ValidationResult:
        results = create_scorer(self._method.model, self._device_config).compute_recalls(
            self._validation, self._settings.alphas
        )
        alpha = max(results, key=lambda alpha: (results[alpha].mr, alpha))
        validation = ValidationResult(
            epoch=epoch,
            hubness=self._method.model.hubness is not None,
            alpha=alpha,
            recalls=results[alpha].as_dict(),
            mr_by_alpha={alpha: recalls.mr for alpha, recalls in results.items()},
            losses={name: total / self._steps_per_epoch for name, total in self._state.sums.items()},
        )
        self._state.validations.append(validation)
        self._state.sums = {}
        self._log_scalars("validation", validation.recalls | {"alpha": alpha})
        prefix = f"Epoch {epoch} with hubness correction:" if validation.hubness else "Before training:"
        if validation.losses:
            prefix = f"Epoch {epoch}: loss {validation.losses['loss']:.4g},"
        _log.info("%s validation mR %.2f at α = %g", prefix, validation.mr, alpha)
        return validation

    def _log_scalars(self, group: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._summary_writer.add_scalar(f"{group}/{name}", value, self._state.step)

    def _save_checkpoint(self) -> None:
        self._summary_writer.flush()
        finished = self._state.step == self._total_steps
        self._run.save_state(self._state, None if finished else self._optimizer.get_state())
        self._last_save_time = time.monotonic()
