"""The things to be judged: single updates or, where the log has none, steps of the global model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import Vector
from flaudit.forensics.calibration import STEPS, UPDATES
from flaudit.forensics.scan import Scan

Numbers = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
_Entry = tuple[int, int, int, float, float, int]  # The first six fields of `Changes`.

MIN_CHANGES = 8
"""With fewer, there are no peers to stand out from."""
Z_CAP = 50.0
"""No push counts for more, so that one wild update cannot make a case alone."""
WARM_UP = 3
"""In so many first rounds a model learns every label faster than it ever will again."""
_MAD_TO_SD = 1.4826
_TOKEN_FOIL = 3.0
_HONEST_SHARE = 0.6
_MIN_ROUND = 4  # Fewer changes in a round say nothing of its pace.


@dataclass(frozen=True)
class Changes:
    """Comparable changes of the weights, in order of round; one entry each.

    Attributes:
        rows: The row in the scan.
        rounds: The round; for a step, its last one.
        senders: A number for each client. Every step has its own.
        weights: How much of the change is in the released model. A rejected update has the
            weight that it would have had, so that an attempt is judged like a success.
        echoes: For a step, the share of the step before it that the server's momentum repeated.
            That part is left out of the change, so that an attack does not implicate later rounds.
        echo_rows: The row of that earlier step.
        norms: The change's length.
        push: How far the change moves the samples toward their label, in logits.
        trigger_push: The part of that which the foils lack.
        push_z: The push against those of the nearest rounds, in robust standard deviations.
        trigger_z: The same for the trigger push.
        effect: How far it raises the samples' margin in the released model along new directions, in logits.
        trigger_effect: The part of that which the foils lack.
    """

    rows: Indices
    rounds: Indices
    senders: Indices
    weights: Numbers
    echoes: Numbers
    echo_rows: Indices
    norms: Numbers
    push: Numbers
    trigger_push: Numbers
    push_z: Numbers
    trigger_z: Numbers
    effect: Numbers
    trigger_effect: Numbers

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def z(self) -> Numbers:
        """The larger push score: the second finds patches, the first triggers that are spread out."""
        z: Numbers = np.maximum(self.push_z, self.trigger_z).clip(-Z_CAP, Z_CAP)
        return z

    def effect_z(self, peers: Mask, *, per_length: bool = False) -> Numbers:
        """Return the larger of the two effects, or of the effects for each unit of length, against some peers'."""
        effects = np.array([self.effect, self.trigger_effect]) / (self.norms if per_length else 1)
        scores: Numbers = np.max([standardise(one, one[peers]) for one in effects], axis=0)
        return scores

    def take(self, chosen: Indices) -> Self:
        """Return some of the changes."""
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))


def is_measurable(scan: Scan) -> Mask:
    """Return, for each row, whether its change and the model's outputs after it are finite."""
    rows = scan.rows
    numbers = [rows[name] for name in ("push", "trigger_push", "effect", "trigger_effect")]
    measurable: Mask = (rows["norm"] < 1e30) & np.isfinite(numbers).all(axis=0)
    return measurable


def updates_of(scan: Scan) -> Changes:
    """Return the stored updates that can be measured and are not zero."""
    log, settings = scan.log, scan.log.run.aggregation
    usable = is_measurable(scan) & (scan.rows["norm"] > 0)
    senders: dict[str, int] = {}

    def entries() -> Iterator[_Entry]:
        for row, number, _, one in scan.updates():
            weight = abs(one.weight) if one.weight else 1 / len(log.rounds[number].participants or ())
            # Adam's steps have about the length of an update, whatever its learning rate.
            gain = 1.0 if settings.optimizer == "adam" else settings.lasting_gain(scan.released - number)
            if usable[row]:
                yield row, number, senders.setdefault(one.client, len(senders)), weight * gain, 0.0, row

    return _changes(scan, entries(), UPDATES.peer_rounds)


def steps_of(scan: Scan) -> Changes:
    """Return the steps between stored models that can be measured and are not zero."""
    usable = is_measurable(scan) & (scan.rows["norm"] > 0)
    settings, entries = scan.log.run.aggregation, []
    momentum = 0.0 if settings.optimizer == "sgd" else settings.momentum
    for at, (earlier, one) in enumerate(pairwise(scan.stretches)):
        follows = earlier.after == one.before and not (one.is_interval or earlier.is_interval)
        echo = momentum if usable[earlier.row] and follows else 0.0
        if usable[one.row]:
            entries.append((one.row, one.after, at, (1 - echo) ** -0.5, echo, earlier.row if echo else one.row))
    return _changes(scan, entries, STEPS.peer_rounds)


def vectors_of(scan: Scan, changes: Changes) -> Iterator[Vector]:
    """Read the changes' parameters from the log, one at a time."""
    for row, echo, echo_row in zip(changes.rows, changes.echoes.tolist(), changes.echo_rows, strict=True):
        yield scan.change(row) - echo * scan.change(echo_row) if echo else scan.change(row)


def least_suspect(changes: Changes) -> Mask:
    """Return the changes that push least. A sender's record counts too, since a learned backdoor pushes little."""
    pushes = (changes.z + 2 * changes.trigger_z.clip(-Z_CAP, Z_CAP)) / 3
    suspicion = changes.z + group_sums(pushes, changes.senders) / np.sqrt(group_sums(None, changes.senders))
    least: Mask = suspicion <= (np.quantile(suspicion, _HONEST_SHARE) if len(changes) else 0)
    return least


def evenly(indices: Indices, count: int) -> Indices:
    """Return at most so many of the indices, spread from the first to the last."""
    return indices[np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(np.int64)]


def group_sums(values: Numbers | Mask | None, groups: Indices) -> Numbers:
    """Return, for each member, the sum of the values in its group; without values, the group's size."""
    return np.bincount(groups, values)[groups].astype(np.float64)


def group_quantiles(values: Numbers, groups: Indices, among: Mask, share: float) -> Numbers:
    """Return, for each value, a quantile of those in its group that are `among` the chosen; NaN if none is."""
    counts = np.bincount(groups[among], minlength=groups.max(initial=0) + 1)
    ordered = np.append(values[among][np.lexsort((values[among], groups[among]))], np.nan)
    places = np.where(counts > 0, np.cumsum(counts) - counts + share * (counts - 1), len(ordered) - 1)
    quantiles: Numbers = (ordered[np.floor(places).astype(np.int64)] + ordered[np.ceil(places).astype(np.int64)]) / 2
    return quantiles[groups]


def standardise(values: Numbers, peers: Numbers) -> Numbers:
    """Return values in robust standard deviations of their peers; 0 if the peers do not vary."""
    peers = peers[np.abs(peers) > 1e-12]  # A majority of updates too small to move the model would blind the rest.
    if not len(peers):
        return np.zeros_like(values)
    centre = np.median(peers)
    spread = _MAD_TO_SD * np.median(np.abs(peers - centre))
    return (values - centre) / spread if spread > 1e-12 else np.zeros_like(values)


def _changes(scan: Scan, entries: Iterable[_Entry], peer_rounds: int) -> Changes:
    table = np.fromiter(entries, np.dtype((np.float64, 6))).T
    (rows, rounds, senders, echo_rows), (weights, echoes) = table[[0, 1, 2, 5]].astype(np.int64), table[[3, 4]]
    push, trigger_push, effect, trigger_effect = (
        scan.rows[name][rows] - echoes * scan.rows[name][echo_rows]
        for name in ("push", "trigger_push", "effect", "trigger_effect")
    )
    norms = scan.rows["norm"][rows]
    for at in np.flatnonzero(echoes):
        norms[at] = max(float(np.linalg.norm(scan.sketch(rows[at]) - echoes[at] * scan.sketch(echo_rows[at]))), 1e-30)
    pace = _pace(norms, rounds)
    push_z, trigger_z = (_local_z(values, rounds, peer_rounds) / pace for values in (push, trigger_push))
    if scan.log.run.input and scan.log.run.input.kind == "tokens":
        # Without a token, an input is another input. A change that moves only that one says nothing of a trigger.
        trigger_z = trigger_z.clip(-_TOKEN_FOIL * np.abs(push_z), _TOKEN_FOIL * np.abs(push_z))
    places = rows, rounds, senders, weights, echoes, echo_rows
    return Changes(*places, norms, push, trigger_push, push_z, trigger_z, effect, trigger_effect)


def _pace(norms: Numbers, rounds: Indices) -> Numbers:
    """Return how many times longer than usual each round's changes are, if they are: early on, or at a higher rate.

    Later rounds are judged by their shorter changes too, since attackers may send half of them.
    """
    if not len(norms):
        return norms
    places, everyone = np.unique(rounds, return_inverse=True)[1], np.ones(len(norms), bool)
    middle, low = (group_quantiles(norms, places, everyone, one) / np.quantile(norms, one) for one in (0.5, 0.25))
    later = np.where(group_sums(None, places) >= _MIN_ROUND, np.minimum(middle, low), 1.0)
    return np.where(rounds <= WARM_UP, middle, later).clip(min=1.0)


def _local_z(values: Numbers, rounds: Indices, window: int) -> Numbers:
    """Standardise by the nearest rounds, because pushes shrink and grow as training goes on."""
    bounds = np.append(np.unique(rounds, return_index=True)[1], len(rounds))
    count, scores = len(bounds) - 1, np.empty_like(values)
    for at in range(count):
        first = max(0, min(at - window // 2, count - window))
        own, peers = (slice(bounds[at], bounds[at + 1]), slice(bounds[first], bounds[min(count, first + window)]))
        scores[own] = standardise(values[own], values[peers])
    return scores
