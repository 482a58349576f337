"""What the screen's training, calibration and measurement share."""

import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import task_federations
from cheating import ALL_CHEATS, Cheating
from families import WORLDS
from incidents import Archive
from testbed.federation import Federation

from flaudit.methods.screening.history import History
from flaudit.roundlog import RoundLog
from flaudit.scan.profiles import profiles_of
from flaudit.simulation.settings import Attack

PLAIN_WORLDS = [world for world in WORLDS if world != "resnet"]


def task_seeds(seeds: Iterable[int]) -> list[int]:
    """Return those that need no language model."""
    return [seed for seed in seeds if _task_of(seed) != "generation"]


def clean_logs(
    archive: Archive, testbed: Iterable[int], odd: Iterable[tuple], simulated: Iterable[tuple], tasks: Iterable[int]
) -> dict[str, dict[str, Callable[[], Path]]]:
    """Return, by family and name, what makes a clean log or finds it in the cache."""
    folder, data = archive.folder, archive.data_dir
    return {
        "test bed": {f"testbed_{s}": lambda s=s: Federation(s, data).incident(folder, 0).log for s in testbed},
        "odd sites": {
            f"{n}_{s}": lambda s=s, n=n: Cheating(s, data, n).record(folder) for s, n in odd if n not in ALL_CHEATS
        },
        "simulator": {f"{w}_{s}": lambda s=s, w=w: archive.clean(w, s).log for w, s in simulated},
        "other tasks": {f"task_{s}": partial(_clean_task, archive, s) for s in tasks},
    }


def history_of(log: RoundLog) -> History:
    """Return a log's history, and leave no scan behind."""
    with tempfile.TemporaryDirectory() as cache:
        return History(profiles_of(log, Path(cache), 1, None))


def _task_of(seed: int) -> str:
    return task_federations.KINDS[seed % len(task_federations.KINDS)]


def _clean_task(archive: Archive, seed: int) -> Path:
    incident = task_federations.TaskIncident(archive.folder / f"{_task_of(seed)}-0_{seed}.h5")
    if not incident.truth_file.exists():
        federation, _, server = task_federations.drawn(seed, archive.data_dir, archive.folder)
        incident.simulate(federation, Attack(attack="none"), server)
    return incident.log
