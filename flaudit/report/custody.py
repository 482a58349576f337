"""How a report can be checked and signed: its exhibits, the commands that give it again, and the signature."""

import json
from collections.abc import Iterator

from pydantic import JsonValue

from flaudit.findings.answers import quoted
from flaudit.report.blocks import Block, Cell, Code, Heading, Paragraph, Table
from flaudit.report.content import Report
from flaudit.report.outcome import HEADLINES, MAX_ROWS
from flaudit.report.rerun import REFERENCE
from flaudit.support.wording import listed


def custody(report: Report) -> Iterator[Block]:
    """Yield the exhibits, the steps and the commands."""
    yield Heading("Chain of custody", 3)
    exhibits = [[Cell(one.kind, [one.path]), Cell(one.sha256, style="digest")] for one in report.exhibits]
    yield Table({"Exhibit": 34, "SHA-256": 66}, exhibits)
    yield Paragraph(
        "The log's digest is the one that flaudit validate prints. The others are those of sha256sum.", "note"
    )
    steps = [[step.command, _parameters(step.params), step.tool_version or ""] for step in report.steps]
    own = _parameters({"as_of": str(report.as_of), "pseudonymise": report.is_pseudonymous})
    yield Table(
        {"Step": 20, "Parameters": 68, "flaudit": 12}, [*steps, ["compliance-report", own, report.tool_version]]
    )
    if report.commands:
        yield from _rerun(report)
    elif report.is_pseudonymous and report.steps:
        yield Paragraph("The commands that give these findings again are in the report without pseudonyms.", "note")


def _rerun(report: Report) -> Iterator[Block]:
    *first, last = report.commands
    has_model = any(result and result.sha256 for result in (report.incident.repair, report.incident.erasure))
    is_whole = len(report.commands) == len(report.steps) and not report.incident.is_edited
    same = "has the digest of the findings above" if is_whole else "should hold the same results, from fewer steps"
    yield Heading("To get these findings again", 3)
    yield Paragraph(
        "Install that version of flaudit, and run this in a copy of the folder from which it was run."
        + " First delete the copy of the model that it writes." * has_model
        + f" {REFERENCE} stands for the reference data." * any(REFERENCE in command for command in report.commands)
        + f" On the same machine, again.jsonl then {same}."
    )
    yield Code([*(f"{command} |" for command in first), f"{last} > again.jsonl"])
    software = ", ".join(f"{name} {version}" for name, version in report.software.items())
    yield Paragraph(f"This report was written with {software}. Another machine may round differently.", "note")


def signature(report: Report) -> Iterator[Block]:
    """Yield what the operator declares, and the lines to sign on."""
    yield Heading("Signature")
    if report.operator:
        yield Paragraph(f"The operator declares: {_parameters(report.operator)}.", "note")
    # The sheet may be filed apart, so it says by itself what is signed.
    digests = [f"{one.kind}: {one.sha256}." for one in report.exhibits if one.kind in ("Round log", "Findings")]
    statement = (
        f"I have read this report of {report.as_of}, headed {quoted(HEADLINES[report.incident.outcome])}, with its "
        "limits. I have checked that its exhibits are the operator's own records."
    )
    yield from (Paragraph(text, "kept") for text in (statement, *digests))
    yield Table({"Name": 28, "Role": 22, "Date": 16, "Signature": 34}, [[Cell("", style="blank")] * 4] * 2)


def _parameters(params: dict[str, JsonValue]) -> str:
    return "; ".join(f"{key} = {_plain(value)}" for key, value in params.items() if value is not None)


def _plain(value: JsonValue) -> str:
    if isinstance(value, list):
        return listed([_plain(item) for item in value], MAX_ROWS)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
