"""A report's legal part: the deadlines, the models that descend from some clients, and the checks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter

from flaudit.compliance.audit import STATUSES, Point, Result
from flaudit.compliance.clocks import AT_ONCE, Clock, State
from flaudit.compliance.law import LAW
from flaudit.report.blocks import Block, Cell, Heading, Paragraph, Table
from flaudit.report.content import Report
from flaudit.report.outcome import MAX_NAMES, MAX_ROWS
from flaudit.support.wording import clock_time, counted, listed, spans

_MAX_POINTS = 6
_PENDING = ("undecided", "open", "due-today", "overdue")
_CLOCK_COLUMNS = {"By": 21, "Tell": 25, "Needed only if the answer is yes": 42, "State": 12}
_CHECK_COLUMNS = {"Status": 14, "Requirement": 46, "Finding": 40}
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


def nearest_deadline(report: Report) -> Iterator[Block]:
    """Yield the pending notice that runs out first or, after a removal, how the requests for erasure stand."""
    if pending := [clock for clock in report.clocks if clock.state in _PENDING]:
        timed = [clock for clock in pending if clock.period != AT_ONCE]
        first = min((clock for clock in timed if clock.due), key=attrgetter("due"), default=(timed or pending)[0])
        nearest = [clock for clock in pending if (clock.due, clock.period) == (first.due, first.period)]
        at_once = len(pending) - len(timed) if timed else 0
        rest = f"Also pending: {counted(at_once, 'notice')} that would be due {AT_ONCE}. " * bool(at_once)
        yield Heading("The nearest deadline")
        if "regimes" not in report.operator:
            yield Paragraph("No manifest says which laws bind you, so this is the shortest deadline of any of them.")
        yield Table(_CLOCK_COLUMNS, list(map(_clock_row, nearest)))
        yield Paragraph(f"{_counts_from(report)} {rest}See \u201cDeadlines\u201d.", "note")
    elif report.incident.erasure:
        timely = [one for one in report.checks if one.rule.startswith("erasure-in-") and one.status != "not_applicable"]
        if timely:
            yield Heading("The nearest deadline")
            yield Table(_CHECK_COLUMNS, [_check_row(timely[0])])


def legal_part(report: Report) -> Iterator[Block]:
    """Yield the whole part."""
    yield Heading("The law")
    yield Paragraph(
        "A language model compiled these rules, and no lawyer has reviewed them. They are not legal advice."
    )
    if report.clocks:
        yield Heading("Deadlines", 3)
        yield Paragraph(f"An attack is not by itself a notifiable breach. {_counts_from(report)}", "note")
        yield Table(_CLOCK_COLUMNS, [_clock_row(clock) for clock in report.clocks])
    yield from _lineages(report)
    yield from _checks(report)
    yield Heading("Sources of the rules", 3)
    sources = [[act.name, act.source, str(act.last_checked)] for act in LAW.acts.values()]
    yield Table({"Law": 14, "Source": 70, "Last checked": 16}, sources)


def concerned(point: Point) -> str:
    """Return the clients and rounds of a point. A few clients each get their own rounds."""
    if 0 < len(point.clients) <= 4:
        each = (name + (f" in {_rounds(rounds)}" if rounds else "") for name, rounds in point.clients.items())
        return f"Client {'; '.join(each)}"
    clients = f"{counted(len(point.clients), 'client')}: {listed(list(point.clients), MAX_NAMES)}"
    return "; ".join([clients] * bool(point.clients) + [f"In {_rounds(point.rounds)}"] * bool(point.rounds))


def _rounds(numbers: Sequence[int]) -> str:
    return f"round{'s' * (len(numbers) > 1)} {spans(numbers, MAX_NAMES)}"


def _counts_from(report: Report) -> str:
    start = f", {report.aware_at}." if report.aware_at else "; set incident.aware_at in the manifest for dates."
    return f"Time counts from when the operator became aware{start}"


def _clock_row(clock: Clock) -> list[str | Cell]:
    by = Cell(clock_time(clock.due), [clock.period], "strong") if clock.due else Cell(clock.period)
    if clock.state == "not-in-force":
        by = Cell(clock.period, [f"applies from {clock.applies_from}"])
    return [by, Cell(clock.whom, [f"{clock.citation} [{clock.id}]"]), clock.question, _STATES[clock.state]]


def _lineages(report: Report) -> Iterator[Block]:
    if not report.lineages:
        return
    yield Heading("Models that descend from these clients, and who was sent them", 3)
    rows = [
        [
            Cell(
                "The updates in question" if lineage.cause == "backdoor" else "Data to be taken out",
                [listed(lineage.clients, MAX_NAMES)],
            ),
            Cell(f"Round {lineage.first_round} on", [f"stored: {spans(lineage.checkpoints, MAX_NAMES)}"]),
            Cell(
                "At least " * (not lineage.is_complete) + counted(len(lineage.recipients), "client"),
                [listed(lineage.recipients, MAX_ROWS)],
            ),
        ]
        for lineage in report.lineages
    ]
    yield Table({"Descend from": 28, "Models": 22, "Sent to": 50}, rows)
    note = "A client counts as a recipient if the log has it sampled for a later round. Deployments are not in the log."
    yield Paragraph(note, "note")


def _checks(report: Report) -> Iterator[Block]:
    yield Heading("Checks against the law", 3)
    counts = Counter(result.status for result in report.checks)
    tally = ", ".join(f"{status.replace('_', ' ')} {counts[status]}" for status in STATUSES)
    scope = (
        "" if "regimes" in report.operator else " No regimes are declared, so each rule holds only if its law applies."
    )
    yield Paragraph(f"The {counted(len(report.checks), 'rule')} by status: {tally}.{scope}")
    yield Paragraph(
        "Gap: the log or the manifest contradicts the rule. Unknown: something is missing. Declared: only the manifest "
        "says so. Evidenced: the log supports it. A log can contradict the law, but cannot prove that it was kept.",
        "note",
    )
    results = sorted(report.checks, key=lambda result: STATUSES.index(result.status))
    yield Table(_CHECK_COLUMNS, [_check_row(result) for result in results])
    yield Heading("Guidance that binds nobody", 3)
    statuses = {result.rule: result.status.replace("_", " ") for result in report.checks}
    rows: list[list[str | Cell]] = [
        [Cell(guide.name, [guide.principle]), "; ".join(f"{rule}: {statuses[rule]}" for rule in guide.rules)]
        for guide in LAW.guidance
    ]
    yield Table({"Guidance": 50, "Rules that bear on it": 50}, rows)


def _check_row(result: Result) -> list[str | Cell]:
    first, *others = result.points[:_MAX_POINTS]
    lines = [concerned(first)]
    for point in others:
        lead = "If it were" if result.status == "not_applicable" else "Also"
        lines += [f"{lead}, {point.status.replace('_', ' ')}: {point.note}", concerned(point)]
    if rest := result.points[_MAX_POINTS:]:
        lines.append(f"{len(rest):,} more are in the JSON report.")
    return [
        Cell(result.status.replace("_", " "), style=result.status),
        Cell(result.title, [f"{'; '.join(result.citations)} [{result.rule}]"]),
        Cell(first.note, lines),
    ]
