"""Weighing an update's traits together. A small network does it, which `benchmarks/screen_judge.py` trained."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple, Self

import numpy as np

from flaudit.aggregation import Vector
from flaudit.methods.screening.history import places_by
from flaudit.scan.changes import Indices
from flaudit.support.records import Record

POISONS = ("contradiction", "ascent", "oversize", "excursion")
"""What the judge tells from honest work: wrong labels, a flipped sign, a factor, and a backdoor."""
FILE_NAME = "judge.json"
_EDGE = 2.5  # Standard deviations. A federation unlike those in the training counts as one at their edge.
Matrix = tuple[tuple[float, ...], ...]


class Contrasts(NamedTuple):
    """Each update's traits, split into what its round has in common and what sets it apart.

    Attributes:
        level: Its round's median, whoever happens to take part.
        apart: How far it is above that level.
        lasting: The mean of that over its spell.
        sudden: How far it is above its spell's median too.
        sizes: How many updates its spell has, and how many clients the log.
    """

    level: Vector
    apart: Vector
    lasting: Vector
    sudden: Vector
    sizes: Vector

    @classmethod
    def of(cls, traits: Vector, peers: Indices, spells: Indices, clients: int) -> Self:
        """Split the traits of these groups of peers, and these spells."""
        counts, own = np.bincount(spells)[spells, None].astype(np.float32), np.zeros_like(traits)
        for _ in range(2):
            level = _medians_by(traits - own, peers) + np.nan_to_num(median_of(own))
            own = np.nan_to_num(_medians_by(apart := traits - level, spells)) * counts / (counts + 1)
        sums, known = (
            [np.bincount(spells, one) for one in part.T] for part in (np.nan_to_num(apart), np.isfinite(apart))
        )
        lasting = (np.array(sums) / (np.array(known) + 0.5)).T[spells].astype(np.float32)
        return cls(level, apart, lasting, apart - own, np.hstack([counts, np.full_like(counts, clients)]))

    @property
    def spread(self) -> Vector:
        """For each trait, how far apart this log's updates usually are."""
        return median_of(np.abs(self.apart))


class Judge(Record):
    """A network with one hidden layer. The last row of each matrix is its bias."""

    scales: dict[str, tuple[float, float, float]]
    """For each trait in the training: its usual spread, its mean level, and the factor that standardises a level."""
    hidden: Matrix = ()
    output: Matrix = ()
    """A column for honest work, and one for each of the `POISONS`."""

    def inputs(self, contrasts: Contrasts) -> Vector:
        """Return what the network is shown. What is unknown counts as usual."""
        level, apart, lasting, sudden, sizes = contrasts
        spread, usual, factor = np.array(list(self.scales.values()), np.float32).T
        spread = spread + np.nan_to_num(contrasts.spread)
        shown = [np.arcsinh(part / spread) for part in (apart, lasting, sudden)]
        shown.append(0.7 * ((level - usual) * factor).clip(-_EDGE, _EDGE))
        shown.append(np.array([4, 8], np.float32) / np.sqrt(sizes) - 2)
        inputs: Vector = np.nan_to_num(np.hstack(shown))
        return inputs

    def log_odds(self, inputs: Vector) -> Vector:
        """Return each update's log-odds of each poison against honest work."""
        hidden, output = np.array(self.hidden, np.float32), np.array(self.output, np.float32)
        logits = (inputs @ hidden[:-1] + hidden[-1]).clip(min=0) @ output[:-1] + output[-1]
        log_odds: Vector = logits[:, 1:] - logits[:, :1]
        return log_odds


@cache
def trained_judge() -> Judge:
    """Return the package's judge."""
    return Judge.from_json(files(__package__).joinpath(FILE_NAME).read_bytes())


def median_of(values: Vector) -> Vector:
    """Return each column's median without its NaN. NumPy's own is slow on many small arrays, and warns."""
    ordered, counts, each = np.sort(values, axis=0), np.isfinite(values).sum(axis=0), np.arange(values.shape[1])
    median: Vector = (ordered[(counts - 1) // 2, each] + ordered[counts // 2, each]) / 2
    return median


def _medians_by(values: Vector, keys: Indices) -> Vector:
    medians: Vector = np.array([median_of(values[places]) for places in places_by(keys)])[keys]
    return medians
