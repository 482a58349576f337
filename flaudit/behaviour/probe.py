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
    """A question, ready to be put to any model in the log.

    Args:
        log: The log.
        network: Its architecture.
        samples: A batch of inputs. The question's numbers are their means.
        released: The round of the model under inquiry.
        claim: What the user says of the samples.

    Attributes:
        network: The architecture.
        task: As the claim or the log says, or else classification.
        behaviour: What that model did.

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
    ) -> None:
        self.network, self._log, self._round = network, log, released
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
    def released(self) -> torch.Tensor:
        """The released model's weights. They are not kept, since hundreds of questions may be asked at once."""
        return for_analysis(self._log.model(self._round))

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

    def gradient(self) -> Vector:
        """Return the gradient of the answer's log-odds.

        It is the mean of the released model's and an earlier one's, since an answer that is fully learned has none.
        """
        log, first = self._log, self._log.checkpoints[0]
        total = np.zeros(log.layout.size, np.float32)
        for number in (self._round, log.checkpoint_before(1 + first + 3 * (self._round - first) // 4)):
            weights = for_analysis(log.model(number)).detach().requires_grad_()
            log_odds = self.behaviour.log_odds(self.behaviour.bind(self.network, weights)()).mean()
            total += torch.autograd.grad(log_odds, weights)[0].nan_to_num_(0, 0, 0).mul_(0.5).numpy()
        return total

    def _moves(self, log: RoundLog, released: int) -> Iterator[torch.Tensor]:
        for before, change in some_changes(log, released):
            start = log.model(before)
            with np.errstate(over="ignore", invalid="ignore"):
                moved = start + change
            yield self.outputs(moved) - self.outputs(start)
