"""What the scan and the default method may know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from flaudit.behaviour.claim import Claim
from flaudit.model.network import Network
from flaudit.roundlog.schema import Run


class Behaviour(ABC):
    """The released model's answers to some inputs, as numbers that any other weights give too.

    It keeps no network, so that it can be sent to a worker.

    Args:
        network: The architecture.
        released: The weights of the model under inquiry.
        inputs: A batch.
        claim: What the user says of them, for the tasks that need it.

    Attributes:
        inputs: The batch.
        outputs: What the released model gives for it.
    """

    def __init__(self, network: Network, released: torch.Tensor, inputs: torch.Tensor, claim: Claim = Claim()) -> None:
        self.inputs = inputs
        self.outputs = self.bind(network, released)()

    def bind(self, network: Network, weights: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a function that gives the outputs for whatever `weights` then holds, differentiably."""
        return partial(network.bound_to(weights), self.inputs)

    def gauge(self, moves: Iterable[torch.Tensor]) -> None:  # noqa: B027
        """Set the scores' unit from how some of the log's changes move the outputs. Logits need none."""

    @abstractmethod
    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return, for each input, how far the answer under inquiry leads the average other answer, in logits."""

    def log_odds(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return, for each input, how far that answer leads all the others together. It is given above about 0."""
        return self.scores(outputs)

    def is_given(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return, for each input, whether these outputs give the answer under inquiry."""
        return self.log_odds(outputs) > 0

    @abstractmethod
    def compare(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the cosine, the distance and the divergence from the released outputs, with shape (3, inputs)."""

    @abstractmethod
    def answers(self, run: Run) -> Iterator[dict[str, Any]]:
        """Yield, for each input, the fields of its `sample` record that say what the model answered."""
