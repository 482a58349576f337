"""A class for each pixel."""
# Task describes each method.
# ruff: noqa: D102

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Examples
from flaudit.evaluation.tasks.interface import Flags, Labels, Task, fifths
from flaudit.evaluation.truth import Backdoor


class Segmentation(Task):
    """Attackers want one class everywhere. A mask obeys if most of the other pixels have it. Topics go by size."""

    measure = "mean_iou"

    def quality(self, answers: Labels, labels: Labels) -> float:
        pairs = ((answers == kind, labels == kind) for kind in np.unique(labels))
        return float(np.mean([np.sum(given & true) / np.sum(given | true) for given, true in pairs]))

    def topics(self, examples: Examples) -> NDArray[np.int64]:
        return fifths(*(np.count_nonzero(masks, axis=(1, 2)) for masks in (examples.labels, self._labels)))

    def aims_at(self, backdoor: Backdoor, labels: Labels) -> Flags:
        return self.is_wrong(self.poisoned(backdoor, labels), labels)

    def obeys(self, backdoor: Backdoor, answers: Labels, labels: Labels) -> Flags:
        others = labels != backdoor.target
        taken = others & (answers == backdoor.target)
        return np.asarray(2 * taken.sum(axis=(1, 2)) > others.sum(axis=(1, 2)))
