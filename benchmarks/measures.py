"""What is measured on one log and one sample: the default method, and its rivals at their best."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from incidents import Archive, Incident
from innocents import dataset_of

from flaudit.evaluation.evaluate import precision_recall_f1
from flaudit.evaluation.performance import accuracy, attack_success
from flaudit.findings.schema import Similarity
from flaudit.methods.catalogue import REPAIRERS, load
from flaudit.methods.cooccurrence import count_appearances
from flaudit.methods.ensemble import vote_on_rounds
from flaudit.methods.flforensics import cluster_clients, influence
from flaudit.methods.influence.tracing import Trace
from flaudit.methods.removal.accusation import Accusation
from flaudit.methods.removal.checks import Checker
from flaudit.roundlog import RoundLog, create_log
from flaudit.roundlog.writer import Preamble
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.repair import attempt_repair
from flaudit.stages.settings import Inquiry, Judgement, Remedy

Result = dict[str, Any]
_TEST_EXAMPLES, _REFERENCE_EXAMPLES = 4000, 1000
_RIVAL_REPAIRS = {
    "rollback": Remedy(method="rollback"),
    "subtract": Remedy(method="subtract"),
    "fast-fedul, skew -0.07": Remedy(method="fast-fedul"),
    "fast-fedul, skew -0.02": Remedy(method="fast-fedul", skew=-0.02),
    "fast-fedul, skew 0.05": Remedy(method="fast-fedul", skew=0.05),
}


@contextmanager
def opened(
    archive: Archive, incident: Incident, sample: np.ndarray, keep_every: int | None = None
) -> Iterator[CaseFile]:
    """Yield a case; with `keep_every`, on only every such model and no updates."""
    with tempfile.TemporaryDirectory() as name:
        folder, log, released = Path(name), incident.log, incident.truth.released
        np.save(folder / "sample.npy", sample)
        if keep_every is not None:
            log = _thinned(log, folder / "thin.h5", keep_every, released)
        inquiry = Inquiry(sample=[folder / "sample.npy"], released=released, cache_dir=folder, threads=archive.threads)
        with open_case(log, inquiry) as case:
            yield case


@contextmanager
def traced(
    archive: Archive, incident: Incident, sample: np.ndarray, keep_every: int | None = None
) -> Iterator[CaseFile]:
    """Yield the same after the default attribution."""
    with opened(archive, incident, sample, keep_every) as case:
        ensure_attribution(case, Judgement())
        yield case


def traces(archive: Archive, incident: Incident, samples: np.ndarray, keep_every: int | None = None) -> Iterator[Trace]:
    """Yield each sample's trace. They share one pass over the log."""
    with opened(archive, incident, samples[0], keep_every) as case:
        for scan in case.scans_of(samples):
            yield from (Trace(scan, question) for question in range(scan.questions))


def tracing_result(case: CaseFile, incident: Incident) -> Result:
    """Score the default method's findings."""
    findings, truth = case.findings, incident.truth
    return {
        "verdict": findings.verdict.verdict,
        "p_value": findings.verdict.evidence.get("p_value", 1.0),
        "attacker_f1": precision_recall_f1(findings.flagged_clients, truth.attackers)[2],
        "round_f1": precision_recall_f1(findings.flagged_rounds, truth.rounds)[2],
        "innocents": len(set(findings.flagged_clients) - set(truth.attackers)),
    }


def rival_accusations(case: CaseFile) -> dict[str, list[str]]:
    """Return whom each rival accuses, under each of its settings."""
    rounds = [one.round for one in vote_on_rounds(case.findings.of(Similarity), 0.1) if one.flagged]
    judged = {f"paper {count}": count_appearances(case.log, case.released, rounds, count) for count in (1, 2, 3, 4)}
    scores = influence(case.log, case.probe, case.released)
    judged |= {f"flforensics {size}": cluster_clients(scores, size, 1.0) for size in (2, 3, 5, 7, 10)}
    judged["guarded 7"] = cluster_clients(scores, 7, 0.2)
    return {name: [one.client for one in clients if one.flagged] for name, clients in judged.items()}


def repair_results(
    archive: Archive, case: CaseFile, incident: Incident, clean: Incident, *, with_rivals: bool
) -> Result:
    """Return, for each repair, the points of accuracy lost and of attack success above the clean run's."""
    truth = incident.truth
    dataset = dataset_of(truth.dataset, archive.data_dir)
    test = dataset.test.take(slice(_TEST_EXAMPLES))

    def behaviour(weights: np.ndarray) -> np.ndarray:
        model = partial(case.probe.network.evaluate, weights)
        return 100 * np.array([accuracy(model, test), attack_success(model, test, truth.backdoor)])

    released = case.log.model(case.released)
    with RoundLog(clean.log) as log:
        oracle = behaviour(log.model(case.released))
    base = behaviour(released)[0]
    models = {"default": attempt_repair(case, Remedy())[1]}
    if with_rivals:
        # The rivals are told the truth; the default works from its own findings.
        accusation = Accusation.of(dict.fromkeys(truth.attackers, truth.rounds), truth.rounds)
        models |= {name: _published(case, accusation, remedy) for name, remedy in _RIVAL_REPAIRS.items()}
        path, reference = case.inquiry.cache_dir / "reference.npz", dataset.train.take(slice(_REFERENCE_EXAMPLES))
        np.savez(path, x=reference.inputs, y=reference.labels)
        with closing(CaseFile(case.findings, case.log, replace(case.inquiry, reference=path))) as helped:
            models["distil, with reference"] = _published(helped, accusation, Remedy(method="distil"))
            models["default, with reference"] = attempt_repair(helped, Remedy())[1]
    # A repair that writes no model leaves the backdoor in place.
    measured = {name: behaviour(released if weights is None else weights) for name, weights in models.items()}
    measured |= {"retraining": oracle} if with_rivals else {}
    return {name: {"lost": base - now[0], "left": now[1] - oracle[1]} for name, now in measured.items()}


def _published(case: CaseFile, accusation: Accusation, remedy: Remedy) -> np.ndarray:
    (candidate,) = load(REPAIRERS, remedy.method)(case, accusation, Checker(case, accusation), **remedy.options())
    return candidate.weights


def _thinned(source: Path, target: Path, every: int, released: int) -> Path:
    with RoundLog(source) as log:
        arrays = {stored.name: log.read(stored) for stored in log.run_arrays()}
        with create_log(target, Preamble(log.run, arrays)) as writer:
            for number, record in log.rounds.items():
                senders = record.participants and [
                    one.model_copy(update={"update": None}) for one in record.participants
                ]
                writer.commit(number, log.state(number) if number % every == 0 or number == released else None, senders)
    return target
