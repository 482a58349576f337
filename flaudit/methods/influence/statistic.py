"""The method's arithmetic, from a few numbers for each change to a score for each sender."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from flaudit.scan.changes import Indices, Mask, Numbers, evenly

DAMPING = 0.05
"""No direction counts as rarer than this share of its layer's mean variance."""
MIN_CHANGES = 8
"""With fewer, there are no peers to stand out from."""
STRONGEST = 4
"""How many of a sender's changes add up to its score."""
_REFERENCE_SHARE = 0.6
_TAIL = 0.05
_LEAST_SPREAD = 0.01  # Logits. A majority of idle updates must not make any real one look extreme.
_USUAL = 0.25  # The quantile that stands for honest work, even if most of a group attacks.
_MIN_PEERS = 3
_MAX_OPPOSITE = 15.0  # Or an attacker could hide behind one huge update against the answer.
_REMOTE = -6.0  # Log-odds. Among thousands of classes, all learning starts from far below this.
_SPLITS = 64  # Trying every one would take quadratic time.


@dataclass(frozen=True)
class Measurements:
    """What the scan found for one question, on changes in order of round.

    Attributes:
        rounds: Each change's round.
        senders: Its sender, numbered from 0.
        lengths: Its length.
        push: How far it moves the behaviour's score when it is applied in full.
        influence: Its product with the whitened gradient of that score.
        resemblance: How like the leading suspect's updates it is along new directions, in standard deviations.
        scores: The behaviour's score in each stored model, up to the released one.
        log_odds: Likewise.
    """

    rounds: Indices
    senders: Indices
    lengths: Numbers
    push: Numbers
    influence: Numbers
    resemblance: Numbers
    scores: Numbers
    log_odds: Numbers

    @cached_property
    def pace(self) -> Numbers:
        """For each change, how many times longer than usual its round's changes are, as they are early in training.

        Each is compared with its own sender's, so that it does not matter which clients happen to take part.
        """
        sizes = [0]
        for size in np.unique(self.rounds, return_counts=True)[1].tolist():
            if sizes[-1] >= _MIN_PEERS:  # A round with fewer changes is joined with the next.
                sizes.append(0)
            sizes[-1] += size
        groups = np.repeat(np.arange(len(sizes)), sizes)
        groups -= (groups > 0) & (np.bincount(groups)[groups] < _MIN_PEERS)
        lengths = self.lengths.clip(1e-30, 1e30)
        ratios = lengths / quantile_by(lengths, self.senders, 0.5)[self.senders]
        pace: Numbers = quantile_by(ratios, groups, _USUAL)[groups].clip(min=1.0)
        return pace

    @cached_property
    def push_z(self) -> Numbers:
        """Each push, at the usual pace, against all the others."""
        return standardised(self.push / self.pace)

    @cached_property
    def influence_z(self) -> Numbers:
        """The same for influence."""
        return standardised(self.influence / self.pace)

    @cached_property
    def z(self) -> Numbers:
        """Their sum. Influence finds triggers, and push finds answers that need none, such as flipped labels."""
        return self.push_z + self.influence_z

    @cached_property
    def resemblances(self) -> Numbers:
        """For each sender, how like the leading suspect's its changes are, from 1 up."""
        return 1 + strongest_sums(self.resemblance, self.senders)

    @cached_property
    def factors(self) -> dict[str, Numbers]:
        """For each sender, the numbers of which its strength is a product. None is below 1."""
        senders, odds = self.senders, self.log_odds[np.isfinite(self.log_odds)]
        # A sender who adds noise stands out in both directions, and is measured by its own lower tail.
        noise = (quantile_by(self.influence_z, senders, _USUAL) / NormalDist().inv_cdf(_USUAL)).clip(min=1.0)
        # An ordinary error is a near thing: it comes and goes, and another answer stays close to it.
        mean_fall = -np.diff(odds).clip(max=0).sum() / max(1, len(odds) - 1)
        wavering = (1 + mean_fall) * (1 + max(0.0, self.scores[-1] - odds[-1]))
        # Where the released model overshot, its gradient points back. So influence cannot cancel a push.
        return {
            "standing": 1 + strongest_sums(self.push_z + self.influence_z.clip(min=0), senders) / noise,
            "taught": 1 + strongest_sums((self.push + self.influence.clip(min=0)) / self.pace, senders) / noise,
            "usual": 1 + quantile_by(self.push_z, senders, _USUAL).clip(min=0),
            "climb": np.full(len(noise), 1 + largest_step(odds.clip(min=_REMOTE))),
            "wavering": np.full(len(noise), wavering),
            "opposite": np.full(len(noise), min(_MAX_OPPOSITE, 1 + strongest_sums(-self.z, senders).max())),
        }


def largest_step(series: Numbers) -> float:
    """Return the most by which the median after some point exceeds the median before it, or else 0."""
    splits = evenly(np.arange(1, len(series)), _SPLITS)
    return max([0.0, *(float(np.median(series[at:]) - np.median(series[:at])) for at in splits)])


def least_pushing(push: Numbers, senders: Indices) -> Mask:
    """Return the changes that push least. A sender's record counts too, since a learned backdoor pushes little."""
    z = standardised(push)
    suspicion = z + (np.bincount(senders, z) / np.sqrt(np.bincount(senders)))[senders]
    least: Mask = suspicion <= np.quantile(suspicion, _REFERENCE_SHARE)
    return least


def standardised(values: Numbers, peers: Numbers | None = None, least_spread: float = _LEAST_SPREAD) -> Numbers:
    """Return values in standard deviations that are read off their peers' lower tail, which attackers do not reach."""
    low, median = np.quantile(values if peers is None else peers, [_TAIL, 0.5])
    z: Numbers = (values - median) / max((low - median) / NormalDist().inv_cdf(_TAIL), least_spread)
    return z


def strongest_sums(values: Numbers, senders: Indices) -> Numbers:
    """Return each sender's largest sum of its k highest values over the root of k, which is how chance grows."""
    ordered, counts = values[np.lexsort((-values, senders))], np.bincount(senders)
    starts, sums, best = np.cumsum(counts) - counts, np.zeros(len(counts)), np.zeros(len(counts))
    for rank in range(STRONGEST):
        sums += np.where(rank < counts, ordered.take(starts + rank, mode="clip"), 0)
        best = np.maximum(best, sums / np.sqrt(rank + 1))
    return best


def quantile_by(values: Numbers, groups: Indices, share: float) -> Numbers:
    """Return a quantile of each group's values. The groups are numbered from 0, without a gap."""
    ordered, counts = values[np.lexsort((values, groups))], np.bincount(groups)
    places = np.cumsum(counts) - counts + share * (counts - 1)
    quantiles: Numbers = np.interp(places, np.arange(len(ordered)), ordered)
    return quantiles
