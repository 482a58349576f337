"""`flaudit forget`."""

from pathlib import Path
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import Force, Json, Log
from flaudit.errors import InsufficientEvidenceError
from flaudit.stages.departure import Departure
from flaudit.support.outputs import together


def forget(
    log: Log,
    *,
    model_out: Annotated[Path, typer.Option(help="The model without them: .safetensors, .pt, .npz or a folder.")],
    departure: Departure,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Take out of the model what only some clients taught it."""
    from flaudit.findings.schema import Erasure
    from flaudit.stages.forget import forget

    with together(model_out):  # Without its findings, nobody could tell what the model is.
        findings = forget(log, model_out, departure, force=force)
        pipe.write(findings, as_stream=pipe.wants_stream(as_json))
    (erasure,) = findings.of(Erasure)
    if erasure.status == "failed":
        raise InsufficientEvidenceError(f"no model was written. {erasure.reason}")
