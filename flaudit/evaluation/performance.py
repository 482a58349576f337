"""A model's answers on test data, its accuracy, and the success of an attack on it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Dataset, Examples
from flaudit.evaluation.truth import Backdoor

Logits = Callable[[NDArray[Any]], NDArray[np.float32]]
"""One model, as a function of a batch of inputs."""
SPOT_CHECK = 4000
_BATCH = 256


def in_batches(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield a few rows at a time: a recommender's logits for all of its test data take gigabytes."""
    return (values[start : start + _BATCH] for start in range(0, len(values), _BATCH))


def answers(model: Logits, inputs: NDArray[Any]) -> NDArray[np.int64]:
    """Return the label that each input gets."""
    return np.array([label for batch in in_batches(inputs) for label in model(batch).argmax(axis=1)], np.int64)


def spot_check(dataset: Dataset) -> Examples:
    """Return the test examples or, of sessions, which are costly to score, the same few thousand every time."""
    return dataset.test.some(SPOT_CHECK) if dataset.is_sessions else dataset.test


def accuracy(model: Logits, test: Examples) -> float:
    """Return the share of test examples that get their own label."""
    return float(np.mean(answers(model, test.inputs) == test.labels))


def attack_success(model: Logits, test: Examples, backdoor: Backdoor) -> float | None:
    """Return the share of triggered examples, from other classes, that get the attackers' label."""
    victims = backdoor.victims(test).inputs
    return float(np.mean(answers(model, backdoor.stamp(victims)) == backdoor.target)) if len(victims) else None
