"""Adding the signs up: over a client's updates, and then over the clients that show the same one.

Two questions are kept apart. Whether anyone cheats is asked of the whole log, at a bar that few clean logs pass. Only
then is it asked who: those who lie nearer to the suspects than to the ordinary clients.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from flaudit.methods.screening.calibration import calibration
from flaudit.methods.screening.judge import POISONS
from flaudit.methods.screening.signs import Signs
from flaudit.scan.changes import Indices, Mask, Numbers

_CROWD = 6  # More clients than this add nothing, so that a large log's many oddities do not add up.
_KINSHIP = 0.55  # A member has at least this share of its group's median score.


class Score(NamedTuple):
    """How one number for each update becomes a score for each spell, and a strength for the log.

    Attributes:
        values: Gives the numbers.
        patience: How many imagined zeros the highest numbers are averaged with, so that one alone counts less.
        choosiness: The price of choosing the k highest of n, for each unit of log(n / k).
        crowding: The sum of k clients' scores is divided by this power of k. At 1, the highest stands alone.
    """

    values: Callable[[Signs], Numbers]
    patience: float
    choosiness: float
    crowding: float = 1.0

    def of_spells(self, signs: Signs) -> Numbers:
        """Return each spell's score for the best k, or minus infinity if it has no number."""
        values, spells = self.values(signs), signs.history.spells
        order, sizes = np.lexsort((-values, spells)), np.bincount(spells)
        starts, owners, ordered = sizes.cumsum() - sizes, spells[order], np.nan_to_num(values[order]).clip(min=-3)
        taken, known = 1 + np.arange(len(order)) - starts[owners], np.bincount(spells, ~np.isnan(values))[owners]
        sums = ordered.cumsum() - (ordered.cumsum() - ordered)[starts[owners]]
        scores = sums / (taken + self.patience) - self.choosiness * np.log(known.clip(min=1) / taken)
        return np.maximum.reduceat(np.where(taken <= known, scores, -np.inf), starts)

    def strength(self, scores: Numbers, owners: Indices) -> float:
        """Return the strength of the best minority of clients. Each counts once, with its highest spell."""
        highest = np.full(owners.max() + 1, -np.inf)
        np.maximum.at(highest, owners, scores)
        best = np.sort(highest)[::-1][: np.clip((len(highest) - 1) // 2, 1, _CROWD)]
        return float(np.max(best.cumsum() / np.arange(1, 1 + len(best)) ** self.crowding))


class Sign(NamedTuple):
    """One sign of cheating.

    Attributes:
        tests: Whether anyone shows it.
        kinship: Who does. An ordinary client's score is 0 or less.
        floor: The least score of a member, and what is added to that for each unit of log(spells / members).
    """

    tests: dict[str, Score]
    kinship: Score
    floor: tuple[float, float]


_HOLLOWNESS, _INFLATION = Score(attrgetter("hollowness"), 0.5, 0.5), Score(attrgetter("inflation"), 1.0, 0.3, 0.7)
_POISONS = {name: Score(partial(Signs.evidence_of, poison=name), 0.6, 0.4, 0.7) for name in POISONS}
_POISONS["shots"] = Score(attrgetter("shots"), 0.0, 0.4, 0.7)  # One update can plant a backdoor.
SIGNS = {
    "hollowness": Sign({"hollowness": _HOLLOWNESS}, _HOLLOWNESS, (0.7, 0.1)),
    "inflation": Sign({"inflation": _INFLATION}, _INFLATION, (1.5, 0.2)),
    "poison": Sign(_POISONS, Score(attrgetter("poison"), 0.0, 0.7), (4.0, 1.3)),
}


class Group(NamedTuple):
    """Clients that stand out together.

    Attributes:
        places: The updates that show the sign.
        surprise: How far the log stands out because of them, on the calibration's scale.
    """

    places: Indices
    surprise: float


def strengths_of(signs: Signs) -> dict[str, float]:
    """Return the whole log's strength in each test."""
    tests = (pair for sign in SIGNS.values() for pair in sign.tests.items())
    return {name: test.strength(test.of_spells(signs), signs.history.owners) for name, test in tests}


def groups_of(signs: Signs, sign: Sign, alpha: float) -> Iterator[Group]:
    """Yield the group that stands out most, and then ask the same of the other clients, until none is rare enough."""
    history, known = signs.history, calibration()
    scores = {name: test.of_spells(signs) for name, test in sign.tests.items()}
    values, kinship = sign.kinship.values(signs), sign.kinship.of_spells(signs)
    is_marked, is_left = values >= np.minimum(kinship, 2 * kinship / 3)[history.spells], np.isfinite(kinship)
    while is_left.any():
        left = {name: np.where(is_left, scores[name], -np.inf) for name in scores}
        surprise, name = max(
            (known.surprise(name, test.strength(left[name], history.owners), len(kinship)), name)
            for name, test in sign.tests.items()
        )
        if known.p_value(surprise) > alpha:
            return
        is_member = _members(np.where(is_left, kinship, -np.inf), sign.floor)
        is_member[left[name].argmax()] = True
        yield Group(np.flatnonzero(is_member[history.spells] & is_marked), surprise)
        is_left &= ~is_member


def _members(scores: Numbers, floor: tuple[float, float]) -> Mask:
    """Take the highest scores down to the first gap. The more they are, the likelier the next is one of them."""
    ordered, ranks = np.sort(scores)[::-1], np.arange(len(scores))
    is_close = np.logical_and.accumulate(ordered >= _KINSHIP * ordered[ranks // 2])
    is_high = ordered >= floor[0] + floor[1] * np.log(len(scores) / (1 + ranks))
    is_member: Mask = scores >= ordered.min(where=is_close & is_high, initial=np.inf)
    return is_member
