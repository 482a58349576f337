"""A report's first page: the verdict, who and when, what to do, and by when."""

from collections.abc import Iterator

from flaudit.compliance.clocks import Clock, State
from flaudit.findings.answers import said
from flaudit.report.blocks import Banner, Block, Cell, Heading, Items, Paragraph, Table
from flaudit.report.content import Incident, Outcome, Report, Suspect
from flaudit.support.wording import clock_time, counted, listed, spans

MAX_ROWS, MAX_NAMES = 25, 12
HEADLINES: dict[Outcome, str] = {
    "backdoor": "The model holds a backdoor",
    "no-evidence": "No evidence of a backdoor",
    "inconclusive": "Inconclusive: a backdoor is neither shown nor ruled out",
    "not-investigated": "Routine audit: no backdoor was looked for",
}
_BASES = {"updates": "Its own updates", "co-occurrence": "Attendance alone", "analyst": "An analyst's word"}
_STATES: dict[State, Cell] = {
    "undecided": Cell("Decide", style="unknown"),
    "not-required": Cell("Not required", style="declared"),
    "open": Cell("To send", style="unknown"),
    "due-today": Cell("Due today", ["may have passed"], "unknown"),
    "overdue": Cell("Overdue", style="gap"),
    "sent": Cell("Sent", style="declared"),
    "sent-late": Cell("Sent late", style="gap"),
    "sent-untimed": Cell("Sent", style="unknown"),
    "not-in-force": Cell("Not in force", style="not_applicable"),
}
_REPAIR_ADVICE = {
    "verified": "The repaired model passed its checks on your reference data. Put it through your usual release tests.",
    "unverified": "A repaired model was written, but not verified on real data. Test it before you ship it.",
    "failed": "No repair passed its checks, so there is no repaired model. Roll back, or retrain.",
}


def opening(report: Report) -> Iterator[Block]:
    """Yield the first page."""
    incident = report.incident
    yield Banner(HEADLINES[incident.verdict], summary_of(report), incident.verdict)
    yield from (Paragraph(warning, "warning") for warning in report.warnings)
    if incident.verdict == "backdoor":
        yield Heading("Who and when")
        yield from _who_and_when(incident)
    yield Heading("What to do now")
    yield Items(list(actions(report)), is_numbered=True)
    if report.clocks:
        yield Heading("Deadlines")
        start = (
            f"from awareness ({report.aware_at})"
            if report.aware_at
            else "from awareness; set incident.aware_at for dates"
        )
        text = "A backdoor is not by itself a notifiable breach. Each deadline holds only if its answer is yes"
        yield Paragraph(f"{text}, and counts {start}.", "note")
        yield Table({"By": 21, "Tell": 26, "If": 40, "State": 13}, [_clock_row(clock) for clock in report.clocks])


def summary_of(report: Report) -> str:
    """Return the sentences under the headline."""
    incident = report.incident
    if incident.verdict == "not-investigated":
        return "The log was checked against the rules below. That does not clear the model."
    sentences = [incident.reason]
    if (samples := incident.samples) and samples[0].answer is not None:
        subject = f"the first of {len(samples)} trapped samples" if samples[1:] else "the trapped sample"
        sentences.insert(0, f"For {subject}, the model of round {samples[0].released} {said(samples[0])}.")
    elif samples:
        labels = listed(
            list(dict.fromkeys(f"\u201c{sample.class_name or sample.label}\u201d" for sample in samples)), 3
        )
        subject = f"{len(samples)} trapped samples" if samples[1:] else "the trapped sample"
        sentences.insert(0, f"The model of round {samples[0].released} gives {subject} the label {labels}.")
    if incident.verdict != "backdoor":
        sentences.append("Nobody is named.")
    if incident.unjudged:
        sentences.append("Some things could not be judged, and are listed below.")
    return " ".join(filter(None, sentences))


def actions(report: Report) -> Iterator[str]:
    """Yield what to do, most urgent first."""
    incident = report.incident
    if incident.verdict == "backdoor":
        yield from _answer_to_backdoor(report)
    elif incident.verdict == "inconclusive":
        yield "Accuse nobody, and do not treat the model as cleared. No repair is offered for a case in doubt."
        yield "Keep the log and the sample unchanged, gather the evidence named above, and investigate again."
    elif incident.verdict == "no-evidence":
        yield "Treat this answer as an ordinary error. The finding says nothing about other inputs or other backdoors."
    if unsent := [clock.id for clock in report.clocks if clock.state in ("overdue", "due-today", "open")]:
        yield f"Send what is declared as required under \u201cDeadlines\u201d: {', '.join(unsent)}."
    if report.clocks:
        yield "Have the data-protection officer answer the questions below, and record the incident either way."
    if gaps := report.gaps:
        yield f"Close the {counted(len(gaps), 'gap')} under \u201cChecks against the law\u201d."
    if unknown := len(report.unknowns):
        advice = (
            "each says what it lacks"
            if report.operator
            else "most need a manifest, which flaudit compliance-report --init starts"
        )
        yield f"Settle the {counted(unknown, 'check')} that could not be decided: {advice}."
    if not (gaps or unknown or unsent or any(clock.state == "undecided" for clock in report.clocks)):
        yield "File this report."


def _answer_to_backdoor(report: Report) -> Iterator[str]:
    incident = report.incident
    for lineage in (lineage for lineage in report.lineages if lineage.cause == "backdoor"):
        sent = f" The log has them sent to {counted(len(lineage.recipients), 'client')}." if lineage.recipients else ""
        yield f"Withdraw every model from round {lineage.first_round} on.{sent}"
    if incident.suspects:
        yield "Suspend the accounts above, and hear their owners before you accuse them: an account can be hijacked."
    status = incident.repair.status if incident.repair else ""
    yield _REPAIR_ADVICE.get(status, "No repair has been made. Run flaudit repair, or roll back.")
    yield "Keep the log, the sample and the released model unchanged: they are the evidence."


def _who_and_when(incident: Incident) -> Iterator[Block]:
    first, last, suspects = incident.first_attack_at, incident.last_attack_at, incident.suspects
    when = f"from {clock_time(first)} to {clock_time(last)}" if first and last else "which the log does not date"
    rounds = f"Attack rounds: {spans(incident.attack_rounds, MAX_ROWS)}, {when}."
    yield Paragraph(rounds if incident.attack_rounds else "The attack rounds are not known.")
    if not suspects:
        yield Paragraph("The evidence does not single out any client.")
        return
    columns = {"Suspected client": 28, "Flagged in rounds": 28, "Rounds attended": 14, "Score": 12, "Rests on": 18}
    yield Table(columns, [_suspect_row(suspect) for suspect in suspects[:MAX_ROWS]])
    if suspects[MAX_ROWS:]:
        yield Paragraph(f"{len(suspects) - MAX_ROWS:,} more are in the JSON report.", "note")


def _suspect_row(suspect: Suspect) -> list[str | Cell]:
    rejected = (
        [f"rejected by the server in {spans(suspect.rejected_rounds, MAX_NAMES)}"] if suspect.rejected_rounds else []
    )
    return [
        Cell(suspect.client, style="strong"),
        Cell(spans(suspect.rounds, MAX_NAMES), rejected),
        str(suspect.rounds_attended),
        Cell(f"{suspect.score:.1f}", [] if suspect.p_value is None else [f"p = {suspect.p_value:.2g}"]),
        _BASES.get(suspect.basis, f"The method {suspect.basis}"),
    ]


def _clock_row(clock: Clock) -> list[str | Cell]:
    by = Cell(clock_time(clock.due), [clock.period], "strong") if clock.due else Cell(clock.period)
    if clock.state == "not-in-force":
        by = Cell(clock.period, [f"applies from {clock.applies_from}"])
    return [by, Cell(clock.whom, [f"{clock.citation} [{clock.id}]"]), clock.question, _STATES[clock.state]]
