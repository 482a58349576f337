"""The fourth stage: take the backdoor out, and write the model only if that worked."""

from dataclasses import asdict
from pathlib import Path

from flaudit.aggregation import Vector
from flaudit.errors import UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Repair
from flaudit.forensics.novelty import Novelty
from flaudit.forensics.repair.accusation import Accusation
from flaudit.forensics.repair.candidates import Candidate, default_candidates
from flaudit.forensics.repair.checks import Checker
from flaudit.forensics.repair.choice import choose
from flaudit.forensics.repair.tuning import distil
from flaudit.methods.bound import subtraction_bound
from flaudit.methods.unlearning import fast_fedul, subtract
from flaudit.model.arrayfiles import TORCH_SUFFIXES, check_suffix, save_arrays
from flaudit.roundlog import State
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.settings import Attribution, Inquiry, Judgement, Remedy
from flaudit.stages.source import Source, path_of
from flaudit.support.digests import file_sha256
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
        model_out: A `.safetensors`, `.pt` or `.npz` file.
        inquiry: The question.
        judgement: The false-alarm rate, and an analyst's overrides.
        remedy: The method.
        force: Whether the model may replace an existing file.
    """
    model_out = Path(model_out)
    check_suffix(model_out, MODEL_SUFFIXES)
    if remedy.method == "distil" and inquiry.reference is None:
        raise UsageError("--method distil needs --reference")
    with open_case(source, inquiry) as case:
        check_outputs([model_out], [*case.inputs, path_of(source)], force=force)
        if model_out.suffix.lower() == ".npz" and any(one.dtype == "bfloat16" for one in case.log.run.tensors):
            raise UsageError(f"{model_out} cannot hold this model's bfloat16 tensors; use .safetensors or .pt")
        ensure_attribution(
            case, judgement, Attribution(method="co-occurrence" if remedy.method == "subtract" else "default")
        )
        run_repair(case, model_out, remedy)
        return case.findings


def run_repair(case: CaseFile, model_out: Path, remedy: Remedy) -> None:
    """Run the stage on a case whose attackers are known. The output has been checked."""
    record, weights = attempt_repair(case, remedy)
    if weights is not None:
        counters = case.log.state(case.released).counters
        with publishing(model_out) as partial:
            save_arrays(partial, case.log.layout.unpack(State(weights, counters), case.log.frozen()))
            record = record.model_copy(update={"path": str(model_out), "sha256": file_sha256(partial)})
    own = {"subtract": {"rho": remedy.rho}, "fast-fedul": {"skew": remedy.skew}}.get(remedy.method, {})
    case.add("repair", {"method": remedy.method, "reference": case.reference_sha256, **own}, [record])


def attempt_repair(case: CaseFile, remedy: Remedy) -> tuple[Repair, Vector | None]:
    """Return the outcome for a case whose attackers are known, and the weights if they passed their checks."""
    findings = case.findings
    accused = {one.client: one.rounds for one in findings.accused}
    accusation = Accusation.of(accused, findings.flagged_rounds)
    verdict = findings.verdict.verdict if findings.verdict else "inconclusive"
    if verdict == "no-evidence":
        return Repair(status="not-needed", reason="No backdoor was found, so there is nothing to take out."), None
    if verdict == "inconclusive":
        reason = "None was attempted, because no backdoor was established. That does not clear the model."
        return Repair(status="not-needed", reason=f"{reason} An analyst can name one with --rounds or --clients."), None
    if not accusation.rounds:
        reason = "No attack round is known. An analyst can name them with --rounds."
        return Repair(status="failed", reason=reason), None
    located = accusation.locate(case.trace)
    novelty = Novelty(case.scan, located.changes, located.honest, case.inquiry.threads)
    checker = Checker(case.probe, accusation.model_before(case.log), novelty, case.reference)
    if remedy.method == "default":
        return choose(default_candidates(case.scan, located, checker), checker)
    # A published method is offered as published, so a trigger that keeps some pull does not fail it.
    record, weights = choose([published_candidate(case, accusation, remedy)], checker, is_strict=False)
    if remedy.method == "subtract" and (
        bound := subtraction_bound(case.log, case.released, accusation.clients, accusation.rounds, remedy.rho)
    ):
        lengths = {name: rounded(one) for name, one in asdict(bound).items()}
        record = record.model_copy(update={"evidence": record.evidence | {"bound": lengths}})
    return record, weights


def published_candidate(case: CaseFile, accusation: Accusation, remedy: Remedy) -> Candidate:
    """Return the model that a published method gives, untested."""
    log, released, clients = case.log, case.released, accusation.clients
    if remedy.method == "rollback":
        return Candidate("rollback", accusation.model_before(log))
    if remedy.method == "fast-fedul":
        return Candidate("fast-fedul", fast_fedul(log, released, clients, remedy.skew))
    if remedy.method == "distil" and case.reference is not None:
        # Wu, Zhu and Mitra (2022) subtract all of the attackers' updates, and use no labels.
        start = subtract(log, released, clients, log.rounds, 1.0)
        return Candidate("distil", distil(case.probe, start, case.reference.halves()[0]._replace(labels=None)))
    return Candidate("subtract", subtract(log, released, clients, accusation.rounds, remedy.rho))
