"""A training run's directory: its configuration, history, checkpoint and best model."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from tileseek.errors import InvalidRequestError, TrainingError
from tileseek.files import delete_partials, delete_path, write_atomically
from tileseek_train.models.weights import SPEC_FILE, TRAINING_DIGESTS_FILE, WEIGHTS_FILE
from tileseek_train.runtime.config import StrictModel

FORMAT = 1
CONFIG_FILE = "run.json"
HISTORY_FILE = "history.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
TENSORBOARD_DIRECTORY = "tensorboard"

_LOCK_FILE = ".lock"


class RunConfig(StrictModel):
    """The contents of `run.json`. A run can only be resumed with equal values."""

    format: int = FORMAT
    method: str
    model: str
    """The SHA-256 of the initial weights."""
    data: str
    """A hash of the training and validation images with their captions."""
    settings: dict[str, Any]


class ValidationResult(StrictModel):
    epoch: int
    """0 is the model before training."""
    hubness: bool = False
    """Whether this entry re-validates the best epoch with hubness correction."""
    alpha: float
    recalls: dict[str, float]
    mr_by_alpha: dict[float, float]
    losses: dict[str, float]
    """The mean of each loss term over the epoch's steps."""

    @property
    def mr(self) -> float:
        return self.recalls["mr"]


class TrainerState(BaseModel):
    step: int = 0
    sums: dict[str, float] = {}
    """The sum of each loss term over the current epoch."""
    validations: list[ValidationResult] = []

    @property
    def best(self) -> ValidationResult:
        """The validation with the highest mR after training began; the earliest on a tie."""
        return max(self.validations[1:], key=lambda validation: validation.mr)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_usable(self, *, resume: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InvalidRequestError(f"{self.path} is a file; --out must be a directory.")
        if (self.path / CONFIG_FILE).is_file():
            if not resume:
                raise InvalidRequestError(
                    f"{self.path} is not empty: it contains a run. Continue it with --resume, or use another "
                    "--out directory."
                )
        elif any(
            path.name != _LOCK_FILE and not path.match(f".{CONFIG_FILE}.*") for path in self.path.glob("*")
        ):
            raise InvalidRequestError(
                f"{self.path} is not empty and contains no run; use another --out directory."
            )

    @contextmanager
    def open_for_writing(self, config: RunConfig, training_digests: Iterable[str]) -> Iterator[None]:
        """Lock the directory, check `config` against any existing run, and write `config` and `training_digests`."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise TrainingError(f"Another process is training in {self.path}.") from None
        with lock:
            self.check_config_matches(config)
            for name in (
                CONFIG_FILE,
                HISTORY_FILE,
                CHECKPOINT_FILE,
                TRAINING_DIGESTS_FILE,
                SPEC_FILE,
                WEIGHTS_FILE,
            ):
                delete_partials(self.path / name)
            self._write_text(CONFIG_FILE, config.model_dump_json(indent=2))
            self._write_text(TRAINING_DIGESTS_FILE, "\n".join(sorted(training_digests)))
            yield

    def save_state(self, state: TrainerState, tensors: dict[str, Tensor] | None) -> None:
        """Write the history and the checkpoint. `tensors=None` marks a finished run, and deletes the checkpoint."""
        if tensors:
            with write_atomically(self.path / CHECKPOINT_FILE) as temporary_path:
                save_file(
                    tensors, temporary_path, {"format": str(FORMAT), "position": state.model_dump_json()}
                )
        self._write_text(HISTORY_FILE, state.model_dump_json(indent=2, exclude={"sums"}))
        if not tensors:
            delete_path(self.path / CHECKPOINT_FILE)

    def load_state(self, total_steps: int) -> tuple[TrainerState, dict[str, Tensor]]:
        """Return the final state if `total_steps` are done, else the checkpoint's, else an initial state."""
        checkpoint, history = self.path / CHECKPOINT_FILE, self.path / HISTORY_FILE
        try:
            if (
                history.is_file()
                and (final_state := TrainerState.model_validate_json(history.read_bytes())).step
                == total_steps
            ):
                return final_state, {}
            if not checkpoint.is_file():
                return TrainerState(), {}
            with safe_open(checkpoint, "pt") as file:
                return TrainerState.model_validate_json(file.metadata()["position"]), load_file(checkpoint)
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise TrainingError(
                f"{CHECKPOINT_FILE} or {HISTORY_FILE} in {self.path} is corrupt ({error}). Delete both to restart "
                "the run from its first step."
            ) from error

    def check_config_matches(self, config: RunConfig) -> None:
        if not (self.path / CONFIG_FILE).is_file():
            return
        try:
            fields = json.loads((self.path / CONFIG_FILE).read_bytes())
            if fields["format"] != FORMAT:
                raise TrainingError(
                    f"{self.path} has format {fields['format']} and this tileseek resumes format {FORMAT}."
                )
            stored = RunConfig.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise TrainingError(
                f"{self.path / CONFIG_FILE} is not a valid run configuration: {error}"
            ) from error
        changes = [
            f"{name} is {getattr(config, name)}, expected {getattr(stored, name)}"
            for name in ("method", "model", "data")
            if getattr(stored, name) != getattr(config, name)
        ]
        changes = changes or [
            f"{name} is {value}, expected {stored.settings.get(name)}"
            for name, value in config.settings.items()
            if stored.settings.get(name) != value
        ]
        if changes:
            raise InvalidRequestError(
                f"Cannot resume {self.path}, because its {CONFIG_FILE} differs: {'; '.join(changes)}. Repeat the "
                "original command, or use another --out directory."
            )

    def _write_text(self, name: str, text: str) -> None:
        with write_atomically(self.path / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
