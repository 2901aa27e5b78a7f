import pytest

from tileseek_train.loop.optimizer import compute_learning_rate
from tileseek_train.methods.settings import TrainingSettings


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", {0: 0.5, 1: 1, 2: 1, 11: 0.5, 14: 0.25}),
        ("linear", {0: 0.5, 2: 1, 11: 0.5, 19: 1 / 18}),
        ("step", {0: 0.5, 9: 1, 10: 0.7, 19: 0.7}),
    ],
)
def test_schedules_match_manual_calculation(schedule, rates):
    settings = TrainingSettings(epochs=10, learning_rate=1, schedule=schedule)
    assert {step: compute_learning_rate(settings, step, 2) for step in rates} == pytest.approx(rates)
