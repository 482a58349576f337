"""Find what the screen makes of clean logs that its judge did not learn from, and write that. A rerun resumes.

python benchmarks/calibrate_screen.py --data-dir DIR --cache DIR
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from cheating import GROUPS, ODDITIES, cases
from incidents import Archive, archive_from_arguments
from screen_logs import PLAIN_WORLDS, clean_logs, history_of, task_seeds

from flaudit.methods import screening
from flaudit.methods.screening.calibration import FILE_NAME, METHOD, Calibration
from flaudit.methods.screening.groups import SIGNS, strengths_of
from flaudit.methods.screening.signs import Signs
from flaudit.roundlog import RoundLog
from flaudit.support.records import rounded

_TESTBED, _TASKS = [*range(9000, 9160), *range(12000, 12200)], task_seeds(range(2800, 2820))
_LONE = [
    "fast",
    "large",
    "none",
    "none",
    "own-optimiser",
    "fast",
    "large",
    "none",
    "slow",
    "fixed-steps",
    "none",
    "sparse",
]
_ODD = cases(61_000, _LONE * 4) + cases(62_000, [*GROUPS, *ODDITIES[:7], "none", "none", "none"] * 5)
_ODD += cases(82_000, [*ODDITIES, *GROUPS] * 3)
_SIMULATED = [(world, 254) for world in PLAIN_WORLDS[::2]]


@np.errstate(all="ignore")
def _strengths(log: Callable[[], Path]) -> dict[str, float]:
    with RoundLog(log()) as opened:
        signs = Signs(history := history_of(opened))
        signs.log_odds[np.isinf(history.column("norm"))] = np.nan  # An alert on such an update is true.
        return {name: max(value, -5.0) for name, value in strengths_of(signs).items()}


def _tail(test: str, logs: list[dict[str, float]]) -> tuple[float, float]:
    ordered = np.sort([log[test] for log in logs])
    return rounded(np.quantile(ordered, 0.75)), rounded(ordered[-len(ordered) // 25 :].mean())


def calibrate(archive: Archive) -> Calibration:
    """Return the calibration."""
    strengths = {
        family: [archive.result(f"strengths-{METHOD}-{name}", partial(_strengths, log)) for name, log in logs.items()]
        for family, logs in clean_logs(archive, _TESTBED, _ODD, _SIMULATED, _TASKS).items()
    }
    # Each of these is too small for a null of its own.
    strengths["test bed"] += strengths.pop("odd sites")
    strengths["simulator"] += strengths.pop("other tasks")
    everything = [log for logs in strengths.values() for log in logs]
    tests = [test for sign in SIGNS.values() for test in sign.tests]
    scales = Calibration(tails={test: _tail(test, everything) for test in tests}, nulls={})

    def highest(log: dict[str, float]) -> float:
        return rounded(max(scales.surprise(test, strength, 1) for test, strength in log.items()))

    nulls = {family: tuple(sorted(map(highest, logs))) for family, logs in strengths.items()}
    return scales.model_copy(update={"nulls": nulls})


if __name__ == "__main__":
    fitted = calibrate(archive_from_arguments(__doc__)[0])
    Path(screening.__file__).with_name(FILE_NAME).write_bytes(fitted.to_json() + b"\n")
    print(fitted.tails, {family: (len(null), null[-6:]) for family, null in fitted.nulls.items()})
