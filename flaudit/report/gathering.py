"""From the facts to a report's content. Every client id and path passes through `Naming` here."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import TypeVar

from pydantic import JsonValue

from flaudit import __version__
from flaudit.compliance.audit import Result, audit
from flaudit.compliance.clocks import clocks_of
from flaudit.compliance.facts import Facts
from flaudit.compliance.law import LAW
from flaudit.compliance.lineage import backdoor_lineage, erasure_lineage
from flaudit.evaluation.models import repaired_file
from flaudit.findings.omissions import omissions_of
from flaudit.findings.schema import (
    Alert,
    ClientFinding,
    Edited,
    Erasure,
    Finding,
    Metric,
    Repair,
    Sample,
    Step,
    UpdateFinding,
    Verdict,
)
from flaudit.report.content import Exhibit, Incident, Report, Suspect, Unjudged
from flaudit.report.naming import Naming, natural_order
from flaudit.report.outcome import cautions_of, findings_sha256, method_of, named_by_analyst, outcome_of
from flaudit.report.rerun import commands_for, standing_steps
from flaudit.report.yardstick import (
    is_by_attendance,
    likeness_of,
    outdated,
    score_alone,
    score_before_ceiling,
    score_of_steps,
)
from flaudit.support.digests import file_sha256
from flaudit.support.wording import listed

_LAW_AGES_IN_DAYS = 180
_WITHHELD = "(withheld)"
_Result = TypeVar("_Result", Repair, Erasure)


def gather(facts: Facts, declared_in: Sequence[Path], naming: Naming) -> Report:
    """Run the checks, and return all that the report says."""
    incident, manifest, findings = _incident(facts, naming), facts.manifest, facts.findings
    return Report(
        tool_version=__version__,
        as_of=facts.as_of,
        is_pseudonymous=naming.is_pseudonymous,
        operator=manifest.operator.model_dump(mode="json", exclude_none=True, exclude={"client_table"}),
        aware_at=str(manifest.incident.aware_at) if manifest.incident.aware_at else None,
        rounds=len(facts.training_rounds),
        clients=len(facts.attendance.sampled),
        incident=incident,
        warnings=list(_warnings(facts, naming)),
        clocks=clocks_of(facts),
        lineages=[
            replace(lineage, clients=naming.clients(lineage.clients), recipients=naming.clients(lineage.recipients))
            for lineage in (backdoor_lineage(facts), erasure_lineage(facts))
            if lineage is not None
        ],
        checks=[_named_result(result, naming) for result in audit(facts)],
        exhibits=list(dict.fromkeys(_exhibits(facts, incident, declared_in, naming))),
        steps=[_named_step(step, naming) for step in findings.ever(Step)],
        commands=[] if naming.is_pseudonymous else commands_for(findings, facts.log),
        software=dict(_software(facts)),
    )


def _incident(facts: Facts, naming: Naming) -> Incident:
    findings, verdict, decided = facts.findings, facts.findings.verdict, named_by_analyst(facts.findings)
    times = [facts.times.get(number) for number in facts.attack_rounds] or [None]
    evidence, earlier = verdict.evidence if verdict else {}, findings.of(Verdict)[:-1]
    controls = by_kind.values() if isinstance(by_kind := evidence.get("controls"), dict) else [by_kind]
    others = (one.score for one in findings.each(ClientFinding) if not (one.flagged or is_by_attendance(one)))
    own_verdict = earlier[-1].verdict if earlier and decided == ["clients"] else None
    flagged = {one.client for one in findings.each(UpdateFinding) if one.flagged} if own_verdict == "backdoor" else ()
    erasure = _last(findings.of(Erasure), naming)
    return Incident(
        verdict=verdict.verdict if verdict else "not-investigated",
        outcome=outcome_of(findings),
        task=_task(facts),
        named_by_analyst=decided,
        own_verdict=own_verdict,
        own_suspects=naming.clients(flagged),
        reason=verdict.reason if verdict else "",
        evidence={name: value for name, value in evidence.items() if isinstance(value, float)},
        is_by_steps=score_of_steps(findings) is not None,
        score_before_ceiling=score_before_ceiling(findings),
        controls=max((len(scores) for scores in controls if isinstance(scores, list)), default=0),
        likeness=likeness_of(findings, facts.log),
        samples=list(map(naming.sample, findings.of(Sample))),
        attack_rounds=facts.attack_rounds,
        first_attack_at=times[0],
        last_attack_at=times[-1],
        suspects=list(_suspects(facts, naming)),
        highest_other_score=None if "clients" in decided else max(others, default=None),
        repair=_last(findings.of(Repair), naming),
        erasure=erasure and erasure.model_copy(update={"clients": tuple(naming.clients(erasure.clients))}),
        alerts=naming.alerts(findings.each(Alert)),
        metrics={metric.name: metric.value for metric in findings.of(Metric)},
        unjudged=list(_unjudged(facts, naming)),
        is_edited=bool(findings.of(Edited)),
    )


def _task(facts: Facts) -> str | None:
    if samples := facts.findings.of(Sample):
        return samples[0].task or "classification"
    step = facts.findings.step("forget")
    return str(step.params.get("task") or facts.log.run.task or "classification") if step else None


def _software(facts: Facts) -> Iterator[tuple[str, str]]:
    yield "Python", python_version()
    for name in ("torch", "numpy", "scipy", *("transformers", "peft") * bool(facts.log.run.pretrained)):
        with suppress(PackageNotFoundError):  # A report can be written without running the model.
            yield name, version(name)


def _last(results: list[_Result], naming: Naming) -> _Result | None:
    return (
        results[-1].model_copy(update={"path": results[-1].path and naming.path(results[-1].path)}) if results else None
    )


def _suspects(facts: Facts, naming: Naming) -> Iterator[Suspect]:
    method = method_of(facts.findings, "attribute") or "default"
    for suspect in naming.ranked(facts.suspects):
        yield Suspect(
            client=naming.client(suspect.client),
            score=suspect.score,
            own_score=score_alone(suspect),
            p_value=suspect.p_value,
            rounds=list(suspect.rounds),
            rejected_rounds=list(suspect.attempts or ()),
            rounds_attended=len(facts.attendance.sent.get(suspect.client, ())),
            basis=str(suspect.evidence.get("basis") or ("updates" if method == "default" else method)),
        )


def _unjudged(facts: Facts, naming: Naming) -> Iterator[Unjudged]:
    for omission in omissions_of(facts.findings):
        yield Unjudged(
            reason=omission.reason,
            detail=naming.detail(omission) + " Likewise for the others." * (omission.count > 1),
            rounds=sorted(omission.rounds),
            clients=naming.clients(omission.clients),
        )


def _warnings(facts: Facts, naming: Naming) -> Iterator[str]:
    yield from outdated(facts.findings)
    yield from cautions_of(facts.findings)
    if facts.findings.of(Edited):
        yield "The findings were edited after they were made, and accepted with --accept-edited."
    try:
        repaired_file(facts.findings)
    except FileNotFoundError:
        yield "The repaired model is not where the findings say. Check any copy against its digest."
    checked = min(act.last_checked for act in LAW.acts.values())
    if (facts.as_of - checked).days > _LAW_AGES_IN_DAYS:
        yield f"The table of laws was last checked on {checked}, and may be out of date."
    absent = set(facts.manifest.clients) - set(facts.attendance.sampled)
    stopped = {client for client, terms in facts.manifest.clients.items() if terms.consent_withdrawn}
    if unmatched := absent & (stopped | {request.client for request in facts.manifest.requests}):
        names = listed(naming.clients(unmatched), 5)
        yield f"A withdrawal or request is unchecked if its id is misspelt, and the log has none of these: {names}."
    if absent and set(facts.attendance.sampled) - set(facts.manifest.clients):
        names = listed(naming.clients(absent), 5)
        yield f"The manifest omits some of the log's clients, and lists others that may be misspelt: {names}."


def _named_result(result: Result, naming: Naming) -> Result:
    points = []
    for point in result.points:
        named = {naming.client(client): rounds for client, rounds in point.clients.items()}
        points.append(replace(point, clients={name: named[name] for name in sorted(named, key=natural_order)}))
    return replace(result, points=points)


def _named_step(step: Step, naming: Naming) -> Step:
    def named(key: str, value: JsonValue) -> JsonValue:
        if key == "clients" and isinstance(value, list):
            return list(naming.clients(map(str, value)))
        # Any other text may be a path or a pattern with an id in it.
        return (
            value
            if key in ("method", "rounds", "task", "calibration") or not isinstance(value, str | list | dict)
            else _WITHHELD
        )

    params = {key: named(key, value) for key, value in step.params.items()}
    return step.model_copy(update={"params": params}) if naming.is_pseudonymous else step


def _exhibits(facts: Facts, incident: Incident, declared_in: Sequence[Path], naming: Naming) -> Iterator[Exhibit]:
    yield Exhibit("Round log", naming.path(facts.log.path), facts.log.digest.removeprefix("sha256:"))
    if any(facts.findings.ever(Finding)):
        yield Exhibit("Findings", "", findings_sha256(facts.findings))
    yield from (Exhibit("Sample", sample.path, sample.sha256) for sample in incident.samples)
    for params in (step.params for step in standing_steps(facts.findings)):
        if digest := params.get("expected_sha256"):
            yield Exhibit("Expected answer", naming.path(str(params.get("expected"))), str(digest))
        if digest := params.get("reference"):
            yield Exhibit("Reference data", "", str(digest))
    for kind, result in (("Repaired model", incident.repair), ("Model without the clients", incident.erasure)):
        if result and result.sha256:
            yield Exhibit(kind, result.path or "", result.sha256)
    for kind, path in zip(("Manifest", "Client table"), declared_in, strict=False):
        yield Exhibit(kind, naming.path(path), file_sha256(path))
