"""`flaudit screen`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import FailOnFindings, Force, Json, Log, Plot
from flaudit.methods.screening.settings import Screening


def screen(
    log: Log,
    *,
    settings: Screening,
    plot: Plot = None,
    trigger_out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For a suspected backdoor, save a candidate sample: .npy.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
    fail_on_findings: FailOnFindings = False,
) -> None:
    """Look for cheating clients without a trapped sample, also while the log grows."""
    from flaudit.stages.screen import screen

    run = partial(screen, log, settings, trigger_out=trigger_out, force=force)
    if plot is None:
        findings = run()
    else:
        from flaudit.report import plots

        plots.check_plot(plot, log, force=force)
        plots.plot(findings := run(), plot, force=force)
    pipe.send(findings, as_json=as_json, fail_on_findings=fail_on_findings)
