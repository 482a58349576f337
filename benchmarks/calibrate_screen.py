"""Fit the screen's scales on some clean logs and its null on others, and write them into the package."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import task_federations
from cheating import ODDITIES, Cheating, cases
from families import WORLDS
from incidents import Archive, archive_from_arguments
from testbed import CALIBRATION_SEEDS, TUNING_SEEDS
from testbed.federation import Federation

from flaudit.methods import screening
from flaudit.methods.screening.calibration import FILE_NAME, METHOD, Calibration
from flaudit.methods.screening.history import History
from flaudit.methods.screening.signs import SIGNS, Signs
from flaudit.roundlog import RoundLog
from flaudit.scan.profiles import profiles_of
from flaudit.support.records import rounded

Logs = dict[str, dict[str, Callable[[], Path]]]
"""By family and name, what makes a clean log or finds it in the cache."""
PLAIN_WORLDS = [world for world in WORLDS if world != "resnet"]
# The simulator takes its data set and its model from the seed, in turns of seven. These are its three cheapest.
_TUNED = [(world, 2) for world in PLAIN_WORLDS] + [(world, 1) for world in ("plain", "fedavgm", "size-weighted")]
_CALIBRATED = [(world, 700 + 7 * at + (0, 2, 1, 2, 2)[at % 5]) for at, world in enumerate(PLAIN_WORLDS[:13])]
_CALIBRATED += [(world, seed) for world in PLAIN_WORLDS if world not in ("table", "long") for seed in (9, 16, 23)]


def clean_logs(
    archive: Archive, testbed: Iterable[int], odd: Iterable[tuple], simulated: Iterable[tuple], tasks: Iterable[int]
) -> Logs:
    """Return the four families, for these seeds."""
    folder, data = archive.folder, archive.data_dir
    return {
        "test bed": {f"testbed_{s}": lambda s=s: Federation(s, data).incident(folder, 0).log for s in testbed},
        "odd sites": {
            f"{n}_{s}": lambda s=s, n=n: Cheating(s, data, n).record(folder) for s, n in odd if n in ODDITIES
        },
        "simulator": {f"{w}_{s}": lambda s=s, w=w: archive.clean(w, s).log for w, s in simulated},
        "other tasks": {f"task_{s}": lambda s=s: task_federations.incidents(s, data, folder)[0].log for s in tasks},
    }


def history_of(log: RoundLog) -> History:
    """Return a log's history, and leave no scan behind."""
    with tempfile.TemporaryDirectory() as cache:
        return History(profiles_of(log, Path(cache), 1, None))


@np.errstate(all="ignore")
def _highest_scores(path: Path) -> dict[str, float]:
    with RoundLog(path) as log:
        signs = Signs(history := history_of(log))
        finite = np.where(np.isfinite(history.column("norm")), 1, np.nan)  # An alert on any other update is true.
        scores = {name: sign.scores(finite * sign.values(signs), history.spells).max() for name, sign in SIGNS.items()}
    return {name: max(float(score), -1.0) for name, score in scores.items()} | {"spells": int(history.spells.max()) + 1}


def _measured(archive: Archive, logs: Logs) -> dict[str, list[dict[str, float]]]:
    def measured(name: str, log: Callable[[], Path]) -> dict[str, float]:
        return archive.result(f"screen-{METHOD}-{name}", lambda: _highest_scores(log()))

    return {family: [measured(*entry) for entry in members.items()] for family, members in logs.items()}


def _tail(tuning: dict[str, list[dict[str, float]]], name: str) -> tuple[float, float]:
    """The rare score is that of the family in which the sign is most misleading."""
    scores = [[top[name] for top in tops] for tops in tuning.values()]
    return rounded(np.quantile(np.concatenate(scores), 0.9)), rounded(max(np.quantile(part, 0.99) for part in scores))


def main() -> None:
    """Write the calibration."""
    archive, _ = archive_from_arguments(__doc__)
    tuning = _measured(
        archive, clean_logs(archive, TUNING_SEEDS, cases(20_000, 6), _TUNED, task_federations.TUNING_SEEDS)
    )
    others = clean_logs(archive, CALIBRATION_SEEDS, cases(30_000, 6), _CALIBRATED, task_federations.CALIBRATION_SEEDS)
    scales = Calibration(tails={name: _tail(tuning, name) for name in SIGNS}, nulls={})

    def highest(top: dict[str, float]) -> float:
        return rounded(max(scales.surprises(name, np.full(top["spells"], top[name]))[0] for name in SIGNS))

    nulls = {family: tuple(sorted(map(highest, tops))) for family, tops in _measured(archive, others).items()}
    fitted = scales.model_copy(update={"nulls": nulls})
    Path(screening.__file__).with_name(FILE_NAME).write_bytes(fitted.to_json() + b"\n")
    print({family: null[-6:] for family, null in nulls.items()})


if __name__ == "__main__":
    main()
