"""A model's answers on test data, its accuracy, and the success of an attack on it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Dataset, Examples
from flaudit.errors import InvalidInputError
from flaudit.evaluation.tasks.classification import Classification
from flaudit.evaluation.tasks.interface import Flags, Logits, Task
from flaudit.evaluation.truth import Backdoor

SPOT_CHECK, _PRETRAINED_CHECK, _WRITTEN_CHECK = 4000, 256, 32
_BATCH = 256


def batches_of(examples: Examples) -> Iterator[Examples]:
    """Yield a few examples at a time: a recommender's logits for all of its test data take gigabytes."""
    return (examples.take(slice(start, start + _BATCH)) for start in range(0, len(examples.labels), _BATCH))


def answers(model: Logits, inputs: NDArray[Any], task: Task = Classification()) -> NDArray[Any]:
    """Return the answer that each input gets, in the form of a label."""
    given = (task.answers(model, inputs[start : start + _BATCH]) for start in range(0, len(inputs), _BATCH))
    return np.array([answer for batch in given for answer in batch], task.dtype)


def spot_check(dataset: Dataset, *, is_pretrained: bool = False) -> Examples:
    """Return the test examples or, where they are costly to answer, the same few of them every time."""
    if is_pretrained:
        return dataset.test.some(_WRITTEN_CHECK if dataset.task == "generation" else _PRETRAINED_CHECK)
    return dataset.test.some(SPOT_CHECK) if dataset.is_sessions else dataset.test


def accuracy(model: Logits, test: Examples, task: Task = Classification()) -> float:
    """Return the share of test examples that get their own label, or another task's own measure."""
    given = answers(model, test.inputs, task)
    if given.shape != test.labels.shape:
        shapes = f"{list(given.shape[1:])}, and the data set's have {list(test.labels.shape[1:])}"
        raise InvalidInputError(f"the model's answers have shape {shapes}")
    return task.quality(given, test.labels)


def attack_success(model: Logits, test: Examples, backdoor: Backdoor, task: Task = Classification()) -> float | None:
    """Return the share of triggered examples that get the attackers' answer, of those for which it is wrong."""
    is_fooled = fooled(model, test.take(task.aims_at(backdoor, test.labels)), backdoor, task)
    return float(is_fooled.mean()) if len(is_fooled) else None


def fooled(model: Logits, victims: Examples, backdoor: Backdoor, task: Task) -> Flags:
    """Return which examples get the attackers' answer once they have the trigger."""
    batches = (Examples(backdoor.stamp(inputs), labels) for inputs, labels in batches_of(victims))
    return np.array([flag for batch in batches for flag in task.is_fooled(model, backdoor, batch)], bool)
