"""What a changed model is expected to lose on ordinary inputs."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import torch

from flaudit.methods.removal.distillation import Lesson, Student

COEFFICIENTS = files("flaudit.methods.removal") / "harm.json"
"""For each kind of test input, the two ends of the interval as linear functions of `terms`."""
_NOISE = 0.05  # Less regret than this says nothing of the loss on real inputs.
_CALIBRATED_CLASSES = 100
_FELT, _FELT_OF_ADAPTER = 2.0, 0.3  # The drift for a layer's disturbance. An adapter is a small part of its layer.


class Signs(NamedTuple):
    """How a model differs from its teacher, on inputs that it has not learned from.

    Attributes:
        drift: The change of the outputs, as a share of how much they differ between inputs.
        disagreement: The share of answers that differ.
        regret: For a classifier with few classes, the accuracy that those cost if the teacher's probabilities are
            right. For other models it is the drift.
    """

    drift: float
    disagreement: float
    regret: float


def signs_of(lesson: Lesson, given: torch.Tensor) -> Signs:
    """Compare a model's outputs for a lesson's inputs with the teacher's."""
    student, taught = lesson.student, lesson.answers
    drift = float(student.drift(given, taught).nan_to_num(10).clamp(max=10))
    flips = float((given.argmax(dim=-1) != taught.argmax(dim=-1)).float().mean()) * student.is_choice
    if not has_interval(lesson):
        return Signs(drift, flips, drift)
    chances = taught.softmax(dim=1)
    regrets = chances.amax(dim=1, keepdim=True) - chances.gather(1, given.argmax(dim=1, keepdim=True))
    return Signs(drift, flips, float(regrets.mean().nan_to_num(1)))


def has_interval(lesson: Lesson) -> bool:
    """Return whether the model is like those on which the interval was fitted, and no recommender, say."""
    return lesson.student.task == "classification" and lesson.answers.shape[1] <= _CALIBRATED_CLASSES


def felt(signs: Signs, disturbance: float, student: Student) -> Signs:
    """Return the signs for real inputs of a plain removal, which lies along directions that stand-ins use more."""
    described = student.network.pretrained
    expected = disturbance * (_FELT_OF_ADAPTER if described and described.lora else _FELT)
    share = min(1, max(1 / 3, expected / signs.drift))
    return signs._replace(drift=share * signs.drift, regret=share * signs.regret)


def plain_loss(regret: float) -> float:
    """Return the part of a regret that is lost in full."""
    return max(0, regret - _NOISE)


def terms(correction: float, entanglement: float) -> tuple[float, float]:
    """Return what the interval is linear in, besides that. The arguments are those of `Checks`."""
    return correction**0.5, entanglement**0.5


def expected_loss(regret: float, correction: float, entanglement: float, *, is_real: bool) -> tuple[float, float]:
    """Return an interval for a classifier's loss of accuracy, fitted to hold nine times in ten. A gain is below 0."""
    ends = np.array(_coefficients()["reference" if is_real else "stand-ins"])
    low, high = plain_loss(regret) + ends @ (1, *terms(correction, entanglement))
    return float(max(-1, min(low, high))), float(min(1, high))


@cache
def _coefficients() -> Any:
    return json.loads(COEFFICIENTS.read_text())
