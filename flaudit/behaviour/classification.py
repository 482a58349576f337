"""A classifier gave a label."""

from collections.abc import Iterator
from typing import Any

import torch

from flaudit.behaviour.claim import Claim
from flaudit.behaviour.interface import Behaviour
from flaudit.errors import InsufficientEvidenceError
from flaudit.model.network import Network
from flaudit.roundlog.schema import Run
from flaudit.support.records import rounded


class Classification(Behaviour):
    """The label's logit minus the mean logit.

    Attributes:
        labels: What the released model calls each input.

    Raises:
        InsufficientEvidenceError: The model returns probabilities that are too certain to measure.
    """

    def __init__(self, network: Network, released: torch.Tensor, inputs: torch.Tensor, claim: Claim = Claim()) -> None:
        shape = network.outputs(released)(inputs).shape
        if len(shape) > 2 and shape[1:].numel() > 1:
            raise InsufficientEvidenceError(
                f"the model gives shape {list(shape)} for {len(inputs)} inputs, and not one row of logits for each; "
                "if it is no classifier, say what it is with --task"
            )
        super().__init__(network, released, inputs)
        self.labels = self.outputs.argmax(dim=1)
        if network.source in ("log", "log-odds") and not self._has_gradient(network, released):
            raise InsufficientEvidenceError(
                "the model returns probabilities, and on the samples they are too near 0 and 1 to give back its "
                "logits; pass a --model that ends in a plain softmax or sigmoid"
            )

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the labels' margins."""
        return outputs.gather(1, self.labels[:, None])[:, 0] - outputs.mean(dim=1)

    def log_odds(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the log-odds of the labels against all other classes."""
        return log_odds(outputs, self.labels)

    def is_given(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return whether each label leads, even among many close classes."""
        return outputs.argmax(dim=1) == self.labels

    def compare(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the three measures on the classes' probabilities."""
        return compare_logits(self.outputs, outputs)

    def answers(self, run: Run) -> Iterator[dict[str, Any]]:
        """Yield each label, with its name and probability."""
        names = run.names_for(self.outputs.shape[1])
        for label, confidence in zip(self.labels.tolist(), self.outputs.softmax(dim=1).amax(dim=1), strict=True):
            name = names[label] if names else None
            yield {"label": label, "class_name": name, "confidence": rounded(float(confidence))}

    def _has_gradient(self, network: Network, released: torch.Tensor) -> bool:
        with torch.enable_grad():
            weights = released.detach().requires_grad_()
            score = self.scores(self.bind(network, weights)()).sum()
            return not score.isfinite() or bool(torch.autograd.grad(score, weights)[0].nan_to_num().any())


def log_odds(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the log-odds of each row's label against all other classes."""
    others = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(dim=1)
    return logits.gather(1, labels[:, None])[:, 0] - others


def compare_logits(released: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return each row's cosine, distance and Jensen-Shannon divergence (Zeng et al., 2022, equations 1 to 3).

    The paper takes "the output of the last layer". Here the first two use log-probabilities,
    which find attack rounds better than logits or probabilities do, and the divergence uses probabilities.
    """
    released, other = released.double().log_softmax(dim=1), other.double().log_softmax(dim=1)
    first, second = released.exp(), other.exp()
    mixed, *entropies = (torch.special.entr(shares).sum(dim=1) for shares in ((first + second) / 2, first, second))
    divergence = (mixed - sum(entropies) / 2).clamp(min=0)
    return torch.stack([torch.cosine_similarity(released, other, dim=1), (released - other).norm(dim=1), divergence])
