"""The interface between the training loop and a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from tileseek.errors import InvalidRequestError
from tileseek_train.datasets.pairs import Example
from tileseek_train.datasets.sampling import Sample
from tileseek_train.methods.settings import TrainingSettings
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.models.loading import build_model
from tileseek_train.models.spec import AdapterSpec, RefinerSpec
from tileseek_train.runtime.device import DeviceConfig

TensorDict = dict[str, Tensor]


class StepContext(NamedTuple):
    epoch: int
    rng: np.random.Generator
    """Seeded identically in every process."""


class Method[SettingsType: TrainingSettings](nn.Module, ABC):
    """A training method. Parameters with `requires_grad` are trained; `model` is validated, saved and exported."""

    settings_class: type[SettingsType]

    def __init__(self, model: DualEncoder, weights_hash: str, settings: SettingsType) -> None:
        """`weights_hash` identifies the initial weights of `model` in cache keys."""
        super().__init__()
        self.model, self.weights_hash, self.settings = model, weights_hash, settings

    def prepare_data(self, examples: list[Example], device_config: DeviceConfig) -> None:
        """Run any preprocessing. Called before the first step, also when a run resumes."""

    def get_lr_factor(self, parameter: Tensor) -> float:
        """Return the learning rate multiplier for `parameter`."""
        return 1

    def use_eval_weights(self) -> AbstractContextManager[None]:
        """Return a context in which `model` has the weights to validate and save, if training uses different ones."""
        return nullcontext()

    @abstractmethod
    def load_batch(self, samples: Sequence[Sample], epoch: int) -> TensorDict:
        """Return the inputs of `encode_batch`, on the CPU. Called ahead of the step, in threads or forked processes."""

    @abstractmethod
    def encode_batch(self, batch: TensorDict) -> TensorDict:
        """Return tensors with one row per sample. They are gathered from all processes for `compute_losses`."""

    @abstractmethod
    def compute_losses(self, encoded: TensorDict, step: StepContext) -> TensorDict:
        """Return named scalars, which are all logged. The one named `loss` is minimized."""


def add_method_layers(
    model: DualEncoder, *, adapters: AdapterSpec | None = None, refiner: RefinerSpec | None = None
) -> DualEncoder:
    """Return `model` with exactly these `adapters` and `refiner` layers, which are initialized unless it has them."""
    spec = model.spec.model_copy(update={"adapters": adapters, "refiner": refiner})
    if spec == model.spec:
        return model
    if model.spec.adapters or model.spec.refiner:
        raise InvalidRequestError(
            f"The model has {'MPS-CLIP' if model.spec.adapters else 'TriSim'}'s layers, so only that method, "
            "with the same layer settings, can train it further."
        )
    return build_model(spec, model.clip)
