"""The logs from which the screen learns, and what it measures in each."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import task_federations
from cheating import ODDITIES, Cheating, cases
from families import FAMILIES, WORLDS
from incidents import Archive, Incident
from testbed.federation import Federation

from flaudit.methods.screening.calibration import METHOD
from flaudit.methods.screening.history import History
from flaudit.methods.screening.signs import Signs
from flaudit.roundlog import RoundLog
from flaudit.scan.profiles import profiles_of
from flaudit.simulation import settings
from flaudit.simulation.attacks.untargeted import CHEATS
from flaudit.simulation.run import TOOK
from flaudit.support.outputs import publishing

_TESTBED = [*range(6000, 6220), *range(7000, 7220)]
_CASES = cases(
    21_000, [*["flipped-labels", "sign-flip", "scaling", "flipped-labels"] * 6, *ODDITIES, "fast", "large"] * 2
)
_HARD = ["sign-flip", "flipped-labels", "scaling", "sign-flip", "flipped-labels"]
_CASES += cases(22_000, [*_HARD * 5, *CHEATS, *ODDITIES, "fast", "large"])
PLAIN_WORLDS = [world for world in WORLDS if world != "resnet"]
# The simulator takes its data set and its model from the seed, in turns of seven. These are its cheapest.
_SIMULATED = [(world, seed) for world in WORLDS for seed in (2, 226, 233)]
_SIMULATED += [(world, seed) for world in PLAIN_WORLDS if world not in ("table", "long") for seed in (9, 16)]
_SIMULATED += [(world, 1) for world in ("plain", "fedavgm", "size-weighted", "dirichlet-0.1", "local-noise")]
_SILO_ATTACKS = ("flipped-labels", "none", "flipped-labels", "sign-flip", "flipped-labels", "flipped-labels")
_BACKDOORS = [name for name in FAMILIES if name not in ("evasive", "unlearn", "resnet", "long")]
_TASKS = [*task_federations.TUNING_SEEDS, *task_federations.CALIBRATION_SEEDS]
_TASKS += [
    seed for seed in range(2200, 2328) if task_federations.KINDS[seed % len(task_federations.KINDS)] != "generation"
]


class Lesson(NamedTuple):
    """A log, its family, and what its attackers do. With a `factor`, a clean log is read as if some had multiplied."""

    log: Path
    family: str
    attack: str = ""
    first_round: int = 1
    factor: float = 1.0


def clean_logs(
    archive: Archive, testbed: Iterable[int], odd: Iterable[tuple], simulated: Iterable[tuple], tasks: Iterable[int]
) -> dict[str, dict[str, Callable[[], Path]]]:
    """Return, by family and name, what makes a clean log or finds it in the cache."""
    folder, data = archive.folder, archive.data_dir
    return {
        "test bed": {f"testbed_{s}": lambda s=s: Federation(s, data).incident(folder, 0).log for s in testbed},
        "odd sites": {
            f"{n}_{s}": lambda s=s, n=n: Cheating(s, data, n).record(folder) for s, n in odd if n in ODDITIES
        },
        "simulator": {f"{w}_{s}": lambda s=s, w=w: archive.clean(w, s).log for w, s in simulated},
        "other tasks": {f"task_{s}": lambda s=s: task_federations.incidents(s, data, folder)[0].log for s in tasks},
    }


def lessons(archive: Archive) -> Iterator[Lesson]:
    """Yield every lesson. Multiplying afterwards costs no training, and covers the models that train slowly."""
    folder, data = archive.folder, archive.data_dir
    for family, logs in clean_logs(archive, _TESTBED, _CASES, _SIMULATED, _TASKS).items():
        for at, log in enumerate(logs.values()):
            yield Lesson(path := log(), family)
            if at % 3 == 0:
                attack, factor = ("scaling", (5.0, 10.0, 20.0)[at // 9 % 3]) if at % 9 == 0 else ("sign-flip", -1.0)
                yield Lesson(path, family, attack, (1, 1, 1, 5)[at % 4], factor)
    for seed, name in (case for case in _CASES if case[1] in CHEATS):
        cheating = Cheating(seed, data, name)
        yield Lesson(cheating.record(folder), "cheats", name, cheating.first_round)
    yield from (_silo(archive, seed) for seed in range(300, 372))
    attacked = [Federation(seed, data).incident(folder, variant) for seed in _TESTBED for variant in (1, 2)]
    attacked += [archive.attacked(name, FAMILIES[name], seed) for name in _BACKDOORS for seed in (2, 226)]
    attacked += [task_federations.incidents(seed, data, folder)[1] for seed in _TASKS[:96]]
    for incident in attacked:
        if json.loads(incident.truth_file.read_text())["attack_success"] >= TOOK:
            yield Lesson(incident.log, "backdoors", "backdoor")


def _silo(archive: Archive, seed: int) -> Lesson:
    """Return a short run of the simulator. Many end while the model still knows little."""
    rng, attack = np.random.default_rng(seed), _SILO_ATTACKS[seed % len(_SILO_ATTACKS)]

    def pick(*choices: object) -> object:
        return choices[rng.integers(len(choices))]

    incident, clients = Incident(archive.folder / f"silo-{attack}_{seed}.h5"), pick(5, 8, 10, 10, 20, 30)
    if not incident.traps_file.exists():
        world = {"dirichlet": pick(0.1, 0.3, 0.5, 1.0, 5.0), "epochs": pick(1, 2, 3), "rounds": pick(8, 10, 14)}
        world |= {"architecture": pick("mlp", "mlp", None), "quirk": pick("none", "none", "noisy-labels")}
        federation = settings.Federation(clients=clients, per_round=min(clients, 10), seed=seed, **world)
        attackers = {} if attack == "none" else {"attackers": max(1, int(pick(0.1, 0.2, 0.3) * clients))}
        server = settings.Server(**pick({}, {"weighting": "size"}))
        archive.simulated(incident, federation, settings.Attack(attack=attack, **attackers), server, None)
    return Lesson(incident.log, "simulator") if attack == "none" else Lesson(incident.log, "cheats", attack)


def history_of(log: RoundLog) -> History:
    """Return a log's history, and leave no scan behind."""
    with tempfile.TemporaryDirectory() as cache:
        return History(profiles_of(log, Path(cache), 1, None))


def measured(archive: Archive, lesson: Lesson) -> dict[str, np.ndarray]:
    """Return each update's traits and direct signs, and whether it `is_guilty`."""
    path = archive.folder / "results" / f"traits-{METHOD}-{lesson.log.stem}{lesson.factor:+}.npz"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with RoundLog(lesson.log) as log, publishing(path) as partial_path, partial_path.open("wb") as file:
            np.savez(file, **_measure(log, lesson))
    return dict(np.load(path))


@np.errstate(all="ignore")
def _measure(log: RoundLog, lesson: Lesson) -> dict[str, np.ndarray]:
    truth = json.loads(lesson.log.with_suffix(".json").read_text())
    shots = dict.fromkeys(map(str, truth["attackers"]), truth.get("rounds", range(lesson.first_round, 10**6)))
    if isinstance(attack := truth.get("attack"), dict):
        shots = attack.get("shots", shots)
    if lesson.factor != 1:
        clients = sorted({sender.client for _, _, sender in log.rounds.updates_from(0)})
        rng = np.random.default_rng(int(log.digest[-8:], 16))
        chosen = rng.choice(clients, max(1, int(rng.uniform(0.05, 0.33) * len(clients))), replace=False).tolist()
        shots = dict.fromkeys(chosen, range(lesson.first_round, 10**6))
        log.update = partial(_multiplied, log, shots, lesson.factor)
    signs = Signs(history := history_of(log))
    sent = zip(history.senders.tolist(), history.rounds.tolist(), strict=True)
    finite = np.where(np.isfinite(history.column("norm")), 1, np.nan)  # An alert on any other update is true.
    return {
        **dict(zip(("names", "traits"), signs.traits, strict=True)),
        **{name: getattr(history, name) for name in ("senders", "peers", "spells")},
        **{name: finite * getattr(signs, name) for name in ("hollowness", "inflation")},
        "is_guilty": np.array([number in shots.get(history.clients[sender], ()) for sender, number in sent]),
    }


def _multiplied(log: RoundLog, shots: dict[str, range], factor: float, number: int, position: int) -> np.ndarray:
    is_shot = number in shots.get(log.participant(number, position).client, ())
    return RoundLog.update(log, number, position) * (factor if is_shot else 1)
