"""Accuracy and attack success over the rounds."""

from functools import partial
from typing import NamedTuple

import numpy as np

from flaudit.datasets import Examples
from flaudit.evaluation.encoding import as_taken
from flaudit.evaluation.performance import accuracy, attack_success
from flaudit.evaluation.tasks import Classification
from flaudit.evaluation.truth import Backdoor
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.support.progress import tracked

MAX_EXAMPLES, _MAX_MODELS = 2000, 200


class Curve(NamedTuple):
    """Shares between 0 and 1, one for each round. Without a known trigger, success is None."""

    rounds: list[int]
    accuracy: list[float]
    success: list[float | None]


def evenly_spaced(log: RoundLog, most: int) -> list[int]:
    """Return the rounds of up to so many stored models, from the first to the last."""
    stored = log.checkpoints
    return [stored[round(at)] for at in np.linspace(0, len(stored) - 1, min(len(stored), most))]


def training_curve(log: RoundLog, test: Examples, backdoor: Backdoor | None, factory: str | None = None) -> Curve:
    """Test up to 200 evenly spaced models, on a fixed random choice of up to 2,000 examples."""
    network, curve = Network(log, factory), Curve(evenly_spaced(log, _MAX_MODELS), [], [])
    some, task = as_taken(test.some(MAX_EXAMPLES), log.run, "the test data"), Classification(run=log.run)
    for number in tracked(curve.rounds, "testing models", len(curve.rounds)):
        model = partial(network.evaluate, log.model(number))
        curve.accuracy.append(accuracy(model, some, task))
        curve.success.append(attack_success(model, some, backdoor, task) if backdoor else None)
    return curve
