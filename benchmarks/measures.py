"""What is measured on one log and one sample: the default method, and its rivals at their best."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from incidents import Archive, Incident

from flaudit.evaluation.evaluate import precision_recall_f1
from flaudit.findings.schema import Similarity
from flaudit.methods.cooccurrence import count_appearances
from flaudit.methods.ensemble import vote_on_rounds
from flaudit.methods.flforensics import cluster_clients, influence
from flaudit.roundlog import RoundLog, create_log
from flaudit.roundlog.writer import Preamble
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.settings import Inquiry, Judgement
from flaudit.stages.triage import scanned_cases

Result = dict[str, Any]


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


def cases_of(
    archive: Archive, incident: Incident, questions: Sequence[dict[str, Any]], keep_every: int | None = None
) -> Iterator[CaseFile]:
    """Yield the case for each question that can be judged. They share one pass over the log.

    A question holds fields of an `Inquiry`. Its `sample` may be an array.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, log, released, inquiries = Path(name), incident.log, incident.truth.released, []
        if keep_every is not None:
            log = _thinned(log, folder / "thin.h5", keep_every, released)
        for at, question in enumerate(questions):
            if isinstance(sample := question["sample"], np.ndarray):
                np.save(sample := folder / f"{at}.npy", question["sample"])
            shared = {"released": released, "cache_dir": folder, "threads": archive.threads, "trust_scale": True}
            inquiries.append(Inquiry(**question | shared | {"sample": sample}))
        cases = scanned_cases(log, inquiries, with_pushes=False)
        yield from (case for case in cases if isinstance(case, CaseFile))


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
