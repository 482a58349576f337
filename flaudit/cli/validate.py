"""`flaudit validate`."""

import json
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import Log, PlainJson
from flaudit.cli.terminal import table, write_lines


def validate(
    log: Log,
    expect: Annotated[str | None, typer.Option(metavar="DIGEST", help="The log's digest, as kept elsewhere.")] = None,
    as_json: PlainJson = False,
) -> None:
    """Check every byte and every rule of a log."""
    from flaudit.inspection.validation import validate

    result = validate(log, expect=expect)
    residual = max((residual.relative for residual in result.residuals), default=None)
    if pipe.wants_stream(as_json):
        facts = {"valid": True, "digest": result.digest, "sealed": result.sealed, "rounds": result.rounds}
        replay = {"replayed_rounds": len(result.residuals), "largest_residual": residual}
        write_lines([json.dumps(facts | replay | {"cautions": result.cautions})])
        return
    replayed = f"{len(result.residuals)} of {result.rounds} rounds"
    rows = [
        ("Valid", f"{log}{'' if result.sealed else ' (not sealed: later rounds may be missing)'}"),
        ("Digest", result.digest),
        (
            "Replayed",
            replayed + ("" if residual is None else f"; the largest residual is {residual:.1e} of a step"),
        ),
        ("Architecture", "gives the reference output" if result.has_architecture else "not stored"),
        *(("Caution", caution) for caution in result.cautions),
    ]
    write_lines(table(rows))
