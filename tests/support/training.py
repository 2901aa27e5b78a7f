"""Helpers shared by the training tests."""

import json
import sys

from safetensors.torch import load_file

from tileseek_train.loop.optimizer import Optimizer
from tileseek_train.models.loading import load_model
from tileseek_train.models.weights import resolve_weights

TILESEEK = [sys.executable, "-m", "tileseek_service"]
TILESEEK_WITHOUT_TORCH = [
    sys.executable,
    "-c",
    "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('tileseek_service', run_name='__main__')",
]


def load_run_model(run):
    return load_model(resolve_weights(str(run)))


def read_weights(run):
    return load_file(run / "model.safetensors")


def read_history(run):
    return json.loads((run / "history.json").read_text())["validations"]


def interrupt_optimizer_steps(monkeypatch, call_numbers):
    """Make `Optimizer.step` raise `KeyboardInterrupt` at the 1-based `call_numbers`. Return a list of its calls."""
    step, calls = Optimizer.step, []

    def step_or_interrupt(self, *arguments):
        calls.append(None)
        if len(calls) in call_numbers:
            raise KeyboardInterrupt
        step(self, *arguments)

    monkeypatch.setattr(Optimizer, "step", step_or_interrupt)
    return calls
