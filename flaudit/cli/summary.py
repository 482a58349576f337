"""Findings in a few lines, for a person."""

import heapq
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from flaudit.cli.terminal import table
from flaudit.findings import Findings
from flaudit.findings.answers import said
from flaudit.findings.omissions import omissions_of
from flaudit.findings.schema import Alert, ClientFinding, Edited, Erasure, Metric, Repair, Sample, Similarity
from flaudit.report.naming import Naming
from flaudit.report.outcome import (
    HEADLINES,
    MAX_NAMES,
    MAX_ROWS,
    as_strong,
    cautions_of,
    expected_loss,
    lead_of,
    named_by_analyst,
    outcome_of,
    plain_score,
    status_of,
)
from flaudit.support.wording import listed, spans

_WIDTH = 100
_VERDICTS = {
    "backdoor": "BACKDOOR",
    "damage": "UNTARGETED DAMAGE",
    "analyst": "THE ANALYST'S",
    "no-evidence": "No evidence of a backdoor",
    "inconclusive": "INCONCLUSIVE",
}


def summarise(findings: Findings, naming: Naming = Naming(), first: Sequence[tuple[str, str]] = ()) -> Iterator[str]:
    """Yield the lines of the summary, whose table starts with the rows in `first`."""
    yield from table([*first, *_facts(findings, naming)])
    for rows in (
        _shifts(findings),
        _clients(findings, naming),
        _alerts(findings, naming),
        [(metric.name, f"{metric.value:.4f}") for metric in findings.of(Metric)],
    ):
        if rows:
            yield from ["", *table(rows)]
    for paragraph in _conclusions(findings, naming):
        yield from ["", *textwrap.wrap(paragraph, _WIDTH, break_long_words=False, break_on_hyphens=False)]


def _facts(findings: Findings, naming: Naming) -> Iterator[tuple[str, str]]:
    yield "Log", f"{naming.path(findings.header.log.path)} ({findings.header.log.digest[:19]}...)"
    for sample in map(naming.sample, findings.of(Sample)[:MAX_ROWS]):
        yield "Sample", f"{sample.path}: the model of round {sample.released} {said(sample)}"
    if findings.step("detect-rounds") is not None:
        by = " (the analyst's decision)" * ("rounds" in named_by_analyst(findings))
        yield "Attack rounds", spans(findings.flagged_rounds) + by or "none found"
    if findings.step("attribute") is not None and not findings.flagged_clients:
        yield "Suspects", "none named"
    for omission in omissions_of(findings):
        clients = ", ".join(naming.clients(omission.clients)[:MAX_ROWS])
        where = f"{omission.reason} in round{'s' * (omission.count > 1)} {spans(omission.rounds)}"
        where += f", from {clients}" if clients else ""
        yield "Not judged", where if omission.rounds else naming.detail(omission)
    if findings.of(Edited):
        yield "Warning", "these findings were edited, and accepted with --accept-edited"


def _shifts(findings: Findings) -> list[tuple[object, ...]]:
    if findings.step("detect-rounds") is not None:
        return []
    changes = (
        (measured, measured.difference) for measured in findings.each(Similarity) if measured.difference is not None
    )
    if not (largest := heapq.nsmallest(10, changes, key=lambda change: change[1].euclidean)):
        return []
    names = ("cosine", "euclidean", "jensen_shannon")
    return [
        ("Largest shifts", "Cosine", "Euclidean", "Jensen-Shannon"),
        *(
            (
                f"round {measured.round}",
                *(f"{getattr(measured, name):.3f} ({getattr(change, name):+.3f})" for name in names),
            )
            for measured, change in sorted(largest, key=lambda change: change[0].round)
        ),
    ]


def _clients(findings: Findings, naming: Naming) -> list[tuple[object, ...]]:
    accused = naming.ranked(findings.accused)
    if not accused:
        return []
    if "clients" in named_by_analyst(findings):
        named = [(naming.client(one.client), spans(one.rounds, MAX_NAMES)) for one in accused[:MAX_ROWS]]
        return [("Named by the analyst", "Rounds"), *named, *_rest(accused, 2)]
    rows: list[tuple[object, ...]] = [("Suspect", "Score", "p-value", "Rounds")]
    for suspect in accused[:MAX_ROWS]:
        note = f" (rejected by the server in {spans(suspect.attempts)})" if suspect.attempts else ""
        note += " (by attendance alone)" if suspect.evidence.get("basis") == "co-occurrence" else ""
        rows.append((naming.client(suspect.client), *_numbers(suspect), spans(suspect.rounds) + note))
    rows += _rest(accused, 4)
    if others := [judged for judged in findings.each(ClientFinding) if not judged.flagged]:
        highest = max(others, key=lambda judged: judged.score)
        rows.append((f"({len(others)} others)", *_numbers(highest), "the highest; not accused"))
    return rows


def _alerts(findings: Findings, naming: Naming) -> list[tuple[object, ...]]:
    alerts = naming.alerts(findings.each(Alert))
    rows = [
        (alert.client, alert.kind, _p_value(alert.p_value), spans(alert.rounds, MAX_NAMES))
        for alert in alerts[:MAX_ROWS]
    ]
    return [("Client", "Lead", "p-value", "Rounds"), *rows, *_rest(alerts, 4)] if alerts else []


def _rest(records: Sequence[object], columns: int) -> list[tuple[object, ...]]:
    return [(f"{len(records) - MAX_ROWS} more", *[""] * (columns - 2), "see --json")] * (len(records) > MAX_ROWS)


def _p_value(p_value: float | None) -> str:
    return "none" if p_value is None else f"{p_value:.2g}"


def _numbers(judged: ClientFinding) -> tuple[str, str]:
    return plain_score(judged.score), _p_value(judged.p_value)


def _conclusions(findings: Findings, naming: Naming) -> Iterator[str]:
    outcome, clients = outcome_of(findings), defaultdict(list)
    for alert in naming.alerts(findings.each(Alert))[:MAX_ROWS]:
        clients[lead_of(alert)].append(alert.client)
    yield from (f"{', '.join(alike)}: {lead}" for lead, alike in clients.items())
    if (verdict := findings.verdict) is not None:
        rarity = as_strong(verdict.evidence.get("p_value"), has_controls="controls" in verdict.evidence)
        yield f"Verdict: {_VERDICTS[outcome]}. {verdict.reason} {rarity}"
    elif findings.step("detect-rounds") is not None:
        yield "This method flags some rounds of any log. Run flaudit attribute for a verdict."
    elif outcome in ("leads", "quiet"):
        yield f"{HEADLINES[outcome]}."
    yield from (f"Caution: {caution}" for caution in cautions_of(findings))
    for erasure in findings.of(Erasure):
        names = listed(naming.clients(erasure.clients), MAX_NAMES)
        yield f"Removal of {names}, as the analyst asked: {_account(erasure, outcome, naming)}"
    for repair in findings.of(Repair):
        yield f"Repair: {_account(repair, outcome, naming)}"
        if isinstance(bound := repair.evidence.get("bound"), dict):
            distance, theorem, corrected = map(bound.get, ("distance", "theorem", "corrected"))
            yield (
                f"The result lies {distance} from the model that the other clients' logged updates give. "
                f"Theorem 1's bound is {theorem}." + f" For this rho it must be {corrected}." * (corrected != theorem)
            )


def _account(result: Repair | Erasure, outcome: str, naming: Naming) -> str:
    written = result.path and f"Written to {naming.path(result.path)}."
    return " ".join(filter(None, [f"{status_of(result, outcome)}.", result.reason, expected_loss(result), written]))
