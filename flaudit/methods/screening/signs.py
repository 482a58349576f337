"""The signs of cheating. Each is one number for each update, which honest work of any kind keeps low."""

from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from flaudit.methods.influence.statistic import quantile_by
from flaudit.methods.screening.history import History
from flaudit.methods.screening.originality import SOURCES
from flaudit.scan.changes import Indices, Numbers

_CLEAR = 20.0  # Standard errors. Clearer structure in the peers says no more about an update that lacks it.
_EMPTY, _BARE = 2.0, 4.0  # The hollowness of an update that shows nothing else, and of a zero or an exact copy.
_EXTREME = 10.0  # Logarithms of ratios are cut off here.
_USUAL_BALANCE, _ONE_STEP = 0.1, 0.004  # The size of the balance after several steps, and after one.


class Signs:
    """What a history shows. NaN means that an update says nothing about a sign.

    The constants were chosen on the test bed's tuning seeds. They decide what is found, and the calibration decides
    how often a clean log raises an alert.
    """

    def __init__(self, history: History) -> None:
        self.history, self.compared = history, history.compared
        self._groups = np.repeat(np.arange(len(history.groups)), [group.stop - group.start for group in history.groups])
        self._norms: Numbers = history.column("norm")
        self._balance_size, self._balance_cosine = history.column("balance").astype(np.float64).T

    @cached_property
    def hollowness(self) -> Numbers:
        """How much less training of its own an update holds than its peers do."""
        source, left, structure, doubt = (self.compared[name] for name in ("source", "left", "structure", "doubt"))
        usual_left, spells = self._usual(left, 0.75), self.history.spells
        absence = np.log((self._usual(structure, 0.65) / doubt).clip(1, _CLEAR) / (1 + (structure / doubt).clip(min=0)))
        hollowness = absence + np.log(usual_left / left).clip(0, 2) / 2
        hollowness[(left < 1e-3) & (usual_left > 0.05)] = _BARE
        hollowness[source == SOURCES.index("repeated")] -= (
            1.5  # An honest client that has stalled nearly repeats itself too.
        )
        is_paired = (source == SOURCES.index("copied")) & (hollowness > 1)
        excess = np.bincount(spells, self.compared["excess"] * is_paired) / np.bincount(spells, is_paired) ** 0.5
        is_original = is_paired & (np.fmax(self.compared["excess"], excess[spells]) > 3)
        return np.where(is_original | np.isinf(self._norms) | (self.history.claims == 0), np.nan, hollowness)

    @cached_property
    def length(self) -> Numbers:
        """The logarithm of its length over its peers'."""
        lengths = np.log(self._norms)
        return (lengths - self._usual(self._trained(lengths), 0.5)).clip(-_EXTREME, _EXTREME)

    @property
    def oversize(self) -> Numbers:
        """How far it was multiplied after training. More data or a higher learning rate leave the balance as it is."""
        lengths, balances = self._trained(np.log(self._norms)), self._trained(np.log(self._balance_size))
        longer = lengths - self._usual(lengths, 0.35)
        usual = self._usual(balances, 0.65).clip(max=0)  # Peers with nothing left to learn have enormous ones.
        lighter = np.fmax(usual - balances, longer - 4) + 0.4
        lighter = np.where(balances > np.log(_ONE_STEP), lighter, longer - 2.5)  # Else only length can tell.
        heavy = np.nan_to_num(balances - np.log(_USUAL_BALANCE)).clip(0, 2) * (self.length > 0.7)
        oversize = np.minimum(longer, lighter) - 0.3 * heavy + np.nan_to_num(self._balance_cosine).clip(min=0) / 2
        oversize = (oversize - self._coarseness).clip(-_EXTREME, _EXTREME)
        is_broken = np.isinf(self._norms)
        return np.where(is_broken & (self._usual(1.0 * is_broken, 0.5) == 0), _EXTREME, oversize)

    @property
    def ascent(self) -> Numbers:
        """How clearly it climbs a loss. Descent on any data pushes back when the model moves, and keeps the balance."""
        curvature, accord = (self._trained(self.compared[name]) for name in ("curvature", "accord"))
        convex = np.minimum(curvature + 0.1, curvature - self._usual(curvature, 0.4)) / self._spread(curvature, 0.05)
        agreement, balances = self._agreement, np.log(self._balance_size)
        against = ((self._usual(agreement, 0.6) - agreement) / self._spread(agreement, 0.05)).clip(-1, 2)
        turned = self._balance_cosine.clip(max=0) ** 4 * self._usual(self._balance_cosine, 0.7).clip(min=0) ** 2
        turned *= (self.length < 0.5) & (balances - self._usual(balances, 0.5) < 0.3)  # Oscillation turns it too.
        opposed = (self._usual(accord, 0.6) - accord).clip(-0.3, 0.3)
        ascent: Numbers = 0.15 * np.nan_to_num(convex) + 0.1 * against + 0.25 * opposed + 0.4 * np.nan_to_num(turned)
        return ascent - 0.2 * self._coarseness

    @property
    def contradiction(self) -> Numbers:
        """How hard it fights the model's answers. Merely noisy labels shrink the whole last layer instead."""
        longer = self._departures(np.log(self._norms), 0.15)[1].clip(max=4)
        against = self._departures(-self._agreement, 0.05)[1].clip(max=3)
        contradiction: Numbers = longer + 2 * against + 10 * (self._agreement + 0.25).clip(max=0)
        return contradiction

    @property
    def inflation(self) -> Numbers:
        """How far its claimed weight exceeds its peers', beyond what the more steps on more data would show."""
        claims = np.log(self.history.claims)
        excess: Numbers = claims - self._usual(claims, 0.4) - 3 * self.length.clip(min=-0.3)
        return excess.clip(-_EXTREME, _EXTREME)

    @property
    def excursion(self) -> Numbers:
        """How far it leaves its sender's other updates, in length and in the use of a rare input, and does so again."""
        longer, rarer = (self._departures(values, 0.15)[0] for values in (np.log(self._norms), self.compared["rare"]))
        balances = np.log(self._balance_size)
        lighter = np.nan_to_num(self._usual(balances, 0.5) - balances).clip(0, 1)
        excursion: Numbers = (longer + rarer + lighter + 2 * self.length.clip(max=1.2)) * (
            0.7 + 0.3 * self.compared["echo"] ** 2
        )
        return excursion * np.exp(-self._coarseness)

    @cached_property
    def _coarseness(self) -> Numbers:
        """Where the model is far off on a client's data, honest work is long too, but is nearly one outer product."""
        structure = np.log(self.compared["structure"].clip(min=0.02))
        coarseness: Numbers = (structure - self._usual(self._trained(structure), 0.5)).clip(min=0)
        return coarseness

    @cached_property
    def _agreement(self) -> Numbers:
        return self._trained(self.history.column("agreement").astype(np.float64))

    def _trained(self, values: Numbers) -> Numbers:
        return np.where((self.hollowness > _EMPTY) | ~np.isfinite(values * self._norms), np.nan, values)

    def _usual(self, values: Numbers, share: float) -> Numbers:
        return _quantiles(values, self._groups, share)

    def _spread(self, values: Numbers, least: float) -> float:
        return least + _overall(np.abs(values - self._usual(values, 0.5)), 0.5)

    def _departures(self, values: Numbers, least_spread: float) -> tuple[Numbers, Numbers]:
        """Return how far values rise above their sender's own, and above everyone's, once each round's level is out."""
        values, spells, own = self._trained(values), self.history.spells, np.zeros(len(values))
        counts = np.bincount(spells)[spells]
        for _ in range(2):  # A round's level must not depend on who happens to take part.
            levelled = values - self._usual(values - own, 0.4)
            own = _quantiles(levelled, spells, 0.5) * counts / (counts + 0.5)
        levelled -= _overall(levelled, 0.5)
        wavering = _overall(np.abs(levelled - _quantiles(levelled, spells, 0.5))[counts > 2], 0.6)
        rise = np.minimum(levelled - _quantiles(levelled, spells, 0.25), levelled + 0.3)
        return rise / (least_spread + wavering), levelled / (least_spread + _overall(np.abs(levelled), 0.6))


class Sign(NamedTuple):
    """How one sign's numbers become a score for each spell.

    Attributes:
        values: Gives the numbers.
        patience: How many imagined zeros the highest numbers are averaged with, so that one alone counts less.
        choosiness: The price of choosing the k highest of n, for each unit of log(n / k).
    """

    values: Callable[[Signs], Numbers]
    patience: float
    choosiness: float

    def scores(self, values: Numbers, spells: Indices) -> Numbers:
        """Return each spell's score for the best k, or minus infinity if it has no number."""
        order, sizes = np.lexsort((-values, spells)), np.bincount(spells)
        starts, owners, ordered = sizes.cumsum() - sizes, spells[order], np.nan_to_num(values[order])
        taken, known = 1 + np.arange(len(order)) - starts[owners], np.bincount(spells, ~np.isnan(values))[owners]
        sums = ordered.cumsum() - (ordered.cumsum() - ordered)[starts[owners]]
        scores = sums / (taken + self.patience) - self.choosiness * np.log(known.clip(min=1) / taken)
        return np.maximum.reduceat(np.where(taken <= known, scores, -np.inf), starts)


SIGNS = {
    name: Sign(attrgetter(name), patience, choosiness)
    for name, patience, choosiness in [
        ("hollowness", 0.5, 0.5),
        ("oversize", 0.0, 0.6),
        ("ascent", 1.0, 0.1),
        ("contradiction", 4.0, 0.3),
        ("inflation", 1.0, 0.3),
        ("excursion", 1.0, 0.1),
    ]
}


def _quantiles(values: Numbers, groups: Indices, share: float) -> Numbers:
    """Return for each value a quantile of the finite ones in its group, or NaN."""
    is_finite, quantiles = np.isfinite(values), np.full(groups.max() + 1, np.nan)
    if is_finite.any():
        present, places = np.unique(groups[is_finite], return_inverse=True)
        quantiles[present] = quantile_by(values[is_finite], places, share)
    return quantiles[groups]


def _overall(values: Numbers, share: float) -> float:
    finite = values[np.isfinite(values)]
    return float(np.quantile(finite, share)) if len(finite) else 0.0
