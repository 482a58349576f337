"""Fit the default method's constants on the tuning seeds, and its p-values on the calibration seeds.

python benchmarks/calibrate.py --data-dir DIR --cache DIR

It writes flaudit/methods/influence/calibration.json. A rerun resumes; with --seeds, those are only measured.
The calibration in place decides whose resemblance is measured, so after a large change, delete DIR/results and repeat.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import task_federations
from incidents import Archive, Incident, archive_from_arguments
from measures import cases_of
from sklearn.linear_model import LogisticRegression
from testbed import CALIBRATION_SEEDS, TUNING_SEEDS, attacks_of
from testbed.federation import Federation

from flaudit.errors import FlauditError
from flaudit.evaluation.evaluate import precision_recall_f1
from flaudit.methods.influence import calibration
from flaudit.methods.influence.calibration import Calibration, Formula, Scale
from flaudit.methods.influence.statistic import Measurements
from flaudit.methods.influence.verdict import DOUBT
from flaudit.simulation.run import TOOK
from flaudit.stages.settings import DEFAULT_ALPHA
from flaudit.support.outputs import write_whole

_KINDS = {"updates": (None, 6, 2), "steps": (1, 3, 1)}
"""Which models are kept without updates, and how many errors and traps are measured."""
_UNCAPPED = 1e-6  # With so small a factor, no score reaches the leading suspect's.
_DATING_GRID = np.geomspace(0.5, 8, 13), np.arange(0, 0.8, 0.05)


class Example(NamedTuple):
    """One sample's measurements, with the truth: which senders attacked, and in which rounds they taught its answer."""

    measured: Measurements
    attackers: np.ndarray
    rounds: Sequence[int]
    parameters: int
    seed: str


def examples_of(archive: Archive, incident: Incident, clean: Incident) -> dict[str, list[Example]]:
    """Measure a clean run's errors, or an attack's traps; on the updates, and on the steps alone.

    An attack also upsets honest clients' updates, so one of the clean run's errors is put to the attacked run too.
    """
    truth, examples = incident.truth, {kind: [] for kind in _KINDS}
    has_traps = truth.attack_success >= TOOK if truth.attackers else True
    for kind, (keep_every, errors, traps) in _KINDS.items():
        asked = incident.questions(has_traps * (traps if truth.attackers else errors))
        others = clean.questions(1) if truth.attackers and keep_every is None else []
        cases = cases_of(archive, incident, asked + others, keep_every) if asked + others else ()
        for at, trace in enumerate(case.trace for case in cases):
            if analysis := getattr(trace, kind):
                clients, rounds = analysis.changes.clients, truth.rounds if at < len(asked) else ()
                attackers = np.isin(clients, truth.attackers) if clients else np.array([bool(truth.attackers)])
                measured = replace(analysis.measured, influence=analysis.measured.influence.astype(np.float32))
                sizes = trace.scan.log.layout.parameter_count, clean.log.stem
                examples[kind].append(Example(measured, attackers, rounds, *sizes))
    return examples


def measure(archive: Archive, seeds: Iterable[int], task_seeds: Iterable[int] = ()) -> dict[str, list[Example]]:
    """Return the examples of all these seeds, from the archive if they are there."""
    examples = {kind: [] for kind in _KINDS}
    for clean, incident in chain(_classifiers(archive, seeds), _other_tasks(archive, task_seeds)):
        path = archive.folder / "results" / f"measured-{calibration.METHOD}-{incident.log.stem}.pickle"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                found = examples_of(archive, incident, clean)
            except FlauditError as error:  # Such as a run that diverged.
                print(f"{incident.log.stem}: {error}")
                found = {}
            write_whole(path, pickle.dumps({kind: list(map(tuple, rows)) for kind, rows in found.items()}))
        for kind, rows in pickle.loads(path.read_bytes()).items():
            examples[kind] += map(Example._make, rows)
    return examples


def _classifiers(archive: Archive, seeds: Iterable[int]) -> Iterator[tuple[Incident, Incident]]:
    for seed in seeds:
        federation = Federation(seed, archive.data_dir)
        runs = [federation.incident(archive.folder, variant) for variant in range(1 + attacks_of(seed))]
        yield from ((runs[0], run) for run in runs)


def _other_tasks(archive: Archive, seeds: Iterable[int]) -> Iterator[tuple[Incident, Incident]]:
    for seed in seeds:
        runs = task_federations.incidents(seed, archive.data_dir, archive.folder / "tasks")
        yield from ((runs[0], run) for run in runs)


def fit(tuning: Sequence[Example], held_out: Sequence[Example]) -> Scale:
    """Fit the formula on the tuning runs, and take the p-values from the held-out ones."""
    formula = Formula(exponents=fit_exponents(tuning), dating=(0, 0))
    errors = [example for example in tuning if not example.attackers.any()]
    formula = formula.model_copy(update={"ceiling": scale_of(formula, errors).threshold(DOUBT / 2)})
    bar = scale_of(formula, errors).threshold(DEFAULT_ALPHA)
    strong = [example for example in tuning if formula.scores(example.measured).max() > bar]
    rules = [
        formula.model_copy(update={"dating": tuple(np.round(rule, 2).tolist())}) for rule in product(*_DATING_GRID)
    ]
    formula = max(rules, key=lambda rule: sum(round_f1(rule, example) for example in strong if example.rounds))
    return scale_of(formula.model_copy(update={"accomplice": _accomplice_factor(formula, strong)}), held_out)


def _accomplice_factor(formula: Formula, examples: Sequence[Example]) -> float:
    """Return the factor at which the first bystander reaches the ceiling. That leaves a margin for other models."""
    rule, highest = formula.model_copy(update={"accomplice": _UNCAPPED}), 0.0
    for example in examples:
        scores = rule.scores(example.measured)
        if example.attackers[scores.argmax()]:
            highest = max(highest, scores[~example.attackers].max(initial=0))
    return float(f"{_UNCAPPED * formula.ceiling / highest:.2g}") if highest else 1.0


def round_f1(formula: Formula, example: Example) -> float:
    """Return how well the true attackers' changes are dated."""
    measured = example.measured
    flagged = measured.rounds[formula.shots(measured) & example.attackers[measured.senders]]
    return precision_recall_f1(flagged.tolist(), example.rounds)[2]


def scale_of(formula: Formula, examples: Sequence[Example]) -> Scale:
    """Return the highest innocent score of each example."""
    nulls: dict[str, list[float]] = {}
    for example in examples:
        if not example.attackers.all():
            highest = formula.scores(example.measured)[~example.attackers].max()
            nulls.setdefault("attacked" if example.attackers.any() else "clean", []).append(float(f"{highest:.3g}"))
    ordered = {name: sorted(scores) for name, scores in nulls.items()}
    return Scale(formula=formula, nulls=ordered, federations=len({example.seed for example in examples}))


def fit_exponents(examples: Sequence[Example]) -> dict[str, float]:
    """Regress trap or error on the leading suspect's factors. Who leads depends on the fit, so it is repeated."""
    examples = [example for example in examples if example.rounds or not example.attackers.any()]
    names = list(examples[0].measured.factors)
    factors = [np.log(list(example.measured.factors.values())).T for example in examples]
    powers = np.array([float(name == "standing") for name in names])
    for _ in range(3):
        leaders = [(rows @ powers).argmax() for rows in factors]
        cases = [
            (rows[leader], bool(example.rounds))
            for rows, leader, example in zip(factors, leaders, examples, strict=True)
            if example.attackers[leader] or not example.rounds  # A wrong leader is no example of an attacker.
        ]
        powers = (
            LogisticRegression(C=10, solver="newton-cholesky").fit(*map(np.array, zip(*cases, strict=True))).coef_[0]
        )
    # Any power of a strength ranks alike. This one makes it proportional to the standing.
    return dict(zip(names, (powers / powers[names.index("standing")]).round(2).tolist(), strict=True))


def main() -> None:
    """Measure, fit, and write the package's calibration."""
    archive, arguments = archive_from_arguments(__doc__)
    if arguments.seeds:
        measure(archive, arguments.seeds)
        return
    tuning = measure(archive, TUNING_SEEDS, task_federations.TUNING_SEEDS)
    held_out = measure(archive, CALIBRATION_SEEDS, task_federations.CALIBRATION_SEEDS)
    scales = {kind: fit(tuning[kind], held_out[kind]) for kind in _KINDS}
    sizes = np.array(
        [(len(example.attackers), example.measured.rounds[-1], example.parameters) for example in held_out["updates"]]
    )
    ranges = zip(sizes.min(axis=0).tolist(), sizes.max(axis=0).tolist(), strict=True)
    named = dict(zip(("clients", "rounds", "parameters"), ranges, strict=True))
    fitted = Calibration(**scales, ranges=named)
    target = Path(calibration.__file__).with_name(calibration.FILE_NAME)
    target.write_text(fitted.model_dump_json(exclude={"version"}) + "\n")
    for kind, scale in scales.items():
        bars = {name: (len(null), np.quantile(null, [0.95, 0.995]).tolist()) for name, null in scale.nulls.items()}
        print(f"{kind}: {scale.formula}; cases, and the scores that 5% and 0.5% of them reach: {bars}")


if __name__ == "__main__":
    main()
