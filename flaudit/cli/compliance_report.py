"""`flaudit compliance-report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import Force, Input
from flaudit.cli.terminal import say, write_bytes
from flaudit.errors import InsufficientEvidenceError, UsageError
from flaudit.report.settings import Audit, Format
from flaudit.stages.settings import Inquiry
from flaudit.support.wording import counted


def compliance_report(
    source: Input = None,
    *,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file (standard output).")] = None,
    format: Annotated[
        Format | None, typer.Option(help="By default the output's suffix decides; without one, html.")
    ] = None,
    init: Annotated[bool, typer.Option("--init", help="Write a manifest to fill in, instead of a report.")] = False,
    audit: Audit,
    key_out: Annotated[Path | None, typer.Option(help="Write which client each pseudonym stands for.")] = None,
    inquiry: Inquiry,
    force: Force = False,
    fail_on_findings: Annotated[
        bool, typer.Option("--fail-on-findings", help="Exit with 10 for a backdoor, alert or gap; 4 if inconclusive.")
    ] = False,
) -> None:
    """Write the incident report, and check the log against the law."""
    from flaudit.report.outcome import HEADLINES
    from flaudit.report.writing import compliance_report, init_manifest

    output = None if output == Path("-") else output
    if init and (format or key_out or fail_on_findings or audit != Audit()):
        raise UsageError("--init writes a manifest, to -o or standard output, and takes no option of a report")
    if output is None and not init and format in (None, "html") and sys.stdout.isatty():
        raise UsageError("name the page with -o report.html, or read --format markdown here")
    received = pipe.receive(source, accept_edited=inquiry.accept_edited)
    if init:
        raw = init_manifest(received, output, inquiry, force=force)
        write_bytes(b"" if output else raw)
        return
    written = compliance_report(received, output, audit, inquiry, format=format, key_out=key_out, force=force)
    report, verdict = written.report, written.report.incident.verdict
    write_bytes(b"" if output else written.raw)
    for warning in report.warnings:
        say(warning)
    if output:
        checks = f"{counted(len(report.gaps), 'gap')} and {counted(len(report.unknowns), 'undecided check')}"
        say(f"{HEADLINES[report.incident.outcome]}; {checks}. The report is {output}")
    if fail_on_findings and (verdict == "backdoor" or report.gaps or report.incident.alerts):
        raise typer.Exit(pipe.FLAGGED)
    is_partial_screen = report.incident.outcome == "quiet" and report.incident.unjudged
    if fail_on_findings and (verdict == "inconclusive" or is_partial_screen):
        raise typer.Exit(InsufficientEvidenceError.exit_status)
