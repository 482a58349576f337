"""The method's fitted constants and innocent clients' scores, as `benchmarks/calibrate.py` wrote them."""

import hashlib
import math
from functools import cache
from importlib.resources import files
from typing import Self

import numpy as np

from flaudit.errors import UsageError
from flaudit.methods.influence.statistic import Measurements, quantile_by
from flaudit.scan.changes import Mask, Numbers
from flaudit.support.records import Record

METHOD = 2
"""Raise it whenever the scan or the statistic changes its numbers."""
FILE_NAME = "calibration.json"


class Formula(Record):
    """The fitted constants for one kind of change."""

    exponents: dict[str, float]
    """Of the factors of a sender's strength."""
    accomplice: float = 1.0
    """The factor that puts the other senders' scores on the scale of the leading suspect's."""
    dating: tuple[float, float, float]
    """For the bar that an attacker's change must pass: a factor, and the exponents of its highest z and of length."""

    def strengths(self, measured: Measurements) -> Numbers:
        """Return each sender's strength."""
        strengths: Numbers = np.prod([measured.factors[name] ** power for name, power in self.exponents.items()], 0)
        return strengths

    def scores(self, measured: Measurements) -> Numbers:
        """Return each sender's score. The leading suspect's is its strength, and nobody's is higher.

        Beside a real attack the question is only who shares in it. The others are scored by how far they stand out, and
        by how much they resemble the leader, which also finds those who joined too late to push.
        """
        strengths, standing = self.strengths(measured), measured.factors["standing"]
        top, unusual = strengths.max(), standing / measured.factors["usual"]
        beside = self.accomplice * (unusual * measured.resemblances) ** 2 / standing.max()
        scores: Numbers = np.where(strengths == top, top, beside.clip(max=top))
        return scores

    def shots(self, measured: Measurements) -> Mask:
        """Return the changes that carry the attack, should their sender be an attacker. Each sender has one or more."""
        (factor, of_top, of_length), (z, top, length) = self.dating, dating_terms(measured)
        shots: Mask = (z >= factor * top**of_top * length**of_length) | (z == top)
        return shots


def dating_terms(measured: Measurements) -> tuple[Numbers, Numbers, Numbers]:
    """Return, for each change, its z, its sender's highest, and its length as a share of that change's."""
    senders, z = measured.senders, np.exp(np.arcsinh(measured.influence_z + measured.push_z / 4))
    lengths = np.nan_to_num(measured.lengths / measured.pace, posinf=1e30).clip(min=1e-30)
    top = quantile_by(z, senders, 1.0)[senders]
    longest = quantile_by(np.where(z == top, lengths, 0), senders, 1.0)[senders]
    return z, top, (lengths / longest).clip(max=1.0)


class Scale(Record):
    """A formula, and the highest innocent score of each case on which it was calibrated."""

    formula: Formula
    nulls: dict[str, tuple[float, ...]]
    """In ascending order: for errors of `clean` runs, and for samples of `attacked` ones."""
    most_changes: int
    """In any of those logs."""

    def p_values(self, scores: Numbers, changes: int) -> Numbers:
        """Return how often any innocent client scored as high, in clean runs or beside attackers, whichever is more."""
        scores = scores / self._handicap(changes)
        shares = [(1 + len(null) - np.searchsorted(null, scores)) / (1 + len(null)) for null in self.nulls.values()]
        p_values: Numbers = np.max(shares, axis=0)
        return p_values

    def threshold(self, alpha: float, changes: int) -> float:
        """Return the score above which the p-value is at most alpha."""
        bars = (null[-max(1, math.floor(alpha * (1 + len(null))))] for null in self.nulls.values())
        return max(bars) * self._handicap(changes)

    def _handicap(self, changes: int) -> float:
        """A longer log gives innocent clients more chances. The scores' tail is a power law, so the bar is scaled."""
        tail = np.log(self.nulls["clean"][-2 - len(self.nulls["clean"]) // 50 :])
        return float(max(1.0, changes / self.most_changes) ** (tail[1:] - tail[0]).mean())


class Calibration(Record):
    """Everything that was fitted."""

    updates: Scale
    steps: Scale
    federations: int
    """How many gave the scores. Errors of one federation are alike, so this limits the smallest alpha."""
    ranges: dict[str, tuple[int, int]]
    """The least and the most `clients`, `rounds` and `parameters` that they had."""
    version: str = ""
    """The method's number, and the start of the file's digest."""

    @classmethod
    def read(cls, raw: bytes) -> Self:
        """Parse the file."""
        return cls.from_json(raw).model_copy(update={"version": f"{METHOD}-{hashlib.sha256(raw).hexdigest()[:8]}"})

    def check_alpha(self, alpha: float) -> None:
        """Refuse a false-alarm rate that so few federations cannot vouch for."""
        if alpha < (least := 1 / self.federations):
            raise UsageError(
                f"--alpha must be at least {least:.2g}: the calibration rests on {self.federations} federations"
            )


@cache
def calibration() -> Calibration:
    """Return the package's calibration."""
    return Calibration.read(files(__package__).joinpath(FILE_NAME).read_bytes())
