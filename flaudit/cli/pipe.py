"""A stage's two ends: where its findings come from, and where they go."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from flaudit.cli.terminal import say, write_bytes, write_lines
from flaudit.errors import InsufficientEvidenceError, UsageError

if TYPE_CHECKING:
    from flaudit.findings import Findings

FLAGGED = 10


def receive(source: Path | None, *, accept_edited: bool) -> "Path | Findings":
    """Return the named input, or the stream on standard input."""
    if source is not None and source != Path("-"):
        return source
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("name a log or a saved stream, or pipe findings in")
    from flaudit.findings import parse_findings

    return parse_findings(sys.stdin.buffer, accept_edited=accept_edited)


def wants_stream(as_json: bool) -> bool:
    """Return whether the output is for a program."""
    return as_json or not sys.stdout.isatty()


def send(findings: "Findings", *, as_json: bool, fail_on_findings: bool = False) -> None:
    """Write the stream, or a summary on a terminal, and exit with the status that the findings call for."""
    from flaudit.cli.summary import summarise
    from flaudit.findings.schema import Repair, Step
    from flaudit.findings.stream import pieces_of

    if wants_stream(as_json):
        for piece in pieces_of(findings):
            write_bytes(piece)
    else:
        write_lines(summarise(findings))
    *_, last_step = findings.ever(Step)
    failures = [one for one in findings.of(Repair) if one.status == "failed" and last_step.command == "repair"]
    for failure in failures:
        say(f"no model was written. {failure.reason}")
    verdict = findings.verdict and findings.verdict.verdict
    if failures or (fail_on_findings and verdict == "inconclusive"):
        raise typer.Exit(InsufficientEvidenceError.exit_status)
    if fail_on_findings and (verdict == "backdoor" or (verdict is None and findings.flagged_rounds)):
        raise typer.Exit(FLAGGED)
