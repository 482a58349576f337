"""The third stage: who attacked."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, Self

from flaudit.findings import Findings
from flaudit.findings.schema import ClientFinding, Finding, Skipped, UpdateFinding, Verdict
from flaudit.forensics.judgements import Senders, judge_attendance, judge_updates
from flaudit.methods import filters
from flaudit.methods.cooccurrence import count_appearances
from flaudit.stages.analyst import named_clients
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.detection import alpha_of, default_verdict, ensure_detection
from flaudit.stages.settings import DEFAULT_OUTLIERS, Attribution, Detection, Inquiry, Judgement
from flaudit.stages.source import Source

_COMMAND = "attribute"


def attribute(
    source: Source,
    inquiry: Inquiry = Inquiry(),
    judgement: Judgement = Judgement(),
    attribution: Attribution = Attribution(),
) -> Findings:
    """Return a judgement of each client. If rounds were not yet judged, the same authors' method does that."""
    with open_case(source, inquiry) as case:
        _ensure_rounds(case, judgement, attribution)
        _run(case, judgement, attribution)
        return case.findings


def ensure_attribution(case: CaseFile, judgement: Judgement, attribution: Attribution = Attribution()) -> None:
    """Run the stage, unless the stream already has its results and the analyst overrides nothing."""
    _ensure_rounds(case, judgement, attribution)
    if case.findings.step(_COMMAND) is None or judgement.clients is not None:
        _run(case, judgement, attribution)


def _ensure_rounds(case: CaseFile, judgement: Judgement, attribution: Attribution) -> None:
    if attribution.method in ("faa-dl", "krum"):
        detection = Detection(method=attribution.method, outliers=attribution.outliers)
    else:
        detection = Detection(method="ensemble" if attribution.method == "co-occurrence" else "default")
    ensure_detection(case, judgement, detection)


def _run(case: CaseFile, judgement: Judgement, attribution: Attribution) -> None:
    params: dict[str, object] = {"method": attribution.method}
    results: Iterable[Finding]
    if judgement.clients is not None:
        params = {"method": "analyst", "clients": judgement.clients}
        results = named_clients(case.log, case.released, judgement.clients, set(case.findings.flagged_rounds))
    elif attribution.method == "co-occurrence":
        params["min_appearances"] = attribution.min_appearances
        rounds = case.findings.flagged_rounds
        results = _with_verdict(
            case, count_appearances(case.log, case.released, rounds, attribution.min_appearances), "co-occurrence"
        )
    elif attribution.method in ("faa-dl", "krum"):
        params["outliers"] = outliers = attribution.outliers or DEFAULT_OUTLIERS[attribution.method]
        rounds = case.findings.flagged_rounds
        screenings = filters.screen_rounds(case.scan, attribution.method, outliers)
        clients = filters.judge_clients(screenings, set(rounds))
        name = "Krum" if attribution.method == "krum" else "FAA-DL"
        results = [*filters.unscreened(screenings, rounds), *clients, _filter_verdict(case, clients, name)]
    elif attribution.method == "flforensics":
        from flaudit.methods.flforensics import cluster_clients, influence  # Deferred: slow to load.

        params |= {"min_cluster_size": attribution.min_cluster_size, "guard": attribution.guard}
        scores = influence(case.log, case.probe, case.released)
        results = _with_verdict(
            case, cluster_clients(scores, attribution.min_cluster_size, attribution.guard), "FLForensics"
        )
    else:
        params["alpha"] = alpha = alpha_of(case, judgement)
        results = _default(case, alpha)
    case.add(_COMMAND, params, results)


def _default(case: CaseFile, alpha: float) -> Iterable[Finding]:
    findings, extra = case.findings, list[Finding]()
    step, rounds = findings.step("detect-rounds"), set(findings.flagged_rounds)
    if step is not None and step.params.get("method") == "default":
        updates = findings.each(UpdateFinding)
    else:
        # Rounds from elsewhere narrow the search, but only the evidence accuses.
        verdict = default_verdict(case, alpha)
        updates = judge_updates(case.trace, is_backdoor=verdict.verdict == "backdoor")
        if step is not None and step.params.get("method") != "analyst":
            rounds = rounds if verdict.verdict == "backdoor" else set()
            extra.append(verdict)
    senders = Senders(updates, rounds)
    clients = {one.client: _Ranked.of(one) for one in senders.judge()}
    for one in judge_attendance(case.log, case.released, senders.blind, alpha):
        if one.client not in clients or (one.flagged and clients[one.client].is_unflagged):
            clients[one.client] = _Ranked.of(one)
    if rounds and all(one.is_unflagged for one in clients.values()):
        cause = "their updates are not stored, and nobody took part in them too often for chance"
        cause = cause if senders.blind else "the evidence against any one client is too weak"
        detail = f"Nobody can be named for the attack rounds: {cause}."
        extra.append(Skipped(reason="no-attribution", detail=detail))
    return chain((ClientFinding.from_json(one.record) for one in sorted(clients.values())), extra)


class _Ranked(NamedTuple):
    """A client's record as JSON, which takes a fifth of the memory. The strongest suspect sorts first."""

    is_unflagged: bool
    negative_score: float
    client: str
    record: bytes

    @classmethod
    def of(cls, one: ClientFinding) -> Self:
        return cls(not one.flagged, -one.score, one.client, one.to_json())


def _filter_verdict(case: CaseFile, clients: list[ClientFinding], method: str) -> Verdict:
    """A filter flags a fixed share of any log, so it can follow a backdoor verdict but never make one."""
    earlier, count = case.findings.verdict, sum(one.flagged for one in clients)
    reason = f"The {method} method flags {count} of {len(clients)} clients. It flags some in any log, clean ones too."
    is_backdoor = count and earlier is not None and earlier.verdict == "backdoor"
    return Verdict(verdict="backdoor" if is_backdoor else "inconclusive", reason=reason)


def _with_verdict(case: CaseFile, clients: list[ClientFinding], method: str) -> list[Finding]:
    count = sum(one.flagged for one in clients)
    reason = f"The {method} method flags {count} of {len(clients)} clients. It has no stated false-alarm rate."
    earlier = case.findings.verdict
    # Naming nobody does not clear rounds that were flagged, or a doubt that was raised.
    is_open = not clients or case.findings.flagged_rounds or (earlier and earlier.verdict != "no-evidence")
    verdict = Verdict(verdict="backdoor" if count else "inconclusive" if is_open else "no-evidence", reason=reason)
    return [*clients, verdict]
