"""Fit the screen's scales on some clean logs and its null on others, and write them into the package."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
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

_WORLDS = [world for world in WORLDS if world != "resnet"]
_TUNING = TUNING_SEEDS, cases(20_000, 6), [(world, 2) for world in _WORLDS]
# The simulator takes its data set and model from the seed. These are its three cheapest.
_CALIBRATION = (
    CALIBRATION_SEEDS,
    cases(30_000, 6),
    [(world, 700 + 7 * at + (0, 2, 1, 2)[at % 4]) for at, world in enumerate(_WORLDS + _WORLDS[::-1])],
)


def history_of(log: RoundLog) -> History:
    """Return a log's history, and leave no scan behind."""
    with tempfile.TemporaryDirectory() as cache:
        return History(profiles_of(log, Path(cache), 1, None))


@np.errstate(all="ignore")
def _highest_scores(path: Path) -> dict[str, float]:
    with RoundLog(path) as log:
        signs = Signs(history := history_of(log))
        scores = {name: sign.scores(sign.values(signs), history.spells).max() for name, sign in SIGNS.items()}
    return {name: max(float(score), -1.0) for name, score in scores.items()} | {"spells": int(history.spells.max()) + 1}


def _measured(archive: Archive, seeds: list[int], odd: list[tuple], simulated: list[tuple]) -> Iterator[tuple]:
    folder, data = archive.folder, archive.data_dir
    jobs = {
        "test bed": {f"testbed_{s}": lambda s=s: Federation(s, data).incident(folder, 0).log for s in seeds},
        "odd sites": {
            f"{name}_{s}": lambda s=s, name=name: Cheating(s, data, name).record(folder)
            for s, name in odd
            if name in ODDITIES
        },
        "simulator": {f"{world}_{s}": lambda s=s, w=world: archive.clean(w, s).log for world, s in simulated},
    }
    for family, logs in jobs.items():
        for name, log in logs.items():
            yield family, archive.result(f"screen-{METHOD}-{name}", lambda log=log: _highest_scores(log()))


def main() -> None:
    """Write the calibration."""
    archive, _ = archive_from_arguments(__doc__)
    tuning, others = (list(_measured(archive, *logs)) for logs in (_TUNING, _CALIBRATION))
    tails = {name: tuple(map(rounded, np.quantile([top[name] for _, top in tuning], [0.9, 0.99]))) for name in SIGNS}
    scales = Calibration(
        tails=tails, nulls={}, most_spells=int(np.quantile([top["spells"] for _, top in others], 0.95))
    )
    nulls: dict[str, list[float]] = {}
    for family, top in others:
        highest = max(scales.surprises(name, np.full(top["spells"], top[name]))[0] for name in SIGNS)
        nulls.setdefault(family, []).append(rounded(highest))
    fitted = scales.model_copy(update={"nulls": {family: tuple(sorted(null)) for family, null in nulls.items()}})
    Path(screening.__file__).with_name(FILE_NAME).write_bytes(fitted.to_json() + b"\n")
    print({family: null[-6:] for family, null in fitted.nulls.items()})


if __name__ == "__main__":
    main()
