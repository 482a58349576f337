"""What clean logs score, as `benchmarks/calibrate_screen.py` wrote it."""

import hashlib
import math
from functools import cache
from importlib.resources import files

import numpy as np

from flaudit.errors import UsageError
from flaudit.methods.influence.calibration import p_values_among
from flaudit.support.records import Record

METHOD = 4
"""Raise it whenever the profiles, the traits, the judge or the signs change their numbers."""
FILE_NAME = "calibration.json"
_USUAL_SPELLS = 200  # The test bed has no more clients than this.


class Calibration(Record):
    """Puts the tests on one scale, and says how far clean logs get on it."""

    tails: dict[str, tuple[float, float]]
    """For each test, a strength that one clean log in four reached, and a rare one. They are surprises 1 and 2."""
    nulls: dict[str, tuple[float, ...]]
    """For each family, the highest surprise of each clean log, ascending. The judge learned from none of them."""
    version: str = ""
    """The method's number, and the start of the file's digest."""

    def surprise(self, test: str, strength: float, spells: int) -> float:
        """Return a strength on the common scale. More spells give more chances: ten times as many cost one unit."""
        common, rare = self.tails[test]
        return 1 + (strength - common) / (rare - common) - math.log10(max(1.0, spells / _USUAL_SPELLS))

    @property
    def logs(self) -> int:
        """How many there were."""
        return sum(map(len, self.nulls.values()))

    def p_value(self, surprise: float) -> float:
        """Return how often a log had any surprise as high, in the worst family. The log in hand counts as one more."""
        return float(p_values_among(self.nulls.values(), self.logs, np.array([surprise]))[0])

    def check_alpha(self, alpha: float) -> None:
        """Refuse a rate that so few logs cannot vouch for."""
        if alpha < 1 / (1 + (count := self.logs)):
            raise UsageError(f"--alpha must be at least 1/{1 + count}: the calibration rests on {count} clean logs")


@cache
def calibration() -> Calibration:
    """Return the package's calibration."""
    raw = files(__package__).joinpath(FILE_NAME).read_bytes()
    return Calibration.from_json(raw).model_copy(update={"version": f"{METHOD}-{hashlib.sha256(raw).hexdigest()[:8]}"})
