"""Every update beside its peers and beside its sender's earlier ones. Nothing here has a unit, or judges."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import Vector
from flaudit.methods.influence.statistic import peers_of
from flaudit.methods.screening.originality import added_noise, explained, structure_of
from flaudit.scan.changes import Indices, Numbers
from flaudit.scan.profiles import Profiles

_SPELL = 32  # Updates.
_MAX_PEERS = 512  # A larger round is cut up, so that neither time nor memory grows with its square.
_FEW = 64
_COMPARISONS = np.dtype(
    [("source", "i8"), ("neighbour", "i8"), *((name, "f8") for name in ("left", "structure", "doubt", "excess"))]
)


class History:
    """The stored updates of a log, in order of round.

    Attributes:
        profiles: Where they were measured.
        clients: The senders' ids.
        rows: Each update's row in the profiles.
        rounds: Its round.
        senders: Its sender's place among the clients.
        starts: The row of the last model that was stored before it.
        weights: The weight that it got, or NaN.
        claims: The weight that its sender claimed or, if the log does not say, the one that it got; else NaN.
        spells: The run of its sender's updates that it belongs to. Each is judged alone, so that an old client is
            judged as those in the calibration were, and cannot hide a recent change behind its past.
        owners: For each spell, its sender.
        previous: The place of its sender's update before it, or -1.
        models: The rows of the stored models.
    """

    def __init__(self, profiles: Profiles) -> None:
        senders: dict[str, int] = {}
        latest: dict[str, int] = {}

        def entries() -> Iterator[tuple[float, ...]]:
            sent = ((stretch, update) for stretch in profiles.stretches for update in stretch.updates(profiles.log))
            for at, (stretch, (row, number, _, entry)) in enumerate(sent):
                claim = entry.weight or np.nan if entry.claimed_weight is None else entry.claimed_weight
                sender = senders.setdefault(entry.client, len(senders))
                yield row, number, sender, stretch.row, latest.get(entry.client, -1), entry.weight or np.nan, claim
                latest[entry.client] = at

        *places, self.weights, self.claims = np.fromiter(entries(), np.dtype((np.float64, 7))).T
        self.rows, self.rounds, self.senders, self.starts, self.previous = np.array(places, np.int64)
        self.profiles, self.clients = profiles, list(senders)
        counts, order = np.bincount(self.senders), np.argsort(self.senders, kind="stable")
        turns, parts = np.argsort(order) - (counts.cumsum() - counts)[self.senders], -(-counts // _SPELL)
        self.spells: Indices = (parts.cumsum() - parts)[self.senders] + turns * parts[self.senders] // counts[
            self.senders
        ]
        self.owners = np.repeat(np.arange(len(parts)), parts)
        self.models = np.array([stretch.row for stretch in profiles.stretches], np.int64)

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, field: str, places: Indices | slice = slice(None)) -> NDArray[Any]:
        """Return one field of the updates' profiles."""
        values: NDArray[Any] = self.profiles.rows[field][self.rows[places]]
        return values

    @cached_property
    def groups(self) -> list[slice]:
        """The updates that are each other's peers."""
        edges = [0, *np.bincount(peers_of(self.rounds)).cumsum().tolist()]
        cuts = (np.linspace(*pair, 2 + (pair[1] - pair[0] - 1) // _MAX_PEERS) for pair in pairwise(edges))
        return [slice(*pair) for points in cuts for pair in pairwise(points.astype(np.int64).tolist())]

    @cached_property
    def peers(self) -> Indices:
        """For each update, the number of its group."""
        return np.repeat(np.arange(len(self.groups)), [group.stop - group.start for group in self.groups])

    @cached_property
    @np.errstate(all="ignore")  # What cannot be compared becomes NaN.
    def compared(self) -> NDArray[Any]:
        """These numbers for each update.

        `source` and `left` are those of `explained`, and `structure` and `doubt` describe what is left. `neighbour`
        is the most similar update of this group and the last, and `excess` tells, in standard errors, whether that
        one is this one plus noise.
        """
        compared = np.zeros(len(self), _COMPARISONS)
        for before, group in pairwise([slice(0, 0), *self.groups]):
            compared["neighbour"][group] = self._neighbours(before, group)
            self._explain(group, compared[group])
        return compared

    def _explain(self, group: slice, numbers: NDArray[Any]) -> None:
        windows, previous, neighbours = self.column("window", group), self.previous[group], numbers["neighbour"]
        model_before = self.models[(np.searchsorted(self.models, self.starts[group]) - 1).clip(min=0)]
        is_known = (previous >= 0)[:, None]
        copies = [
            self.column("window", neighbours),
            self.column("window", previous) * is_known,
            self._moved(group, model_before),
            self._moved(group, self.starts[previous]) * is_known,
        ]
        numbers["source"], numbers["left"], rest = explained(windows, copies)
        numbers["structure"], numbers["doubt"] = structure_of(rest, self.profiles.grids)
        is_blank = (np.count_nonzero(windows, axis=1) < min(_FEW, windows.shape[1] / 2)) & (
            self.column("norm", group) > 0
        )
        numbers["left"][is_blank] = np.nan  # Whatever it trained, it lies outside the window.
        numbers["excess"] = added_noise(windows, copies[0])

    def _moved(self, group: slice, since: Indices) -> Vector:
        models = self.profiles.rows["window"]
        moved: Vector = models[self.starts[group]] - models[since]
        return moved

    def _neighbours(self, before: slice, group: slice) -> Indices:
        places = np.arange(before.start, group.stop)
        sketches = self.column("sketch", places)
        directions = np.nan_to_num(sketches / np.linalg.norm(sketches, axis=1, keepdims=True))
        is_own = self.senders[group, None] == self.senders[places]
        nearest: Indices = np.where(is_own, -2, directions[group.start - before.start :] @ directions.T).argmax(axis=1)
        return places[nearest]


def places_by(keys: Indices) -> list[Indices]:
    """Return, for each distinct key in ascending order, the places that have it."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def cosines(first: NDArray[Any], second: NDArray[Any]) -> Numbers:
    """Return the cosine of each pair of rows, or NaN where one is zero."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    values: Numbers = np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
    return values
