"""Train the screen's judge, and write it. Calibrate the screen afterwards. A rerun resumes.

python benchmarks/screen_judge.py --data-dir DIR --cache DIR
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import task_federations
import torch
from cheating import ODDITIES, Cheating, cases
from families import FAMILIES, WORLDS
from incidents import Archive, Incident, archive_from_arguments
from screen_logs import PLAIN_WORLDS, clean_logs, history_of, task_seeds
from testbed.federation import Federation
from torch.nn.functional import cross_entropy

from flaudit.methods import screening
from flaudit.methods.screening.calibration import METHOD
from flaudit.methods.screening.judge import FILE_NAME, Contrasts, Judge
from flaudit.methods.screening.signs import Signs
from flaudit.roundlog import RoundLog
from flaudit.simulation import settings
from flaudit.simulation.attacks.untargeted import CHEATS
from flaudit.simulation.run import TOOK
from flaudit.support.outputs import publishing
from flaudit.support.records import rounded

_TESTBED = [*range(6000, 6220), *range(7000, 7220)]
_CASES = cases(
    21_000, [*["flipped-labels", "sign-flip", "scaling", "flipped-labels"] * 6, *ODDITIES, "fast", "large"] * 2
)
_HARD = ["sign-flip", "flipped-labels", "scaling", "sign-flip", "flipped-labels"]
_CASES += cases(22_000, [*_HARD * 5, *CHEATS, *ODDITIES, "fast", "large"])
# The simulator takes its data set and its model from the seed, in turns of seven. These are its cheapest.
_SIMULATED = [(world, seed) for world in WORLDS for seed in (2, 226, 233)]
_SIMULATED += [(world, seed) for world in PLAIN_WORLDS if world not in ("table", "long") for seed in (9, 16)]
_SIMULATED += [(world, 1) for world in ("plain", "fedavgm", "size-weighted", "dirichlet-0.1", "local-noise")]
_SILO_ATTACKS = ("flipped-labels", "none", "flipped-labels", "sign-flip", "flipped-labels", "flipped-labels")
_BACKDOORS = [name for name in FAMILIES if name not in ("evasive", "unlearn", "resnet", "long")]
_TASKS = [*task_federations.TUNING_SEEDS, *task_federations.CALIBRATION_SEEDS]
_TASKS += task_seeds(range(2200, 2328))
_CLASSES = ("", "flipped-labels", "sign-flip", "scaling", "backdoor")
_PRIORS = (0.0, 0.8, 0.5, -0.5, 0.0)  # Log-odds. They even out how far clean logs get in each class.
_WIDTH, _STEPS, _BATCH, _NOISE = 64, 2400, 384, 0.22


class Lesson(NamedTuple):
    """A log, its family, and what its attackers do. With a `factor`, a clean log is read as if some had multiplied."""

    log: Path
    family: str
    attack: str = ""
    first_round: int = 1
    factor: float = 1.0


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


def measured(archive: Archive, lesson: Lesson) -> dict[str, np.ndarray]:
    """Return each update's traits, and whether it `is_guilty`."""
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
    return {
        **dict(zip(("names", "traits"), signs.traits, strict=True)),
        **{name: getattr(history, name) for name in ("senders", "peers", "spells")},
        "is_guilty": np.array([number in shots.get(history.clients[sender], ()) for sender, number in sent]),
    }


def _multiplied(log: RoundLog, shots: dict[str, range], factor: float, number: int, position: int) -> np.ndarray:
    is_shot = number in shots.get(log.participant(number, position).client, ())
    return RoundLog.update(log, number, position) * (factor if is_shot else 1)


def _scales(names: list[str], contrasts: list[Contrasts]) -> dict[str, tuple[float, float, float]]:
    """A length's level has a unit, so it is not shown."""
    spreads = np.nanmedian([one.spread for one in contrasts], axis=0) + 1e-3
    levels = np.concatenate([one.level[::20] for one in contrasts])
    factors = (np.array(names) != "length") / np.nanstd(levels, axis=0)
    return {
        name: tuple(map(rounded, row))
        for name, *row in zip(names, spreads, np.nanmean(levels, 0), factors, strict=True)
    }


def _weights(lesson: Lesson, log: dict[str, np.ndarray]) -> np.ndarray:
    """A log counts only a little more for having more updates. Cheats and odd sites are few, and so count more."""
    is_guilty, is_rare = log["is_guilty"], lesson.family in ("cheats", "odd sites") and lesson.factor == 1
    guilty = (lesson.attack in _CLASSES) * max(1, is_guilty.sum()) ** -0.8
    honest = (1.5 if is_rare or not lesson.attack else 0.45) * len(is_guilty) ** -0.7
    return np.where(is_guilty, guilty, honest) * np.isfinite(log["traits"][:, 0]) * (5 if is_rare else 1)


def _trained(judge: Judge, inputs: torch.Tensor, classes: torch.Tensor, weights: torch.Tensor) -> Judge:
    """The bar is set by the oddest honest updates, so the later steps dwell on those."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(inputs.shape[1], _WIDTH), torch.nn.Linear(_WIDTH, len(_CLASSES))
    network, chances = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1]), weights
    groups = [{"params": [one.weight for one in layers]}, {"params": [one.bias for one in layers], "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, 0.01, (0.9, 0.99), weight_decay=0.15, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, _STEPS)
    noise = _NOISE * torch.randn(16 * _BATCH, inputs.shape[1])
    for steps in (_STEPS // 4, _STEPS // 4, _STEPS // 2):
        for batch in torch.multinomial(chances, steps * _BATCH, replacement=True).view(steps, -1):
            optimiser.zero_grad()
            blurred = inputs[batch] + noise[torch.randint(15 * _BATCH, ()) :][:_BATCH]
            cross_entropy(network(blurred), classes[batch]).backward()
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            logits = network(inputs)
        suspicion = (logits[:, 1:].logsumexp(dim=1) - logits[:, 0] - 1).sigmoid()
        chances = weights * torch.where(classes == 0, 0.5 + 15 * suspicion, 1)
    layers[1].bias.data += torch.tensor(_PRIORS)
    hidden, output = (torch.vstack([one.weight.T, one.bias]).double().round(decimals=3).tolist() for one in layers)
    return Judge(scales=judge.scales, hidden=hidden, output=output)


@np.errstate(all="ignore")
def train(archive: Archive) -> Judge:
    """Return the judge."""
    logs = [(lesson, log) for lesson in lessons(archive) if len((log := measured(archive, lesson))["names"])]
    contrasts = [Contrasts.of(log["traits"], log["peers"], log["spells"], log["senders"].max() + 1) for _, log in logs]
    blank = Judge(scales=_scales(logs[0][1]["names"].tolist(), contrasts))
    sizes, inputs = [len(one.level) for one in contrasts], np.concatenate(list(map(blank.inputs, contrasts)))
    kinds = [_CLASSES.index(lesson.attack) if lesson.attack in _CLASSES else 0 for lesson, _ in logs]
    classes = np.repeat(kinds, sizes) * np.concatenate([log["is_guilty"] for _, log in logs])
    weights = np.concatenate([_weights(*pair) for pair in logs])
    return _trained(blank, *map(torch.from_numpy, (inputs, classes, weights)))


if __name__ == "__main__":
    trained = train(archive_from_arguments(__doc__)[0])
    Path(screening.__file__).with_name(FILE_NAME).write_bytes(trained.to_json() + b"\n")
