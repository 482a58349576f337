"""The signs of cheating. Each is one number for each update, which honest work of any kind keeps low."""

from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from flaudit.aggregation import Vector
from flaudit.methods.influence.statistic import quantile_by
from flaudit.methods.screening.calibration import calibration
from flaudit.methods.screening.history import History
from flaudit.methods.screening.judge import POISONS, Contrasts
from flaudit.methods.screening.originality import SOURCES
from flaudit.methods.screening.traits import traits_of
from flaudit.scan.changes import Indices, Mask, Numbers

_CLEAR = 20.0  # Standard errors. Clearer structure in the peers says no more about an update that lacks it.
_EMPTY, _BARE = 2.0, 4.0  # The hollowness of an update that shows nothing else, and of a zero or an exact copy.
_EXTREME = 10.0  # Logarithms of ratios are cut off here.


class Signs:
    """What a history shows. NaN means that an update says nothing about a sign.

    The constants were chosen on the test bed's tuning seeds. They decide what is found, and the calibration decides
    how often a clean log raises an alert.
    """

    def __init__(self, history: History) -> None:
        self.history, self.compared = history, history.compared
        self._norms: Numbers = history.column("norm")

    @cached_property
    def hollowness(self) -> Numbers:
        """How much less training of its own an update holds than its peers do."""
        source, left, structure, doubt = (self.compared[name] for name in ("source", "left", "structure", "doubt"))
        usual_left, spells = self._usual(left, 0.75), self.history.spells
        absence = np.log((self._usual(structure, 0.65) / doubt).clip(1, _CLEAR) / (1 + (structure / doubt).clip(min=0)))
        hollowness = absence + np.log(usual_left / left).clip(0, 2) / 2
        hollowness[(left < 1e-3) & (usual_left > 0.05)] = _BARE
        hollowness[source == SOURCES.index("repeated")] -= 1.5  # A stalled honest client nearly repeats itself too.
        is_paired = (source == SOURCES.index("copied")) & (hollowness > 1)
        excess = np.bincount(spells, self.compared["excess"] * is_paired) / np.bincount(spells, is_paired) ** 0.5
        is_original = is_paired & (np.fmax(self.compared["excess"], excess[spells]) > 3)
        return np.where(is_original | np.isinf(self._norms) | (self.history.claims == 0), np.nan, hollowness)

    @cached_property
    def length(self) -> Numbers:
        """The logarithm of its length over its peers'."""
        lengths = np.log(self._norms)
        return (lengths - self._usual(np.where(self.is_trained, lengths, np.nan), 0.5)).clip(-_EXTREME, _EXTREME)

    @property
    def inflation(self) -> Numbers:
        """How far its claimed weight exceeds its peers', beyond what the more steps on more data would show."""
        claims = np.log(self.history.claims)
        excess: Numbers = claims - self._usual(claims, 0.4) - 3 * self.length.clip(min=-0.3)
        return excess.clip(-_EXTREME, _EXTREME)

    @cached_property
    def poison(self) -> Numbers:
        """The log-odds that its training is not honest. An update that is not finite is harmful, if it is rare."""
        is_broken = np.isinf(self._norms)
        poison = np.logaddexp.reduce(self.log_odds, axis=1, dtype=np.float64)
        return np.where(is_broken & (self._usual(1.0 * is_broken, 0.5) == 0), 2 * _EXTREME, poison)

    @cached_property
    def log_odds(self) -> Vector:
        """The judge's, with a column for each of its `POISONS`."""
        history, judge, (_, traits) = self.history, calibration().judge, self.traits
        if not self.is_trained.any():
            return np.full((len(history), len(POISONS)), np.nan, np.float32)
        inputs = judge.inputs(Contrasts.of(traits, history.peers, history.spells, len(history.clients)))
        return np.where(self.is_trained[:, None], judge.log_odds(inputs), np.nan)

    @property
    def traits(self) -> tuple[list[str], Vector]:
        """The traits of the updates that hold training."""
        return traits_of(self.history, self.is_trained)

    @cached_property
    def is_trained(self) -> Mask:
        """Whether it holds training of its own."""
        return ~(self.hollowness > _EMPTY) & np.isfinite(self._norms) & (self._norms > 0)

    def _usual(self, values: Numbers, share: float) -> Numbers:
        return _quantiles(values, self.history.peers, share)


class Sign(NamedTuple):
    """How one sign's numbers become a score for each spell.

    Attributes:
        values: Gives the numbers.
        patience: How many imagined zeros the highest numbers are averaged with, so that one alone counts less.
        choosiness: The price of choosing the k highest of n, for each unit of log(n / k).
        company: How much lower the bar is beside a spell that passes it. The question is then only who shares in it.
        kinship: The share of the highest score that a spell needs for that.
    """

    values: Callable[[Signs], Numbers]
    patience: float
    choosiness: float
    company: float
    kinship: float

    def scores(self, values: Numbers, spells: Indices) -> Numbers:
        """Return each spell's score for the best k, or minus infinity if it has no number."""
        order, sizes = np.lexsort((-values, spells)), np.bincount(spells)
        starts, owners, ordered = sizes.cumsum() - sizes, spells[order], np.nan_to_num(values[order])
        taken, known = 1 + np.arange(len(order)) - starts[owners], np.bincount(spells, ~np.isnan(values))[owners]
        sums = ordered.cumsum() - (ordered.cumsum() - ordered)[starts[owners]]
        scores = sums / (taken + self.patience) - self.choosiness * np.log(known.clip(min=1) / taken)
        return np.maximum.reduceat(np.where(taken <= known, scores, -np.inf), starts)


SIGNS = {
    "hollowness": Sign(attrgetter("hollowness"), 0.5, 0.5, 0.4, 0.5),
    "inflation": Sign(attrgetter("inflation"), 1.0, 0.3, 0.9, 0.5),
    "poison": Sign(attrgetter("poison"), 0.4, 0.4, 2.6, 0.0),
}


def _quantiles(values: Numbers, groups: Indices, share: float) -> Numbers:
    """Return for each value a quantile of the finite ones in its group, or NaN."""
    is_finite, quantiles = np.isfinite(values), np.full(groups.max() + 1, np.nan)
    if is_finite.any():
        present, places = np.unique(groups[is_finite], return_inverse=True)
        quantiles[present] = quantile_by(values[is_finite], places, share)
    return quantiles[groups]
