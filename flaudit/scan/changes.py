"""The things to be judged: single updates or, where the log has none, steps of the global model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import Vector
from flaudit.scan.rows import Scan, Stretch

Numbers = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
_Entry = tuple[int, int, int]
_COPY, _CHECKED = 0.98, 1024
"""The cosine from which an update is a copy, and how many are checked for that or for noise."""
_OTHERS, _UNLIKE = 64, 4.0
"""A random change is within so many standard deviations of a right angle to so many others."""


@dataclass(frozen=True)
class Changes:
    """The changes of one kind that can be measured and are not zero, in order of round.

    Attributes:
        scan: Where they were measured.
        clients: The senders' ids. Steps have none.
        rows: Each change's row in the scan.
        rounds: Its round; for a step, the last one.
        senders: Its sender's place among the clients. All steps have sender 0.
        repeats: By a change's place, the row of the step before it and the share of that step which the server's
            momentum, or a copy, repeats. That part is left out, so that an attack does not implicate later rounds.
    """

    scan: Scan
    clients: Sequence[str]
    rows: Indices
    rounds: Indices
    senders: Indices
    repeats: dict[int, tuple[int, float]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Numbers:
        """Return one field of the question's rows, for each change."""
        values = self.scan.answers[name]
        own: Numbers = values[self.rows].astype(np.float64)
        for at, (row, share) in self.repeats.items():
            own[at] -= share * values[row].astype(np.float64)
        return own

    @property
    def lengths(self) -> Numbers:
        """Their lengths, in a measure that no layer's units affect."""
        lengths: Numbers = self.scan.rows["relative_norm"][self.rows].clip(1e-30, 1e30)
        return lengths

    def look_random(self) -> Mask:
        """Return the longest changes whose direction is unlike every other's. Trained ones have much in common.

        A copy or a mirror image is no other, since several clients can send the same noise.
        """
        longest, others = np.argsort(-self.lengths, kind="stable")[:_CHECKED], evenly(np.arange(len(self)), _OTHERS)
        sketches, is_random = self.scan.rows["sketch"], np.zeros(len(self), bool)
        cosines = abs(_units(sketches[self.rows[longest]]) @ _units(sketches[self.rows[others]]).T)
        deviation = np.sqrt(1 / sketches.shape[1] + 1 / self.scan.log.layout.parameter_count)
        is_random[longest] = cosines.max(axis=1, initial=0, where=cosines < _COPY) < _UNLIKE * deviation
        return is_random

    def vector(self, at: int) -> Vector:
        """Read one change's parameters from the log."""
        whole, (row, share) = self.scan.change(self.rows[at]), self.repeats.get(at, (0, 0.0))
        return whole - share * self.scan.change(row) if share else whole


def updates_of(scan: Scan) -> Changes:
    """Return the stored updates. A copy of the step before only passes on what others taught, which is left out."""
    usable = _is_usable(scan)
    senders: dict[str, int] = {}

    def entries() -> Iterator[_Entry]:
        for row, number, _, sender in scan.updates():
            if usable[row]:
                yield row, number, senders.setdefault(sender.client, len(senders))

    return _without_copies(_changes(scan, entries(), senders), usable)


def _without_copies(updates: Changes, usable: Mask) -> Changes:
    scan = updates.scan
    steps, ends = np.array([(stretch.row, stretch.after) for stretch in scan.stretches]).T
    with np.errstate(over="ignore", invalid="ignore"):
        places = np.argsort(-scan.answers["influence"].sum(axis=1)[updates.rows], kind="stable")[:_CHECKED]
        earlier = steps[np.searchsorted(ends, updates.rounds[places]) - 1]
        own, step = scan.rows[updates.rows[places]], scan.rows[earlier]
        cosines = np.vecdot(_units(own["sketch"]), _units(step["sketch"]))
    copies = usable[earlier] & (cosines > _COPY)
    for at in np.flatnonzero(copies):
        updates.repeats[int(places[at])] = int(earlier[at]), float(cosines[at] * own["norm"][at] / step["norm"][at])
    return updates


def _units(sketches: Vector) -> Vector:
    units: Vector = sketches / np.linalg.norm(sketches, axis=1, keepdims=True).clip(min=1e-30)
    return units


def steps_of(scan: Scan) -> Changes:
    """Return the steps between stored models."""
    server, usable, entries, repeats = scan.log.run.aggregation, _is_usable(scan), list[_Entry](), {}
    momentum = 0.0 if server.optimizer == "sgd" else server.momentum
    for earlier, stretch in pairwise(scan.stretches):
        follows = earlier.after == stretch.before and not (stretch.is_interval or earlier.is_interval)
        if usable[stretch.row]:
            if momentum and usable[earlier.row] and follows:
                repeats[len(entries)] = earlier.row, momentum
            entries.append((stretch.row, stretch.after, 0))
    return replace(_changes(scan, entries, ()), repeats=repeats)


def is_explained(scan: Scan, stretch: Stretch) -> bool:
    """Return whether everything in a stretch's step can be judged update by update."""
    return stretch.has_all_updates(scan.log) and all(
        scan.is_measurable[update.row] or update.sender.status != "aggregated" for update in stretch.updates(scan.log)
    )


def evenly(indices: Indices, count: int) -> Indices:
    """Return at most so many of the indices, spread from the first to the last."""
    return indices[np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(np.int64)]


def _is_usable(scan: Scan) -> Mask:
    usable: Mask = scan.is_measurable & (scan.rows["norm"] > 0)
    return usable


def _changes(scan: Scan, entries: Iterable[_Entry], clients: Iterable[str]) -> Changes:
    rows, rounds, senders = np.fromiter(entries, np.dtype((np.int64, 3))).T.copy()
    return Changes(scan, list(clients), rows, rounds, senders)
