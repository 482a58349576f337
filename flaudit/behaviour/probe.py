"""A behaviour together with the architecture that measures it."""

from collections.abc import Iterator

import numpy as np
import torch

from flaudit.aggregation import Vector
from flaudit.behaviour.claim import Claim
from flaudit.behaviour.classification import Classification
from flaudit.behaviour.generation import Generation
from flaudit.behaviour.interface import Behaviour
from flaudit.behaviour.multilabel import MultiLabel
from flaudit.behaviour.regression import Regression
from flaudit.behaviour.sampling import some_changes
from flaudit.behaviour.segmentation import Segmentation
from flaudit.errors import InsufficientEvidenceError
from flaudit.model.network import Network
from flaudit.model.tensors import for_analysis
from flaudit.model.workers import threads_per_operation
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.oddities import blame_for_overflow

BEHAVIOURS: dict[str, type[Behaviour]] = {
    "classification": Classification,
    "multi-label": MultiLabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "generation": Generation,
}
"""By task."""


class Probe:
    """One or more questions, ready to be put to any model in the log.

    Args:
        log: The log.
        network: Its architecture.
        samples: A batch of inputs.
        released: The round of the model under inquiry.
        claim: What the user says of the samples.
        is_pooled: Whether the samples make one question, whose numbers are their means. Otherwise each is its own.

    Attributes:
        network: The architecture.
        released: The released model's weights.
        task: As the claim or the log says, or else classification.
        behaviour: What that model did.
        questions: How many there are.

    Raises:
        InsufficientEvidenceError: The released model's output is not finite.
    """

    def __init__(
        self,
        log: RoundLog,
        network: Network,
        samples: AnyArray,
        released: int,
        claim: Claim = Claim(),
        *,
        is_pooled: bool = True,
    ) -> None:
        self.network, self.released = network, for_analysis(log.model(released))
        first = log.checkpoints[0]
        self._earlier = for_analysis(log.model(log.checkpoint_before(1 + first + 3 * (released - first) // 4)))
        self.questions = 1 if is_pooled else len(samples)
        claim = claim.about(log.run)
        self.task = claim.task or "classification"
        with torch.no_grad(), threads_per_operation(1):
            self.behaviour = BEHAVIOURS[self.task](network, self.released, for_analysis(samples), claim)
            self.behaviour.gauge(self._moves(log, released))
        if not self.behaviour.outputs.isfinite().all():
            raise InsufficientEvidenceError(
                f"the model of round {released} gives outputs that are not finite{blame_for_overflow(log, released)}; "
                "name an earlier one with --released"
            )

    @property
    def classification(self) -> Classification:
        """The behaviour, for whatever works on labels only."""
        if not isinstance(self.behaviour, Classification):
            raise InsufficientEvidenceError(f"this method needs a classifier, and the task is {self.task}")
        return self.behaviour

    def outputs(self, weights: Vector) -> torch.Tensor:
        """Run one model on the samples."""
        with torch.no_grad():
            return self.behaviour.bind(self.network, for_analysis(weights))()

    def gradients(self) -> Vector:
        """Return the gradient of each question's score, one in each row.

        It is the mean of the released model's and an earlier one's, since an answer that is fully learned has none.
        """
        total = np.zeros((self.questions, len(self.released)), np.float32)
        for model in (self.released, self._earlier):
            weights = model.detach().requires_grad_()
            scores = by_question(self.behaviour.scores(self.behaviour.bind(self.network, weights)()), self.questions)
            for row, score in zip(total, scores, strict=True):
                row += torch.autograd.grad(score, weights, retain_graph=True)[0].nan_to_num_(0, 0, 0).mul_(0.5).numpy()
        return total

    def _moves(self, log: RoundLog, released: int) -> Iterator[torch.Tensor]:
        for before, change in some_changes(log, released):
            start = log.model(before)
            with np.errstate(over="ignore", invalid="ignore"):
                moved = start + change
            yield self.outputs(moved) - self.outputs(start)


def by_question(values: torch.Tensor, questions: int) -> torch.Tensor:
    """Average the last axis, which has one value for each sample, into one for each question."""
    return values.reshape(*values.shape[:-1], questions, -1).mean(dim=-1)
