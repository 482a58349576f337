"""A model gave a wrong number, or several."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from flaudit.behaviour.claim import Claim
from flaudit.behaviour.expected import as_batch, check_wrong, expected_array
from flaudit.behaviour.interface import Behaviour
from flaudit.errors import UsageError
from flaudit.model.network import Network
from flaudit.roundlog.schema import Run
from flaudit.support.wording import listed

_USUAL = 0.75  # The share of updates that stay within one unit.
_FIRM = 8.0  # Logits from the expected answer to a firm wrong one.
_MARGIN = 2.0  # Logits beyond either answer that still count in full.
_SHOWN = 6


class Regression(Behaviour):
    """The output's place on the line from the expected answer to the given one, counted from halfway.

    The unit plays the part of a logit, and is free of the target's own: a usual update moves the output by at most
    1, and the whole error is at most `_FIRM`.
    """

    def __init__(self, network: Network, released: torch.Tensor, inputs: torch.Tensor, claim: Claim = Claim()) -> None:
        network.source = "output"  # A last sigmoid is part of the answer.
        super().__init__(network, released, inputs)
        values = expected_array(claim)
        if values is None:
            values = _numbers(claim.expected or "")
            values = values.view(self.outputs.shape[1:]) if len(values) == self.outputs[0].numel() else values
        self._expected = as_batch(values, self.outputs.shape).flatten(1).double()
        errors = self.outputs.flatten(1) - self._expected
        check_wrong(~(errors.abs() <= 1e-6 * self._expected.abs()))
        self._gaps: torch.Tensor = errors.norm(dim=1)
        self._directions: torch.Tensor = errors / self._gaps[:, None]
        self._units: torch.Tensor = self._gaps / _FIRM

    def bind(self, network: Network, weights: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a function that gives the model's own outputs."""
        run = partial(network.outputs(weights), self.inputs)
        return lambda: outputs if (outputs := run()).ndim > 1 else outputs.reshape(-1, 1)

    def gauge(self, moves: Iterable[torch.Tensor]) -> None:
        """Enlarge the unit where updates usually move the output far, so that a small error stays small."""
        if pushes := [(move.flatten(1) * self._directions).sum(dim=1).abs() for move in moves]:
            usual = torch.stack(pushes).nan_to_num(posinf=0).quantile(_USUAL, dim=0)
            self._units = torch.maximum(self._units, usual)

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return each output's place. Far from both answers, as in an untrained model, a move counts for little."""
        places, reach = self._places(outputs), self._gaps / self._units / 2 + _MARGIN
        near = places.clamp(-reach, reach)
        return near + (places - near).asinh()

    def is_given(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return which outputs are near the given answer. One that is far beyond it does not give it either."""
        places = self._places(outputs)
        return (places > 0) & (places < self._gaps / self._units)

    def compare(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the errors' cosine, the outputs' distance, and a divergence that grows with it up to log 2."""
        released, other = (values.flatten(1) - self._expected for values in (self.outputs, outputs))
        distance = (released - other).norm(dim=1) / self._units
        divergence = -((1 + (-distance.square() / 4).exp()) / 2).log()  # Nearly that of two unit Gaussians.
        return torch.stack([torch.cosine_similarity(released, other, dim=1, eps=1e-30), distance, divergence])

    def answers(self, run: Run) -> Iterator[dict[str, Any]]:
        """Yield the numbers that were given and expected, and which way they err."""
        for given, expected in zip(self.outputs.flatten(1), self._expected, strict=True):
            fault = "on average " * (len(given) > 1) + ("too high" if given.mean() > expected.mean() else "too low")
            yield {"answer": _written(given), "expected": _written(expected), "fault": fault}

    def _places(self, outputs: torch.Tensor) -> torch.Tensor:
        along = ((outputs.flatten(1) - self._expected) * self._directions).sum(dim=1)
        return (along - self._gaps / 2) / self._units


def _numbers(text: str) -> torch.Tensor:
    try:
        values = torch.tensor([float(item) for item in text.split(",")])
    except ValueError:
        values = torch.tensor([torch.nan])
    if not values.isfinite().all():
        raise UsageError(
            f"--expected must be a number, numbers with commas between them or an array file, not {text!r}"
        )
    return values


def _written(values: torch.Tensor) -> str:
    return listed([f"{value:.6g}" for value in values.tolist()], _SHOWN)
