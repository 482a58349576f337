"""A report as a document: the first page, the evidence, the checks, the limits and the chain of custody."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from pydantic import JsonValue

from flaudit.compliance.audit import STATUSES, Point, Result
from flaudit.compliance.law import LAW
from flaudit.findings.answers import quoted, said
from flaudit.findings.schema import Repair
from flaudit.report.blocks import Block, Cell, Heading, Items, Paragraph, Table
from flaudit.report.content import Incident, Report
from flaudit.report.opening import MAX_NAMES, MAX_ROWS, opening
from flaudit.support.wording import counted, listed, spans

_MAX_POINTS = 6
_FACTORS = {
    "standing": "How far the suspect's strongest updates stand out from all others, in standard deviations.",
    "taught": "How far they move the model toward this answer, in logits, counting rarely used directions for more.",
    "usual": "How far the suspect's ordinary updates stand out too. This counts in its favour; 1 means not at all.",
    "climb": "How far the answer's log-odds stepped up, for good, during the run.",
    "wavering": "How much the answer came and went between rounds, and how close another answer still is. "
    "This counts in the suspect's favour.",
    "opposite": "How far any client stands out against this answer, which shows what chance does in this log.",
}
_NOT_ERASURE = "A repair takes out a backdoor. It is not erasure: the model may still hold any client's data."


def document(report: Report, figures: Sequence[Block]) -> Iterator[Block]:
    """Yield the whole document."""
    yield from opening(report)
    yield Heading("Evidence")
    yield from _question(report.incident)
    yield from _strength(report.incident)
    yield from figures
    if report.incident.repair:
        yield from _repair(report.incident.repair, report.incident)
    if metrics := report.incident.metrics:
        yield Heading("Measurements on the operator's data", 3)
        yield Table(
            {"Measure": 70, "Value": 30}, [[name.replace("_", " "), f"{value:.3f}"] for name, value in metrics.items()]
        )
    yield from _lineages(report)
    yield from _checks(report)
    yield from _limits(report)
    yield from _custody(report)


def concerned(point: Point) -> str:
    """Return the clients and rounds of a point. A few clients each get their own rounds."""
    if 0 < len(point.clients) <= 4:
        each = (name + (f" in {_rounds(rounds)}" if rounds else "") for name, rounds in point.clients.items())
        return f"Client {'; '.join(each)}"
    clients = f"{counted(len(point.clients), 'client')}: {listed(list(point.clients), MAX_NAMES)}"
    return "; ".join([clients] * bool(point.clients) + [f"In {_rounds(point.rounds)}"] * bool(point.rounds))


def _rounds(numbers: Sequence[int]) -> str:
    return f"round{'s' * (len(numbers) > 1)} {spans(numbers, MAX_NAMES)}"


def _question(incident: Incident) -> Iterator[Block]:
    """A classifier's label is on the first page, and needs no more."""
    if any(sample.answer is not None or sample.text is not None for sample in incident.samples):
        rows: list[list[str | Cell]] = [
            [Cell(sample.path, [] if sample.text is None else [quoted(sample.text)]), f"It {said(sample)}."]
            for sample in incident.samples[:MAX_ROWS]
        ]
        yield Table({"What was asked": 50, "What the released model does": 50}, rows)


def _strength(incident: Incident) -> Iterator[Block]:
    numbers = incident.evidence
    if {"strength", "threshold", "alpha"} <= set(numbers):
        yield Paragraph(
            f"The strongest case in the log has a strength of {numbers['strength']:.1f}. The threshold is "
            f"{numbers['threshold']:.1f}, set on simulated federations so that at most {100 * numbers['alpha']:g}% "
            "of investigations name an innocent client."
        )
    if {"p_value", *_FACTORS} <= set(numbers) and numbers["p_value"] > 0:
        yield Paragraph(
            f"An innocent client scored this high in at most 1 of every {int(1 / numbers['p_value']):,} of those "
            "investigations. That is not the probability that this suspect is innocent. The strength has six factors."
        )
        rows: list[list[str | Cell]] = [[name.title(), f"{numbers[name]:.1f}", text] for name, text in _FACTORS.items()]
        yield Table({"Factor": 14, "Value": 12, "Meaning": 74}, rows)


def _repair(repair: Repair, incident: Incident) -> Iterator[Block]:
    yield Heading("The repair and its own checks", 3)
    is_unattempted = repair.status == "not-needed" and incident.verdict == "inconclusive"
    yield Paragraph(
        f"Status: {'not attempted' if is_unattempted else repair.status.replace('-', ' ')}. {repair.reason}"
    )
    tried = repair.evidence.get("candidates")
    if isinstance(tried, list):
        columns = {"Candidate": 22, "Label gone": 11, "Trigger dead": 12, "Behaviour kept": 14, "Layers disturbed": 14}
        rows = [_candidate_row(candidate, repair) for candidate in tried if isinstance(candidate, dict)]
        yield Table(columns | {"Answers kept": 13, "Trigger success": 14}, rows)
        yield Paragraph(_NOT_ERASURE, "note")


def _candidate_row(tried: dict[str, JsonValue], repair: Repair) -> list[str | Cell]:
    name, is_chosen = str(tried.get("candidate")), tried.items() <= repair.evidence.items()
    answers = ("yes" if tried.get(key) else "no" for key in ("label_gone", "trigger_dead", "behaviour_kept"))
    shares = (tried.get(key) for key in ("disturbance", "agreement", "trigger_success"))
    return [
        Cell(name, ["chosen"], "strong") if is_chosen else name,
        *answers,
        *(f"{share:.1%}" if isinstance(share, float) else "not measured" for share in shares),
    ]


def _lineages(report: Report) -> Iterator[Block]:
    if not report.lineages:
        return
    yield Heading("Models that descend from these clients, and who was sent them", 3)
    rows = [
        [
            Cell(
                "The attack" if lineage.cause == "backdoor" else "Data to be erased",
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
    yield Heading("Checks against the law")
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
    yield Table({"Status": 14, "Requirement": 36, "Finding": 50}, [_check_row(result) for result in results])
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


def _limits(report: Report) -> Iterator[Block]:
    yield Heading("What could not be judged")
    if unjudged := report.incident.unjudged:
        rows: list[list[str | Cell]] = [
            [
                Cell(omission.detail, [omission.reason]),
                spans(omission.rounds, MAX_NAMES),
                listed(omission.clients, MAX_NAMES),
            ]
            for omission in unjudged[:MAX_ROWS]
        ]
        yield Table({"Not to be counted as clean": 50, "Rounds": 25, "Clients": 25}, rows)
    yield Items(
        [
            "Findings concern the given samples only. They are statistical evidence, and do not show intent.",
            "The log is the server's own account. Its digests show nothing against its keeper unless they were "
            "lodged elsewhere.",
            "Clients are not people: a log cannot tell how many people are affected, or whether personal data was "
            "exposed.",
            "The log itself may be personal data, since updates and models can leak what they were trained on. "
            "Guard it, and this report, accordingly.",
        ]
    )


def _custody(report: Report) -> Iterator[Block]:
    yield Heading("Chain of custody")
    exhibits = [
        [Cell(exhibit.kind, [exhibit.path]), Cell(exhibit.sha256, style="digest")] for exhibit in report.exhibits
    ]
    yield Table({"Exhibit": 34, "SHA-256": 66}, exhibits)
    note = (
        "The log's digest is the head of its chain, as flaudit validate prints it; the others are those of the files."
    )
    yield Paragraph(note, "note")
    steps = [[step.command, _parameters(step.params), step.tool_version or ""] for step in report.steps]
    own = _parameters({"as_of": str(report.as_of), "pseudonymise": report.is_pseudonymous})
    yield Table(
        {"Step": 20, "Parameters": 68, "Version": 12}, [*steps, ["compliance-report", own, report.tool_version]]
    )
    if report.operator:
        yield Heading("As the operator declares", 3)
        declared = [[key.replace("_", " "), _plain(value)] for key, value in report.operator.items()]
        yield Table({"Item": 34, "Value": 66}, declared)
    yield Heading("Sources of the rules", 3)
    yield Table(
        {"Law": 14, "Source": 70, "Last checked": 16},
        [[act.name, act.source, str(act.last_checked)] for act in LAW.acts.values()],
    )


def _parameters(params: dict[str, JsonValue]) -> str:
    return "; ".join(f"{key} = {_plain(value)}" for key, value in params.items() if value is not None)


def _plain(value: JsonValue) -> str:
    if isinstance(value, list):
        return listed([_plain(item) for item in value], MAX_ROWS)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
