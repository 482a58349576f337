"""What is to be taken out of the model, and what the log offers for doing so."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from flaudit.aggregation import Vector, weighted_sum
from flaudit.model.tensors import for_analysis
from flaudit.roundlog import RoundLog
from flaudit.scan.changes import evenly
from flaudit.scan.whitening import REFERENCE_SIZE, Whitening
from flaudit.support.progress import tracked

DAMPING = 0.1
"""A direction with this share of its layer's mean variance counts as half new."""
_SETTLING, _RIDGE = 8, 0.1


@dataclass(frozen=True)
class Accusation:
    """Each attacker's rounds, and all attack rounds."""

    clients: Mapping[str, Collection[int]]
    rounds: Collection[int]

    @classmethod
    def of(cls, clients: Mapping[str, Collection[int]], rounds: Collection[int]) -> Self:
        """Join the rounds that were flagged with those of the accused."""
        return cls(clients, {*rounds, *(number for numbers in clients.values() for number in numbers)})


class Change(NamedTuple):
    """An update or, without a position, the step between two stored models. `start` is the round of the earlier."""

    start: int
    round: int
    position: int | None = None
    weight: float = 1.0


class History:
    """The log's changes, split into the accused's and the others'. Where updates are missing, steps stand in.

    Attributes:
        log: The log.
        released: The model under inquiry.
        before: The last stored model before the accused first acted.
        previous: The last stored model before the released one.
        guilty: The changes that are to go.
        honest: All that can show what the others do.
        usual: Some of those, from all through the run.
    """

    def __init__(self, log: RoundLog, released: int, accusation: Accusation, threads: int | None = None) -> None:
        self.log, self._round, self._threads, first = log, released, threads, min(accusation.rounds)
        self.released, self.before, self.previous = (
            self.model(number) for number in (released, log.checkpoint_before(first), log.checkpoint_before(released))
        )
        self.guilty: list[Change] = []
        self.honest: list[Change] = []
        steps: list[Change] = []
        for start, end in pairwise(number for number in log.checkpoints if number <= released):
            records = [log.rounds[number] for number in range(start + 1, end + 1) if number in log.rounds]
            is_attacked = any(start < number <= end for number in accusation.rounds)
            if len(records) < end - start or not all(record.has_all_updates for record in records):
                (self.guilty if is_attacked else steps).append(Change(start, end))
                continue
            for record in records:
                for position, sender in record.aggregated:
                    change = Change(start, record.round, position, sender.weight or 0.0)
                    shots = accusation.clients.get(sender.client, ()) if accusation.clients else accusation.rounds
                    if record.round in shots:
                        self.guilty.append(change)
                    # An attacker's later updates may hold a little of the backdoor, which would then seem usual.
                    elif sender.client not in accusation.clients or record.round < first:
                        self.honest.append(change)
        if log.run.aggregation.optimizer != "sgd":  # Momentum repeats the attack in later steps.
            steps = [step for step in steps if step.round < first] or steps
        self.honest = self.honest or steps
        self.usual = [self.honest[at] for at in evenly(np.arange(len(self.honest)), REFERENCE_SIZE)]

    def model(self, number: int) -> torch.Tensor:
        """Return a stored model."""
        return for_analysis(self.log.model(number))

    def read(self, change: Change) -> Vector:
        """Return a change of the parameters and buffers."""
        if change.position is not None:
            return self.log.update(change.round, change.position)
        with np.errstate(over="ignore", invalid="ignore"):
            return self.log.model(change.round) - self.log.model(change.start)

    def new_part(self, change: torch.Tensor, damping: float = DAMPING) -> torch.Tensor:
        """Return the part of a change that the others' inputs would hardly feel."""
        return torch.from_numpy(self._whitening.new_part(change.numpy(), damping))

    def planted(self, damping: float = DAMPING) -> torch.Tensor:
        """Return as much of the new part of the accused's changes as the model has gained since they began."""
        direction = self.new_part(self.sent, damping)
        return (direction * (direction @ (self.released - self.before)) / (direction @ direction)).nan_to_num(0, 0, 0)

    def disturbance(self, weights: torch.Tensor) -> float:
        """Return by what share these weights change a layer's output on usual inputs, at most."""
        return self._whitening.disturbance(self.released.numpy(), weights.numpy())

    def without_last(self) -> torch.Tensor:
        """Return the released model, had the last round taken in only the others' updates."""
        if not self.guilty or self.guilty[-1].round < self._round:
            return self.released
        return self.previous if self.guilty[-1].position is None else self.settled(1)

    def settled(self, rounds: int = _SETTLING) -> torch.Tensor:
        """Return the model toward which the others were training in their last rounds.

        It mixes those rounds' models, each with the others' mean update added, in the shares that leave the least
        of those updates (Anderson, 1965). A log without updates gives the released model.
        """
        updates = (change for change in self.honest if change.position is not None and change.weight > 0)
        groups = [list(group) for _, group in groupby(updates, lambda change: change.round)][-rounds:]
        if not groups:
            return self.released
        size, count = self.log.layout.size, self.log.layout.parameter_count
        weights = [np.array([change.weight for change in group]) for group in groups]
        means = [
            weighted_sum(map(self.read, one), own / own.sum(), size) for one, own in zip(groups, weights, strict=True)
        ]
        gram = np.array([[first[:count] @ second[:count] for first in means] for second in means], float)
        shares = np.linalg.solve(
            gram + (_RIDGE * np.median(gram.diagonal()) + 1e-30) * np.eye(len(gram)), np.ones(len(gram))
        )
        reached = (self.log.model(group[0].start) + mean for group, mean in zip(groups, means, strict=True))
        model = weighted_sum(reached, shares / shares.sum(), size)
        model[count:] = (self.log.model(groups[-1][0].start) + means[-1])[count:]  # A variance must stay positive.
        return torch.from_numpy(model) if np.isfinite(model).all() else self.released

    @cached_property
    def pace(self) -> torch.Tensor:
        """For each parameter, how far the values of its tensor usually move in one change. Buffers have 0."""
        layout, pace = self.log.layout, torch.zeros_like(self.released)
        spans = [
            layout.spans[one.name] for one in layout.tensors if one.role == "parameter" and one.name in layout.spans
        ]
        changes = (for_analysis(self.read(change)) for change in self.usual or self.guilty[:REFERENCE_SIZE])
        sizes = torch.tensor([[change[span].square().mean().sqrt() for span in spans] for change in changes])
        for span, size in zip(spans, sizes.T, strict=False):
            pace[span] = size.nanmedian().nan_to_num(0, 0)
        return pace

    @cached_property
    def _whitening(self) -> Whitening:
        return Whitening(self.log.layout, map(self.read, self.usual), self._threads)

    @cached_property
    def sent(self) -> torch.Tensor:
        """The sum of the accused's changes, each weighted by how much of it is in the released model."""

        def gains() -> Iterator[float]:
            for change in self.guilty:
                is_linear = change.position is not None and server.optimizer != "adam"
                yield change.weight * (server.lasting_gain(self._round - change.round) if is_linear else 1)

        server = self.log.run.aggregation
        vectors = tracked(map(self.read, self.guilty), "summing their updates", len(self.guilty))
        return torch.from_numpy(weighted_sum(vectors, gains(), self.log.layout.size))
