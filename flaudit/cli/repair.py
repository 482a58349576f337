"""`flaudit repair`."""

from pathlib import Path
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import FailOnFindings, Force, Input, Json
from flaudit.stages.settings import Inquiry, Judgement, Remedy
from flaudit.support.outputs import together


def repair(
    source: Input = None,
    *,
    model_out: Annotated[Path, typer.Option(help="The repaired model: .safetensors, .pt, .npz or a folder.")],
    inquiry: Inquiry,
    judgement: Judgement,
    remedy: Remedy,
    force: Force = False,
    as_json: Json = False,
    fail_on_findings: FailOnFindings = False,
) -> None:
    """Take the backdoor out of the model, and test the result."""
    from flaudit.stages.repair import repair

    received = pipe.receive(source, accept_edited=inquiry.accept_edited)
    with together(model_out):  # Without its findings, nobody could tell what the model is or whether it passed.
        findings = repair(received, model_out, inquiry, judgement, remedy, force=force)
        pipe.write(findings, as_stream=pipe.wants_stream(as_json))
    pipe.conclude(findings, fail_on_findings=fail_on_findings)
