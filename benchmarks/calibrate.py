"""Fit the default method's constants on the tuning seeds, and its p-values on the calibration seeds.

python benchmarks/calibrate.py --data-dir DIR --cache DIR

It writes flaudit/methods/influence/calibration.json. A rerun resumes; with --seeds, those are only measured.
"""

import pickle
from collections.abc import Iterable, Sequence
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from incidents import Archive, Incident, archive_from_arguments
from measures import traces
from sklearn.linear_model import LogisticRegression
from testbed import ATTACKS, CALIBRATION_SEEDS, ERRORS, TUNING_SEEDS
from testbed.federation import Federation

from flaudit.errors import FlauditError
from flaudit.evaluation.evaluate import precision_recall_f1
from flaudit.methods.influence import calibration
from flaudit.methods.influence.calibration import Calibration, Formula, Scale
from flaudit.methods.influence.statistic import Measurements
from flaudit.simulation.run import TOOK
from flaudit.stages.settings import DEFAULT_ALPHA
from flaudit.support.outputs import write_whole

_TRAPS = 3
_KINDS = {"updates": None, "steps": 1}
_ACCOMPLICE_GRID = np.geomspace(1, 0.05, 40).round(2).tolist()
_DATING_GRID = np.geomspace(0.5, 8, 13), np.arange(0, 0.8, 0.05)


class Example(NamedTuple):
    """One sample's measurements, with the truth: which senders attacked, and in which rounds."""

    measured: Measurements
    attackers: np.ndarray
    rounds: Sequence[int]
    parameters: int


def examples_of(archive: Archive, incident: Incident, errors: int = ERRORS) -> dict[str, list[Example]]:
    """Measure a run's errors or, if its attack took, its trapped samples; on its updates, and on its steps alone."""
    truth, examples = incident.truth, {kind: [] for kind in _KINDS}
    samples = incident.traps[: _TRAPS * (truth.attack_success >= TOOK) if truth.attackers else errors]
    for kind, keep_every in _KINDS.items() if len(samples) else ():
        for trace in traces(archive, incident, samples, keep_every):
            if analysis := getattr(trace, kind):
                clients = analysis.changes.clients
                attackers = np.isin(clients, truth.attackers) if clients else np.array([bool(truth.attackers)])
                parameters = trace.scan.log.layout.parameter_count
                examples[kind].append(Example(analysis.measured, attackers, truth.rounds, parameters))
    return examples


def measure(archive: Archive, seeds: Iterable[int]) -> dict[str, list[Example]]:
    """Return the examples of all these seeds, from the archive if they are there."""
    examples = {kind: [] for kind in _KINDS}
    for seed in seeds:
        federation = Federation(seed, archive.data_dir)
        for variant in range(1 + ATTACKS):
            path = archive.folder / "results" / f"measured-{calibration.METHOD}-{variant}_{seed}.pickle"
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    found = examples_of(archive, federation.incident(archive.folder, variant))
                except FlauditError as error:  # Such as a run that diverged.
                    print(f"seed {seed}, variant {variant}: {error}")
                    found = {}
                write_whole(path, pickle.dumps({kind: list(map(tuple, rows)) for kind, rows in found.items()}))
            for kind, rows in pickle.loads(path.read_bytes()).items():
                examples[kind] += map(Example._make, rows)
    return examples


def fit(exponents: dict[str, float], tuning: Sequence[Example], held_out: Sequence[Example]) -> Scale:
    """Fit the rule for dates on the tuning attacks that are found, and take the p-values from the held-out runs."""
    formula = Formula(exponents=exponents, dating=(0, 0))
    clean = scale_of(formula, [example for example in held_out if not example.rounds])
    bar = clean.threshold(DEFAULT_ALPHA, 1)
    found = [example for example in tuning if example.rounds and formula.strengths(example.measured).max() > bar]
    rules = [
        formula.model_copy(update={"dating": tuple(np.round(rule, 2).tolist())}) for rule in product(*_DATING_GRID)
    ]
    formula = max(rules, key=lambda rule: sum(round_f1(rule, example) for example in found[::_TRAPS]))
    factor = _accomplice_factor(formula, [*tuning, *held_out], bar)
    return scale_of(formula.model_copy(update={"accomplice": factor}), held_out)


def _accomplice_factor(formula: Formula, examples: Sequence[Example], bar: float) -> float:
    """Return half of the factor with which bystanders take half of alpha; the rest is for a wrong leading suspect.

    The margin costs under a point of F1, and protects bystanders in federations unlike these.
    """
    for factor in _ACCOMPLICE_GRID:
        named, rule = [], formula.model_copy(update={"accomplice": factor})
        for example in filter(attrgetter("rounds"), examples):
            scores = rule.scores(example.measured)
            is_bystander = ~example.attackers & (np.arange(len(scores)) != rule.strengths(example.measured).argmax())
            named.append((scores[is_bystander] > bar).any())
        if np.mean(named) <= DEFAULT_ALPHA / 2:
            break
    return factor / 2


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
            nulls.setdefault("attacked" if example.rounds else "clean", []).append(float(f"{highest:.3g}"))
    most = max(len(example.measured.rounds) for example in examples)
    ordered = {name: sorted(scores) for name, scores in nulls.items()}
    return Scale(formula=formula, nulls=ordered, most_changes=most, federations=len(CALIBRATION_SEEDS))


def fit_exponents(examples: Sequence[Example]) -> dict[str, float]:
    """Regress attack or no attack on the leading suspect's factors. Who leads depends on the fit, so it is repeated."""
    names = list(examples[0].measured.factors)
    factors = [np.transpose(list(example.measured.factors.values())) for example in examples]
    powers = np.array([float(name in ("standing", "taught")) for name in names])
    scale, is_attack = powers.copy(), [bool(example.rounds) for example in examples]
    for _ in range(3):
        leaders = np.array([rows[(np.log(rows) @ powers).argmax()] for rows in factors])
        powers = LogisticRegression(C=10, solver="newton-cholesky").fit(np.log(leaders), is_attack).coef_[0]
    # Any power of a strength ranks alike. This one makes it a weighted geometric mean of `standing` and `taught`.
    return dict(zip(names, (powers / (powers @ scale)).round(2).tolist(), strict=True))


def main() -> None:
    """Measure, fit, and write the package's calibration."""
    archive, arguments = archive_from_arguments(__doc__)
    if arguments.seeds:
        measure(archive, arguments.seeds)
        return
    tuning, held_out = measure(archive, TUNING_SEEDS), measure(archive, CALIBRATION_SEEDS)
    exponents = fit_exponents(tuning["updates"])
    scales = {kind: fit(exponents, tuning[kind], held_out[kind]) for kind in _KINDS}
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
