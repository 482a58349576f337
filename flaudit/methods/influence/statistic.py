"""The method's arithmetic, from a few numbers for each change to the factors of each sender's strength."""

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
_TAIL = 0.05
_USUAL = 0.25  # The quantile that stands for honest work, even if most of a group attacks.
_LEAST_SPREAD = 0.02  # In log-odds. A log of equal or idle updates must make none look extreme.
MIN_PEERS = 3
_PEAK = 1 / 3
_AMPLE = 200.0
_MOST = 20.0  # No lesser factor may decide alone.
_MOST_USUAL = 10.0  # A client who takes part only to attack has no usual work to excuse it.
_DEEP = 10.0  # Layers. Calibration has no deeper model.
_ORDINARY_LENGTH, _BOOSTED_LENGTH = 1.5, 3.0
_NOISE, _LONG = 3.5, 10.0  # Standard deviations, and times the round's median length.
_SLIGHT = 2.0  # Log-odds.
_REMOTE = -6.0  # Log-odds. Among thousands of classes, all learning starts from far below this.
_LEAP = 6.0  # Log-odds.
_SPLITS = 64  # Trying every one would take quadratic time.


@dataclass(frozen=True)
class Measurements:
    """What the scan found for one question, on changes in order of round.

    Attributes:
        rounds: Each change's round.
        senders: Its sender, numbered from 0.
        lengths: Its length, as a multiple of the released model's.
        influence: Its product with the whitened gradient of the answer's log-odds, with a column for each matrix,
            and a last one for all other parameters.
        resemblance: How like the leading suspect's updates it is along new directions, in standard deviations.
        stored: The round of each stored model, up to the released one.
        log_odds: The answer's log-odds in each of those.
        chance: For a change that looks random, the standard deviation of the summed influence of noise of its length.
        may_be_right: Whether honest data can hold that very answer, as it can a reply but not a wrong label.
    """

    rounds: Indices
    senders: Indices
    lengths: Numbers
    influence: Numbers
    resemblance: Numbers
    stored: Indices
    log_odds: Numbers
    chance: Numbers | float = 0.0
    may_be_right: bool = False

    @cached_property
    def peers(self) -> Indices:
        """For each change, the number of its round among the others."""
        return peers_of(self.rounds)

    @cached_property
    def relative_lengths(self) -> Numbers:
        """Each change's length, as a multiple of its round's median."""
        return self.lengths / quantile_by(self.lengths, self.peers, 0.5)[self.peers]

    @property
    def pace(self) -> Numbers:
        """For each change, how many times longer than usual its round's changes are, as they are early in training.

        Each is compared with its own sender's, so that it does not matter which clients happen to take part.
        """
        ratios = self.lengths / quantile_by(self.lengths, self.senders, 0.5)[self.senders]
        pace: Numbers = quantile_by(ratios, self.peers, _USUAL)[self.peers].clip(min=1.0)
        return pace

    @property
    def is_noise(self) -> Mask:
        """The very long changes whose influence noise would match. Noise stands out by its length alone."""
        is_weak: Mask = abs(self.influence.sum(axis=1)) < _NOISE * self.chance
        return is_weak & (self.relative_lengths > _LONG)

    @cached_property
    def z(self) -> Numbers:
        """How far each change's influence stands out. A layer in which all changes vary much counts for less."""
        return self._unshared(standardised(self._weighted()))

    def _weighted(self) -> Numbers:
        """Sum the layers. Only one copy of them is made, since a long log's take much memory."""
        layers = self.influence / self.pace[:, None]
        layers[self.is_noise] = 0
        spreads = np.array([np.median(layer) - np.quantile(layer, _TAIL) for layer in layers.T]) + _LEAST_SPREAD
        weights = 1 / (spreads + spreads.mean())
        sums: Numbers = layers @ (weights / weights.mean())
        return sums

    def _unshared(self, z: Numbers) -> Numbers:
        """Leave out what a whole round shares. Under Scaffold, for one, every client repeats an earlier attack."""
        return z - quantile_by(z, self.peers, _USUAL)[self.peers].clip(min=0) if self.senders.any() else z

    @cached_property
    def strongest(self) -> Indices:
        """For each sender, its change with the highest z."""
        return np.lexsort((self.z, self.senders))[np.cumsum(np.bincount(self.senders)) - 1]

    @cached_property
    def peaks(self) -> Mask:
        """The changes that come near their sender's highest z. Each sender has one or more."""
        highest = self.z[self.strongest][self.senders]
        peaks: Mask = self.z >= np.minimum(highest, _PEAK * highest)
        return peaks

    @cached_property
    def resemblances(self) -> Numbers:
        """For each sender, how like the leading suspect's its changes are, from 1 up."""
        return _levelled(strongest_sums(self._unshared(self.resemblance), self.senders))

    @cached_property
    def factors(self) -> dict[str, Numbers]:
        """For each sender, the numbers of which its strength is a product. None is below 1."""
        z, senders = self.z, self.senders
        usual = quantile_by(z, senders, _USUAL)
        # A sender who adds noise stands out in both directions, and is measured by its own lower tail.
        noise = 1 + ((usual - NormalDist().inv_cdf(_TAIL)) / NormalDist().inv_cdf(_USUAL)).clip(min=0)
        sums = strongest_sums(z, senders) / noise
        first, last = (
            quantile_by(self.rounds[self.peaks].astype(np.float64), senders[self.peaks], end) for end in (0, 1)
        )
        odds = self.log_odds.clip(min=_REMOTE)
        rise = odds[np.searchsorted(self.stored, last)] - odds[np.searchsorted(self.stored, first) - 1]
        lesser = {
            "usual": (1 + usual).clip(max=_MOST_USUAL),
            "history": 1 + np.bincount(senders, self.rounds < first[senders]),
            "rise": 1 + np.nan_to_num(rise),
            "crowd": 1 + np.median(sums) * (len(sums) > 1),
            "opposite": 1 + strongest_sums(-z, senders).max(),
            "depth": min(self.influence.shape[1] - 1.0, _DEEP),
        }
        limited = {name: np.broadcast_to(values, sums.shape).clip(1, _MOST) for name, values in lesser.items()}
        return {"standing": _levelled(sums), **limited}

    def is_boosted(self, sender: int) -> bool:
        """Return whether a sender's strongest change stands out, and is far longer than its peers' and its own."""
        at, lengths = self.strongest[sender], self.relative_lengths
        usual = max(1.0, float(np.median(lengths[self.senders == sender])))
        return bool(self.z[at] > _NOISE and lengths[at] > _BOOSTED_LENGTH * usual)

    def is_sole_source(self, sender: int) -> bool:
        """Return whether a sender may just be the only one with data of this kind.

        Such a sender pulls toward the answer from its first changes on, at an ordinary length, and can teach a wrong
        answer slightly. It can teach a right one in full, ever harder, and may stand out only when others have begun.
        """
        own = self.senders == sender
        peaks, pulls = own & self.peaks, self.peaks | (self.may_be_right & (self.z > _NOISE))
        is_steady = bool(pulls[own].argmax() < _USUAL * own.sum())
        if np.median(self.relative_lengths[peaks]) >= _ORDINARY_LENGTH:
            return False
        if not self.may_be_right:
            return is_steady and self.factors["rise"][sender] < 1 + _SLIGHT
        earlier = self.log_odds[self.stored < self.rounds[peaks][0]].clip(min=_REMOTE)
        return is_steady or earlier[-1] - earlier[0] > _SLIGHT


def _levelled(sums: Numbers) -> Numbers:
    """Scale the senders' sums down together, and add 1.

    An honest site with unusual data can reach any z, and a faint echo of an enormous attack is no likeness.
    """
    levelled: Numbers = 1 + sums / (1 + sums.max() / _AMPLE)
    return levelled


def has_leap(log_odds: Numbers) -> bool:
    """Return whether an answer was learned more abruptly than ordinary errors are: in all, or in one late round."""
    odds = log_odds[np.isfinite(log_odds)].clip(min=_REMOTE)
    rises = np.diff(odds)[len(odds) // 4 :]
    is_sudden = rises.size and rises.max() > _LEAP / 2 * (1 + np.quantile(abs(rises), 1 - _USUAL))
    return bool(is_sudden) or largest_step(odds) > _LEAP


def largest_step(series: Numbers) -> float:
    """Return the most by which the median after some point exceeds the median before it, or else 0."""
    splits = evenly(np.arange(1, len(series)), _SPLITS)
    return max([0.0, *(float(np.median(series[at:]) - np.median(series[:at])) for at in splits)])


def least_helping(effects: Measurements) -> Mask:
    """Return the changes of the half of the senders that stand out least; of a single sender, that half of its own."""
    senders = effects.senders
    suspicion = strongest_sums(effects.z, senders) if senders.any() else effects.z
    least: Mask = suspicion <= np.median(suspicion)
    return least[senders] if senders.any() else least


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


def peers_of(rounds: Indices) -> Indices:
    """Number the rounds of changes that are in order of round. A round with few changes joins the next."""
    sizes = [0]
    for size in np.unique(rounds, return_counts=True)[1].tolist():
        if sizes[-1] >= MIN_PEERS:
            sizes.append(0)
        sizes[-1] += size
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return groups - ((groups > 0) & (np.bincount(groups)[groups] < MIN_PEERS))


def quantile_by(values: Numbers, groups: Indices, share: float) -> Numbers:
    """Return a quantile of each group's values. The groups are numbered from 0, without a gap."""
    ordered, counts = values[np.lexsort((values, groups))], np.bincount(groups)
    places = np.cumsum(counts) - counts + share * (counts - 1)
    quantiles: Numbers = np.interp(places, np.arange(len(ordered), dtype=np.float64), ordered)
    return quantiles
