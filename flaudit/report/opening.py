"""A report's first page: what the model did; who, when and how sure; what to do now; and the nearest deadline."""

from collections.abc import Iterator, Sequence

from flaudit.findings.answers import quoted, said
from flaudit.findings.schema import Alert, Erasure
from flaudit.report.blocks import Banner, Block, Cell, Heading, Items, Paragraph, Quote, Table
from flaudit.report.content import Incident, Report, Suspect
from flaudit.report.legal import nearest_deadline
from flaudit.report.outcome import (
    HEADLINES,
    MAX_NAMES,
    MAX_ROWS,
    as_strong,
    expected_loss,
    group_of,
    how_often,
    lead_of,
    plain_score,
)
from flaudit.support.wording import clock_time, counted, listed, spans

PAGE_ROWS = 5
_REMOVED = "A new model was written. That is no proof of erasure: it may still hold some of their data."
_RATES = (
    "An ordinary error is a wrong answer that no attack caused. A rate from flaudit's simulations is no guarantee for "
    "this federation, and is not the probability that a client is innocent."
)
_HONEST_LEADS = (
    "An honest client can raise the same alert if its data or its training is unlike the others'. A rate from "
    "flaudit's simulations is no guarantee for this federation."
)
_BY_ATTENDANCE = "Attendance names only those who took part in the attack rounds too often. There may be others."
_SUMMARIES = {
    "not-investigated": "The log was checked against the rules below. That does not clear the model.",
    "leads": "An alert says where to look. It does not show that a client meant harm, or that the model misbehaves.",
    "quiet": "No client's history of updates stood out.",
}
_REPAIR_ADVICE = {
    "verified": "The repaired model passed its checks on your reference data. Put it through your usual release tests.",
    "unverified": "Test the repaired model on real data before you ship it.",
    "failed": "No repair passed its checks, so there is no repaired model. Roll back, or retrain.",
}
_ADVICE = {
    "inconclusive": [
        "Accuse nobody, and do not treat the model as cleared. No repair is offered for a case in doubt.",
        "Keep the log and the sample unchanged, gather the evidence named above, and investigate again.",
    ],
    "no-evidence": [
        "Act against no client. This answer looks like an ordinary error, but flaudit does miss some attacks.",
        "Keep the log, and investigate again if the answer recurs. The finding says nothing about other inputs.",
    ],
    "quiet": ["Keep screening, and keep any input on which the model misbehaves: flaudit investigate can trace it."],
}


def opening(report: Report, shown: Sequence[Block]) -> Iterator[Block]:
    """Yield the first page, with the blocks that show the first sample."""
    incident = report.incident
    yield Banner(HEADLINES[incident.outcome], summary_of(report), incident.outcome)
    if incident.samples:
        yield Heading("What the model did")
        yield from _question(incident, shown)
        yield Heading("Who, when and how sure")
        yield from _who_and_when(incident)
    elif incident.suspects:
        yield from _who_and_when(incident)
    if incident.alerts:
        yield Heading("Leads from the screen")
        yield from alerts_table(incident.alerts, PAGE_ROWS)
        yield Paragraph(_HONEST_LEADS, "note")
    if incident.erasure:
        yield Heading("The removal")
        yield from _removal(incident.erasure)
    yield from (Paragraph(warning, "warning") for warning in report.warnings)
    yield Heading("What to do now")
    yield Items(list(actions(report)), is_numbered=True)
    yield from nearest_deadline(report)


def summary_of(report: Report) -> str:
    """Return the sentences under the headline."""
    incident = report.incident
    sentences = [_SUMMARIES.get(incident.outcome, incident.reason)]
    if incident.outcome == "removal" and incident.erasure:
        is_done = incident.erasure.sha256 is not None
        sentences = [_REMOVED if is_done else "That failed, and no model was written."]
    if incident.suspects and all(one.rounds and one.rounds == one.rejected_rounds for one in incident.suspects):
        sentences.append("The server rejected all of these updates, so they are attempts, and never reached the model.")
    if incident.own_verdict:
        flagged = f", and it flags {listed(incident.own_suspects, MAX_NAMES)}" * bool(incident.own_suspects)
        sentences.append(f"flaudit's own verdict is {quoted(incident.own_verdict)}{flagged}.")
    if incident.unjudged:
        sentences.append(f"Some things could not be judged, and are listed under {quoted('Limits')}.")
    return " ".join(filter(None, sentences))


def actions(report: Report) -> Iterator[str]:
    """Yield what to do, most urgent first."""
    incident = report.incident
    yield from _answer_to_attack(report) if incident.verdict == "backdoor" else _ADVICE.get(incident.outcome, ())
    if incident.alerts:
        yield "Ask these clients' owners what they ran in those rounds. Accuse nobody on an alert alone."
        yield "Test the model on your own data before its next release."
    if incident.erasure:
        is_done = incident.erasure.sha256 is not None
        yield "Test the new model before you ship it." if is_done else "Retrain without these clients."
        yield "Decide what becomes of their updates in the log, and of the models that were trained with them."
    if unsent := [clock.id for clock in report.clocks if clock.state in ("overdue", "due-today", "open")]:
        yield f"Send what is declared as required under \u201cDeadlines\u201d: {', '.join(unsent)}."
    if report.clocks:
        yield "Have the data-protection officer decide on each notice, and record the incident either way."
    if gaps := report.gaps:
        yield f"Close the {counted(len(gaps), 'gap')} under \u201cChecks against the law\u201d."
    if unknown := len(report.unknowns):
        lack = (
            "each says what it lacks" if report.operator else "most need a manifest (flaudit compliance-report --init)"
        )
        yield f"Settle the {counted(unknown, 'legal check')} that could not be decided: {lack}."
    if not (gaps or unknown or unsent or any(clock.state == "undecided" for clock in report.clocks)):
        yield "File this report."


def alerts_table(alerts: Sequence[Alert], limit: int) -> Iterator[Block]:
    """Yield the strongest alerts."""
    rows: list[list[str | Cell]] = [
        [
            Cell(alert.client, style="strong"),
            Cell(alert.kind, [lead_of(alert)]),
            spans(alert.rounds, MAX_NAMES),
            _sureness(alert.p_value, f"simulated honest logs had a lead as strong as this {_subject(alert)}'s"),
        ]
        for alert in alerts[:limit]
    ]
    yield Table({"Client": 12, "Lead": 42, "Rounds": 16, "How rare": 30}, rows)
    if alerts[limit:]:
        yield Paragraph(f"{len(alerts) - limit:,} more are in the JSON report.", "note")


def _subject(alert: Alert) -> str:
    return "group" if group_of(alert) > 1 else "client"


def _question(incident: Incident, shown: Sequence[Block]) -> Iterator[Block]:
    first, *others = incident.samples
    subject = f"the first of {len(incident.samples)} inputs" if others else "this input"
    yield Paragraph(f"Given {subject} ({first.path}), the model of round {first.released} {said(first)}.")
    if first.text is not None and not any(isinstance(block, Quote) for block in shown):
        yield Quote([(quoted(first.text), False)])
    yield from shown


def _answer_to_attack(report: Report) -> Iterator[str]:
    incident = report.incident
    withdraw, suspend = (
        f"If the analyst's decision stands, {verb}" if incident.named_by_analyst else verb.capitalize()
        for verb in ("withdraw", "suspend")
    )
    for lineage in (lineage for lineage in report.lineages if lineage.cause == "backdoor"):
        sent = f" They were sent to {counted(len(lineage.recipients), 'client')}." if lineage.recipients else ""
        yield f"{withdraw} every model from round {lineage.first_round} on.{sent}"
    if incident.suspects:
        yield f"{suspend} the accounts above. Hear their owners: flaudit disclose gives each its own evidence."
    if incident.repair and incident.repair.status in _REPAIR_ADVICE:
        yield f"{_REPAIR_ADVICE[incident.repair.status]} {expected_loss(incident.repair)}".strip()
    else:
        yield "No repair has been made. Run flaudit repair, or roll back."
    yield "Keep the log, the sample and the released model unchanged: they are the evidence."


def _who_and_when(incident: Incident) -> Iterator[Block]:
    first, last, suspects = incident.first_attack_at, incident.last_attack_at, incident.suspects
    rarity = as_strong(incident.evidence.get("p_value"), has_controls=bool(incident.controls))
    if incident.verdict != "backdoor":
        yield Paragraph(f"Nobody is named. {rarity}".strip())
        yield from [Paragraph(_RATES, "note")] * bool(rarity)
        return
    times = dict.fromkeys(map(clock_time, (first, last))) if first and last else {}
    when = f"dated {' to '.join(times)}" if times else "which the log does not date"
    lead = {"analyst": "Rounds concerned", "damage": "Rounds of the damage"}.get(incident.outcome, "Attack rounds")
    rounds = f"{lead}: {spans(incident.attack_rounds, MAX_ROWS)}, {when}."
    rounds = rounds if incident.attack_rounds else "The attack rounds are not known."
    yield Paragraph(f"{rounds} {rarity if incident.is_by_steps or not suspects else ''}".strip())
    if not suspects:
        yield Paragraph("The evidence does not single out any client.")
        return
    title = "Named by the analyst" if "clients" in incident.named_by_analyst else "Suspected client"
    yield Table({title: 19, "In rounds": 29, "How sure": 52}, list(map(_suspect_row, suspects[:PAGE_ROWS])))
    rest, bases = [one.client for one in suspects[PAGE_ROWS:]], {one.basis for one in suspects if one.p_value}
    notes = [f"Also {listed(rest, MAX_NAMES)}. The JSON report has them all."] * bool(rest)
    notes += [_RATES] * ("updates" in bases) + [_BY_ATTENDANCE] * ("co-occurrence" in bases)
    yield from [Paragraph(" ".join(notes), "note")] * bool(notes)


def _suspect_row(suspect: Suspect) -> list[str | Cell]:
    notes = [f"{len(suspect.rounds):,} of the {counted(suspect.rounds_attended, 'round')} that it took part in"]
    notes = notes if suspect.rounds else ["The method names no rounds"]
    notes += [f"rejected by the server in {spans(suspect.rejected_rounds, MAX_NAMES)}"] * bool(suspect.rejected_rounds)
    if suspect.basis == "analyst":
        sure = Cell("The analyst's decision", ["It has no rate of error"])
    elif suspect.basis == "co-occurrence":
        sure = _sureness(suspect.p_value, "logs show such attendance by chance", "by attendance alone")
    else:
        by = "" if suspect.basis == "updates" else f" by the method {suspect.basis}"
        if suspect.own_score is not None:
            by = f" by resemblance ({plain_score(suspect.own_score)} alone)"
        sure = _sureness(
            suspect.p_value, "simulated ordinary errors scored as high", f"score {plain_score(suspect.score)}{by}"
        )
    return [Cell(suspect.client, style="strong"), Cell(spans(suspect.rounds, MAX_NAMES), notes), sure]


def _sureness(p_value: float | None, event: str, note: str = "") -> Cell:
    if p_value is None:
        return Cell("No rate of error is recorded", [note])
    often = how_often(p_value)
    return Cell(f"{often[0].upper()}{often[1:]} {event}", [", ".join(filter(None, [note, f"p = {p_value:.2g}"]))])


def _removal(erasure: Erasure) -> Iterator[Block]:
    clients = f"{counted(len(erasure.clients), 'client')} ({listed(erasure.clients, MAX_NAMES)})"
    yield Paragraph(f"The analyst named {clients}, to be taken out of the model of round {erasure.released}.")
    yield Paragraph(f"Status: {erasure.status}. {erasure.reason}".strip())
