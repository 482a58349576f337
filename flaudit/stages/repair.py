"""The fourth stage: take the backdoor out, and write the model only if that worked."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flaudit.aggregation import Vector
from flaudit.errors import UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Repair
from flaudit.methods.bound import subtraction_bound
from flaudit.methods.catalogue import FOLLOWS, REPAIRERS, load
from flaudit.methods.removal.accusation import Accusation, History
from flaudit.methods.removal.checks import Checker
from flaudit.methods.removal.choice import choose
from flaudit.methods.removal.restoring import restored
from flaudit.model.arrayfiles import TORCH_SUFFIXES, check_suffix, save_arrays
from flaudit.roundlog import RoundLog, State
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.settings import Attribution, Inquiry, Judgement, Remedy
from flaudit.stages.source import Source, path_of
from flaudit.support.digests import file_sha256
from flaudit.support.options import refuse_idle
from flaudit.support.outputs import check_outputs, publishing
from flaudit.support.records import rounded

MODEL_SUFFIXES = (".safetensors", *TORCH_SUFFIXES, ".npz")


def repair(
    source: Source,
    model_out: Path | str,
    inquiry: Inquiry = Inquiry(),
    judgement: Judgement = Judgement(),
    remedy: Remedy = Remedy(),
    *,
    force: bool = False,
) -> Findings:
    """Repair the released model, and write it with its own names, shapes and types.

    The last record says how that went. Nothing is written if its status is `not-needed` or `failed`.

    Args:
        source: A log, or findings.
        model_out: A `.safetensors`, `.pt` or `.npz` file; for a Hugging Face model, also a folder, with no suffix.
        inquiry: The question.
        judgement: The false-alarm rate, and an analyst's overrides.
        remedy: The method.
        force: Whether the model may replace an existing file.
    """
    refuse_idle(inquiry, judgement, remedy)
    model_out = Path(model_out)
    if remedy.method == "distil" and inquiry.reference is None:
        raise UsageError("--method distil needs --reference")
    with open_case(source, inquiry) as case:
        check_model_out(model_out, case.log, [*case.inputs, path_of(source)], force=force)
        attributor: Any = FOLLOWS.get(remedy.method, "default")
        ensure_attribution(case, judgement, Attribution(method=attributor))
        run_repair(case, model_out, remedy)
        return case.findings


def run_repair(case: CaseFile, model_out: Path, remedy: Remedy) -> None:
    """Run the stage on a case whose attackers are known. The output has been checked."""
    record, weights = attempt_repair(case, remedy)
    if weights is not None:
        record = record.model_copy(update=write_model(model_out, case.log, case.released, weights, case.base))
    case.add("repair", {"method": remedy.method, "reference": case.reference_sha256, **remedy.options()}, [record])


def check_model_out(path: Path, log: RoundLog, inputs: Iterable[Path | None], *, force: bool) -> None:
    """Refuse a name under which this log's model cannot be written."""
    if path.suffix or log.run.pretrained is None:
        check_suffix(path, MODEL_SUFFIXES)
    check_outputs([path], list(inputs), force=force)
    if path.suffix.lower() == ".npz" and any(tensor.dtype == "bfloat16" for tensor in log.run.tensors):
        raise UsageError(f"{path} cannot hold this model's bfloat16 tensors; use .safetensors or .pt")


def write_model(path: Path, log: RoundLog, released: int, weights: Vector, base: str | None) -> dict[str, str]:
    """Write the weights with the model's own names, shapes and types. Return the `path` and `sha256` of their file."""
    state, name = log.layout.unpack(State(weights, log.state(released).counters), log.frozen()), ""
    with publishing(path) as partial:
        if path.suffix or log.run.pretrained is None:
            save_arrays(partial, state)
        else:
            from flaudit.model.huggingface.saving import save_folder  # Deferred: only such a log has the libraries.

            name = save_folder(partial, log.run, log.run.pretrained, state, base).name
        return {"path": str(path / name), "sha256": file_sha256(partial / name)}


def attempt_repair(case: CaseFile, remedy: Remedy) -> tuple[Repair, Vector | None]:
    """Return the outcome for a case whose attackers are known, and the weights if they passed their checks."""
    findings = case.findings
    accused = {client.client: client.rounds for client in findings.accused}
    accusation = Accusation.of(accused, findings.flagged_rounds)
    verdict = findings.verdict.verdict if findings.verdict else "inconclusive"
    if verdict == "no-evidence":
        return Repair(status="not-needed", reason="No backdoor was found, so there is nothing to take out."), None
    if verdict == "inconclusive":
        reason = "No backdoor was established. That does not clear the model."
        return Repair(status="not-needed", reason=f"{reason} An analyst can name one with --rounds or --clients."), None
    if not accusation.rounds:
        reason = "No attack round is known. An analyst can name them with --rounds."
        return Repair(status="failed", reason=reason), None
    evidence = findings.verdict.evidence if findings.verdict else {}
    if remedy.method == "default" and (
        evidence.get("kind") == "untargeted" or (evidence.get("basis") == "analyst" and case.is_untargeted(accused))
    ):
        return restored(case, History(case.log, case.released, accusation))
    checker = Checker(case, accusation, case.inquiry.threads)
    candidates = load(REPAIRERS, remedy.method)(case, accusation, checker, **remedy.options())
    # A published method is offered as published, so a trigger that keeps some pull does not fail it.
    record, weights = choose(candidates, checker, is_strict=remedy.method == "default")
    if remedy.method == "subtract" and (
        bound := subtraction_bound(case.log, case.released, accusation.clients, accusation.rounds, remedy.rho)
    ):
        lengths = {name: rounded(length) for name, length in asdict(bound).items()}
        record = record.model_copy(update={"evidence": record.evidence | {"bound": lengths}})
    return record, weights
