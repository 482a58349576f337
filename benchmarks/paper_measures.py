"""What is measured on each run of the paper's experiments. Each kind of result has a cache folder of its own."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from innocents import dataset_of
from keeping import kept
from paper_printed import TABLE_V

from flaudit.evaluation.curves import training_curve
from flaudit.evaluation.evaluate import evaluate, precision_recall_f1
from flaudit.evaluation.performance import accuracy, attack_success
from flaudit.evaluation.settings import Evaluation
from flaudit.evaluation.truth import read_truth
from flaudit.findings.schema import Metric
from flaudit.methods.bound import subtraction_bound
from flaudit.methods.unlearning import subtract
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.simulation.sweep import SweptRun
from flaudit.stages.attribution import attribute
from flaudit.stages.detection import detect_rounds
from flaudit.stages.repair import repair
from flaudit.stages.settings import Attribution, Detection, Inquiry, Judgement, Stealth
from flaudit.stages.similarity import similarity
from flaudit.stages.stealth import Visibility, stealth

Result = dict[str, Any]
READINGS = {
    "--votes 3": Detection(method="ensemble", votes=3),
    "--any-direction": Detection(method="ensemble", any_direction=True),
}
"""Other ways to read the paper's first step."""
THRESHOLDS = (2, 3)


def cached(measure: Callable[[SweptRun], Result], folder: Path, run: SweptRun) -> Result:
    """Return a measure of a run, taking it only if the folder lacks it."""
    return kept(folder / measure.__name__ / f"{run.folder.name}.json", partial(measure, run))


@contextmanager
def inquiry_into(run: SweptRun) -> Iterator[Inquiry]:
    """Yield the question about a run's trapped sample, with a scratch folder as its cache."""
    with tempfile.TemporaryDirectory() as folder:
        yield Inquiry(sample=run.trap, cache_dir=folder, threads=1)


def published(run: SweptRun) -> Result:
    """Score the paper's method and its baselines. All of them attribute within the ensemble's rounds."""
    truth = read_truth(run.truth)
    with inquiry_into(run) as inquiry:
        measured = similarity(run.log, inquiry)
        detections = {name: Detection(method=name) for name in ("faa-dl", "krum")} | READINGS
        detections["paper"] = Detection(method="ensemble")
        rounds = {name: detect_rounds(measured, inquiry, detection=one) for name, one in detections.items()}
        rounds["true rounds"] = detect_rounds(measured, inquiry, Judgement(rounds=truth.rounds))
        clients = {
            name: attribute(rounds["paper"], inquiry, attribution=Attribution(method=name))
            for name in ("faa-dl", "krum")
        }
        for name in ("paper", *READINGS, "true rounds"):
            for count in THRESHOLDS:
                counting = Attribution(method="co-occurrence", min_appearances=count)
                clients[f"{name} {count}"] = attribute(rounds[name], inquiry, attribution=counting)
    return {
        "rounds": {name: precision_recall_f1(one.flagged_rounds, truth.rounds) for name, one in rounds.items()},
        "clients": {name: precision_recall_f1(one.flagged_clients, truth.attackers) for name, one in clients.items()},
        "flagged": rounds["paper"].flagged_rounds,
    }


def ablation(run: SweptRun) -> Result:
    """Score the ensemble with each choice of measures or of detectors."""
    truth, scores = read_truth(run.truth), {}
    with inquiry_into(run) as inquiry:
        measured = similarity(run.log, inquiry)
        for option in TABLE_V:
            name, chosen = option.removeprefix("--").split()
            found = detect_rounds(
                measured, inquiry, detection=Detection(method="ensemble", **{name: chosen.split(",")})
            )
            scores[option] = precision_recall_f1(found.flagged_rounds, truth.rounds)
    return scores


def subtraction(run: SweptRun) -> Result:
    """Measure the paper's repair under each reading, whether or not flaudit's checks would let it be written."""
    truth = read_truth(run.truth)
    with inquiry_into(run) as inquiry:
        found = attribute(run.log, inquiry, attribution=Attribution(method="co-occurrence"))
    test, last = dataset_of(truth.dataset, Path(truth.data_dir)).test, truth.released
    with RoundLog(run.log) as log:
        sampled = run.variant.federation.sampled
        readings = {
            "subtract": (found.flagged_clients, found.flagged_rounds, 1.0),
            "scaled": (found.flagged_clients, found.flagged_rounds, sampled / (sampled - len(truth.attackers))),
            "every round": (found.flagged_clients, log.rounds, 1.0),
            "told": (truth.attackers, truth.rounds, 1.0),
        }
        results = {}
        for name, reading in readings.items():
            model = partial(Network(log, None).evaluate, subtract(log, last, *reading))
            results[name] = {
                "behaviour": [accuracy(model, test), attack_success(model, test, truth.backdoor)],
                "bound": asdict(subtraction_bound(log, last, *reading)),
            }
    return results


def default(run: SweptRun) -> Result:
    """Score flaudit's default method."""
    truth = read_truth(run.truth)
    with inquiry_into(run) as inquiry:
        found = attribute(run.log, inquiry)
    return {
        "rounds": {"default": precision_recall_f1(found.flagged_rounds, truth.rounds)},
        "clients": {"default": precision_recall_f1(found.flagged_clients, truth.attackers)},
    }


def default_repair(run: SweptRun) -> Result:
    """Measure flaudit's default repair, without clean data. One that writes no model leaves the backdoor in place."""
    with inquiry_into(run) as inquiry:
        found = repair(run.log, inquiry.cache_dir / "fixed.safetensors", inquiry)
        metrics = {one.name: one.value for one in evaluate(found, Evaluation(truth=run.truth)).of(Metric)}
    return {
        "behaviour": [metrics.get(f"{one}_after", metrics[f"{one}_before"]) for one in ("accuracy", "attack_success")]
    }


def curve(run: SweptRun) -> Result:
    """Measure accuracy and attack success in every round."""
    truth = read_truth(run.truth)
    with RoundLog(run.log) as log:
        return training_curve(log, dataset_of(truth.dataset, Path(truth.data_dir)).test, truth.backdoor)._asdict()


def visibility_of(run: SweptRun) -> Visibility:
    """Return the stealth analysis, with the true attack as the suspects."""
    truth = read_truth(run.truth)
    return stealth(run.log, Stealth(rounds=truth.rounds, clients=truth.attackers))


def stealthiness(run: SweptRun) -> Result:
    """Return the stealth analysis without its points."""
    seen = visibility_of(run)
    maps = {"global": seen.global_models, "local": seen.local_models}
    return {
        "likeness": {f"{one.measure} {one.peers}": [one.others, one.suspects, one.p_value] for one in seen.likeness},
        "abnormal": [one.round for one in seen.losses if one.abnormal],
        "maps": {kind: [one.togetherness, one.chance] for kind, one in maps.items()},
    }
