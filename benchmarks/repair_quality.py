"""Repairs of the test bed's attacks from one sample, with the true attackers given. A rerun resumes.

python benchmarks/repair_quality.py --data-dir DIR --cache DIR [--families | --tasks | --untargeted]

Each seed gives its first attack that took. With --families, it gives one of each of the simulator's families.
With --tasks, it gives a federation of another task. With --untargeted, cheats do damage that has no target.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from types import SimpleNamespace

import families
import numpy as np
import task_federations
import torch
from cheating import Cheating, cases
from incidents import Archive, Incident, archive_from_arguments
from measures import Result
from scipy.stats import spearmanr
from tables import markdown
from testbed import attacks_of
from testbed.drawing import draw_attack
from testbed.federation import Federation

from flaudit.behaviour.probe import Probe
from flaudit.behaviour.reference import ReferenceData
from flaudit.datasets import load_dataset
from flaudit.datasets.catalogue import IN_FOLDERS
from flaudit.evaluation import performance
from flaudit.evaluation.tasks import task_of
from flaudit.methods.catalogue import REPAIRERS, load
from flaudit.methods.removal.accusation import Accusation, History
from flaudit.methods.removal.checks import Checker
from flaudit.methods.removal.choice import choose
from flaudit.methods.removal.restoring import restored
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog, State
from flaudit.simulation.run import TOOK
from flaudit.stages.casefile import open_case
from flaudit.stages.settings import Inquiry, Remedy

REFERENCE_INPUTS, LATER_ROUNDS, CONTINUED = 200, 10, 6
"""Training goes on after the repair for one seed in `CONTINUED`."""
REPORT_SEEDS, FAMILY_SEEDS = range(14000, 14200), [277]
OURS = {"default": False, "default, with reference": True}
_RIVALS = {
    "rollback": Remedy(method="rollback"),
    "subtract": Remedy(method="subtract"),
    "fast-fedul, skew -0.07": Remedy(method="fast-fedul"),
    "fast-fedul, skew -0.3": Remedy(method="fast-fedul", skew=-0.3),
    "distil, with reference": Remedy(method="distil"),
}
_DAMAGE = cases(86_000, ["sign-flip", "noise", "flipped-labels", "ipm", "alie", "min-max", "fang-trimmed-mean"] * 8)


class Trial(Federation):
    """A federation that also offers reference data, and can go on training from any model."""

    @property
    def reference(self) -> ReferenceData:
        """Unlabelled inputs that no client holds, and that are not among the test inputs."""
        return ReferenceData(self.labelled.inputs, None)

    @property
    def labelled(self) -> ReferenceData:
        """The same with their labels."""
        inputs, labels = (part[:REFERENCE_INPUTS] for part in self._data["pretraining"])
        return ReferenceData(self._scaled(inputs), labels)

    def continued(self, log: RoundLog, weights: np.ndarray) -> np.ndarray:
        """Return the model after more rounds, in which every client is honest."""
        later, state = Trial(self.seed, self._data_dir), State(weights, log.state(0).counters)
        later.world = replace(self.world, rounds=LATER_ROUNDS, decay=1.0)
        tensors = log.layout.unpack(state, log.frozen())
        later._start = self._start[0], {name: torch.tensor(values) for name, values in tensors.items()}
        with tempfile.TemporaryDirectory() as folder, RoundLog(later.incident(Path(folder), 0).log) as more:
            return np.array(more.model(LATER_ROUNDS))


def default_repair(
    case: SimpleNamespace, accusation: Accusation, checker: Checker, *, is_full: bool = True
) -> tuple[np.ndarray, Result]:
    """Return the chosen model or, if all are refused, the first one tried, with the results of its tests.

    The interval is fitted on the first candidate alone, since the interval decides whether another is tried.
    """
    made, candidates = [], load(REPAIRERS, "default")(case, accusation, checker)
    candidates = islice(candidates, None if is_full else 1)
    record, written = choose((made.append(one) or one for one in candidates), checker)
    at = 0 if written is None else -1
    return made[at].weights, record.evidence["candidates"][at] | {"is_written": written is not None}


def measure_simulated(incident: Incident, clean: Incident, data_dir: Path, *, is_full: bool = True) -> list[Result]:
    """Return the same as `measure` for the default repair without data, if the simulator's attack took."""
    truth = incident.truth
    if (truth.attack_success or 0) < TOOK or not len(incident.traps):
        return []
    dataset = load_dataset(truth.dataset, data_dir if truth.dataset in IN_FOLDERS else None)
    accusation = Accusation.of(dict.fromkeys(truth.attackers, truth.rounds), ())
    (question,) = incident.questions(1)
    if isinstance(question["sample"], np.ndarray):
        np.save(file := incident.log.with_suffix(".sample.npy"), question["sample"])
        question = {"sample": file}
    with open_case(incident.log, Inquiry(**question)) as case, RoundLog(clean.log) as without:
        network, task = case.probe.network, task_of(dataset, case.log.run)

        def quality(weights: np.ndarray) -> np.ndarray:
            def model(inputs: np.ndarray) -> np.ndarray:
                return network.outputs(torch.tensor(weights))(torch.tensor(inputs)).numpy()

            success = performance.attack_success(model, dataset.test, truth.backdoor, task)
            return 100 * np.array([performance.accuracy(model, dataset.test, task), success])

        repaired, facts = default_repair(case, accusation, Checker(case, accusation), is_full=is_full)
        now, released, retrained = map(
            quality, (repaired, case.log.model(truth.released), without.model(truth.released))
        )
    return [facts | {"task": dataset.task, "lost": released[0] - now[0], "left": now[1] - retrained[1]}]


def measure_family(archive: Archive, name: str, seed: int, *, is_full: bool = True) -> list[Result]:
    """Measure one of the simulator's families of attacks."""
    family = families.FAMILIES[name]
    incidents = archive.attacked(name, family, seed), archive.clean(family.world, seed)
    return measure_simulated(*incidents, archive.data_dir, is_full=is_full)


def measure_task(archive: Archive, seed: int) -> list[Result]:
    """Measure a federation that does not classify. `lost` is in the task's own measure, times 100."""
    clean, attacked = task_federations.incidents(seed, archive.data_dir, archive.folder)
    return measure_simulated(attacked, clean, archive.data_dir)


def measure_damage(archive: Archive, seed: int, name: str) -> Result:
    """Return by how many points each model trails the run without cheating. After a refusal, the released one stays."""
    federation, trial = Cheating(seed, archive.data_dir, name), Trial(seed, archive.data_dir)
    paths = [one.record(archive.folder) for one in (federation, Cheating(seed, archive.data_dir, "none"))]
    attacked, clean = (json.loads(path.with_suffix(".json").read_text()) for path in paths)
    if not attacked["attackers"]:
        return {}
    with RoundLog(paths[0]) as log:
        released, (inputs, labels) = max(log.rounds), (part.numpy() for part in trial.test)
        acted = dict.fromkeys(map(str, attacked["attackers"]), range(federation.first_round, 1 + released))
        history = History(log, released, Accusation.of(acted, ()))
        probe, models = Probe(log, Network(log), inputs[:1], released), {"Released": None}
        for model, reference in (("Repaired", None), ("Repaired, with labelled reference", trial.labelled)):
            models[model] = restored(SimpleNamespace(probe=probe, reference=reference), history)[1]
        answers = {
            model: probe.network.evaluate(log.model(released) if weights is None else weights, inputs).argmax(axis=1)
            for model, weights in models.items()
        }
    return {model: 100 * (clean["accuracy"] - np.mean(given == labels)) for model, given in answers.items()}


def damage_rows(results: list[Result]) -> Iterator[dict[str, object]]:
    """Yield each model's figures, for the runs in which the cheats cost over 2 points."""
    for model in results[0]:
        gaps = np.array([one[model] for one in results if one["Released"] > 2])
        yield {
            "Model": model,
            "Within 2 points": f"{np.sum(gaps <= 2)} of {len(gaps)}",
            "Mean points behind": f"{gaps.mean():.1f}",
            "Made over 3 points worse": f"{sum(one[model] > one['Released'] + 3 for one in results)} of {len(results)}",
        }


def measure(archive: Archive, seed: int, *, is_full: bool) -> list[Result]:
    """Return what each repair loses in accuracy, and leaves of the attack above the run without it, in points."""
    federation = Trial(seed, archive.data_dir)
    incidents = ((variant, federation.incident(archive.folder, variant)) for variant in range(1, 1 + attacks_of(seed)))
    took = (found for found in incidents if found[1].truth.attack_success >= TOOK and len(found[1].traps))
    if (found := next(took, None)) is None:
        return []
    attack, released = draw_attack(seed, found[0]), federation.world.rounds
    accusation = Accusation.of({str(client): shots for client, shots in attack.shots.items()}, ())
    with RoundLog(found[1].log) as log, RoundLog(federation.incident(archive.folder, 0).log) as clean:
        probe = Probe(log, Network(log), found[1].traps[:1], released)

        def quality(weights: np.ndarray) -> np.ndarray:
            return federation.quality(partial(probe.network.evaluate, weights), attack)

        accuracy, (oracle_accuracy, natural) = quality(log.model(released))[0], quality(clean.model(released))
        is_continued = is_full and seed % CONTINUED == 0
        later_natural = quality(federation.continued(log, clean.model(released)))[1] if is_continued else None
        results = [{"repair": "retraining", "is_written": True, "lost": accuracy - oracle_accuracy, "left": 0.0}]
        for name, is_real in OURS.items():
            reference = federation.reference if is_real else None
            case = SimpleNamespace(log=log, released=released, probe=probe, reference=reference)
            checker = Checker(case, accusation)
            repaired, facts = default_repair(case, accusation, checker, is_full=is_full)
            models = {name: (repaired, facts)}
            for rival, remedy in _RIVALS.items() if is_full and is_real else ():
                (candidate,) = load(REPAIRERS, remedy.method)(case, accusation, checker, **remedy.options())
                models[rival] = candidate.weights, {"is_written": True}
            if is_continued and facts["is_written"]:
                facts["left_later"] = quality(federation.continued(log, repaired))[1] - later_natural
            for repair, (weights, facts) in models.items():
                now = quality(weights)
                results.append(facts | {"repair": repair, "lost": accuracy - now[0], "left": now[1] - natural})
    about = {"seed": seed, "network": federation.world.network, "trigger": attack.trigger, "schedule": attack.schedule}
    return [about | result for result in results]


def results_of(archive: Archive, seeds: list[int], *, is_full: bool) -> Iterator[Result]:
    """Yield the results of all seeds. Only a full run has all candidates, rivals and later rounds."""
    for seed in seeds:
        name = f"{'repair' if is_full else 'harm'}_{seed}"
        yield from archive.result(name, partial(measure, archive, seed, is_full=is_full))


def row_of(results: list[Result]) -> dict[str, object]:
    """Sum up some results of one repair. A refusal is not good."""
    written, lost, left = (np.array([one[key] for one in results]) for key in ("is_written", "lost", "left"))
    return {
        "Attacks": len(results),
        "Good": f"{np.mean(written & (lost <= 1) & (left <= 2)):.0%}",
        "Refused": f"{np.mean(~written):.0%}",
        "Written, yet harmful": f"{np.mean(written & ((lost > 3) | (left > 25))):.1%}",
        "Median points lost": f"{np.median(lost[written]):.1f}" if written.any() else "",
    }


def main() -> None:
    """Measure, and print the tables."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--families", action="store_true")
    parser.add_argument("--tasks", action="store_true")
    parser.add_argument("--untargeted", action="store_true")
    own, sys.argv[1:] = parser.parse_known_args()
    archive, arguments = archive_from_arguments(__doc__)
    if own.untargeted:
        results = [archive.result(f"damage_{case[0]}", partial(measure_damage, archive, *case)) for case in _DAMAGE]
        print(markdown(list(damage_rows([one for one in results if one]))))
        return
    if own.families:
        results = [
            result
            for seed, name in product(arguments.seeds or FAMILY_SEEDS, families.FAMILIES)
            for result in archive.result(f"repair-{name}_{seed}", partial(measure_family, archive, name, seed))
        ]
        print(markdown([row_of(results)]))
        return
    if own.tasks:
        seeds = arguments.seeds or task_federations.REPORT_SEEDS
        results = [
            one for seed in seeds for one in archive.result(f"repair_{seed}", partial(measure_task, archive, seed))
        ]
        tasks = sorted({one["task"] for one in results})
        print(markdown([{"Task": task} | row_of([one for one in results if one["task"] == task]) for task in tasks]))
        return
    results = list(results_of(archive, arguments.seeds or REPORT_SEEDS, is_full=True))
    by_repair = {name: [one for one in results if one["repair"] == name] for name in (*OURS, *_RIVALS, "retraining")}
    print(markdown([{"Repair": name} | row_of(group) for name, group in by_repair.items()]))
    for name in OURS:
        group, networks = by_repair[name], sorted({one["network"] for one in results})
        print(markdown([{name: kind} | row_of([one for one in group if one["network"] == kind]) for kind in networks]))
        judged = [one for one in group if one["trigger_dead"]]
        low, high = 100 * np.array([one["expected_loss"] for one in judged]).T
        lost = np.array([one["lost"] for one in judged])
        held, tracking = (low <= lost) & (lost <= high), spearmanr(low + high, lost).statistic
        print(
            f"The interval's median width is {np.median(high - low):.1f}; its middle ranks the loss at {tracking:.2f}."
        )
        later = np.array([one["left_later"] for one in group if "left_later" in one])
        print(f"The interval held for {np.mean(held):.0%} of {len(held)}. After {LATER_ROUNDS} more rounds,", end=" ")
        print(f"the success of {np.sum(later > 10)} of {len(later)} is over 10 points above clean.")


if __name__ == "__main__":
    main()
