"""AdamW with its schedule, loss scaling and gradient clipping."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from tileseek.errors import TrainingError
from tileseek_train.methods.base import Method
from tileseek_train.methods.settings import TrainingSettings
from tileseek_train.runtime.device import DeviceConfig


def compute_learning_rate(settings: TrainingSettings, step: int, steps_per_epoch: int) -> float:
    total_steps = settings.epochs * steps_per_epoch
    warmup_steps = round(settings.warmup_share * total_steps)
    if settings.max_warmup_steps is not None:
        warmup_steps = min(warmup_steps, settings.max_warmup_steps)
    if step < warmup_steps:
        return settings.learning_rate * (step + 1) / warmup_steps
    decay_fraction = (step - warmup_steps) / (total_steps - warmup_steps)
    factors = {
        "cosine": (1 + math.cos(math.pi * decay_fraction)) / 2,
        "linear": 1 - decay_fraction,
        "step": settings.step_factor ** (step // steps_per_epoch // settings.step_epochs),
    }
    return settings.learning_rate * factors[settings.schedule]


class Optimizer:
    def __init__(self, method: Method[Any], device_config: DeviceConfig) -> None:
        settings: TrainingSettings = method.settings
        self._parameters = {
            name: parameter for name, parameter in method.named_parameters() if parameter.requires_grad
        }
        self._max_norm = settings.max_gradient_norm
        parameter_groups = defaultdict(list)
        for parameter in self._parameters.values():
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            parameter_groups[decay, method.get_lr_factor(parameter)].append(parameter)
        groups = [
            {"params": parameters, "weight_decay": decay, "factor": factor}
            for (decay, factor), parameters in parameter_groups.items()
        ]
        self._adam = torch.optim.AdamW(groups, betas=settings.betas, fused=True)
        self._scaler = torch.amp.GradScaler(
            device_config.device.type, enabled=device_config.precision == "fp16"
        )

    def step(self, loss: Tensor, learning_rate: float) -> None:
        _check_finite(loss, "loss")
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.unscale_(self._adam)
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        # With fp16, occasional overflows are expected, and the scaler skips those steps.
        if not self._scaler.is_enabled():
            _check_finite(norm, "gradient")
        if norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), self._max_norm, norm)
        for group in self._adam.param_groups:
            group["lr"] = learning_rate * group["factor"]
        self._scaler.step(self._adam)
        self._scaler.update()
        self._adam.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        """Return the trainable weights and the AdamW and loss scaler state, keyed by `<kind>/<name>`."""
        tensors = {f"scaler/{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}
        for name, parameter in self._parameters.items():
            tensors[f"weights/{name}"] = parameter.detach()
            tensors |= {f"{key}/{name}": value for key, value in self._adam.state.get(parameter, {}).items()}
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        scaler = {}
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if kind == "scaler":
                scaler[name] = value.item()
            elif kind == "weights":
                self._parameters[name].detach().copy_(value)
            else:
                parameter = self._parameters[name]
                self._adam.state[parameter][kind] = value.to(parameter.device, copy=True)
        if scaler:
            self._scaler.load_state_dict(scaler)


def _check_finite(value: Tensor, name: str) -> None:
    if not value.isfinite():
        raise TrainingError(
            f"Training stopped because the {name} is {value.item()}, which is not a finite number. The best "
            "model of the completed epochs, if any, is kept. Start a new run with a lower learning_rate, or with "
            'precision = "fp32".'
        )
