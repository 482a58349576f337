"""`flaudit validate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import PlainJson
from flaudit.cli.terminal import table, write_lines
from flaudit.errors import UsageError
from flaudit.support.wording import counted

_Result = tuple[dict[str, object], list[tuple[str, str]]]
"""For a program, and for a person."""


def validate(
    path: Annotated[Path, typer.Argument(metavar="LOG|BUNDLE", help="A round log, or a bundle.", readable=False)],
    expect: Annotated[
        str | None, typer.Option(metavar="DIGEST", help="The log's or the bundle's digest, as kept elsewhere.")
    ] = None,
    log: Annotated[Path | None, typer.Option(help="For a bundle: the whole log, to check it against.")] = None,
    findings: Annotated[Path | None, typer.Option(help="For a bundle: the findings, likewise.")] = None,
    as_json: PlainJson = False,
) -> None:
    """Check every byte and every rule of a log, or of a client's bundle."""
    from flaudit.report.disclosure.files import is_bundle

    if is_bundle(path):
        facts, rows = _bundle(path, expect, log, findings)
    elif log or findings:
        raise UsageError(f"--log and --findings are for a bundle, and {path} is none")
    else:
        facts, rows = _log(path, expect)
    write_lines([json.dumps({"valid": True} | facts)] if pipe.wants_stream(as_json) else table(rows))


def _bundle(path: Path, expect: str | None, log: Path | None, findings: Path | None) -> _Result:
    from flaudit.report.disclosure.checking import validate_bundle

    record, digest = validate_bundle(path, expect=expect, log=log, findings=findings)
    updates = sum(entry.update is not None for entry in record.sent)
    against = ["bundle's digest"] * ((expect or "").strip().lower() == digest)
    against += ["log"] * bool(log or findings) + ["findings"] * bool(findings)
    facts: dict[str, object] = {"digest": digest, "log_digest": record.log_digest, "client": record.client}
    return facts | {"updates": updates, "checked_against": against}, [
        ("Valid", f"{path}, with {counted(updates, 'update')} of client {record.client}"),
        ("Digest", digest),
        ("Log", record.log_digest),
        (
            "Checked against",
            f"the {' and the '.join(against)}" if against else "itself only, which does not show who last wrote it",
        ),
    ]


def _log(log: Path, expect: str | None) -> _Result:
    from flaudit.inspection.validation import validate

    result = validate(log, expect=expect)
    residual = max((residual.relative for residual in result.residuals), default=None)
    facts: dict[str, object] = {"digest": result.digest, "sealed": result.sealed, "rounds": result.rounds}
    facts |= {"replayed_rounds": len(result.residuals), "largest_residual": residual, "cautions": result.cautions}
    replayed = f"{len(result.residuals)} of {result.rounds} rounds"
    return facts, [
        ("Valid", f"{log}{'' if result.sealed else ' (not sealed: later rounds may be missing)'}"),
        ("Digest", result.digest),
        ("Replayed", replayed + ("" if residual is None else f"; the largest residual is {residual:.1e} of a step")),
        (
            "Architecture",
            "gives the reference output" if result.has_architecture else "no graph is stored, so none was run",
        ),
        *(("Caution", caution) for caution in result.cautions),
    ]
