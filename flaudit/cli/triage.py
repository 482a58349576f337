"""`flaudit triage`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flaudit.cli import pipe
from flaudit.cli.options import FailOnFindings, Force, Log
from flaudit.cli.terminal import table, write_lines
from flaudit.errors import FlauditError, InsufficientEvidenceError
from flaudit.stages.settings import Inquiry, Judgement
from flaudit.support.outputs import check_folder, together, withdraw, write_whole
from flaudit.support.wording import spans

if TYPE_CHECKING:
    from flaudit.findings import Findings
    from flaudit.stages.triage import Triage

_EACH = ": once for each sample, in order, or once for all."


def triage(
    log: Log,
    *,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="A folder for each sample's findings.")
    ] = None,
    inquiry: Annotated[Inquiry, "log", "accept_edited", "label", "expected", "answer"],
    label: Annotated[list[str] | None, typer.Option(help=f"The label that the deployed model gave{_EACH}")] = None,
    expected: Annotated[
        list[str] | None, typer.Option(metavar="VALUE|FILE", help=f"What the model should have said{_EACH}")
    ] = None,
    answer: Annotated[list[str] | None, typer.Option(metavar="TEXT", help=f"The harmful reply{_EACH}")] = None,
    judgement: Annotated[Judgement, "rounds", "clients"],
    force: Force = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write the summary as one JSON object.")] = False,
    fail_on_findings: FailOnFindings = False,
) -> None:
    """Give each of many unrelated samples its own verdict, from one pass."""
    from flaudit.findings.stream import pieces_of
    from flaudit.stages.triage import triage

    streams = [output / name for name in _names(inquiry.sample)] if output else []
    if output:
        check_folder(output, streams, [log, *inquiry.sample, inquiry.reference], force=force)
    result = triage(log, inquiry, judgement, label=label or (), expected=expected or (), answer=answer or ())
    with together(*streams, folder=output):
        for stream, outcome in zip(streams, result.outcomes, strict=False):
            if isinstance(outcome, FlauditError):
                withdraw(stream)  # An earlier run's must not pass for this one's.
            else:
                write_whole(stream, pieces_of(outcome))
    rows = [_row(*pair) for pair in zip(result.samples, result.outcomes, strict=True)]
    for row, stream in zip(rows, streams, strict=False):
        row["findings"] = str(stream) if row["verdict"] else None
    write_lines([_as_json(result, rows)] if as_json else _summary(result, rows))
    verdicts = {row["verdict"] for row in rows}
    if fail_on_findings and "backdoor" in verdicts:
        raise typer.Exit(pipe.FLAGGED)
    if errors := [outcome.exit_status for outcome in result.outcomes if isinstance(outcome, FlauditError)]:
        raise typer.Exit(min(errors))
    if fail_on_findings and "inconclusive" in verdicts:
        raise typer.Exit(InsufficientEvidenceError.exit_status)


def _names(samples: Sequence[Path]) -> list[str]:
    """Name each stream after its sample. If two would clash, even only in letter case, number them all."""
    is_clear = max(Counter(path.stem.casefold() for path in samples).values(), default=1) == 1
    return [f"{'' if is_clear else f'{at}-'}{path.stem}.jsonl" for at, path in enumerate(samples, 1)]


def _row(sample: Path, outcome: "Findings | FlauditError") -> dict[str, Any]:
    if isinstance(outcome, FlauditError) or (verdict := outcome.verdict) is None:
        return {"sample": str(sample), "verdict": None, "reason": str(outcome), "clients": [], "rounds": []}
    facts = {"verdict": verdict.verdict, "reason": verdict.reason, "p_value": verdict.evidence.get("p_value")}
    named = {"clients": outcome.flagged_clients, "rounds": outcome.flagged_rounds, "cautions": verdict.cautions or []}
    return {"sample": str(sample), **facts, **named}


def _as_json(result: "Triage", rows: list[dict[str, Any]]) -> str:
    groups = [{"clients": clients, "samples": list(map(str, samples))} for clients, samples in result.groups]
    chance = {"alpha": result.alpha, "expected_false_accusations": round(result.expected_false_accusations, 6)}
    return json.dumps({"samples": rows, "groups": groups, **chance})


def _summary(result: "Triage", rows: list[dict[str, Any]]) -> Iterator[str]:
    cells = (
        (
            row["sample"],
            row["verdict"] or "not judged",
            f"{row['p_value']:.2g}" if row.get("p_value") else "",
            ", ".join(row["clients"]),
            spans(row["rounds"]),
        )
        for row in rows
    )
    yield from table([("Sample", "Verdict", "p-value", "Suspects", "Rounds"), *cells])
    if groups := [(", ".join(clients), ", ".join(map(str, samples))) for clients, samples in result.groups]:
        yield from ["", *table([("Suspects", "Samples that point to them"), *groups])]
    yield ""
    yield (
        f"In simulations, a sample named an innocent client with a chance of up to {result.alpha:g}. "
        f"Among these, expect up to {result.expected_false_accusations:.2g} false accusations."
    )
    yield from (f"Not judged: {row['sample']}: {row['reason']}" for row in rows if not row["verdict"])
    judged = [row for row in rows if row["verdict"]]
    for text in dict.fromkeys(text for row in judged for text in row["cautions"]):
        samples = [row["sample"] for row in judged if text in row["cautions"]]
        yield f"Caution: {text}" if len(samples) == len(judged) else f"Caution ({', '.join(samples)}): {text}"
