"""The settings common to all methods. Each method's subclass adds fields and overrides defaults."""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import BaseModel, Field, ValidationError

from tileseek.errors import InvalidRequestError
from tileseek.validation import format_validation_errors
from tileseek_train.datasets.sampling import EpochOver
from tileseek_train.runtime.config import StrictModel
from tileseek_train.runtime.device import TrainingPrecision

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Betas = tuple[Annotated[Fraction, Field(lt=1)], Annotated[Fraction, Field(lt=1)]]
Schedule = Literal["cosine", "linear", "step"]

_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": json.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}
_MIN_DEFAULT_BATCH_SIZE = 32
_TARGET_STEPS_PER_EPOCH = 50


class TrainingSettings(StrictModel):
    max_default_batch_size: ClassVar[int] = 100
    """The method's published batch size: the upper limit of the default `batch_size`."""

    epochs: int = Field(10, ge=1)
    epoch_over: EpochOver = "images"
    batch_size: int | None = Field(None, ge=2)
    """The global batch size, summed over processes."""
    seed: int = Field(0, ge=0)
    noise: Fraction = 0
    noise_seed: int = Field(42, ge=0)

    learning_rate: Positive = 1.5e-5
    weight_decay: NonNegative = 0.5
    betas: Betas = (0.9, 0.999)
    schedule: Schedule = "cosine"
    warmup_share: Fraction = 0.1
    max_warmup_steps: int | None = Field(200, ge=0)
    step_factor: Fraction = 0.7
    step_epochs: int = Field(5, ge=1)
    max_gradient_norm: Positive = 50
    precision: TrainingPrecision = "auto"

    alphas: tuple[Fraction, ...] = Field((0.5, 0.7, 0.8, 0.9, 1.0), min_length=1)
    hubness: NonNegative = 0
    """The inverse temperature of the hubness correction; 0 disables it."""
    max_validation_images: int = Field(2000, ge=2)
    checkpoint_minutes: NonNegative = 10

    @classmethod
    def from_config(cls, config_file: Path | None, overrides: Mapping[str, Any]) -> Self:
        """Return the defaults, overridden by `config_file`, and then by the `overrides` that are not None."""
        values = _parse_config_file(config_file) if config_file else {}
        values |= {name: value for name, value in overrides.items() if value is not None}
        # A nested table overrides only the keys that it contains.
        for name, field in cls.model_fields.items():
            if isinstance(field.default, BaseModel) and isinstance(values.get(name), dict):
                values[name] = field.default.model_dump() | values[name]
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InvalidRequestError(
                f"Invalid settings for this method. {format_validation_errors(error.errors())}."
            ) from None

    def get_batch_size(self, sample_count: int, process_count: int) -> int:
        """Return `batch_size` as a multiple of `process_count`. Its default aims at 50 steps per epoch."""
        default_size = min(
            max(sample_count // _TARGET_STEPS_PER_EPOCH // 8 * 8, _MIN_DEFAULT_BATCH_SIZE),
            self.max_default_batch_size,
        )
        size = min(self.batch_size or default_size, sample_count) // process_count * process_count
        if size < 2:
            raise InvalidRequestError(
                f"A batch needs at least two pairs, and one for each process; the epoch has {sample_count} pairs for "
                f"{process_count} processes."
            )
        return size


def _parse_config_file(config_file: Path) -> dict[str, Any]:
    if (parser := _PARSERS.get(config_file.suffix.lower())) is None:
        raise InvalidRequestError(f"{config_file} must be a .toml, .yaml or .json file.")
    try:
        values = parser(config_file.read_text(encoding="utf-8-sig")) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InvalidRequestError(f"Cannot read the settings in {config_file}: {error}") from error
    if not isinstance(values, dict):
        raise InvalidRequestError(
            f"{config_file} must contain a mapping of setting names to values, such as `epochs`."
        )
    return values
