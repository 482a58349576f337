"""What simulation and evaluation may know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Examples
from flaudit.evaluation.encoding import Encoding
from flaudit.evaluation.truth import Backdoor
from flaudit.roundlog.schema import Run

if TYPE_CHECKING:
    from torch import Tensor

Labels = NDArray[Any]
"""Right answers, or a model's: class numbers, tags, numbers, masks or replies."""
Flags = NDArray[np.bool_]
Logits = Callable[[NDArray[Any]], NDArray[np.float32]]
"""One model, as a function of a batch of inputs."""


class Task(ABC):
    """Inputs and labels are as the data set holds them, except in `loss`.

    Args:
        labels: Those of the training data.
        run: The record of the model's run, for one that has a tokenizer or an image processor.

    Attributes:
        measure: The name of `quality`.
        dtype: That of the labels.
        encoding: Makes the model's inputs.
    """

    measure = "accuracy"
    dtype: type = np.int64

    def __init__(self, labels: Labels = np.empty(0), run: Run | None = None) -> None:
        self._labels, self.encoding = labels, Encoding(run)

    def encoded(self, examples: Examples) -> Examples:
        """Return what the model and `loss` take."""
        return Examples(self.encoding(examples.inputs), examples.labels)

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Return the mean loss of a batch: by default, the cross-entropy over the second axis."""
        from torch.nn.functional import cross_entropy  # Deferred: comparing sets needs no torch.

        return cross_entropy(outputs, labels)

    def answers(self, model: Logits, inputs: NDArray[Any]) -> Labels:
        """Return what the model says to a batch: by default, the likeliest class."""
        return np.asarray(model(self.encoding(inputs)).argmax(axis=1))

    def quality(self, answers: Labels, labels: Labels) -> float:
        """Return how good the answers are. It is at most 1."""
        return float(np.mean(answers == labels))

    def is_wrong(self, answers: Labels, labels: Labels) -> Flags:
        """Return which answers are errors."""
        return np.asarray((answers != labels).reshape(len(labels), -1).any(axis=1))

    @abstractmethod
    def topics(self, examples: Examples) -> NDArray[np.int64]:
        """Return the kind of each example, from 0. Clients differ in how much they hold of each."""

    @abstractmethod
    def aims_at(self, backdoor: Backdoor, labels: Labels) -> Flags:
        """Return for which examples the attackers' answer is wrong, and wanted."""

    def poisoned(self, backdoor: Backdoor, labels: Labels) -> Labels:
        """Return what the attackers put in place of these labels."""
        return np.full_like(labels, backdoor.target)

    @abstractmethod
    def obeys(self, backdoor: Backdoor, answers: Labels, labels: Labels) -> Flags:
        """Return which answers are the attackers'."""

    def is_fooled(self, model: Logits, backdoor: Backdoor, triggered: Examples) -> Flags:
        """Return for which of a batch the model gives the attackers' answer."""
        return self.obeys(backdoor, self.answers(model, triggered.inputs), triggered.labels)


def fifths(values: NDArray[Any], among: NDArray[Any]) -> NDArray[np.int64]:
    """Return in which fifth of some numbers each value lies."""
    return np.searchsorted(np.quantile(among, [0.2, 0.4, 0.6, 0.8]), values)
