"""`flaudit investigate`."""

from pathlib import Path
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import FailOnFindings, Force, Input
from flaudit.cli.terminal import say, write_lines
from flaudit.errors import UsageError
from flaudit.report.settings import Audit
from flaudit.stages.settings import Inquiry, Judgement


def investigate(
    source: Input = None,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")],
    inquiry: Inquiry,
    judgement: Judgement,
    audit: Audit,
    force: Force = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write the stream instead of the summary.")] = False,
    fail_on_findings: FailOnFindings = False,
) -> None:
    """Do it all: verdict, rounds, attackers, a repaired model and the report."""
    from flaudit.cli.summary import summarise
    from flaudit.report.investigation import FINDINGS_NAME, REPORT_NAME, investigate
    from flaudit.report.naming import Naming
    from flaudit.stages.source import open_log_of

    if as_json and audit.pseudonymise:
        raise UsageError("--json would print the real ids; for JSON with pseudonyms, use flaudit compliance-report")
    received = pipe.receive(source, accept_edited=inquiry.accept_edited)
    findings = investigate(received, output, inquiry, judgement, audit, force=force)
    naming = Naming()
    if audit.pseudonymise:
        with open_log_of(findings, inquiry.log) as log:
            naming = Naming.of(log, pseudonymise=True)
        say(f"{output / FINDINGS_NAME} keeps the real ids, and only you can read it; share the report alone")
    if as_json:
        pipe.write(findings, as_stream=True)
    else:
        files = [pipe.pointer_to(output / FINDINGS_NAME), ("Report", str(output / REPORT_NAME))]
        write_lines(summarise(findings, naming, files))
    pipe.conclude(findings, fail_on_findings=fail_on_findings)
