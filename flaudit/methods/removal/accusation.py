"""What is to be taken out of the model, and what the log offers for doing so."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch

from flaudit.aggregation import Vector, length, weighted_sum
from flaudit.model.tensors import for_analysis
from flaudit.roundlog import RoundLog
from flaudit.scan.changes import evenly
from flaudit.scan.rows import Stretch, stretches_of
from flaudit.scan.whitening import REFERENCE_SIZE, Whitening
from flaudit.support.progress import tracked

DAMPING = 0.1
"""A direction with this share of its layer's mean variance counts as half new."""
NEWEST = 0.01
"""The same, for what is taken out with no distillation to mend the rest."""
_SETTLING, _STEADYING, _PEERS, _RIDGE, _LOYALTY = 8, 4, 9, 0.1, 0.3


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
        guilty: The changes that are to go.
        honest: All that can show what the others do.
        usual: Some of those, from all through the run.
    """

    def __init__(self, log: RoundLog, released: int, accusation: Accusation, threads: int | None = None) -> None:
        self.log, self._round, self._threads, first = log, released, threads, min(accusation.rounds)
        self.released, self.before = self.model(released), self.model(log.checkpoint_before(first))
        self.guilty: list[Change] = []
        self.honest: list[Change] = []
        self._stretches, steps = stretches_of(log, released)[1:], list[Change]()
        for stretch in self._stretches:
            if not stretch.has_all_updates(log):
                is_attacked = any(stretch.before < number <= stretch.after for number in accusation.rounds)
                (self.guilty if is_attacked else steps).append(Change(stretch.before, stretch.after))
                continue
            for _, number, position, sender in stretch.updates(log):
                if sender.status != "aggregated":
                    continue
                change = Change(stretch.before, number, position, sender.weight)
                if number in (accusation.clients.get(sender.client, ()) if accusation.clients else accusation.rounds):
                    self.guilty.append(change)
                # An attacker's later updates may hold a little of the backdoor, which would then seem usual.
                elif sender.client not in accusation.clients or number < first:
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

    def planted(self, weights: torch.Tensor, damping: float = DAMPING) -> torch.Tensor:
        """Return as much of the new part of the accused's changes as a model has gained since they began."""
        direction = self.new_part(self.sent, damping)
        return (direction * (direction @ (weights - self.before)) / (direction @ direction)).nan_to_num(0, 0, 0)

    def disturbance(self, weights: torch.Tensor, changed: torch.Tensor) -> float:
        """Return by what share a change of the weights moves a layer's output on usual inputs, at most."""
        return self._whitening.disturbance(weights.numpy(), changed.numpy())

    def steady(self) -> torch.Tensor:
        """Return the released model without the jolts of its last rounds, from an attack or from who was drawn."""
        steps = [(stretch.before, self._unboosted(stretch)) for stretch in self._stretches[-_STEADYING:]]
        return self._mixed(steps, 0, _LOYALTY)

    def settled(self) -> torch.Tensor:
        """Return the model toward which the others were training in their last rounds, or else `released` itself."""
        updates = (change for change in self.honest if change.position is not None and change.weight > 0)
        steps = []
        for group in [list(group) for _, group in groupby(updates, lambda change: change.round)][-_SETTLING:]:
            weights = np.array([change.weight for change in group])
            steps.append(
                (group[0].start, weighted_sum(map(self.read, group), weights / weights.sum(), len(self.before)))
            )
        return self._mixed(steps, _RIDGE, 0) if steps else self.released

    def _unboosted(self, stretch: Stretch) -> Vector:
        """Return a step, had the accused's updates in it been no longer than the others' median."""
        server, count = self.log.run.aggregation, self.log.layout.parameter_count
        step = self.read(Change(stretch.before, stretch.after))
        guilty, honest = (
            [change for change in changes if change.start == stretch.before and change.position is not None]
            for changes in (self.guilty, self.honest)
        )
        if guilty and honest and server.is_linear:
            usual = np.median([length(self.read(change)[:count]) for change in honest[:_PEERS]])
            for change in guilty:
                update = self.read(change)[:count]
                excess = max(0.0, 1 - usual / min(length(update) + 1e-30, server.clip_norm or np.inf))
                step[:count] -= excess * change.weight * server.lasting_gain(stretch.after - change.round) * update
        return step

    @np.errstate(over="ignore", invalid="ignore")
    def _mixed(self, steps: list[tuple[int, Vector]], ridge: float, loyalty: float) -> torch.Tensor:
        """Mix the models that some steps lead to, in the shares that leave the least of those steps (Anderson, 1965).

        `ridge` draws the shares toward each other, and `loyalty` toward the last model alone.
        """
        count, identity = self.log.layout.parameter_count, np.eye(len(steps))
        gram = np.array([[first[:count] @ second[:count] for _, first in steps] for _, second in steps], float)
        gram = gram / (np.median(gram.diagonal()) + 1e-30) + (ridge + loyalty) * identity
        if not np.isfinite(gram).all():
            return self.released
        drawn, free = np.linalg.solve(gram, np.stack([loyalty * identity[-1], np.ones(len(steps))], axis=1)).T
        shares = drawn + free * (1 - drawn.sum()) / free.sum()
        reached = [self.log.model(start) + step for start, step in steps]
        model = weighted_sum(reached, shares, len(self.before))
        shares = shares.clip(0) / shares.clip(0).sum()  # A running variance must stay positive.
        model[count:] = weighted_sum((one[count:] for one in reached), shares, len(model) - count)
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
