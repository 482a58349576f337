"""`flaudit detect-rounds`."""

from typing import Annotated

from flaudit.cli import pipe
from flaudit.cli.options import FailOnFindings, Force, Input, Json, Plot
from flaudit.cli.plotting import run_and_plot
from flaudit.stages.settings import Detection, Inquiry, Judgement


def detect_rounds(
    source: Input = None,
    *,
    inquiry: Inquiry,
    judgement: Annotated[Judgement, "clients"],
    detection: Detection,
    plot: Plot = None,
    force: Force = False,
    as_json: Json = False,
    fail_on_findings: FailOnFindings = False,
) -> None:
    """Say whether it was a backdoor, and in which rounds."""
    from flaudit.stages.detection import detect_rounds

    findings = run_and_plot(
        lambda received: detect_rounds(received, inquiry, judgement, detection), source, inquiry, plot, force=force
    )
    pipe.send(findings, as_json=as_json, fail_on_findings=fail_on_findings)
