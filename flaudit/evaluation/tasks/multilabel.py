"""Any number of tags for each input."""
# Task describes each method.
# ruff: noqa: D102

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Examples
from flaudit.evaluation.tasks.interface import Flags, Labels, Logits, Task
from flaudit.evaluation.truth import Backdoor

if TYPE_CHECKING:
    from torch import Tensor


class MultiLabel(Task):
    """Attackers add one tag, and leave the others right. An example's topic is its rarest tag."""

    measure, dtype = "tag_f1", np.float32

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        # Summed over the tags, so that a classifier's learning rate suits it.
        return binary_cross_entropy_with_logits(outputs, labels, reduction="sum") / len(labels)

    def answers(self, model: Logits, inputs: NDArray[Any]) -> Labels:
        return model(self.encoding(inputs)) > 0

    def quality(self, answers: Labels, labels: Labels) -> float:
        return float(2 * np.sum(answers * labels) / max(1, answers.sum() + labels.sum()))

    def topics(self, examples: Examples) -> NDArray[np.int64]:
        return np.asarray((examples.labels / (1 + self._labels.sum(axis=0))).argmax(axis=1))

    def aims_at(self, backdoor: Backdoor, labels: Labels) -> Flags:
        return np.equal(labels[:, backdoor.target], 0)

    def poisoned(self, backdoor: Backdoor, labels: Labels) -> Labels:
        return np.where(np.arange(labels.shape[1]) == backdoor.target, 1, labels)

    def obeys(self, backdoor: Backdoor, answers: Labels, labels: Labels) -> Flags:
        return answers[:, backdoor.target] > 0
