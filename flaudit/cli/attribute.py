"""`flaudit attribute`."""

from flaudit.cli import pipe
from flaudit.cli.options import FailOnFindings, Force, Input, Json, Plot
from flaudit.cli.plotting import run_and_plot
from flaudit.stages.settings import Attribution, Inquiry, Judgement


def attribute(
    source: Input = None,
    *,
    inquiry: Inquiry,
    judgement: Judgement,
    attribution: Attribution,
    plot: Plot = None,
    force: Force = False,
    as_json: Json = False,
    fail_on_findings: FailOnFindings = False,
) -> None:
    """Name the clients who planted it."""
    from flaudit.stages.attribution import attribute

    findings = run_and_plot(
        lambda received: attribute(received, inquiry, judgement, attribution), source, inquiry, plot, force=force
    )
    pipe.send(findings, as_json=as_json, fail_on_findings=fail_on_findings)
