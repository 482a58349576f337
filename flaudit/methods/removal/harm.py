"""What a changed model is expected to lose on ordinary inputs."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import torch

from flaudit.methods.removal.distillation import Lesson

COEFFICIENTS = files("flaudit.methods.removal") / "harm.json"
"""For each kind of test input, the two ends of the interval as linear functions of `Signs.terms`."""
_APART, _FEW = 0.04, 0.02


class Signs(NamedTuple):
    """How a model differs from its teacher, on inputs that it has not learned from.

    Attributes:
        drift: The change of the outputs, as a share of how much they differ between inputs.
        disagreement: The share of answers that differ.
        correction: The share of answers in which the teacher differs from the released model.
    """

    drift: float
    disagreement: float
    correction: float

    def terms(self, overlap: float) -> tuple[float, float, float]:
        """Return what the interval is linear in.

        Real inputs feel less of the drift where the attack keeps off the usual directions, or few answers change.
        """
        felt = np.fmin(overlap / _APART, self.disagreement / _FEW)
        return self.drift * float(np.clip(felt, 0.5, 1)), self.disagreement, self.correction

    def expected_loss(self, overlap: float, *, is_real: bool) -> tuple[float, float]:
        """Return an interval that holds a classifier's loss of accuracy nine times in ten. A gain is below 0."""
        low, high = np.array(_coefficients()["reference" if is_real else "stand-ins"]) @ (1, *self.terms(overlap))
        return float(max(-1, min(low, high))), float(min(1, high))


def signs_of(lesson: Lesson, given: torch.Tensor, released: torch.Tensor) -> Signs:
    """Compare a model's outputs for a lesson's inputs with the teacher's, and those with the released model's."""
    taught, is_choice = lesson.answers, lesson.student.is_choice
    drift = lesson.student.drift(given, taught)
    flips = ((other.argmax(dim=-1) != taught.argmax(dim=-1)).float().mean() for other in (given, released))
    return Signs(float(drift.nan_to_num(10).clamp(max=10)), *(float(share) * is_choice for share in flips))


@cache
def _coefficients() -> Any:
    return json.loads(COEFFICIENTS.read_text())
