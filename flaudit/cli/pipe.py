"""A stage's two ends: where its findings come from, and where they go."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, cast

import typer

from flaudit.cli.terminal import say, write_bytes, write_lines
from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.support.digests import file_sha256

if TYPE_CHECKING:
    from io import BufferedReader

    from flaudit.findings import Findings

FLAGGED = 10
_POINTER_TITLE, _MAX_SUMMARY_BYTES = "Findings", 2**24


def receive(source: Path | None, *, accept_edited: bool) -> "Path | Findings":
    """Return the named input, or the stream on standard input."""
    from flaudit.findings import parse_findings

    if source is not None and source != Path("-"):
        if not source.is_file():
            return source
        with source.open("rb") as file:
            return _saved_findings(file) or source
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("name a log or a saved stream, or pipe findings in")
    piped = cast("BufferedReader", sys.stdin.buffer)
    return _saved_findings(piped) or parse_findings(piped, accept_edited=accept_edited)


def pointer_to(stream: Path) -> tuple[str, str]:
    """Return the first row of `investigate`'s summary, by which a later command finds the stream."""
    return _POINTER_TITLE, f"{stream} (sha256:{file_sha256(stream)[:12]}...)"


def _saved_findings(file: "BufferedReader") -> Path | None:
    """Return the stream that a file points to, if it holds `investigate`'s summary."""
    if not file.peek().startswith(_POINTER_TITLE.encode()):
        return None
    first_line = file.read(_MAX_SUMMARY_BYTES).decode(errors="replace").splitlines()[0]
    pointer = re.fullmatch(rf"{_POINTER_TITLE} +(.+) \(sha256:([0-9a-f]{{12}})\.\.\.\)", first_line)
    if not pointer or not Path(pointer[1]).is_file() or not file_sha256(Path(pointer[1])).startswith(pointer[2]):
        raise InvalidInputError("the input is a summary whose findings have moved or changed; name findings.jsonl")
    return Path(pointer[1])


def wants_stream(as_json: bool) -> bool:
    """Return whether the output is for a program."""
    return as_json or not sys.stdout.isatty()


def send(findings: "Findings", *, as_json: bool, fail_on_findings: bool = False) -> None:
    """Write the stream, or a summary on a terminal, and exit with the status that the findings call for."""
    write(findings, as_stream=wants_stream(as_json))
    conclude(findings, fail_on_findings=fail_on_findings)


def write(findings: "Findings", *, as_stream: bool) -> None:
    """Write the stream or its summary to standard output."""
    from flaudit.cli.summary import summarise
    from flaudit.findings.stream import pieces_of

    if as_stream:
        for piece in pieces_of(findings):
            write_bytes(piece)
    else:
        write_lines(summarise(findings))


def conclude(findings: "Findings", *, fail_on_findings: bool) -> None:
    """Exit with the status that the findings call for, unless that is 0."""
    from flaudit.findings.schema import Alert, Caution, Repair, Step

    *_, last_step = findings.ever(Step)
    failures = [repair for repair in findings.of(Repair) if repair.status == "failed" and last_step.command == "repair"]
    for failure in failures:
        say(f"no model was written. {failure.reason}")
    verdict = findings.verdict and findings.verdict.verdict
    if fail_on_findings and last_step.command == "screen":
        if findings.of(Alert):
            raise typer.Exit(FLAGGED)
        if any(caution.forbids_clearing for caution in findings.of(Caution)):
            raise typer.Exit(InsufficientEvidenceError.exit_status)
    if failures or (fail_on_findings and verdict == "inconclusive"):
        raise typer.Exit(InsufficientEvidenceError.exit_status)
    if fail_on_findings and (verdict == "backdoor" or (verdict is None and findings.flagged_rounds)):
        raise typer.Exit(FLAGGED)
