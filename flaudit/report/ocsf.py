"""A report as OCSF events: Detection Findings for the verdict and alerts, and Compliance Findings for rules."""

import hashlib
from collections.abc import Iterable, Iterator

from flaudit.compliance.audit import Result
from flaudit.compliance.dates import Period
from flaudit.report.content import Report
from flaudit.report.legal import concerned
from flaudit.report.opening import actions, summary_of
from flaudit.report.outcome import HEADLINES, group_of, lead_of

Event = dict[str, object]

_OCSF_VERSION = "1.5.0"
_FINDINGS, _COMPLIANCE, _DETECTION, _CREATE = 2, 2003, 2004, 1
_INFORMATIONAL, _LOW, _MEDIUM, _HIGH = 1, 2, 3, 4
_SEVERITIES = {"backdoor": _HIGH, "inconclusive": _MEDIUM, "no-evidence": _INFORMATIONAL}
# Nothing is a Pass, because a log cannot prove that a law was kept. Only Other may have a caption of our own.
_STATUSES, _OTHER = {"unknown": (0, "Unknown"), "gap": (3, "Fail")}, 99
# A log can seldom tell poisoned data from edited weights, so only the outcome is named.
_ATTACKS = {
    "backdoor": {
        "technique": {"uid": "AML.T0018", "name": "Manipulate AI Model"},
        "sub_technique": {"uid": "AML.T0018.000", "name": "Poison AI Model"},
        "version": "5.6.0",
    },
    "damage": {"technique": {"uid": "AML.T0031", "name": "Erode AI Model Integrity"}, "version": "5.6.0"},
}


def ocsf_events(report: Report) -> Iterator[Event]:
    """Yield the events."""
    incident = report.incident
    if incident.verdict in _SEVERITIES:
        info: Event = {"title": HEADLINES[incident.outcome], "desc": " ".join([summary_of(report), *report.warnings])}
        if incident.outcome in _ATTACKS:
            info["attacks"] = [_ATTACKS[incident.outcome]]
        subject = " ".join(["verdict", *(f"{sample.sha256} {sample.released}" for sample in incident.samples)])
        facts: Event = {
            "verdict": incident.verdict,
            "outcome": incident.outcome,
            "named_by_analyst": incident.named_by_analyst,
        }
        yield _event(report, _DETECTION, _SEVERITIES[incident.verdict], subject, info) | {
            "resources": _resources((suspect.client, suspect.rounds) for suspect in incident.suspects),
            "remediation": {"desc": " ".join(actions(report))},
            "unmapped": facts | {"rounds": incident.attack_rounds, "edited": incident.is_edited},
        }
    elif incident.outcome == "quiet":
        info = {"title": HEADLINES["quiet"], "desc": " ".join([summary_of(report), *report.warnings])}
        yield _event(report, _DETECTION, _INFORMATIONAL, "screen", info)
    for alert in incident.alerts:
        info = {"title": f"A lead from a screen, not an accusation: {alert.kind}", "desc": lead_of(alert)}
        facts = {"kind": alert.kind, "p_value": alert.p_value, "group": group_of(alert)}
        yield _event(report, _DETECTION, _LOW, f"alert {alert.kind} {alert.client}", info) | {
            "resources": _resources([(alert.client, list(alert.rounds))]),
            "unmapped": facts | {"edited": incident.is_edited},
        }
    yield from (_compliance(report, result) for result in report.checks)


def _compliance(report: Report, result: Result) -> Event:
    info: Event = {
        "title": result.title,
        "desc": " ".join(f"{point.note} {concerned(point)}".strip() for point in result.points),
    }
    status_id, status = _STATUSES.get(result.status, (_OTHER, result.status))
    is_gap = result.status == "gap"
    faults = [point for point in result.points if is_gap and point.status == "gap"]
    return _event(report, _COMPLIANCE, _MEDIUM if is_gap else _INFORMATIONAL, result.rule, info) | {
        "compliance": {
            "control": result.rule,
            "standards": result.citations,
            "status": status,
            "status_id": status_id,
        },
        "resources": _resources(pair for point in faults for pair in point.clients.items()),
    }


def _event(report: Report, kind: int, severity: int, subject: str, info: Event) -> Event:
    uid = hashlib.sha256(f"{report.exhibits[0].sha256} {subject}".encode()).hexdigest()
    product = {"name": "flaudit", "vendor_name": "flaudit", "version": report.tool_version}
    return {
        "activity_id": _CREATE,
        "category_uid": _FINDINGS,
        "class_uid": kind,
        "type_uid": 100 * kind + _CREATE,
        "severity_id": severity,
        "time": int(Period.of_day(report.as_of).start.timestamp()) * 1000,
        "metadata": {"version": _OCSF_VERSION, "product": product},
        "finding_info": {"uid": uid, **info},
    }


def _resources(clients: Iterable[tuple[str, list[int]]]) -> list[Event]:
    return [{"type": "Federated client", "uid": client, "data": {"rounds": rounds}} for client, rounds in clients]
