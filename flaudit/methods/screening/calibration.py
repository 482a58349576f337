"""The judge, and what clean logs score, as `benchmarks/calibrate_screen.py` wrote them."""

import hashlib
import math
from functools import cache
from importlib.resources import files

from flaudit.errors import UsageError
from flaudit.methods.influence.calibration import p_values_among
from flaudit.methods.screening.judge import Judge
from flaudit.scan.changes import Numbers
from flaudit.support.records import Record

METHOD = 2
"""Raise it whenever the profiles, the traits or the signs change their numbers."""
FILE_NAME = "calibration.json"
_USUAL_SPELLS = 200  # The test bed has no more clients than this.


class Calibration(Record):
    """Puts the signs on one scale, and says how far clean logs get on it."""

    judge: Judge
    tails: dict[str, tuple[float, float]]
    """For each sign, a score that one clean log in 10 reached, and a rare one. They are surprises 1 and 2."""
    nulls: dict[str, tuple[float, ...]]
    """For each family, the highest surprise of each clean log, ascending. A judge that had not seen it scored it."""
    version: str = ""
    """The method's number, and the start of the file's digest."""

    def surprises(self, sign: str, scores: Numbers) -> Numbers:
        """Return the spells' surprises. More spells give more chances: ten times as many cost one unit."""
        common, rare = self.tails[sign]
        return 1 + (scores - common) / (rare - common) - math.log10(max(1.0, len(scores) / _USUAL_SPELLS))

    @property
    def logs(self) -> int:
        """How many there were."""
        return sum(map(len, self.nulls.values()))

    def p_values(self, surprises: Numbers) -> Numbers:
        """Return how often a log had any surprise as high, in the worst family. The log in hand counts as one more."""
        return p_values_among(self.nulls.values(), self.logs, surprises)

    def check_alpha(self, alpha: float) -> None:
        """Refuse a rate that so few logs cannot vouch for."""
        if alpha < 1 / (1 + (count := self.logs)):
            raise UsageError(f"--alpha must be at least 1/{1 + count}: the calibration rests on {count} clean logs")


@cache
def calibration() -> Calibration:
    """Return the package's calibration."""
    raw = files(__package__).joinpath(FILE_NAME).read_bytes()
    return Calibration.from_json(raw).model_copy(update={"version": f"{METHOD}-{hashlib.sha256(raw).hexdigest()[:8]}"})
