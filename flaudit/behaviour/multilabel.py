"""A model that gives any number of tags got some wrong."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from flaudit.behaviour.claim import Claim
from flaudit.behaviour.classification import compare_logits
from flaudit.behaviour.expected import as_batch, check_wrong, expected_array
from flaudit.behaviour.interface import Behaviour
from flaudit.errors import InvalidInputError, UsageError
from flaudit.model.network import Network
from flaudit.roundlog.schema import Run
from flaudit.support.wording import listed

_MAX_NAMES = 12


class MultiLabel(Behaviour):
    """The mean of the wrong tags' logits, each signed toward the wrong answer. A tag is given above a logit of 0."""

    def __init__(self, network: Network, released: torch.Tensor, inputs: torch.Tensor, claim: Claim = Claim()) -> None:
        self._count = network.outputs(released)(inputs).numel() // len(inputs)
        super().__init__(network, released, inputs)
        names = claim.names if len(claim.names) == self._count else ()
        values = expected_array(claim)
        values = as_batch(self._named(claim.expected or "", names) if values is None else values, self.outputs.shape)
        if not ((values == 0) | (values == 1)).all():
            raise InvalidInputError("--expected must hold a 0 or a 1 for each tag")
        self._signs = (self.outputs > 0).float() - values
        check_wrong((self._signs != 0) | ~self.outputs.isfinite())

    def bind(self, network: Network, weights: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a function that gives one logit for each tag."""
        logits = super().bind(network, weights)
        return lambda: logits()[:, -self._count :]  # A lone logit comes with a 0 before it.

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return a quarter of the log-odds, since a tag's logit has further to go than a class's margin."""
        return self.log_odds(outputs) / 4

    def log_odds(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the mean log-odds of the wrong answers."""
        return (outputs * self._signs).sum(dim=1) / self._signs.abs().sum(dim=1)

    def compare(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the three measures on each tag's probability, averaged over the tags."""
        pairs = (torch.stack([torch.zeros_like(logits), logits], dim=2) for logits in (self.outputs, outputs))
        return compare_logits(*pairs).mean(dim=2)

    def answers(self, run: Run) -> Iterator[dict[str, Any]]:
        """Yield the tags that were given, those that were expected, and the difference."""
        names = run.names_for(self._count) or [str(tag) for tag in range(self._count)]

        def tags(flags: torch.Tensor) -> str:
            chosen = [names[at] for at in flags.nonzero()[:, 0].tolist()]
            return f"the tag{'s' * (len(chosen) > 1)} {listed(chosen, _MAX_NAMES)}" if chosen else "no tag"

        for given, signs in zip(self.outputs > 0, self._signs, strict=True):
            faults = {"adds": signs > 0, "misses": signs < 0}
            fault = "; ".join(f"it {verb} {tags(flags)}" for verb, flags in faults.items() if flags.any())
            yield {"answer": tags(given), "expected": tags(given.float() - signs), "fault": fault}

    def _named(self, text: str, names: Sequence[str]) -> torch.Tensor:
        known: dict[str, list[int]] = {"none": [], "": []} | {str(at): [at] for at in range(self._count)}
        known |= {name.casefold(): [at] for at, name in enumerate(names)}
        known |= {name: [at] for at, name in enumerate(names)}
        items, values = (
            [item.strip() for item in ([text] if text in known else text.split(","))],
            torch.zeros(self._count),
        )
        if len(set(items)) < len(items) or (len(items) == self._count > 1 and set(items) <= {"0", "1"} - set(names)):
            raise UsageError("--expected lists each right tag once; a 0 or a 1 for each tag must come in an array file")
        for item in items:
            if (places := known.get(item, known.get(item.casefold()))) is None:
                choices = f"one of {listed(names, _MAX_NAMES)}, or " * bool(names)
                raise UsageError(f"--expected names {item!r}; a tag is {choices}a number from 0 to {self._count - 1}")
            values[places] = 1
        return values
