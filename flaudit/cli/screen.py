"""`flaudit screen`."""

from flaudit.cli import pipe
from flaudit.cli.options import FailOnFindings, Force, Json, Log, Plot
from flaudit.methods.screening.settings import Screening


def screen(
    log: Log,
    *,
    settings: Screening,
    plot: Plot = None,
    force: Force = False,
    as_json: Json = False,
    fail_on_findings: FailOnFindings = False,
) -> None:
    """Look for cheating clients without a trapped sample, also while the log grows."""
    from flaudit.stages.screen import screen

    if plot is None:
        findings = screen(log, settings)
    else:
        from flaudit.report import plots

        plots.check_plot(plot, log, force=force)
        plots.plot(findings := screen(log, settings), plot, force=force)
    pipe.send(findings, as_json=as_json, fail_on_findings=fail_on_findings)
