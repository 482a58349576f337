"""The method's fitted constants and innocent clients' scores, as `benchmarks/calibrate.py` wrote them."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import Self

import numpy as np

from flaudit.errors import UsageError
from flaudit.methods.influence.statistic import Measurements
from flaudit.scan.changes import Mask, Numbers
from flaudit.support.records import Record

METHOD = 7
"""Raise it whenever the scan or the statistic changes its numbers."""
MAX_ALPHA = 0.1
FILE_NAME = "calibration.json"


class Formula(Record):
    """The fitted constants for one kind of change."""

    exponents: dict[str, float]
    """Of the factors of a sender's strength."""
    accomplice: float = 1.0
    """The factor that puts the other senders' scores on the scale of the leading suspect's."""
    ceiling: float = math.inf
    """The highest score that a sole source gets. It raises a doubt, and accuses nobody at the default alpha."""
    dating: tuple[float, float]
    """For the bar that an attacker's change must pass: a factor, and the exponent of its sender's highest mark."""

    def strengths(self, measured: Measurements) -> Numbers:
        """Return each sender's strength."""
        strengths: Numbers = np.prod([measured.factors[name] ** power for name, power in self.exponents.items()], 0)
        return strengths

    def scores(self, measured: Measurements) -> Numbers:
        """Return each sender's score. The leading suspect's is the highest: its strength, unless it is a sole source.

        Beside a real attack the question is only who shares in it. Honest clients react to an attack too, so the
        others must resemble the leader. That also finds those who joined when there was little left to teach.
        The rise may be the leader's work, and the likeness that of honest data, so the two never outweigh the standing.
        """
        strengths, rise = self.strengths(measured), measured.factors["rise"] ** self.exponents["rise"]
        borrowed = np.minimum(rise * np.sqrt(measured.resemblances), measured.factors["standing"])
        top, beside = strengths.max(), self.accomplice * strengths / rise * borrowed
        limit = min(top, self.ceiling) if measured.is_sole_source(int(strengths.argmax())) else top
        scores: Numbers = np.where(strengths == top, limit, beside.clip(max=top) * (limit / top))
        return scores

    def shots(self, measured: Measurements) -> Mask:
        """Return the changes that carry the attack, should their sender be an attacker. Each sender has one or more."""
        (factor, exponent), marks = self.dating, 1 + measured.z.clip(min=0)
        highest = marks[measured.strongest][measured.senders]
        shots: Mask = marks >= np.minimum(highest, factor * highest**exponent)
        return shots


class Scale(Record):
    """A formula, and the highest innocent score of each case on which it was calibrated."""

    formula: Formula
    nulls: dict[str, tuple[float, ...]]
    """In ascending order: for errors of `clean` runs, and for samples of `attacked` ones."""
    federations: int
    """How many gave the scores."""

    def p_values(self, scores: Numbers) -> Numbers:
        """Return how often any innocent client scored as high, in clean runs or beside attackers, whichever is more.

        Cases of one federation are alike, so the log in hand counts as one more federation, not as one more case.
        """
        return p_values_among(self.nulls.values(), self.federations, scores)

    def threshold(self, alpha: float) -> float:
        """Return the score above which the p-value is at most alpha."""
        share = max(0.0, (alpha * (1 + self.federations) - 1) / self.federations)
        bars = (null[-1 - math.floor(share * len(null))] for null in self.nulls.values())
        return max(bars)


class Calibration(Record):
    """Everything that was fitted."""

    updates: Scale
    steps: Scale
    ranges: dict[str, tuple[int, int]]
    """The least and the most `clients`, `rounds` and `parameters` that the federations had."""
    version: str = ""
    """The method's number, and the start of the file's digest."""

    @classmethod
    def read(cls, raw: bytes) -> Self:
        """Parse the file."""
        return cls.from_json(raw).model_copy(update={"version": f"{METHOD}-{hashlib.sha256(raw).hexdigest()[:8]}"})

    def check_alpha(self, alpha: float) -> None:
        """Refuse a false-alarm rate that so few federations cannot vouch for."""
        if alpha < 1 / (1 + (count := self.updates.federations)):
            raise UsageError(f"--alpha must be at least 1/{1 + count}: the calibration rests on {count} federations")


def p_values_among(nulls: Iterable[Sequence[float]], logs: int, scores: Numbers) -> Numbers:
    """Return the highest share of any sorted null that reaches each score, with the log in hand as one more log."""
    # Whole numbers are multiplied first, so that a p-value which equals alpha is not rounded above it.
    reaching = np.max([logs * (len(null) - np.searchsorted(null, scores)) / len(null) for null in nulls], axis=0)
    p_values: Numbers = (1 + reaching) / (1 + logs)
    return p_values


@cache
def calibration() -> Calibration:
    """Return the package's calibration."""
    return Calibration.read(files(__package__).joinpath(FILE_NAME).read_bytes())
