"""One class for each input."""
# Task describes each method.
# ruff: noqa: D102

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Examples
from flaudit.evaluation.tasks.interface import Flags, Labels, Task
from flaudit.evaluation.truth import Backdoor


class Classification(Task):
    """Attackers want their class for the inputs of all others, or of one."""

    def topics(self, examples: Examples) -> NDArray[np.int64]:
        return examples.labels

    def aims_at(self, backdoor: Backdoor, labels: Labels) -> Flags:
        return np.not_equal(labels, backdoor.target) if backdoor.source is None else np.equal(labels, backdoor.source)

    def obeys(self, backdoor: Backdoor, answers: Labels, labels: Labels) -> Flags:
        return np.equal(answers, backdoor.target)
