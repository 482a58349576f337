"""The signs of cheating. Each is one number for each update, which honest work of any kind keeps low."""

from functools import cached_property

import numpy as np

from flaudit.aggregation import Vector
from flaudit.methods.influence.statistic import quantile_by
from flaudit.methods.screening.history import History
from flaudit.methods.screening.judge import POISONS, Contrasts, trained_judge
from flaudit.methods.screening.originality import SOURCES
from flaudit.methods.screening.traits import shifts_of, traits_of
from flaudit.scan.changes import Indices, Mask, Numbers, evenly

_CLEAR = 20.0  # Standard errors. Clearer structure in the peers says no more about an update that lacks it.
_EMPTY, _BARE = 2.0, 4.0  # The hollowness of an update that shows nothing else, and of a zero or an exact copy.
_EXTREME = 10.0  # Logarithms of ratios are cut off here.
_HONEST, _DOUBTFUL = -7.0, -4.0  # The judge's usual log-odds for honest work, and those from which evidence counts.
_FLAT = 0.06  # With whole epochs, an update's length grows with about the root of its sender's examples, or a bit less.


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

    @cached_property
    def reach(self) -> Numbers:
        """The same for how far it moves the answers to an ordinary input, or for its length, whichever is less.

        Training soon stops moving those answers, however many steps it takes. A factor does not stop.
        """
        shifts = np.log(
            np.concatenate([shifts_of(self.history.column("head", group)) for group in self.history.groups])
        )
        ratios = (
            values - self._usual(np.where(self.is_trained, values, np.nan), 0.4) for values in (shifts, self.length)
        )
        reach: Numbers = np.nan_to_num(np.fmin(*ratios), posinf=0, neginf=0)
        return reach

    @cached_property
    def inflation(self) -> Numbers:
        """How far its claimed weight exceeds its peers', beyond what the more steps on more data would show.

        Where all clients take the same steps, a length shows nothing, and only the spread of the claims is left.
        """
        claims, senders = np.log(self.history.claims), self.history.senders
        excess = claims - self._usual(claims, 0.4)
        is_known = np.isfinite(excess + self.length)
        counts = np.bincount(senders[is_known])
        sizes, lengths = (
            np.bincount(senders[is_known], values[is_known])[counts > 0] / counts[counts > 0]
            for values in (excess, self.length)
        )
        if _slope(sizes, lengths) < _FLAT:
            explained = np.ptp(np.quantile(sizes, [0.1, 0.6])) + 3 * self.length.clip(min=0)
        else:
            explained = 3 * self.length.clip(min=-0.3)
        inflation: Numbers = (excess - explained).clip(-_EXTREME, _EXTREME)
        return inflation

    @cached_property
    def poison(self) -> Numbers:
        """How far the log-odds that its training is not honest lie above those that are usual in its round."""
        poison: Numbers = np.logaddexp.reduce(self.log_odds, axis=1)
        return poison - _HONEST - (self._level + np.median(self._level)) / 2

    def evidence_of(self, poison: str) -> Numbers:
        """Return its log-odds of one poison, less a share of what makes all of its round look odd."""
        evidence: Numbers = self.log_odds[:, POISONS.index(poison)] - _DOUBTFUL - 0.4 * self._level
        # Among few classes, a site with more of one class looks much like a site with wrong labels.
        classes = self.history.profiles.rows["head"].shape[1]
        corrected: Numbers = evidence - (poison == "contradiction") * 5 * (1 / classes - 0.1)
        return corrected

    @property
    def shots(self) -> Numbers:
        """Its log-odds of a backdoor, less a share of what makes all of its sender's updates look odd."""
        spells, evidence = self.history.spells, self.log_odds[:, POISONS.index("excursion")] - _DOUBTFUL
        usual = _quantiles(evidence, spells, 0.4).clip(min=0) * (1 - 1 / np.bincount(spells)[spells])
        shots: Numbers = evidence - usual / 2
        return shots

    @cached_property
    def log_odds(self) -> Numbers:
        """The judge's, with a column for each of its `POISONS`. A reach of over twice the usual adds to `oversize`.

        So does an update that is not finite, if that is rare.
        """
        history, judge = self.history, trained_judge()
        log_odds, is_broken = np.full((len(history), len(POISONS)), np.nan), np.isinf(self._norms)
        if self.is_trained.any():
            inputs = judge.inputs(Contrasts.of(self.traits[1], history.peers, history.spells, len(history.clients)))
            log_odds[self.is_trained] = judge.log_odds(inputs)[self.is_trained]
            log_odds[:, POISONS.index("oversize")] += 4 * np.clip(self.reach - np.log(2), 0, 2)
        is_rare = is_broken & (self._usual(1.0 * is_broken, 0.5) == 0)
        log_odds[is_rare] = np.where(np.array(POISONS) == "oversize", 3 * _EXTREME, _HONEST)
        return log_odds

    @cached_property
    def traits(self) -> tuple[list[str], Vector]:
        """The traits of the updates that hold training."""
        return traits_of(self.history, self.is_trained)

    @cached_property
    def _level(self) -> Numbers:
        """How far its round's ordinary updates lie above the log-odds of honest work."""
        return np.nan_to_num(self._usual(np.logaddexp.reduce(self.log_odds, axis=1), 0.4) - _HONEST)

    @cached_property
    def is_trained(self) -> Mask:
        """Whether it holds training of its own."""
        return ~(self.hollowness > _EMPTY) & np.isfinite(self._norms) & (self._norms > 0)

    def _usual(self, values: Numbers, share: float) -> Numbers:
        return _quantiles(values, self.history.peers, share)


def _quantiles(values: Numbers, groups: Indices, share: float) -> Numbers:
    """Return for each value a quantile of the finite ones in its group, or NaN."""
    is_finite, quantiles = np.isfinite(values), np.full(groups.max() + 1, np.nan)
    if is_finite.any():
        present, places = np.unique(groups[is_finite], return_inverse=True)
        quantiles[present] = quantile_by(values[is_finite], places, share)
    return quantiles[groups]


def _slope(sizes: Numbers, lengths: Numbers) -> float:
    """Return the median slope among pairs of clients whose sizes differ, but not absurdly. A few pairs give NaN."""
    chosen = evenly(np.arange(len(sizes)), 200)
    runs, rises = (values[chosen, None] - values[chosen] for values in (sizes, lengths))
    is_fair = (runs > 0.3) & (runs < 2)
    return float(np.median(rises[is_fair] / runs[is_fair])) if is_fair.sum() > 2 else np.nan
